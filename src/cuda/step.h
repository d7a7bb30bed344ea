/* A checked call, which is every kernel's argument, and how it is planned and launched. */
#ifndef KVS_CUDA_STEP_H
#define KVS_CUDA_STEP_H

#include <stdbool.h>

#include "cache/item.h"
#include "cuda/method.h"
#include "kvskim_cuda.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    KVS_CUDA_ALIGNMENT = 16,
    KVS_PAGE_ROWS = 64,
    KVS_PANEL_HEADS = 8,    /* query heads that one matrix instruction serves */
    KVS_CHUNK_COLUMNS = 32, /* of a row, that four lanes load together */
    KVS_FLASH_WARPS = 4,    /* in a thread block that streams rows or index entries */
    KVS_LATENT_PANELS = 4,  /* that share each MLA row in a thread block */
    KVS_LATENT_WIDTH = KVS_CUDA_MAX_LATENT + 64,
    KVS_MOST_PIECES = 64,   /* of a list */
    KVS_RESIDENT_PIECES = 4 /* thread blocks that read the index, on one multiprocessor at once */
};

/* Thread blocks of the attend kernel on one multiprocessor: as many as the registers allow. */
#define KVS_RESIDENT_BLOCKS(head_dim) ((head_dim) <= 64 ? 4 : (head_dim) <= 128 ? 3 : 2)

typedef struct kvs_gpu_policy {
    kvs_gpu_method method;
    bool lossy, evicts;
    int budget;
    int rank, limit; /* vestige's */
    float margin;    /* vestige's, in logits */
    float allowance; /* 1 - gamma: the mass that top-p may leave out */
    double keep;
} kvs_gpu_policy;

/* sum * 2^top */
typedef struct kvs_mass {
    float top, sum;
} kvs_mass;

/* The thread blocks that attended a list. */
typedef struct kvs_range {
    int first, last;
} kvs_range;

/* What a selector wrote for a list. */
typedef struct kvs_listed {
    int items, rows;
} kvs_listed;

/* What a selector planned for each list of a sequence, from the lengths of the whole batch. */
typedef struct kvs_span {
    int first_optional, optional; /* the pages that it chooses among */
    int pieces;
    int first_page, first_piece; /* in the scratch, counted for one KV head */
    int attended; /* rows that it has attended itself, the run to the end included: its tail */
    int fallback;
} kvs_span;

typedef struct kvs_device {
    int number, major, minor, processors;
} kvs_device;

/* A list is one KV head of one sequence, and a piece is one thread block's part of its pages. */
typedef struct kvs_gpu_step {
    kvs_gpu_policy policy;
    kvs_view view;
    kvs_cuda_batch batch;
    kvs_cuda_buffers buffers; /* its index is [view blocks][pages in one][heads] entries */
    kvs_device device;
    void *out;
    float *lse;

    size_t index_bytes, scratch_bytes; /* that the buffers need */
    bool latent;                       /* MLA: the value is the front of the key */
    int head_dim;   /* the least that has a kernel and holds both keys and values */
    int padded_dim; /* of a key, in whole chunks */
    int pages_per_view_block, entry_bytes;
    int group, panels, lists;
    int capacity, pages; /* the most rows of a sequence, and pages before its newest */
    int thread_blocks;
    /* For one KV head of all the sequences: the pages that the scratch holds, the pieces that would
     * fill the card, and the most that there can be. */
    int scratch_pages, wave_pieces, most_pieces;

    /* Scratch. Thread block b leaves its part of list l in partial b + l. Then come the tails, one
     * for each piece, in which a selector accounts for rows that it does not list. */
    kvs_range *ranges;        /* [lists] */
    kvs_mass *partial_masses; /* [partials][group] */
    float *partial_values;    /* [partials][group][value_width] */
    /* Only a selector has the rest. Each list takes the pages and pieces of its span. */
    kvs_span *spans;    /* [sequences] */
    int *owners;        /* [most_pieces] each one's sequence, or -1 */
    kvs_listed *listed; /* [lists] */
    kvs_item *items;    /* [pages], none empty */
    int *item_ends;     /* [pages] the list's rows up to the end of each item */
    float *scores;      /* [pages][group] */
    kvs_mass *masses;   /* [pieces + lists][group] */
    uint8_t *page_scratch, *piece_scratch;
    bool has_tails;
} kvs_gpu_step;

/* A failure, and the runtime's words for it. */
typedef struct kvs_outcome {
    kvs_status status;
    const char *why;
} kvs_outcome;

/* What a selector needs, in multiples of KVS_CUDA_ALIGNMENT. */
typedef struct kvs_gpu_sizes {
    int header_bytes, entry_bytes; /* of the index */
    int page_bytes, piece_bytes;   /* of its own scratch */
    bool has_tails;
} kvs_gpu_sizes;

typedef struct kvs_gpu_selector {
    kvs_gpu_sizes (*sizes)(const kvs_gpu_step *step);
    /* NULL if the index is made elsewhere. */
    kvs_outcome (*update)(const kvs_gpu_step *step, const int64_t *slots, size_t count,
                          bool appended);
    kvs_outcome (*select)(const kvs_gpu_step *step);
} kvs_gpu_selector;

kvs_status kvs_gpu_plan_view(kvs_context *context, const kvs_view *view, kvs_gpu_step *step);
kvs_status kvs_gpu_plan_batch(kvs_context *context, const kvs_cuda_batch *batch,
                              kvs_gpu_step *step);
/* Sizes the index, the grids and the scratch for the device, and cuts the scratch into arrays. */
void kvs_gpu_plan_buffers(kvs_gpu_step *step);

/* NULL for a method that selects nothing. */
const kvs_gpu_selector *kvs_gpu_selector_of(kvs_gpu_method method);
kvs_outcome kvs_current_device(kvs_device *device);
/* *number is -1 for host memory. */
kvs_outcome kvs_device_of(const void *pointer, int *number);
kvs_outcome kvs_launch_attend(const kvs_gpu_step *step);
kvs_outcome kvs_launch_merge(const kvs_gpu_step *step);

#ifdef __cplusplus
}
#endif

#endif
