/* Partial results of an online softmax, and their merge by log-sum-exp.
 *
 * One query head's partial is floats: its highest logit; the sum of exp(logit - highest) over the
 * rows that were read; the same, as estimated, for rows that were not; and the values summed with
 * both kinds of weights. Keeping the first two apart loses nothing at huge logits. */
#ifndef KVS_MERGE_H
#define KVS_MERGE_H

#include <math.h>

#include "attend/call.h"

enum { KVS_PARTIAL_MAX, KVS_PARTIAL_SUM, KVS_PARTIAL_UNREAD, KVS_PARTIAL_VALUES };

static inline size_t kvs_partial_floats(const kvs_call *call) {
    return KVS_PARTIAL_VALUES + (size_t)call->view.value_width;
}

/* An empty partial's values are never read. */
static inline void kvs_partial_clear(float *partial) {
    partial[KVS_PARTIAL_MAX] = -INFINITY;
    partial[KVS_PARTIAL_SUM] = partial[KVS_PARTIAL_UNREAD] = 0;
}

void kvs_partial_add(const kvs_call *call, float *partial, const float *other);
/* The log of the softmax's denominator over the rows that were read, with the head's sink. */
float kvs_partial_lse(const kvs_call *call, const float *partial, int head);
/* Writes the call's outputs for one lane of the queries' [count][heads][group]. */
void kvs_partial_finish(const kvs_call *call, const float *partial, const kvs_queries *queries,
                        int lane);

#endif
