#include "store.h"

#include <stdlib.h>

#include "fingerprint.h"
#include "state_file.h"

static char *default_folder(void) {
    const char *own = getenv("KVSKIM_CACHE"), *shared = getenv("XDG_CACHE_HOME");
    const char *home = getenv("HOME");
    if (own && *own) return format_text("%s/eval", own);
    if (shared && *shared) return format_text("%s/kvskim/eval", shared);
    if (!home) fail_usage("HOME is not set; choose a folder with --dir");
    return format_text("%s/.cache/kvskim/eval", home);
}

store store_open(const char *folder, const engine *model, const kvs_policy_info *observes) {
    store opened = {.folder = folder ? format_text("%s", folder) : default_folder(),
                    .model = model};
    make_cache_folder(opened.folder);
    opened.state_key = hash_engine(model);
    if (needs_observation(observes)) {
        const int wanted[] = {observes->window_queries, observes->sums_attention,
                              observes->fits_queries};
        opened.observed_key = hash_bytes(opened.state_key, wanted, sizeof wanted);
    }
    opened.result_key = hash_program(opened.state_key);
    return opened;
}

store store_for_reading(const store *self, uint64_t reading) {
    store own = *self;
    if (!reading) return own;
    own.state_key = hash_bytes(self->result_key, &reading, sizeof reading);
    own.observed_key = 0;
    return own;
}

uint64_t store_name(const store *self, uint64_t key, const eval_context *context) {
    return hash_reading(key, self->model, &context->tokens,
                        context->tokens.count + context_reserve(context));
}

static size_t state_bytes(const store *self, uint64_t key, const eval_context *context) {
    return state_file_bytes(self->folder, store_name(self, key, context));
}

static saved_state load_state(const store *self, uint64_t key, const eval_context *context) {
    return state_file_load(self->folder, store_name(self, key, context));
}

static void save_state(store *self, uint64_t key, const eval_context *context, saved_state state) {
    if (!self->full)
        self->full = !state_file_save(self->folder, store_name(self, key, context), state);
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
