/* Without flash attention llama.cpp stores V transposed, and a context refuses saved state in the
 * other layout. The preloaded library exports this for Python. */
#ifndef KVSKIM_TRANSPOSE_H
#define KVSKIM_TRANSPOSE_H

#include <stdbool.h>
#include <stddef.h>

/* Rewrites in place the KV caches in a context's or a sequence's state, or in the file of one.
 * Returns whether it found any. */
bool kvskim_lay_out_values(void *saved, size_t bytes, bool transposed);

#endif
