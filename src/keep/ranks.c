/* From scores to kept rows. A protected row is kept by its index, whatever any score is. */
#include <math.h>
#include <string.h>

#include "keep/keep.h"
#include "kernels/half.h"

/* AdaKV's floor: each head keeps this share of the budget before the heads compete. */
static const double own_share = 0.2;

uint32_t kvs_rank_of(float score) {
    const uint32_t bits = kvs_float_bits(score + 0.0F), sign = UINT32_C(1) << 31;
    return isnan(score) ? 1 : bits & sign ? ~bits : bits | sign;
}

void kvs_rank_head(const kvs_keeping *job, int head) {
    const float *scores = job->scores + head * job->stride;
    uint32_t *ranks = job->ranks + head * job->stride;
    const int start = kvs_candidates_start(job, head), end = kvs_candidates_end(job, head);
    const int length = job->lengths[head];
    for (int row = 0; row < start; row++) ranks[row] = KVS_KEPT;
    for (int row = start; row < end; row++) ranks[row] = kvs_rank_of(scores[row]);
    for (int row = end; row < length; row++) ranks[row] = KVS_KEPT;
    memset(ranks + length, 0, (job->stride - length) * sizeof *ranks);
}

void kvs_keep_highest(uint32_t *ranks, size_t count, size_t wanted) {
    enum { DIGIT_BITS = 8, BINS = 1 << DIGIT_BITS };
    /* Finds the last rank that is taken, a digit at a time. `wanted` ends as its ties to take. */
    uint32_t cutoff = 0, known = 0;
    for (int shift = 32 - DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        size_t counts[BINS] = {0};
        for (size_t i = 0; i < count; i++) {
            if ((ranks[i] & known) == cutoff) counts[(ranks[i] >> shift) % BINS]++;
        }
        uint32_t bin = BINS - 1;
        for (; bin > 0 && counts[bin] < wanted; bin--) wanted -= counts[bin];
        cutoff |= bin << shift;
        known |= (uint32_t)(BINS - 1) << shift;
    }
    for (size_t i = count; i-- > 0;) {
        const bool wins_tie = ranks[i] == cutoff && cutoff && wanted;
        wanted -= wins_tie;
        if (ranks[i] > cutoff || wins_tie) ranks[i] = KVS_KEPT;
    }
}

typedef struct cut_job {
    const kvs_keeping *keeping;
    size_t each;
} cut_job;

static void cut_head(void *argument, int head, int worker) {
    (void)worker;
    const cut_job *job = argument;
    const kvs_keeping *keeping = job->keeping;
    kvs_rank_head(keeping, head);
    kvs_keep_highest(keeping->ranks + head * keeping->stride, keeping->lengths[head], job->each);
}

void kvs_cut(const kvs_keeping *job, int budget) {
    const int heads = job->rows->heads;
    const bool adaptive = job->settings->adaptive;
    cut_job each = {job, adaptive ? kvs_max((int)(own_share * budget), 1) : budget};
    kvs_run_tasks(job->context, heads, cut_head, &each);
    if (adaptive) kvs_keep_highest(job->ranks, heads * job->stride, (size_t)heads * budget);
}
