/* One KV head's packed page, an entry: KVS_PAGE keys and values in a few bits a number.
 *
 * Channel i of a key is low[i] + code * step[i]. Values are Hadamard-rotated, which evens out their
 * channels, and channel i is then mean[i] + (code - middle code) * scale[row].
 *
 * A step reads all of an entry's front:
 *
 *     lows, steps   f16 for each channel
 *     keys' codes   or, in place of these three, the exact keys
 *     mean          bf16 for each channel
 *     scales        bf16 for each row
 *
 * The values' codes lie apart, as a matrix for each run of KVS_RUN rows, and a step reads only
 * some. An MLA entry has keys alone. */
#ifndef KVS_PACKED_H
#define KVS_PACKED_H

#include "base/numbers.h"
#include "kernels/codes.h"
#include "kvskim.h"

enum {
    KVS_LEAST_KEY_BITS = 4,
    KVS_MOST_KEY_BITS = 8,
    KVS_EXACT_KEYS, /* in place of a number of bits */
    KVS_LEAST_VALUE_BITS = 2,
    KVS_MOST_VALUE_BITS = 6,
    KVS_MOST_PACKED_WIDTH = 1024,
    KVS_RUN = 16,
    KVS_RUNS = KVS_PAGE / KVS_RUN
};

typedef struct kvs_packed_shape {
    kvs_matrix keys;                                   /* [channels][rows] */
    kvs_matrix values;                                 /* [rows of a run][channels] */
    size_t mean_at, scales_at, front_bytes, run_bytes; /* no scales is a scales_at of 0 */
} kvs_packed_shape;

typedef struct kvs_entry {
    const kvs_packed_shape *shape;
    uint8_t *front, *values;
} kvs_entry;

/* Four query heads on one entry, from QK to PV. Each stage ends in a reduction that the next one
 * needs, so the stages of different entries take turns, and none waits. */
typedef struct kvs_page_lanes {
    _Alignas(KVS_CACHE_LINE) float scores[4][KVS_PAGE]; /* logits, and then weights */
    float peaks[4], inverses[4]; /* of what is next rounded to bytes: queries, and then weights */
    float offsets[4];            /* the logits of the keys' middle */
    float masses[4];
    kvs_entry entry;
    const float *queries;           /* [lanes][padded dim] */
    int lanes;                      /* that are in use */
    unsigned runs;                  /* a bit for each run whose values are read */
    const uint8_t *next, *end;      /* what is left to prefetch of a later front */
    const uint8_t *ahead[KVS_RUNS]; /* a run to prefetch while reading each of those */
} kvs_page_lanes;

/* Weights may reach exp of this, so that their reference seldom has to be raised. */
#define KVS_HEADROOM 24.0F

#endif
