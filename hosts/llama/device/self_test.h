/* Before the plug-in takes over: one small layer, in the host's CPU backend and in ours. It stores
 * rows in a cache and attends them with every parameter set. */
#ifndef KVSKIM_SELF_TEST_H
#define KVSKIM_SELF_TEST_H

#include "ggml/host.h"

/* Refuses the host unless the device computes what its CPU backend does. */
void self_test(ggml_device *device);

#endif
