/* Quantised weights times activations, as a blocked integer GEMM.
 *
 * A panel of rows is unpacked a step at a time, to one form for every type,
 *
 *     weight = scale * (code - zero) + minimum
 *
 * which stays in the L1 cache while all the tokens stream past it. */
#ifndef KVS_KERNEL_WEIGHTS_H
#define KVS_KERNEL_WEIGHTS_H

#include "base/numbers.h"
#include "kvskim_weights.h"

enum {
    KVS_WEIGHT_TYPES = KVS_WEIGHTS_IQ4_XS + 1,
    KVS_STEP = 256,     /* channels that are unpacked at once */
    KVS_INTERLEAVE = 8, /* rows */
    KVS_USE_TILE = 4    /* a multiple of any tier's uses in one pass over a step */
};

typedef struct kvs_weight_format {
    int block, bytes; /* weights in a block, and its size */
    int group;        /* weights that share a scale */
    int bits;         /* of a code. With 8, its zero is the tier's choice */
    int zero;
    bool minimums, interleaves;
} kvs_weight_format;

static const kvs_weight_format kvs_weight_formats[KVS_WEIGHT_TYPES] = {
    [KVS_WEIGHTS_Q8_0] = {32, 34, 32, .bits = 8},
    [KVS_WEIGHTS_Q4_0] = {32, 18, 32, 4, .zero = 8, .interleaves = true},
    [KVS_WEIGHTS_MXFP4] = {32, 17, 32, 5, .zero = 12, .interleaves = true},
    [KVS_WEIGHTS_Q4_K] = {256, 144, 32, 4, .minimums = true, .interleaves = true},
    [KVS_WEIGHTS_Q5_K] = {256, 176, 32, 5, .minimums = true},
    [KVS_WEIGHTS_Q6_K] = {256, 210, 16, 6, .zero = 32},
    [KVS_WEIGHTS_IQ4_XS] = {256, 136, 32, .bits = 8}};

/* One step of one input, rounded. */
typedef struct kvs_input_step {
    int8_t codes[KVS_STEP];
    float scales[KVS_STEP / 32]; /* of each block */
    union {
        int32_t starts[KVS_STEP / 16]; /* each group's sum of codes, times minus the zero */
        float sums[KVS_STEP / 16];     /* or with minimums, the sum itself */
    };
} kvs_input_step;

/* One input's product with one matrix. */
typedef struct kvs_use {
    const kvs_input_step *input; /* its first step */
    float *output;
} kvs_use;

/* One panel of a matrix, and some of the matrix's uses. */
typedef struct kvs_panel_task {
    const kvs_product *product;
    const uint8_t *matrix;
    int first_row, next_row; /* the second is of the panel to prefetch */
    const kvs_use *uses;
    int use_count;
    size_t step_stride; /* between an input's steps, in steps */
    float *partials;    /* [use_count, padded to KVS_USE_TILE][panel_rows] */
} kvs_panel_task;

typedef struct kvs_weight_kernels {
    int panel_rows;
    /* False if a number is not finite. */
    bool (*round)(const float *input, int width, kvs_input_step *steps, size_t step_stride);
    void (*multiply)(const kvs_panel_task *task);
} kvs_weight_kernels;

#endif
