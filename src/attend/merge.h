/* Partial results, and their merge by log-sum-exp.
 *
 * One query head's partial is floats: its highest logit, the sum of exp(logit - highest), and the
 * values summed with those weights. Keeping the first two apart loses nothing at huge logits. */
#ifndef KVS_MERGE_H
#define KVS_MERGE_H

#include "attend/call.h"

enum { KVS_PARTIAL_MAX, KVS_PARTIAL_SUM, KVS_PARTIAL_VALUES };

static inline size_t kvs_partial_floats(const kvs_call *call) {
    return KVS_PARTIAL_VALUES + (size_t)call->view.value_width;
}

void kvs_partial_clear(const kvs_call *call, float *partial);
void kvs_partial_add(const kvs_call *call, float *partial, const float *other);
/* The log of the softmax's denominator, with the head's sink. */
float kvs_partial_lse(const kvs_call *call, const float *partial, int head);
/* Writes one query head of the call's outputs. */
void kvs_partial_finish(const kvs_call *call, const float *partial, int query, int head);

#endif
