/* The answers to supports_op, which change nothing in a cache. What the scheduler gives the CPU
 * reaches us anyway, so in a context the device claims only attention that it takes from a GPU. */
#ifndef KVSKIM_CLAIMS_H
#define KVSKIM_CLAIMS_H

#include "ggml/host.h"

/* What this thread has seen of the context that it is making, or made last. */
extern _Thread_local struct context_setup {
    uint64_t backend;
    /* llama.cpp turns flash attention and its variants off unless a trial graph has them on the
     * layer's own device. So we claim none until the trials are over. */
    bool probing;
    bool has_cache, has_attention; /* that we hold, and that we were offered */
} setup;

bool claims_alone(ggml_device *device, const ggml_tensor *node); /* all that it can run */
bool claims_beside_cpu(ggml_device *device, const ggml_tensor *node);
bool claims_of_cpu(ggml_device *cpu, const ggml_tensor *node);

#endif
