/* Hashes, which name the folder's files and check their contents. They are xxHash's XXH3. */
#ifndef KVSKIM_DIGEST_H
#define KVSKIM_DIGEST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct digest {
    uint64_t low, high;
} digest;

/* Of these bytes, after those that `before` stands for. */
digest digest_of(digest before, const void *bytes, size_t count);

static inline bool is_same_digest(digest a, digest b) { return a.low == b.low && a.high == b.high; }

#endif
