/* A FLASH_ATTN_EXT node in the library's terms.
 *
 * ggml lists dimensions fastest first: Q, K and V are [width, tokens, heads, streams], the mask is
 * [cells, queries, 1, streams], and the result is [width, heads, queries, streams]. */
#ifndef KVSKIM_NODE_H
#define KVSKIM_NODE_H

#include "memory/cache.h"

bool node_inputs_are_known(const ggml_tensor *node);
bool node_has_kernel(const ggml_tensor *node);
/* Refuses, or warns about, a model that the policy does not suit. The node must still have its
 * own inputs, which the scheduler may later replace. */
void node_check_model(const ggml_tensor *node);
/* The cache that the keys are a plain view of, and the stream of it that they start in. An f32
 * cache reaches us as a temporary copy, and has none. */
cache_tensor *node_cache(const ggml_tensor *node, int *first_stream);
/* Each stream is a block. With a cache the view covers all of it. */
kvs_view node_view(const ggml_tensor *node, const cache_tensor *cache, int first_stream);
/* What all its queries share. It may point to `slopes`, which has room for each query head. */
kvs_batch node_batch(const ggml_tensor *node, float *slopes);

#endif
