/* A context's backend, and its CPU backend as we wrap it. Whichever of the two the scheduler gives
 * a node to, it runs in ggml's CPU backend, with our part in place of ggml's: see ggml/team.h. */
#ifndef KVSKIM_BACKEND_H
#define KVSKIM_BACKEND_H

#include "ggml/host.h"

ggml_backend *backend_create(ggml_device *device, const char *parameters);
/* In place of the CPU device's call. */
ggml_backend *backend_create_cpu(ggml_device *device, const char *parameters);
void backend_set_threads(ggml_backend *backend, int threads);

#endif
