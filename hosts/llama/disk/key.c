#include "disk/key.h"

#include <fnmatch.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "common/system.h"
#include "util/util.h"

#define UNKNOWN_PARAMETERS "this libllama's parameters are laid out in a way that is not known"

/* A sum, so that the order of its parts does not matter. */
static void add_part(digest *sum, const void *bytes, size_t count) {
    const digest part = digest_of((digest){0}, bytes, count);
    *sum = (digest){sum->low + part.low, sum->high + part.high};
}

/* Reading the weights would take longer than most prompts. No write can leave all these the same.
 */
static void add_file(digest *sum, const struct stat *file) {
    const uint64_t facts[] = {file->st_ino,          file->st_size,        file->st_mtim.tv_sec,
                              file->st_mtim.tv_nsec, file->st_ctim.tv_sec, file->st_ctim.tv_nsec};
    add_part(sum, facts, sizeof facts);
}

/* ---- Weights ---- */

typedef struct weights {
    struct weights *next;
    const void *address, *model;
    digest key;
    ino_t *files;
    int file_count;
    bool overridden; /* its metadata */
} weights;

static weights *loaded;
static pthread_mutex_t loaded_lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local weights *loading;

/* Each shard is opened through this, and most of them twice. */
EXPORTED FILE *ggml_fopen(const char *path, const char *mode) {
    FILE *file = NEXT(ggml_fopen)(path, mode);
    struct stat status;
    if (!file || !loading || fstat(fileno(file), &status)) return file;
    for (int i = 0; i < loading->file_count; i++) {
        if (loading->files[i] == status.st_ino) return file;
    }
    loading->files = reallocate(loading->files, loading->file_count + 1, sizeof *loading->files);
    loading->files[loading->file_count++] = status.st_ino;
    add_file(&loading->key, &status);
    return file;
}

static void begin_loading(void) { loading = allocate_zeros(1, sizeof *loading); }

static void *end_loading(void *address, const void *model) {
    weights *own = loading;
    loading = NULL;
    free(own->files);
    if (!address || !own->file_count) return free(own), address;
    pthread_mutex_lock(&loaded_lock);
    *own = (weights){loaded, address, model, own->key, .overridden = own->overridden};
    loaded = own;
    pthread_mutex_unlock(&loaded_lock);
    return address;
}

static weights find_weights(const void *address) {
    pthread_mutex_lock(&loaded_lock);
    const weights *found = loaded;
    while (found && found->address != address) found = found->next;
    const weights copy = found ? *found : (weights){0};
    pthread_mutex_unlock(&loaded_lock);
    return copy;
}

bool key_of_weights(const void *address, digest *key) {
    const weights found = find_weights(address);
    *key = found.key;
    return found.address;
}

/* A model takes its adapters with it. */
void key_forget_weights(const void *address) {
    pthread_mutex_lock(&loaded_lock);
    for (weights **link = &loaded, *own; (own = *link);) {
        if (own->address == address || own->model == address) {
            *link = own->next;
            free(own);
        } else {
            link = &own->next;
        }
    }
    pthread_mutex_unlock(&loaded_lock);
}

/* The overrides are the last of a run of pointers that are NULL by default. Flags follow them. */
static size_t place_of_overrides(void) {
    enum { AMONG_POINTERS = 40, EARLIEST = 56, LATEST = 64, WORD = sizeof(void *) };
    const llama_parameters usual = NEXT(llama_model_default_params)();
    size_t at = AMONG_POINTERS;
    while (at <= LATEST && !memcmp(usual.bytes + at + WORD, (uint8_t[WORD]){0}, WORD)) at += WORD;
    return at >= EARLIEST && at <= LATEST ? at : 0;
}

static void begin_model(const llama_parameters *given) {
    enum { BOOLEAN = 2, TEXT = 3, LONGEST = 128 };
    const struct {
        int32_t kind;
        char key[LONGEST];
        _Alignas(int64_t) char value[LONGEST];
    } *each = NULL;
    begin_loading();
    if (place_of_overrides()) memcpy(&each, given->bytes + place_of_overrides(), sizeof(void *));
    for (; each && *each->key; each++) {
        const size_t bytes = each->kind == TEXT      ? strnlen(each->value, LONGEST)
                             : each->kind == BOOLEAN ? sizeof(bool)
                                                     : sizeof(int64_t);
        loading->key = digest_of(loading->key, each, sizeof each->kind + strlen(each->key));
        loading->key = digest_of(loading->key, each->value, bytes);
        loading->overridden = true;
    }
}

TAKES_PARAMETERS void *llama_model_load_from_file(const char *path, llama_parameters given) {
    begin_model(&given);
    return end_loading(NEXT(llama_model_load_from_file)(path, given), NULL);
}

