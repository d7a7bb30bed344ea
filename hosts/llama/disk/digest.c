#include "disk/digest.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

static digest xxh3(const void *bytes, size_t count) {
    const XXH128_hash_t hash = XXH3_128bits(bytes, count);
    return (digest){hash.low64, hash.high64};
}

digest digest_of(digest before, const void *bytes, size_t count) {
    const digest both[] = {before, xxh3(bytes, count)};
    return xxh3(both, sizeof both);
}
