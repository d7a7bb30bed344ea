#ifndef KVSKIM_TRANSPOSE_H
#define KVSKIM_TRANSPOSE_H

#include "engine.h"

/* Rewrites a state that was saved with flash attention for a context without it, which stores its
 * values transposed. Returns false, changing nothing, unless it is one plain f16 KV cache. */
bool transpose_values(saved_state state);

#endif
