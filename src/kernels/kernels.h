/* The arithmetic that each CPU tier provides.
 *
 * Scores are laid out [row][lane], where a lane is one query head of one query. A few lanes go
 * four at a time through `qk` and `pv`, which read rows as stored. Many lanes go through
 * `dequantise` and `gemm`, which convert a tile once and treat it as a matrix. Kernels assert
 * their preconditions; a caller's arguments have been checked long before. */
#ifndef KVS_KERNELS_H
#define KVS_KERNELS_H

#include <assert.h>

#include "base/numbers.h"
#include "kernels/byte_tile.h"
#include "kernels/half.h"
#include "kernels/packed.h"
#include "kernels/weights.h"
#include "kvskim.h"

#define KVS_INLINE static inline __attribute__((always_inline))

enum {
    KVS_QUAD = 4,   /* lanes in a call of `qk` or `pv` */
    KVS_CHUNK = 32, /* numbers that share a q8_0 or q4_0 scale; f32 scratch rows are padded to it */
    KVS_STRIP = 8,  /* rows in a call of `gemm`; tiles are padded to it */
    KVS_PANEL_VECTORS = 3, /* most vectors of lanes in a call of `gemm` */
    KVS_TYPES = KVS_F8_E4M3 + 1
};

/* Row i is at[i] + offset. Both arrays are padded to a multiple of KVS_STRIP with readable rows. */
typedef struct kvs_rows {
    const uint8_t *const *at;
    size_t offset;
    int count, dim;
    kvs_type type;
    /* A kernel prefetches as many bytes as it reads: from `stream` on in address order, which is
     * the fastest way to pull memory, or if that is NULL, the rows ahead[i] + ahead_offset. */
    const uint8_t *stream;
    const uint8_t *const *ahead;
    size_t ahead_offset;
} kvs_rows;

/* A GEMM prefetches from `at` on, `step` bytes for each number of its depth. A core would drop most
 * of a burst between two calls. */
typedef struct kvs_fetch {
    const uint8_t *at;
    size_t step;
} kvs_fetch;

typedef enum kvs_statistic {
    KVS_MOMENTS, /* each channel's mean, then its variance */
    KVS_BOUNDS   /* each channel's maximum, then its minimum */
} kvs_statistic;

/* The kernels that read rows of one type. */
typedef struct kvs_row_kernels {
    /* Rewrites one query in the form that `qk` wants. NULL if that is f32. */
    void (*prepare_query)(int dim, float *query);
    /* scores[row][4] = rows . queries[lane][padded dim], for padded rows too; spare lanes get 0.
     * The queries' padding is zero. */
    void (*qk)(const kvs_rows *rows, const float *queries, int lanes, float *scores);
    /* sums[lane][padded dim] = sums * rescale[lane] + weights[row][4] . rows, where padded rows
     * have weight 0. */
    void (*pv)(const kvs_rows *rows, const float *weights, const float *rescale, int lanes,
               float *sums);
    /* out[row][padded dim] = rows in f32, for padded rows too. */
    void (*dequantise)(const kvs_rows *rows, float *out);
    /* Writes 2 * dim f16 numbers; returns false if one is not finite. */
    bool (*summarize)(const kvs_rows *rows, kvs_statistic kind, uint16_t *summary);
} kvs_row_kernels;

/* Quantised rows as a GEMM's operands. A pair is two shorts in the place of a float. */
typedef struct kvs_pair_kernels {
    int panel_vectors; /* the most that leave the registers room for a product */
    /* Writes the codes as pairs[row][dim / 2], or by rows as pairs[row / 2][dim], and their scales.
     */
    void (*widen)(const kvs_rows *rows, bool by_rows, float *out);
    /* Rounds numbers[rows][lanes] * scales[rows] to pairs[rows / 2][lanes], and writes each lane's
     * step after them. scales may be NULL, and pairs may be numbers. */
    void (*pair_lanes)(const float *numbers, const float *scales, int rows, int lanes,
                       float *pairs);
    /* scores[KVS_STRIP][lanes], for the keys from `row` on. */
    void (*qk)(float *keys, int row, int dim, const float *queries, int lanes, float *scores,
               kvs_fetch *ahead);
    /* As `gemm`, for KVS_STRIP columns of one chunk, whose scales are in the weights. */
    void (*pv)(const float *values, int dim, const float *weights, int rows, int lanes,
               const float *rescale, float *sums, kvs_fetch *ahead);
} kvs_pair_kernels;

