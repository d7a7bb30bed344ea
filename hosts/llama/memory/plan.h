/* Reads a graph's mask once, for all its layers: splits the queries into runs, and gives each run
 * that is plainly causal a table of its sequence's pages. */
#ifndef KVSKIM_PLAN_H
#define KVSKIM_PLAN_H

#include "memory/cache.h"

/* One attention node's queries. */
typedef struct masked_queries {
    uint64_t graph;
    const ggml_tensor *mask, *given_mask; /* over the cells, and the host's own; or NULL */
    int cells, queries;                   /* in each stream */
    int first_stream, streams;
    const uint8_t *no_logits; /* 1 for each query whose logits the host does not take, or NULL */
} masked_queries;

bool is_prompt(const uint8_t *no_logits, int first, int queries);
/* The plan whose runs are these queries', or NULL if their graph has not written to these keys. */
graph_plan *plan_for(const cache_tensor *keys, const masked_queries *node);

#endif
