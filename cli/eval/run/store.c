#include "store.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fingerprint.h"
#include "progress.h"

#define KEY "%016" PRIx64

static char *default_folder(void) {
    const char *own = getenv("KVSKIM_CACHE"), *shared = getenv("XDG_CACHE_HOME");
    const char *home = getenv("HOME");
    if (own && *own) return format_text("%s/eval", own);
    if (shared && *shared) return format_text("%s/kvskim/eval", shared);
    if (!home) fail_usage("HOME is not set; choose a folder with --dir");
    return format_text("%s/.cache/kvskim/eval", home);
}

static void make_folder(const char *folder) {
    char *path = format_text("%s/", folder);
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (mkdir(path, S_IRWXU) && errno != EEXIST)
            fail("cannot make the folder %s: %s", path, strerror(errno));
        *slash = '/';
    }
    if (access(path, W_OK)) fail("cannot write in %s: %s", folder, strerror(errno));
    free(path);
}

/* The files hold what the user's texts say, and the folder may be one that others can read. */
static FILE *open_private(const char *path, bool append) {
    const int flags = O_WRONLY | O_CREAT | O_CLOEXEC | (append ? O_APPEND : O_TRUNC);
    const int file = open(path, flags, S_IRUSR | S_IWUSR);
    return file < 0 ? NULL : fdopen(file, append ? "a" : "w");
}

store store_open(const char *folder, const engine *model, const kvs_policy_info *observes) {
    store opened = {.folder = folder ? format_text("%s", folder) : default_folder()};
    make_folder(opened.folder);
    opened.state_key = hash_engine(model);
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

static char *state_path(const store *self, uint64_t key, const eval_context *context) {
    return format_text("%s/" KEY ".state", self->folder, hash_tokens(key, &context->tokens));
}

static size_t state_bytes(const store *self, uint64_t key, const eval_context *context) {
    char *path = state_path(self, key, context);
    struct stat status;
    const bool found = stat(path, &status) == 0;
    free(path);
    return found ? status.st_size : 0;
}

/* The file is the state's hash, then the state. */
static saved_state load_state(const store *self, uint64_t key, const eval_context *context) {
    char *path = state_path(self, key, context);
    FILE *file = fopen(path, "rbe");
    free(path);
    saved_state state = {0};
    if (!file) return state;
    uint64_t hash;
    struct stat status;
    if (fread(&hash, sizeof hash, 1, file) == 1 && fstat(fileno(file), &status) == 0) {
        state.bytes = allocate(status.st_size, 1);
        state.size = fread(state.bytes, 1, status.st_size, file);
        if (hash_bytes(0, state.bytes, state.size) != hash) {
            free(state.bytes);
            state = (saved_state){0};
        }
    }
    fclose(file);
    return state;
}

static void save_state(store *self, uint64_t key, const eval_context *context, saved_state state) {
    if (self->full) return;
    char *path = state_path(self, key, context);
    const uint64_t hash = hash_bytes(0, state.bytes, state.size);
    FILE *file = open_private(path, false);
    const bool written = file && fwrite(&hash, sizeof hash, 1, file) == 1 &&
                         fwrite(state.bytes, 1, state.size, file) == state.size;
    if (!file || fclose(file) || !written) {
        progress_end();
        fprintf(stderr, "kvskim: cannot write %s: %s; going on without saving contexts\n", path,
                strerror(errno));
        unlink(path);
        self->full = true;
    }
    free(path);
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
    FILE *file = open_private(self->path, true);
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
