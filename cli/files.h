/* Reading users' text, and writing reports. */
#ifndef KVSKIM_FILES_H
#define KVSKIM_FILES_H

#include <sys/stat.h>

#include "cli.h"

#define STANDARD_INPUT "-"
enum { MOST_TEXT_MEGABYTES = 64 };

/* The path, or words for STANDARD_INPUT. */
const char *name_of_input(const char *path);
/* A UTF-8 file's text, with LF line ends, no byte-order mark and no blank space at its end. Exits
 * if the file is unreadable, blank, too large or not UTF-8. */
char *read_text(const char *path);
/* The first byte that is not part of a UTF-8 character, or NULL. */
const char *find_invalid_utf8(const char *text);
/* A model's answer can stop in the middle of a character. */
void drop_broken_characters(char *text);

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
