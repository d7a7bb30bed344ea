/* What one layer's exact attention tells a scorer: the query window, the queries' moments, and each
 * token's mass. */
#ifndef KVSKIM_OBSERVED_H
#define KVSKIM_OBSERVED_H

#include "util/controls.h"

typedef struct observation observation; /* one block from malloc */

/* Dense steps before rows are chosen without a prompt: they give the scorer some queries, and keep
 * a sliding window from being chosen from anew at each token. */
enum { SETTLING_TOKENS = 8 };

/* Up to this length a store would only be a second copy of every row. With an archive it is the one
 * copy in memory, and a sequence without it would keep every slot from being paged out. */
static inline int64_t tokens_without_store(const kvs_policy_info *policy) {
    return policy->archive ? -1 : policy->whole_tokens;
}

/* Whether the policy scores by queries that end at this token. */
bool observation_is_wanted(const kvs_policy_info *policy, int end);
/* Takes one sequence's batch once it is attended. Makes or moves *observed, as realloc does. */
kvs_status observe(kvs_context *context, const kvs_view *view, const kvs_batch *batch,
                   const float *lse, observation **observed);
/* In these three it may be NULL. */
size_t observation_bytes(const observation *self);
void observation_truncate(observation *self, int tokens);
bool observation_suffices(const observation *self, const kvs_policy_info *policy, int tokens);
/* What kvs_store_evict ranks a layer by. It points into itself, and the caller frees `memory`. */
typedef struct observed_ranking {
    kvs_ranking ranking;
    kvs_batch window;
    int32_t queries;
    float *memory;
} observed_ranking;

void observation_rank(const observation *self, const kvs_policy_info *policy, observed_ranking *to);

#endif
