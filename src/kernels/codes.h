/* One KV head's page of key codes, as the index holds it and the scan reads it.
 *
 * Channel i of a key is about zero[i] + code * scale[i]. An entry is those zero points and scales
 * in f16, then the codes, and then the page's mean value in f16, or if certified a kvs_code_errors.
 *
 * Codes come in strips of KVS_CODE_STRIP rows. A strip is a run of cache lines with four bytes for
 * each row, so that one multiply takes four channels of many rows. */
#ifndef KVS_CODES_H
#define KVS_CODES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    KVS_CODE_STRIP = 16,
    KVS_CODE_WORD = 4,
    KVS_CODE_LINE = KVS_CODE_STRIP * KVS_CODE_WORD,
    KVS_CODE_BITS = 4,
    KVS_MOST_CODE = (1 << KVS_CODE_BITS) - 1,
    /* A weight is held between these powers of two. */
    KVS_LEAST_WEIGHT = -60,
    KVS_MOST_WEIGHT = 64
};

/* How far the weights' exp, Schraudolph's, lies above the true one on average, in nats. */
#define KVS_EXP_EXCESS 0.0399F

typedef struct kvs_code_shape {
    bool certified;
    int rows; /* padded to KVS_CODE_STRIP */
    int dim;  /* padded to KVS_CHUNK */
    size_t codes_at, rest_at, bytes;
} kvs_code_shape;

/* Each is at least the largest over the page's rows. */
typedef struct kvs_code_errors {
    float residual; /* length of (key - zero) / scale - code */
    float code_sum;
    float length; /* of the key, and of |zero| + code * scale */
} kvs_code_errors;

static inline const kvs_code_errors *kvs_errors_of(const kvs_code_shape *shape,
                                                   const uint8_t *entry) {
    return (const kvs_code_errors *)(entry + shape->rest_at);
}

/* The byte of the entry that holds this code, from bit *shift on. */
static inline size_t kvs_code_place(const kvs_code_shape *shape, int row, int column, int *shift) {
    const int line_columns = KVS_CODE_WORD * 8 / KVS_CODE_BITS;
    const size_t line = row / KVS_CODE_STRIP * (shape->dim / line_columns) + column / line_columns;
    *shift = column % line_columns / KVS_CODE_WORD * KVS_CODE_BITS;
    return shape->codes_at + line * KVS_CODE_LINE + row % KVS_CODE_STRIP * (size_t)KVS_CODE_WORD +
           column % KVS_CODE_WORD;
}

/* The weights of some pages' rows for up to KVS_QUAD query heads. */
typedef struct kvs_weights {
    float *at; /* [lanes][pages][page_rows] */
    size_t lane_stride;
    int lanes, pages, page_rows;
} kvs_weights;

typedef struct kvs_scan {
    const kvs_code_shape *shape;
    const uint8_t *const *entries; /* [pages], and KVS_SCAN_AHEAD more to prefetch */
    const uint64_t *rows;          /* [pages] a bit for each row that gets a weight above 0 */
    const float *queries;          /* [lanes][shape->dim], scaled */
    const float *references;       /* [KVS_QUAD] the logit that has weight 1 */
    float softcap;
} kvs_scan;

enum { KVS_SCAN_AHEAD = 2 };

#endif
