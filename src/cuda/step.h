/* A checked call, which is every kernel's argument, and what the C side asks of the CUDA side. */
#ifndef KVS_CUDA_STEP_H
#define KVS_CUDA_STEP_H

#include "kvskim_cuda.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    KVS_PAGE_ROWS = 64,
    KVS_PANEL_HEADS = 8,     /* query heads that one matrix instruction serves */
    KVS_CHUNK_COLUMNS = 32,  /* of a row, that four lanes load together */
    KVS_FLASH_WARPS = 4,     /* in a block that streams rows or summaries */
    KVS_RESIDENT_PIECES = 4, /* blocks that read the index, on one multiprocessor at once */
    KVS_WEIGHT_BINS = 256
};

typedef enum kvs_rule {
    KVS_RULE_ALL,
    KVS_RULE_KEPT,
    KVS_RULE_MOIRA, /* this and the rest have an index */
    KVS_RULE_QUEST,
    KVS_RULE_SKIM
} kvs_rule;

/* sum * 2^top */
typedef struct kvs_mass {
    float top, sum;
} kvs_mass;

/* The blocks that attended a list. */
typedef struct kvs_range {
    int first, last;
} kvs_range;

/* A list is one KV head of one sequence, and a piece is one block's part of its pages. */
typedef struct kvs_step {
    kvs_view view;
    kvs_cuda_batch batch;
    kvs_counters *counters;
    void *out;
    float *lse;

    kvs_rule rule;
    int lossy, budget;
    float allowance; /* 1 - gamma */
    double keep;

    /* [blocks][pages_per_view_block][heads] entries of f16 numbers. For moira and quest an entry is
     * two for each of `padded_dim`. skim's has its zero points and scales there, then its codes and
     * the mean value.
     */
    uint8_t *index;
    int padded_dim, pages_per_view_block, entry_bytes, mean_at;

    int group, lists;
    int capacity, pages; /* the most that a sequence can have */
    int thread_blocks, pieces;

    /* Scratch. Block b leaves its part of list l in partial b + l, and skim's tails follow those.
     */
    kvs_range *ranges;        /* [lists] */
    kvs_mass *partial_masses; /* [partials][group] */
    float *partial_values;    /* [partials][group][value_width] */
    int *chosen;              /* [lists][chosen_stride] pages, or skim's rows */
    int *chosen_rows;         /* [lists] */
    size_t chosen_stride;
    kvs_mass *masses;    /* [lists][group][1 + pieces * KVS_FLASH_WARPS]: fixed rows', and warps' */
    float *scores;       /* [lists][group][pages] log2 of a page's mass, bound or heaviest row */
    float *page_weights; /* [lists][pages] */
    uint16_t *row_weights; /* [lists][group][pages][KVS_PAGE_ROWS] f16, over the heaviest row's */
    uint8_t *bins;         /* [lists][pages][KVS_PAGE_ROWS] */
    int *histograms;       /* [lists][pieces][KVS_WEIGHT_BINS] */
} kvs_step;

typedef struct kvs_device {
    int number, major, minor, processors;
} kvs_device;

/* A failure, and the runtime's words for it. */
typedef struct kvs_outcome {
    kvs_status status;
    const char *why;
} kvs_outcome;

kvs_outcome kvs_current_device(kvs_device *device);
/* *number is -1 for host memory. */
kvs_outcome kvs_device_of(const void *pointer, int *number);
/* How many blocks of the attend kernel a multiprocessor holds at once. */
int kvs_resident_blocks(const kvs_view *view);
kvs_outcome kvs_launch_update(const kvs_step *step, const int64_t *slots, size_t count,
                              void *stream);
kvs_outcome kvs_launch_step(const kvs_step *step, void *stream);

#ifdef __cplusplus
}
#endif

#endif
