#include "files.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool is_replaceable(const char *path) {
    struct stat status;
    return lstat(path, &status) != 0 || S_ISREG(status.st_mode);
}

static bool write_file(const char *path, const void *data, size_t bytes) {
    FILE *file = fopen(path, "wbe");
    if (!file) return false;
    const bool written = fwrite(data, 1, bytes, file) == bytes;
    return fclose(file) == 0 && written;
}

bool replace_file(const char *path, const void *data, size_t bytes) {
    if (!is_replaceable(path)) return write_file(path, data, bytes);
    char *temporary = format_text("%s.%d.part", path, getpid());
    const bool replaced = write_file(temporary, data, bytes) && rename(temporary, path) == 0;
    const int cause = errno;
    if (!replaced) unlink(temporary);
    free(temporary);
    errno = cause;
    return replaced;
}

void make_folder(const char *folder) {
    char *path = format_text("%s/", folder);
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (mkdir(path, S_IRWXU) && errno != EEXIST)
            fail("cannot make the folder %s: %s", path, strerror(errno));
        *slash = '/';
    }
    if (access(path, F_OK)) fail("cannot use the folder %s: %s", folder, strerror(errno));
    free(path);
}
