/* The memory behind ggml's CPU buffers. llama.cpp puts a cache in one whenever it is not on a GPU,
 * and as its owner we hear of each write, and can give pages back. */
#ifndef KVSKIM_BUFFER_H
#define KVSKIM_BUFFER_H

#include "ggml/host.h"

/* From now on the host's buffers in RAM are ours. */
void buffer_take_over(ggml_device *device);

#endif
