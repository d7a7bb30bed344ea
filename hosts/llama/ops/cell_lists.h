/* From llama.cpp 1.0.0 on, a unified cache cuts the queries into slices, and gives each slice a
 * list of cells, which are the columns of its mask. This puts such a node in the other form: one
 * stream of queries, with a mask over the cache's own cells. */
#ifndef KVSKIM_CELL_LISTS_H
#define KVSKIM_CELL_LISTS_H

#include "ggml/host.h"

/* A mask over lists of cells, put as one over the cache's own. */
typedef struct cell_mask {
    const ggml_tensor *of;
    uint64_t graph;
    ggml_tensor mask;
    uint16_t *entries;
    size_t capacity;
} cell_mask;

/* A graph's layers share a mask, or take turns at two if some have a sliding window. */
typedef struct cell_masks {
    cell_mask latest[2];
    unsigned made;
} cell_masks;

/* A node with no lists of cells. */
typedef struct resolved_node {
    ggml_tensor node, inputs[VALUES + 1];
} resolved_node;

/* False if the node's lists cannot be put as a mask. */
bool cell_lists_resolve(cell_masks *masks, uint64_t graph, const ggml_tensor *node,
                        resolved_node *resolved);

#endif
