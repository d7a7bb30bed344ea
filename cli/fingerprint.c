#include "fingerprint.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/system.h"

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

/* By contents, since a build of llama.cpp often has no commit to tell. */
static void add_library(const char *path, void *sum) {
    const char *slash = strrchr(path, '/');
    if (slash && fnmatch("/lib@(llama|ggml|kvskim)*", slash, FNM_EXTMATCH) == 0)
        *(uint64_t *)sum += hash_file(0, path);
}

static uint64_t hash_environment(void) {
    uint64_t sum = 0;
    for (char **entry = environ; *entry; entry++)
        sum += may_change_arithmetic(*entry) ? hash_text(0, *entry) : 0;
    return sum;
}

uint64_t hash_engine(const engine *model) {
    uint64_t hash = hash_environment();
    kvs_list_libraries(add_library, &hash);
    char *path;
    for (int i = 0; (path = engine_model_file(model, i)); i++) {
        hash = hash_file(hash, path);
        free(path);
    }
    for (int i = 0; kvs_kernels_name(i); i++) hash = hash_text(hash, kvs_kernels_name(i));
    const int settings[] = {model->options.threads, model->options.cache_type};
    return hash_bytes(hash, settings, sizeof settings);
}

/* LongRoPE turns every row by other factors in a context that is longer than its original one. */
uint64_t hash_reading(uint64_t hash, const engine *model, const token_list *tokens,
                      int context_tokens) {
    enum { CONTEXT_STEP = 256 }; /* that llama.cpp rounds a context up to */
    char text[64] = "";
    llama_model_meta_val_str(model->model, "general.architecture", text, sizeof text);
    char *key = format_text("%s.rope.scaling.original_context_length", text);
    const long original = llama_model_meta_val_str(model->model, key, text, sizeof text) > 0
                              ? strtol(text, NULL, 10)
                              : context_limit(model);
    free(key);
    const bool is_long = (long)GGML_PAD(context_tokens, CONTEXT_STEP) > original;
    return hash_tokens(hash_bytes(hash, &is_long, sizeof is_long), tokens);
}

uint64_t hash_program(uint64_t hash) {
    char *path = program_path();
    hash = hash_file(hash, path);
    free(path);
    return hash;
}