/* [dim / KVS_CHUNK][KVS_PAGE] */
static inline float *kvs_scales_of_pairs(float *widened, int dim) {
    return widened + (size_t)KVS_PAGE / 2 * dim;
}

typedef struct kvs_kernels {
    const char *name;
    bool (*runs_here)(void);
    int vector; /* floats in a vector */

    const kvs_row_kernels *of_type;    /* [KVS_TYPES] */
    const kvs_pair_kernels *pairs;     /* NULL where shorts multiply no faster than floats */
    const kvs_weight_kernels *weights; /* [KVS_WEIGHT_TYPES], or NULL */
    /* c[i][lanes] = c * rescale[lanes] + sum over k of a[i * a_row + k * a_step] * b[k][lanes],
     * for i below KVS_STRIP. A NULL rescale overwrites c. lanes is a multiple of `vector`.
     * `ahead` may be NULL. */
    void (*gemm)(const float *a, size_t a_row, size_t a_step, const float *b, int depth, int lanes,
                 const float *rescale, float *c, kvs_fetch *ahead);
    /* One step of an online softmax over scores[rows][lanes]: raises max, turns scores into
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
    void (*to_f16)(const float *numbers, int count, uint16_t *halves);
    /* Returns a bit for each of up to 64 mask entries that is above -INFINITY, and sets *biased
     * if one of those is not zero. */
    uint64_t (*scan_mask)(const uint8_t *entries, kvs_type type, int count, bool *biased);

    /* Writes a page's entry of key codes. False if a number is not finite or does not fit an f16.
     */
    bool (*encode_codes)(const kvs_code_shape *shape, const kvs_rows *keys, const kvs_rows *values,
                         uint8_t *entry);
    /* Weighs each row by exp(estimated logit - reference), or up to 6.2% more, and writes each
     * lane's sum to mass[KVS_QUAD]. From certified codes the weights take an upper bound on the
     * logit in place of its estimate, and the mass does not. */
    void (*scan_codes)(const kvs_scan *scan, const kvs_weights *weights, float *mass);
    /* Sets each row's share to its weights times factors[lane], or adds that to it. */
    void (*mix)(const kvs_weights *weights, const float *factors, bool adds, float *shares);
    /* Clears the bit in rows[page] of each weight that is not below the limit, and sums the rest.
     */
    float (*unmark_heavy)(const float *weights, int pages, int page_rows, float limit,
                          uint64_t *rows);
    /* sums[page][KVS_QUAD] = the weights that have a bit in rows[page]; spare lanes get 0. */
    void (*sum_marked)(const kvs_weights *weights, const uint64_t *rows, float *sums);

    /* Adds a page's codes to an entry that has its grid, and zeros after that. */
    void (*encode_keys)(const kvs_matrix *matrix, const kvs_rows *keys, uint8_t *entry);
    /* The stages of attention on an entry. They may read and write the spare lanes, up to KVS_QUAD.
     * The first two set scores = queries . coded keys.
     */
    void (*fold_packed)(kvs_page_lanes *page);
    void (*qk_packed)(kvs_page_lanes *page);
    /* Turns scores into exp(score - max[lane]) times their rows' scales. It sums the former to the
     * masses, and marks the runs in which they pass some lane's limit. If a score is over
     * KVS_HEADROOM above its max, it does nothing and returns false. */
    bool (*weigh_packed)(kvs_page_lanes *page, const float *max, const float *limits);
    /* Adds PV to sums[lane][outputs], which stay rotated. A run that is not marked counts as the
     * mean. */
    void (*pv_packed)(kvs_page_lanes *page, float *sums);
    /* For an MLA entry with coded keys, these two stand in for that. The first makes its rows the
     * first page of a tile's values, in at most KVS_MOST_VALUE_BITS. */
    void (*transpose_latent)(kvs_entry entry, const kvs_byte_tile *tile);
    void (*pv_latent)(const kvs_page_lanes *page, const kvs_byte_tile *tile, float *sums);
    /* out[depth][outputs] = lows[depth] + steps[depth] * codes + means[output] */
    void (*unpack)(const kvs_matrix *codes, const uint8_t *planes, const float *lows,
                   const float *steps, const float *means, float *out);

    /* From keys[KVS_TILE_PAGES][key_dim][KVS_PAGE], which it overwrites, and
     * values[KVS_TILE_ROWS][value_dim]. */
    void (*round_tile)(float *keys, const float *values, const float *balance,
                       const kvs_byte_tile *tile);
    /* Sets the lanes' codes, starts and units from their queries. */
    void (*round_lanes)(const kvs_byte_lanes *lanes, const float *balance, int key_dim);
    /* QK, online softmax and PV, while it prefetches the tile at `ahead`. PV skips four rows if
     * they are light for a whole quad: their weight then goes to the mean value. Returns how many
     * weights it skipped. */
    int (*attend_byte_tile)(const kvs_byte_tile *tile, const kvs_byte_lanes *lanes,
                            const uint8_t *ahead);
} kvs_kernels;

