/* Attention for decode steps, over the rows that a policy picks. */
#ifndef KVS_DECODE_H
#define KVS_DECODE_H

#include "attend/call.h"
#include "policy/policy.h"

/* Writes no output unless it succeeds. */
kvs_status kvs_decode(const kvs_call *call, const kvs_policy *policy, kvs_index *index);

/* A sequence with no more queries than this is that many steps. */
static inline int kvs_most_step_queries(const kvs_policy *policy, const kvs_index *index) {
    return policy && policy->recall && index ? (int)policy->settings.drafts + 1 : 1;
}

#endif
