#include "store.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "progress.h"
#include "random.h"

/* Raise it when the same tokens would give another result, as after a change of judge. */
#define PROTOCOL "1"
#define KEY "%016" PRIx64

uint64_t hash_bytes(uint64_t hash, const void *data, size_t bytes) {
    for (size_t at = 0; at < bytes; at += sizeof hash) {
        uint64_t word = 0;
        if (bytes - at >= sizeof word) {
            memcpy(&word, (const uint8_t *)data + at, sizeof word);
        } else {
            memcpy(&word, (const uint8_t *)data + at, bytes - at);
        }
        hash = random_next(&(uint64_t){hash ^ word});
    }
    return random_next(&(uint64_t){hash ^ bytes});
}

uint64_t hash_text(uint64_t hash, const char *text) { return hash_bytes(hash, text, strlen(text)); }

uint64_t hash_tokens(uint64_t hash, const token_list *tokens) {
    return hash_bytes(hash, tokens->ids, tokens->count * sizeof *tokens->ids);
}

static uint64_t hash_file(uint64_t hash, const char *path) {
    FILE *file = fopen(path, "rbe");
    if (!file) fail("cannot read %s: %s", path, strerror(errno));
    uint8_t block[1 << 16];
    for (size_t bytes; (bytes = fread(block, 1, sizeof block, file));)
        hash = hash_bytes(hash, block, bytes);
    if (ferror(file)) fail("cannot read %s: %s", path, strerror(errno));
    fclose(file);
    return hash;
}

static uint64_t hash_library(uint64_t hash, const char *name) {
    char *path = library_path(name);
    hash = hash_file(hash, path);
    free(path);
    return hash;
}

static char *default_folder(void) {
    const char *own = getenv("KVSKIM_CACHE"), *shared = getenv("XDG_CACHE_HOME");
    const char *home = getenv("HOME");
    if (own && *own) return format_text("%s/eval", own);
    if (shared && *shared) return format_text("%s/kvskim/eval", shared);
    if (!home) fail_usage("HOME is not set; choose a folder with --dir");
    return format_text("%s/.cache/kvskim/eval", home);
}

/* Private, since the files hold what the user's texts say. */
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

store store_open(const char *folder, const engine_options *options, const plugin_notes *notes) {
    store opened = {.folder = folder ? format_text("%s", folder) : default_folder()};
    make_folder(opened.folder);
    char *host = format_text("%s %s %d %s", ggml_version(), ggml_commit(), LLAMA_STATE_SEQ_VERSION,
                             ggml_type_name(options->cache_type));
    opened.state_key = hash_text(hash_file(0, options->model_path), host);
    free(host);
    if (notes) {
        const int wanted[] = {NOTES_LAYOUT, notes->window_queries, notes->sums_attention};
        opened.notes_key = hash_bytes(opened.state_key, wanted, sizeof wanted);
    }
    const char *kernels = getenv("KVSKIM_KERNELS");
    opened.result_key = hash_text(hash_text(opened.state_key, PROTOCOL), kernels ? kernels : "");
    opened.result_key = hash_library(hash_library(opened.result_key, "libkvskim.so"), PLUGIN_FILE);
    return opened;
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
    FILE *file = fopen(path, "wbe");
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
    if (!rows || !self->notes_key) return rows;
    const size_t notes = state_bytes(self, self->notes_key, context);
    return notes ? rows + notes : 0;
}

saved_context store_load_context(const store *self, const eval_context *context) {
    saved_context saved = {0};
    if (self->notes_key) saved.notes = load_state(self, self->notes_key, context);
    if (!self->notes_key || saved.notes.bytes)
        saved.rows = load_state(self, self->state_key, context);
    if (saved.rows.bytes) return saved;
    free(saved.notes.bytes);
    return (saved_context){0};
}

void store_save_context(store *self, const eval_context *context, saved_context saved) {
    save_state(self, self->state_key, context, saved.rows);
    if (self->notes_key) save_state(self, self->notes_key, context, saved.notes);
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
    FILE *file = fopen(self->path, "ae");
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
