/* A context shift under pack. llama.cpp's node rotates every cell's keys in place, which would take
 * memory for them all again. Here packed pages only note their shift, and ggml rotates the rest. */
#ifndef KVSKIM_SHIFT_H
#define KVSKIM_SHIFT_H

#include "memory/cache.h"

/* False, with nothing done, unless the node is a shift that packed pages can follow. */
bool shift_packed(cache_tensor *cache, const ggml_tensor *node);

#endif
