#include "journal.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

#define KEY "%016" PRIx64

/* The files hold what the user's texts say, and the folder may be one that others can read. */
static FILE *open_private(const char *path) {
    const int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_APPEND, S_IRUSR | S_IWUSR);
    return file < 0 ? NULL : fdopen(file, "a");
}

static char *key_text(uint64_t key) { return format_text(KEY, key); }

/* What follows `{key: result` on its line. */
static char *line_ending(const char *line, size_t bytes) {
    return format_text(",\"hash\":\"" KEY "\"}", hash_bytes(0, line, bytes));
}

static bool is_intact(const char *line) {
    const char *given = strrchr(line, ',');
    if (!given) return false;
    char *ending = line_ending(line, given - line);
    const bool intact = strncmp(given, ending, strlen(ending)) == 0;
    free(ending);
    return intact;
}

/* A line that was cut short or damaged is passed over. */
journal journal_open(const char *folder, uint64_t key) {
    journal opened = {.results = cJSON_CreateObject()};
    if (!folder) return opened;
    opened.path = format_text("%s/" KEY ".jsonl", folder, key);
    FILE *file = fopen(opened.path, "re");
    if (!file) return opened;
    char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, file) > 0;) {
        cJSON *entry = is_intact(line) ? cJSON_Parse(line) : NULL;
        if (entry && cJSON_IsObject(entry) && entry->child) {
            cJSON *result = cJSON_DetachItemViaPointer(entry, entry->child);
            cJSON_AddItemToArray(opened.results, result); /* it keeps its key */
        }
        cJSON_Delete(entry);
    }
    free(line);
    fclose(file);
    return opened;
}

const cJSON *journal_find(const journal *self, uint64_t key) {
    char *name = key_text(key);
    const cJSON *result = member(self->results, name);
    free(name);
    return result;
}

static void append_line(const char *path, const char *name, const char *json) {
    char *line = format_text("{\"%s\":%s", name, json), *ending = line_ending(line, strlen(line));
    FILE *file = open_private(path);
    if (!file || fprintf(file, "\n%s%s", line, ending) < 0 || fclose(file))
        fail("cannot write %s: %s", path, strerror(errno));
    free(ending);
    free(line);
}

/* The result is read back from its line, so that a run that is resumed reports the same digits. */
const cJSON *journal_add(journal *self, uint64_t key, cJSON *result) {
    char *name = key_text(key), *json = cJSON_PrintUnformatted(result);
    if (!json) fail("out of memory");
    if (self->path) append_line(self->path, name, json);
    cJSON_Delete(result);
    result = cJSON_Parse(json);
    cJSON_AddItemToObject(self->results, name, result);
    free(json);
    free(name);
    return result;
}

void journal_free(journal *self) {
    free(self->path);
    cJSON_Delete(self->results);
}
