#include "files.h"

#include <errno.h>
#include <iconv.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

const char *name_of_input(const char *path) {
    return strcmp(path, STANDARD_INPUT) == 0 ? "standard input" : path;
}

static char *read_bytes(const char *path, size_t *length) {
    const size_t limit = (size_t)MOST_TEXT_MEGABYTES << 20;
    FILE *file = strcmp(path, STANDARD_INPUT) == 0 ? stdin : fopen(path, "rbe");
    path = name_of_input(path);
    if (!file) fail("cannot read %s: %s", path, strerror(errno));
    char *bytes = allocate(limit + 2, 1); /* only the pages that get filled take memory */
    *length = fread(bytes, 1, limit + 1, file);
    if (ferror(file)) fail("cannot read %s: %s", path, strerror(errno));
    if (*length > limit) fail("%s is larger than the limit of %d MiB", path, MOST_TEXT_MEGABYTES);
    if (file != stdin) fclose(file);
    return reallocate(bytes, *length + 1, 1);
}

const char *find_invalid_utf8(const char *text) {
    iconv_t converter = iconv_open("UTF-32", "UTF-8");
    if ((intptr_t)converter == -1) fail("cannot check UTF-8: %s", strerror(errno));
    char *rest = (char *)text, wide[4096];
    size_t left = strlen(text);
    do {
        errno = 0;
        iconv(converter, &rest, &left, &(char *){wide}, &(size_t){sizeof wide});
    } while (errno == E2BIG);
    iconv_close(converter);
    return left ? rest : NULL;
}

void drop_broken_characters(char *text) {
    for (char *bad = text; (bad = (char *)find_invalid_utf8(bad));)
        memmove(bad, bad + 1, strlen(bad));
}

char *read_text(const char *path) {
    static const char byte_order_mark[] = "\xEF\xBB\xBF";
    size_t length;
    char *text = read_bytes(path, &length);
    path = name_of_input(path);
    if (strncmp(text, "%PDF-", strlen("%PDF-")) == 0)
        fail("%s is a PDF. Convert it to text first: pdftotext -layout FILE.pdf FILE.txt", path);
    const char *bad = find_invalid_utf8(text);
    if (!bad && strlen(text) < length) bad = text + strlen(text);
    if (bad) {
        int line = 1;
        for (const char *at = text; at < bad; at++) line += *at == '\n';
        fail("%s, line %d: this is not UTF-8 text; save the file as UTF-8", path, line);
    }
    const char *from = text + (strncmp(text, byte_order_mark, 3) == 0 ? 3 : 0);
    char *to = text;
    for (; *from; from++) {
        if (*from != '\r') {
            *to++ = *from;
        } else if (from[1] != '\n') {
            *to++ = '\n';
        }
    }
    while (to > text && strchr(" \t\n", to[-1])) to--;
    *to = '\0';
    if (!*text) fail("%s is empty", path);
    return text;
}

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
