/* The arithmetic that each CPU tier provides.
 *
 * Scores are laid out [row][lane], where a lane is one query head of one query. A few lanes go
 * four at a time through `score` and `blend`, which read rows as stored. Many lanes go through
 * `widen` and `product`, which convert a tile once and treat it as a matrix product. */
#ifndef KVS_KERNELS_H
#define KVS_KERNELS_H

#include <stdbool.h>

#include "kernels/codes.h"
#include "kvskim.h"

#define KVS_INLINE static inline __attribute__((always_inline))

enum {
    KVS_TILE = 64,         /* rows in a tile and in a page: one bit each in a uint64_t */
    KVS_QUAD = 4,          /* lanes in a call of `score` or `blend` */
    KVS_CHUNK = 32,        /* numbers in a quantised block; f32 scratch rows are padded to it */
    KVS_STRIP = 8,         /* rows in a call of `product`; tiles are padded to it */
    KVS_PANEL_VECTORS = 3, /* most vectors of lanes in a call of `product` */
    KVS_CACHE_LINE = 64,
    KVS_TYPES = KVS_Q4_0 + 1
};

/* Row i is at[i] + offset. Both arrays are padded to a multiple of KVS_STRIP with readable rows. */
typedef struct kvs_rows {
    const uint8_t *const *at;
    size_t offset;
    int count, width;
    kvs_type type;
    /* A kernel prefetches as many bytes as it reads: from `stream` on in address order, which is
     * the fastest way to pull memory, or if that is NULL, the rows ahead[i] + ahead_offset. */
    const uint8_t *stream;
    const uint8_t *const *ahead;
    size_t ahead_offset;
} kvs_rows;

typedef enum kvs_summary {
    KVS_SUMMARY_MOMENTS, /* each channel's mean, then its variance */
    KVS_SUMMARY_BOUNDS,  /* each channel's maximum, then its minimum */
    KVS_SUMMARY_CODES,   /* as in codes.h, and not for `summarize` */
    KVS_SUMMARY_CERTIFIED_CODES
} kvs_summary;

typedef struct kvs_kernels {
    const char *name;
    bool (*runs_here)(void);
    int vector; /* floats in a vector */

    /* Rewrites one query in the form that `score` wants for these keys. NULL if that is f32. */
    void (*prepare_query)(kvs_type key_type, int width, float *query);
    /* scores[row][4] = rows . queries[lane][padded width], for padded rows too; spare lanes get
     * 0. The queries' padding is zero. */
    void (*score)(const kvs_rows *rows, const float *queries, int lanes, float *scores);
    /* sums[lane][padded width] = sums * rescale[lane] + weights[row][4] . rows, where padded
     * rows have weight 0. */
    void (*blend)(const kvs_rows *rows, const float *weights, const float *rescale, int lanes,
                  float *sums);
    /* out[row][padded width] = rows in f32, for padded rows too. */
    void (*widen)(const kvs_rows *rows, float *out);
    /* c[i][lanes] = c * rescale[lanes] + sum over k of a[i * a_row + k * a_step] * b[k][lanes],
     * for i below KVS_STRIP. A NULL rescale overwrites c. lanes is a multiple of `vector`. */
    void (*product)(const float *a, size_t a_row, size_t a_step, const float *b, int depth,
                    int lanes, const float *rescale, float *c);
    /* One step of a running softmax over scores[rows][lanes]: raises max, turns scores into
     * exp(score - max), brings sum up to date, and gives the factor for earlier sums in rescale.
     * rows is a multiple of 4; lanes is 4 or a multiple of `vector`. */
    void (*softmax)(float *scores, int rows, int lanes, float *max, float *sum, float *rescale);
    /* scores = cap * tanh(scores / cap); count is a multiple of 16. */
    void (*softcap)(float *scores, size_t count, float cap);
    /* Returns a bit for each of KVS_STRIP rows in which, for some lane, it is not the case that
     * dots[row][lane] + factors[row] * slopes[lane] <= limits[lane]. */
    unsigned (*exceeds)(const float *dots, int lanes, const float *factors, const float *slopes,
                        const float *limits);
    /* Rounds to f16. `numbers` is readable up to a multiple of `vector`. */
    void (*narrow)(const float *numbers, int count, uint16_t *halves);
    /* Returns a bit for each of up to 64 mask entries that is above -INFINITY, and sets *biased
     * if one of those is not zero. */
    uint64_t (*scan_mask)(const uint8_t *entries, kvs_type type, int count, bool *biased);
    /* Writes 2 * width f16 numbers; returns false if one is not finite. */
    bool (*summarize)(const kvs_rows *rows, kvs_summary kind, uint16_t *summary);

    /* Weighs each row by exp(estimated logit - reference), or up to 6.2% more, and writes each
     * lane's sum to mass[KVS_QUAD]. From certified codes the weights take an upper bound on the
     * logit in place of its estimate, and the mass does not. */
    void (*scan_codes)(const kvs_scan *scan, const kvs_weights *weights, float *mass);
    /* Sets each row's share to its weights times factors[lane], or adds that to it. */
    void (*mix)(const kvs_weights *weights, const float *factors, bool adds, float *shares);
    /* count is a multiple of KVS_CODE_STRIP. */
    float (*sum_below)(const float *weights, size_t count, float limit);
    /* Clears the bit in rows[page] of each weight that is not below the limit. */
    void (*unmark_heavy)(const float *weights, int pages, int page_rows, float limit,
                         uint64_t *rows);
    /* sums[page][KVS_QUAD] = the weights that have a bit in rows[page]; spare lanes get 0. */
    void (*sum_marked)(const kvs_weights *weights, const uint64_t *rows, float *sums);
} kvs_kernels;

