/* kvskim's product of quantised weights with a batch of activations. It has nothing to do with a
 * cache, but is most of the wait for a prompt once attention is fast. */
#ifndef KVSKIM_WEIGHTS_H
#define KVSKIM_WEIGHTS_H

#include "kvskim.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ggml's blocks. The first three hold 32 weights, and the others 256. */
typedef enum kvs_weight_type {
    KVS_WEIGHTS_Q8_0 = 0,
    KVS_WEIGHTS_Q4_0 = 1,
    KVS_WEIGHTS_MXFP4 = 2,
    KVS_WEIGHTS_Q4_K = 3,
    KVS_WEIGHTS_Q5_K = 4,
    KVS_WEIGHTS_Q6_K = 5,
    KVS_WEIGHTS_IQ4_XS = 6
} kvs_weight_type;

/* Each token has `slots` products, one with each expert that it has chosen. A dense layer has one
 * matrix, one slot and no choices. */
typedef struct kvs_product {
    size_t size;
    const void *weights; /* [matrices][rows][width] */
    size_t matrix_stride, row_stride;
    const float *inputs;                    /* [tokens][slots][width] */
    size_t input_stride, input_slot_stride; /* the second is 0 if a token's slots share an input */
    float *outputs;                         /* [tokens][slots][rows] */
    size_t output_stride, output_slot_stride;
    const int32_t *choices; /* [tokens][slots] matrices, or NULL. -1 gives an output of zeros */
    size_t choice_stride;
    kvs_weight_type type;
    /* Nonzero: Q4_0, MXFP4 or Q4_K, with each 8 rows interleaved as llama.cpp repacks them on x86.
     */
    int32_t interleaved;
    int32_t matrices, rows, width, tokens, slots;
} kvs_product;

/* Weights are taken as they are. Inputs are rounded to bytes as ggml rounds them, with a scale for
 * each block of the weights' length, and take 1.4 bytes of scratch each.
 *
 * KVS_ERR_UNSUPPORTED if an input is not finite, or if the kernels are "ref" or "neon". */
KVS_API kvs_status kvs_multiply(kvs_context *context, const kvs_product *product);

#ifdef __cplusplus
}
#endif

#endif