TAKES_PARAMETERS void *llama_model_load_from_splits(const char **paths, size_t count,
                                                    llama_parameters given) {
    begin_model(&given);
    return end_loading(NEXT(llama_model_load_from_splits)(paths, count, given), NULL);
}

EXPORTED void *llama_adapter_lora_init(llama_model *model, const char *path) {
    begin_loading();
    return end_loading(NEXT(llama_adapter_lora_init)(model, path), model);
}

BEFORE(llama_model_free, if (first) key_forget_weights(first))

/* ---- The process ---- */

static digest process_key;

static void add_library(const char *path, void *sum) {
    struct stat status;
    if (fnmatch("*/lib@(llama.|ggml|kvskim)*([!/])", path, FNM_EXTMATCH) == 0 &&
        stat(path, &status) == 0) {
        status.st_ctim = (struct timespec){0}; /* conda and uv link to it from each environment */
        add_file(sum, &status);
    }
}

/* For an entry of the environment. Those left out are paths, or programs' options. */
static bool may_change_arithmetic(const char *entry) {
    static const char read[] = "@(GGML_*|LLAMA_*|KVSKIM_KERNELS=*|KVSKIM_WEIGHTS=*)";
    static const char left_out[] =
        "@(GGML_BACKEND_PATH=|LLAMA_@(DIR=|CACHE=|API_KEY=|ARG_|APP_|CPP_|LOG_|SERVER_))*";
    return fnmatch(read, entry, FNM_EXTMATCH) == 0 && fnmatch(left_out, entry, FNM_EXTMATCH) != 0;
}

/* Once, since an upgrade may replace the libraries' files under a running server. */
static void describe_process(void) {
    kvs_list_libraries(add_library, &process_key);
    for (char **entry = environ; *entry; entry++) {
        if (may_change_arithmetic(*entry)) add_part(&process_key, *entry, strlen(*entry));
    }
}

/* ---- A context ---- */

static bool read_metadata(const llama_model *model, const char *key, char value[NAME_MAX]) {
    char whole[2 * NAME_MAX];
    *value = '\0';
    NEXT(llama_model_meta_val_str)(model, "general.architecture", value, NAME_MAX);
    snprintf(whole, sizeof whole, "%s.%s", value, key);
    return NEXT(llama_model_meta_val_str)(model, whole, value, NAME_MAX) > 0;
}

/* LongRoPE has other factors in a context that is longer than the model's original one. The length
 * itself must not count, since --fit chooses it anew at each start. */
static int64_t length_for_rope(const llama_model *model, const llama_context *context,
                               bool overridden) {
    char text[NAME_MAX];
    const int64_t length = NEXT(llama_n_ctx_seq)(context);
    if (overridden) return length;
    return length > (read_metadata(model, "rope.scaling.original_context_length", text)
                         ? strtol(text, NULL, 10)
                         : NEXT(llama_model_n_ctx_train)(model));
}

/* Runs of fields are found by their defaults. The cache's types show in its saved state. */
typedef struct rope_fields {
    int32_t scaling, pooling, attention, flash_attention;
    float base, scale, extension, gain, beta_fast, beta_slow;
    uint32_t original_length;
} rope_fields;

static const uint8_t *find_fields(const llama_parameters *given, const void *usual, size_t bytes) {
    const llama_parameters all = NEXT(llama_context_default_params)();
    const uint8_t *found = memmem(all.bytes, sizeof all.bytes, usual, bytes);
    return found ? given->bytes + (found - all.bytes) : NULL;
}

const char *key_of_context(const llama_model *model, const llama_context *context,
                           const llama_parameters *given, digest *key) {
    enum { NON_CAUSAL = 1 };
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static const bool embeddings_and_later[] = {false, true, true, true, true, false};
    rope_fields rope = {-1, -1, -1, -1, 0, 0, -1, -1, -1, -1, 0};
    const uint8_t *fields = find_fields(given, &rope, sizeof rope),
                  *embeddings =
                      find_fields(given, embeddings_and_later, sizeof embeddings_and_later);
    if (!fields || !embeddings || !place_of_overrides()) return UNKNOWN_PARAMETERS;
    memcpy(&rope, fields, sizeof rope);
    char causal[NAME_MAX];
    if (*embeddings || rope.attention == NON_CAUSAL || NEXT(llama_model_has_encoder)(model) ||
        NEXT(llama_pooling_type)(context) > 0 ||
        (read_metadata(model, "attention.causal", causal) && strcmp(causal, "false") == 0))
        return "it makes embeddings, or its attention is not causal";
    const weights own = find_weights(model);
    if (!own.address) return "its weights were not loaded from named files";

    pthread_once(&once, describe_process);
    const int64_t length = length_for_rope(model, context, own.overridden);
    *key = digest_of(process_key, &own.key, sizeof own.key);
    *key = digest_of(digest_of(*key, &rope, sizeof rope), &length, sizeof length);
    return NULL;
}
