/* The file is a hash of its key and the state, and then the state. */
#include "state_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "files.h"
#include "fingerprint.h"
#include "progress.h"

void make_cache_folder(const char *folder) {
    const bool is_new = access(folder, F_OK) != 0;
    make_folder(folder);
    if (access(folder, W_OK)) fail("cannot write in %s: %s", folder, strerror(errno));
    char *tag = format_text("%s/" CACHE_TAG_FILE, folder);
    if (is_new) replace_file(tag, CACHE_TAG, strlen(CACHE_TAG));
    free(tag);
}

static char *path_of(const char *folder, uint64_t key) {
    return format_text("%s/%016" PRIx64 ".state", folder, key);
}

static int open_own(const char *folder, uint64_t key, size_t *bytes) {
    char *path = path_of(folder, key);
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    free(path);
    struct stat status;
    const bool is_own = file >= 0 && fstat(file, &status) == 0 && status.st_uid == geteuid();
    *bytes = is_own && S_ISREG(status.st_mode) ? status.st_size : 0;
    return file;
}

size_t state_file_bytes(const char *folder, uint64_t key) {
    size_t bytes;
    const int file = open_own(folder, key, &bytes);
    if (file >= 0) close(file);
    return bytes;
}

saved_state state_file_load(const char *folder, uint64_t key) {
    size_t bytes;
    FILE *file = fdopen(open_own(folder, key, &bytes), "rb");
    if (!file) return (saved_state){0};
    uint64_t hash = 0;
    saved_state state = {allocate(bytes, 1), 0};
    if (bytes && fread(&hash, sizeof hash, 1, file) == 1)
        state.size = fread(state.bytes, 1, bytes, file);
    fclose(file);
    if (state.size && hash_bytes(key, state.bytes, state.size) == hash) return state;
    free(state.bytes);
    return (saved_state){0};
}

/* mkstemp's file is private, and another run never sees it half written. */
bool state_file_save(const char *folder, uint64_t key, saved_state state) {
    char *path = path_of(folder, key), *part = format_text("%s.XXXXXX", path);
    const uint64_t hash = hash_bytes(key, state.bytes, state.size);
    const int descriptor = mkostemp(part, O_CLOEXEC);
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "wb");
    const bool written = file && fwrite(&hash, sizeof hash, 1, file) == 1 &&
                         fwrite(state.bytes, 1, state.size, file) == state.size;
    const bool saved = file && fclose(file) == 0 && written && rename(part, path) == 0;
    if (!saved) {
        progress_end();
        fprintf(stderr, "kvskim: cannot write %s: %s; going on without saving contexts\n", path,
                strerror(errno));
        if (descriptor >= 0) unlink(part);
    }
    free(path);
    free(part);
    return saved;
}
