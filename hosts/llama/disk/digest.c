#include "disk/digest.h"

#include <dlfcn.h>
#include <pthread.h>

#include "util/controls.h"
#include "util/util.h"

static digest (*xxh3)(const void *bytes, size_t count);

/* At run time, so that building kvskim needs no header of it. */
static void load_xxhash(void) {
    void *library = dlopen(DISK_HASH_LIBRARY, RTLD_NOW);
    xxh3 = library ? (__typeof__(xxh3))dlsym(library, "XXH3_128bits") : NULL;
    if (!xxh3) refuse(DISK_NEEDS_HASH_LIBRARY);
}

digest digest_of(digest before, const void *bytes, size_t count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_xxhash);
    const digest both[] = {before, xxh3(bytes, count)};
    return xxh3(both, sizeof both);
}
