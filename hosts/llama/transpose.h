/* Without flash attention llama.cpp stores V transposed, and a context refuses saved state in the
 * other layout. The preloaded library exports this for Python, and the kvskim program builds it
 * too.
 */
#ifndef KVSKIM_TRANSPOSE_H
#define KVSKIM_TRANSPOSE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { SEQUENCE_HEADER_BYTES = 8 };

/* Rewrites in place the KV caches that a state starts with, after its header. It stops at what it
 * does not know, such as recurrent state, and returns whether it found any cache. */
bool kvskim_lay_out_values(uint8_t *caches, size_t bytes, bool transposed);

#endif
