/* The weights' products in prefill. They know nothing of caches or policies. */
#ifndef KVSKIM_PLUGIN_WEIGHTS_H
#define KVSKIM_PLUGIN_WEIGHTS_H

#include "ggml/team.h"
#include "kvskim_weights.h"

typedef enum proof { UNTRIED, AGREES, DIFFERS } proof;

typedef struct weights {
    kvs_context *context;                    /* NULL if all products are the host's */
    proof proofs[KVS_WEIGHTS_IQ4_XS + 1][2]; /* by type, plain and interleaved */
} weights;

weights weights_open(kvs_context *context);
/* A fixed rule, by type, layout and size. */
bool weights_wants(const weights *self, const ggml_tensor *node);
node_outcome weights_run(weights *self, const ggml_tensor *node);

#endif
