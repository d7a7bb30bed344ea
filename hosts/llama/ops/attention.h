/* Runs an attention node as calls of the library: one, unless its mode takes a run at a time. */
#ifndef KVSKIM_ATTENTION_H
#define KVSKIM_ATTENTION_H

#include "ggml/team.h"
#include "kvskim.h"
#include "ops/cell_lists.h"

typedef struct attention {
    kvs_context *context;
    uint64_t graph;       /* no other backend's has this number */
    bool new_graph;       /* none of its attention has run yet */
    uint8_t *no_logits;   /* [graph_queries] 1 where the host takes none */
    size_t graph_queries; /* 0 if it does not tell */
    cell_masks masks;
} attention;

node_outcome attention_run(attention *state, const ggml_tensor *node);
void attention_free(attention *state);

#endif
