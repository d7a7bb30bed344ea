/* The weights' products in prefill. They know nothing of caches or policies. */
#ifndef KVSKIM_PLUGIN_WEIGHTS_H
#define KVSKIM_PLUGIN_WEIGHTS_H

#include "kvskim_weights.h"
#include "team.h"

typedef enum proof { UNTRIED, AGREES, DIFFERS } proof;

typedef struct weights {
    kvs_context *context; /* NULL if all products are the host's */
    ggml_backend *backend;
    proof proofs[KVS_WEIGHTS_IQ4_XS + 1][2]; /* by type, plain and interleaved */
} weights;

weights weights_open(kvs_context *context, ggml_backend *backend);
/* A fixed rule, by type, layout and size. */
bool weights_wants(const weights *self, const ggml_tensor *node);
/* False if the host has to work it out after all. */
bool weights_multiply(weights *self, const ggml_tensor *node);

#endif
