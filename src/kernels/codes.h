/* Codes of a few bits, laid out for byte dot products, and skim's index of them. */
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

/* Codes that are summed along `depth`.
 *
 * They are split into planes of 4, 2 or 1 bits, which follow one another, highest bits first. A
 * word is four depths of one output, a byte each, and a cache line has a word for each output of a
 * strip. A plane goes through the depths of each strip in turn, and in a plane of b bits 8 / b such
 * lines share one, from the low bits of its bytes up. */
typedef struct kvs_matrix {
    int bits, depth, outputs;
} kvs_matrix;

/* Of the next plane, when this many bits are left. */
static inline int kvs_plane_bits(int left) { return left >= 4 ? 4 : left >= 2 ? 2 : left; }
static inline float kvs_middle_code(int bits) { return (float)((1 << bits) - 1) / 2; }
static inline uint32_t kvs_each_byte(int bits) { return ((1U << bits) - 1) * 0x01010101U; }

static inline size_t kvs_plane_bytes(const kvs_matrix *codes, int bits) {
    return (size_t)codes->depth * codes->outputs * bits / 8;
}

/* Where a word lies in the plane that starts with `left` bits to go, from bit *shift of its bytes.
 */
static inline size_t kvs_word_place(const kvs_matrix *codes, int left, size_t depth, size_t output,
                                    int *shift) {
    const size_t place =
        (output / KVS_CODE_STRIP * codes->depth + depth) / KVS_CODE_WORD * kvs_plane_bits(left);
    *shift = (int)(place % 8);
    return kvs_plane_bytes(codes, codes->bits - left) + place / 8 * KVS_CODE_LINE +
           output % KVS_CODE_STRIP * KVS_CODE_WORD;
}

/* The word that holds this depth, with a whole code in each byte. */
static inline uint32_t kvs_word_at(const kvs_matrix *codes, const uint8_t *planes, int depth,
                                   int output) {
    uint32_t word = 0;
    for (int left = codes->bits, bits, shift; left; left -= bits) {
        const size_t place = kvs_word_place(codes, left, depth, output, &shift);
        bits = kvs_plane_bits(left);
        word = word << bits | (*(const uint32_t *)(planes + place) >> shift & kvs_each_byte(bits));
    }
    return word;
}

static inline float kvs_code_at(const kvs_matrix *codes, const uint8_t *planes, int depth,
                                int output) {
    return (uint8_t)(kvs_word_at(codes, planes, depth, output) >> depth % KVS_CODE_WORD * 8);
}

/* Adds a strip's words to planes that started as zeros. */
static inline void kvs_place_words(const kvs_matrix *codes, const uint32_t words[KVS_CODE_STRIP],
                                   int depth, int output, uint8_t *planes) {
    for (int left = codes->bits, shift; left;) {
        uint32_t *line = (uint32_t *)(planes + kvs_word_place(codes, left, depth, output, &shift));
        const uint32_t mask = kvs_each_byte(kvs_plane_bits(left));
        left -= kvs_plane_bits(left);
#pragma omp simd
        for (int i = 0; i < KVS_CODE_STRIP; i++) line[i] |= (words[i] >> left & mask) << shift;
    }
}

/* Coded keys start with each channel's lowest number and its step, in f16. */
static inline size_t kvs_grid_bytes(const kvs_matrix *keys) {
    return 2 * sizeof(uint16_t) * keys->depth;
}

/* One KV head's entry in the index is its page's keys in KVS_CODE_BITS, and then the mean value in
 * f16, or if certified a kvs_code_errors. */
typedef struct kvs_code_shape {
    bool certified;
    int rows; /* padded to KVS_CODE_STRIP */
    int dim;  /* padded to KVS_CHUNK */
    size_t codes_at, rest_at, bytes;
} kvs_code_shape;

static inline kvs_matrix kvs_keys_of(const kvs_code_shape *shape) {
    return (kvs_matrix){KVS_CODE_BITS, shape->dim, shape->rows};
}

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
    const float *queries;          /* [lanes, padded to KVS_QUAD][shape->dim], scaled */
    const float *references;       /* [KVS_QUAD] the logit that has weight 1 */
    float softcap;
} kvs_scan;

enum { KVS_SCAN_AHEAD = 2 };

#endif
