/* Top-k and top-p with no sort. Every method's choice of rows or pages ends in one of these cuts.
 */
#ifndef KVS_CUT_H
#define KVS_CUT_H

#include "kernels/kernels.h"

/* Sort keys order as their floats do, with NaN lowest, and lie strictly between these two. */
#define KVS_DROPPED UINT32_C(0)
#define KVS_KEPT UINT32_MAX

static inline uint32_t kvs_sort_key(float score) {
    const uint32_t bits = kvs_float_bits(score + 0.0F), sign = UINT32_C(1) << 31;
    return isnan(score) ? 1 : bits & sign ? ~bits : bits | sign;
}

/* Each raises to KVS_KEPT the keys that stay, and leaves the others. Later keys win a tie. */
void kvs_top_k(uint32_t *keys, size_t count, size_t wanted);
/* Drops the lightest keys while their floats, which are not negative, sum to at most allowance. */
void kvs_top_p(uint32_t *keys, size_t count, double allowance);

/* Top-p over weights that lie with many threads. Each adds its own to a histogram, and the sum of
 * those gives a limit below which the weights total at most the allowance. */
enum { KVS_BINS = 128 };

typedef struct kvs_histogram {
    float masses[KVS_BINS];
} kvs_histogram;

typedef struct kvs_bins {
    float allowance;
    size_t weights; /* of all threads */
} kvs_bins;

void kvs_tally(const kvs_kernels *kernels, kvs_bins bins, const float *weights, int pages,
               int page_rows, kvs_histogram *histogram);
/* *above gets about how many weights are not below the limit. */
float kvs_histogram_limit(kvs_bins bins, const kvs_histogram *histogram, double *above);

#endif