extern const kvs_kernels kvs_kernels_ref, kvs_kernels_avx2, kvs_kernels_avx512, kvs_kernels_neon,
    kvs_kernels_dotprod;
/* Slowest first, ending in NULL: the one list that dispatch, checks and benchmarks walk. */
extern const kvs_kernels *const kvs_tiers[];

bool kvs_any_cpu(void);
bool kvs_cpu_has_avx2(void);
bool kvs_cpu_has_avx512(void);

static inline int kvs_min(int a, int b) { return a < b ? a : b; }
static inline int kvs_max(int a, int b) { return a > b ? a : b; }
static inline int kvs_divide_up(int n, int step) { return n / step + (n % step != 0); }
static inline int kvs_round_up(int n, int step) { return kvs_divide_up(n, step) * step; }
static inline size_t kvs_padded(int width) { return (size_t)kvs_round_up(width, KVS_CHUNK); }
static inline uint64_t kvs_low_bits(int count) {
    return count >= 64 ? UINT64_MAX : (UINT64_C(1) << count) - 1;
}

/* Into the L2 cache: rows are often a power of two apart, and would crowd one L1 set.
 * A function that only prefetches must be KVS_INLINE, or GCC drops the call as having no effect. */
KVS_INLINE void kvs_prefetch(const void *at) { __builtin_prefetch(at, 0, 1); }

KVS_INLINE void kvs_prefetch_bytes(const uint8_t *at, size_t bytes) {
    for (size_t line = 0; line < bytes; line += KVS_CACHE_LINE) kvs_prefetch(at + line);
}

static inline size_t kvs_chunk_bytes(kvs_type type) {
    switch (type) {
    case KVS_F32: return KVS_CHUNK * sizeof(float);
    case KVS_Q8_0: return sizeof(uint16_t) + KVS_CHUNK;
    case KVS_Q4_0: return sizeof(uint16_t) + KVS_CHUNK / 2;
    default: return KVS_CHUNK * sizeof(uint16_t);
    }
}

static inline bool kvs_is_quantised(kvs_type type) { return type == KVS_Q8_0 || type == KVS_Q4_0; }

static inline size_t kvs_row_bytes(kvs_type type, int width) {
    return kvs_chunk_bytes(type) * (size_t)width / KVS_CHUNK;
}

#endif
