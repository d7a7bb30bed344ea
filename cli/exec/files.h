/* Writing reports, and making folders. */
#ifndef KVSKIM_FILES_H
#define KVSKIM_FILES_H

#include <sys/stat.h>

#include "cli.h"

static inline bool is_same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* Makes it and any parents, as private ones. Exits if it cannot. */
void make_folder(const char *folder);
/* Whether the path is a plain file or is free, and not a pipe, a device or a link. */
bool is_replaceable(const char *path);
/* A reader of a plain file sees the old contents or the new, never a part. Sets errno on failure.
 */
bool replace_file(const char *path, const void *data, size_t bytes);

#endif