extern const kvs_kernels kvs_kernels_ref, kvs_kernels_avx2, kvs_kernels_avx512, kvs_kernels_neon,
    kvs_kernels_dotprod;
/* Slowest first, ending in NULL: the one list that dispatch, checks and benchmarks walk. */
extern const kvs_kernels *const kvs_tiers[];

bool kvs_any_cpu(void);
bool kvs_cpu_has_avx2(void);
bool kvs_cpu_has_avx512(void);

static inline size_t kvs_padded(int dim) { return (size_t)kvs_round_up(dim, KVS_CHUNK); }

/* Into the L2 cache: rows are often a power of two apart, and would crowd one L1 set.
 * A function that only prefetches must be KVS_INLINE, or GCC drops the call as having no effect. */
KVS_INLINE void kvs_prefetch(const void *at) { __builtin_prefetch(at, 0, 1); }

KVS_INLINE void kvs_prefetch_bytes(const uint8_t *at, size_t bytes) {
    for (size_t line = 0; line < bytes; line += KVS_CACHE_LINE) kvs_prefetch(at + line);
}

static inline size_t kvs_chunk_bytes(kvs_type type) {
    static const uint8_t bytes[KVS_TYPES] = {
        [KVS_F32] = 4 * KVS_CHUNK,  [KVS_F16] = 2 * KVS_CHUNK,      [KVS_BF16] = 2 * KVS_CHUNK,
        [KVS_Q8_0] = 2 + KVS_CHUNK, [KVS_Q4_0] = 2 + KVS_CHUNK / 2, [KVS_F8_E4M3] = KVS_CHUNK};
    return bytes[type];
}

static inline bool kvs_is_quantised(kvs_type type) { return type == KVS_Q8_0 || type == KVS_Q4_0; }

static inline size_t kvs_row_bytes(kvs_type type, int dim) {
    return kvs_chunk_bytes(type) * (size_t)dim / KVS_CHUNK;
}

/* Of a type that is not quantised. */
static inline float kvs_number_at(const uint8_t *numbers, kvs_type type, size_t i) {
    float number;
    if (type == KVS_F16) return kvs_from_half(kvs_load_u16(numbers + 2 * i));
    if (type == KVS_BF16) return kvs_from_bfloat(kvs_load_u16(numbers + 2 * i));
    if (type == KVS_F8_E4M3)
        return kvs_from_half(KVS_F8_TO_HALVES((uint16_t)(int8_t)numbers[i])) * KVS_F8_FACTOR;
    memcpy(&number, numbers + i * sizeof number, sizeof number);
    return number;
}

static inline bool kvs_rows_fit(const kvs_rows *rows, kvs_type type, int most) {
    return rows->type == type && rows->count > 0 && rows->count <= most && rows->dim > 0 &&
           (!kvs_is_quantised(type) || rows->dim % KVS_CHUNK == 0);
}

#endif
