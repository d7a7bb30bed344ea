/* Tells ggml builds apart. Its backend interface changes without a change of version number, and a
 * plug-in built for another one would load and then misbehave. */
#ifndef KVSKIM_IDENTITY_H
#define KVSKIM_IDENTITY_H

#include <stdio.h>

#include "ggml.h"

enum { IDENTITY_BYTES = 128 };

static inline void identify_release(char text[IDENTITY_BYTES]) {
    snprintf(text, IDENTITY_BYTES, "ggml %s (commit %s)", ggml_version(), ggml_commit());
}

/* Builds without a commit can share a version. Another release may have fewer operations than our
 * header counts, so ask this only once the release matches. */
static inline uint32_t identify_layout(void) {
    uint32_t hash = (uint32_t)ggml_tensor_overhead();
    for (int op = 0; op < GGML_OP_COUNT; op++) {
        const char *name = ggml_op_name((enum ggml_op)op);
        for (const char *letter = name; *letter; letter++) hash = hash * 31 + (uint8_t)*letter;
        if (op == GGML_OP_UNARY) break; /* only generic operations follow */
    }
    return hash;
}

#endif
