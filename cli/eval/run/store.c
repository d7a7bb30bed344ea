#include "store.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fingerprint.h"
#include "state_file.h"

#define KEY "%016" PRIx64

static char *default_folder(void) {
    const char *own = getenv("KVSKIM_CACHE"), *shared = getenv("XDG_CACHE_HOME");
    const char *home = getenv("HOME");
    if (own && *own) return format_text("%s/eval", own);
    if (shared && *shared) return format_text("%s/kvskim/eval", shared);
    if (!home) fail_usage("HOME is not set; choose a folder with --dir");
    return format_text("%s/.cache/kvskim/eval", home);
}

/* The files hold what the user's texts say, and the folder may be one that others can read. */
static FILE *open_private(const char *path) {
    const int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_APPEND, S_IRUSR | S_IWUSR);
    return file < 0 ? NULL : fdopen(file, "a");
}

store store_open(const char *folder, const engine *model, const kvs_policy_info *observes) {
    store opened = {.folder = folder ? format_text("%s", folder) : default_folder()};
    make_cache_folder(opened.folder);
    opened.state_key = hash_engine(model, HASH_CONTENTS);
    if (observes->window_queries || observes->sums_attention) {
        const int wanted[] = {observes->window_queries, observes->sums_attention};
        opened.observed_key = hash_bytes(opened.state_key, wanted, sizeof wanted);
    }
    opened.result_key = hash_program(opened.state_key);
    return opened;
}

store store_for_policy(const store *self, const char *policy) {
    store own = *self;
    own.state_key = self->result_key;
    own.observed_key = 0;
    for (const char *key = policy; key; key = strchr(key + 1, ',')) {
        /* These two change only decoding. */
        if (strncmp(key, ",gamma=", strlen(",gamma=")) != 0 &&
            strncmp(key, ",drafts=", strlen(",drafts=")) != 0)
            own.state_key = hash_bytes(own.state_key, key, 1 + strcspn(key + 1, ","));
    }
    return own;
}

static size_t state_bytes(const store *self, uint64_t key, const eval_context *context) {
    return state_file_bytes(self->folder, hash_tokens(key, &context->tokens));
}

static saved_state load_state(const store *self, uint64_t key, const eval_context *context) {
    return state_file_load(self->folder, hash_tokens(key, &context->tokens));
}

static void save_state(store *self, uint64_t key, const eval_context *context, saved_state state) {
    if (!self->full)
        self->full = !state_file_save(self->folder, hash_tokens(key, &context->tokens), state);
}

size_t store_context_bytes(const store *self, const eval_context *context) {
    const size_t rows = state_bytes(self, self->state_key, context);
    if (!rows || !self->observed_key) return rows;
    const size_t observed = state_bytes(self, self->observed_key, context);
    return observed ? rows + observed : 0;
}

saved_context store_load_context(const store *self, const eval_context *context) {
    saved_context saved = {0};
    if (self->observed_key) saved.observed = load_state(self, self->observed_key, context);
    if (!self->observed_key || saved.observed.bytes)
        saved.rows = load_state(self, self->state_key, context);
    if (saved.rows.bytes) return saved;
    free(saved.observed.bytes);
    return (saved_context){0};
}

void store_save_context(store *self, const eval_context *context, saved_context saved) {
    save_state(self, self->state_key, context, saved.rows);
    if (self->observed_key) save_state(self, self->observed_key, context, saved.observed);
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
journal journal_open(const store *folder, const eval_context *context) {
    journal opened = {.path = format_text("%s/" KEY ".jsonl", folder->folder,
                                          hash_tokens(folder->result_key, &context->tokens)),
                      .results = cJSON_CreateObject()};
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

/* The result is read back from its line, so that a run that is resumed reports the same digits. */
const cJSON *journal_add(journal *self, uint64_t key, cJSON *result) {
    char *name = key_text(key), *json = cJSON_PrintUnformatted(result);
    if (!json) fail("out of memory");
    char *line = format_text("{\"%s\":%s", name, json), *ending = line_ending(line, strlen(line));
    FILE *file = open_private(self->path);
    if (!file || fprintf(file, "\n%s%s", line, ending) < 0 || fclose(file))
        fail("cannot write %s: %s", self->path, strerror(errno));
    cJSON_Delete(result);
    result = cJSON_Parse(json);
    cJSON_AddItemToObject(self->results, name, result);
    free(ending);
    free(line);
    free(json);
    free(name);
    return result;
}

void journal_free(journal *self) {
    free(self->path);
    cJSON_Delete(self->results);
}
