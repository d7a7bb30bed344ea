/* Loads the model, and its contexts from the store. */
#include <string.h>

#include "fingerprint.h"
#include "llama_session.h"

const char host_name[] = "llama.cpp";
const bool host_takes_beside = true, host_takes_scorers = false;

static enum ggml_type cache_type_of(const session *self, const char *runner) {
    if (!is_cache_type(runner)) return self->cache_type;
    char *name = format_text("%.*s", (int)strcspn(runner, " "), runner);
    const enum ggml_type type = parse_cache_type(name);
    free(name);
    return type;
}

static void check_runner(const session *self, const char *runner) {
    const kvs_policy_info info = describe_policy(policy_of(runner));
    if (info.replays) fail_usage(PLUGIN_CANNOT_REPLAY);
    if (ggml_type_size(cache_type_of(self, runner)) != 2 && info.packs)
        fail_usage("pack takes an f16 or bf16 cache; drop --cache-type");
}

/* A cache that llama.cpp cannot make would otherwise show only after dense's long run. */
static void try_cache(const session *self, const char *runner) {
    engine trial = engine_share(&self->model, ENGINE_KVSKIM);
    trial.options.cache_type = cache_type_of(self, runner);
    engine_start(&trial, BATCH_TOKENS);
    engine_free(&trial);
}

session *session_open(const request *asked) {
    session *self = allocate(1, sizeof *self);
    self->cache_type = parse_cache_type(asked->cache_type);
    for (int i = 0; i < asked->runner_count; i++) check_runner(self, asked->runners[i]);
    self->plugin = engine_attach("dense");
    self->plugin->quiet = true;
    engine_load(&self->model, ENGINE_KVSKIM,
                (engine_options){asked->model_path, asked->threads, self->cache_type});
    char *part;
    for (int i = 0; (part = engine_model_file(&self->model, i)); i++) {
        protect_input(asked, part);
        free(part);
    }
    chat_open(&self->model, true);
    for (int i = 0; i < asked->runner_count; i++) {
        if (is_cache_type(asked->runners[i])) try_cache(self, asked->runners[i]);
    }
    return self;
}

const engine *session_model(const session *self) { return &self->model; }

void session_prepare(session *self, const request *asked) {
    kvs_policy_info *observes = &self->audit.observes;
    for (int i = 0; i < asked->runner_count; i++) {
        const kvs_policy_info info = describe_policy(policy_of(asked->runners[i]));
        if (info.window_queries > observes->window_queries)
            observes->window_queries = info.window_queries;
        observes->sums_attention |= info.sums_attention;
        observes->fits_queries |= info.fits_queries;
    }
    if (kvs_context_create(NULL, &self->audit.context)) fail("out of memory");
    kvs_context_set_threads(self->audit.context, asked->threads);
    self->plugin->hook = audit_hook;
    self->plugin->user = &self->audit;
    self->audit.layers = llama_model_n_layer(self->model.model);
    self->audit.by_layer = allocate(self->audit.layers, sizeof *self->audit.by_layer);
    self->store = store_open(asked->folder, &self->model, observes);
    fprintf(stderr, "Contexts and finished cases are kept in %s.\n", self->store.folder);
}

void session_close(session *self, const suite *done) {
    double bytes = 0;
    for (int i = 0; i < done->count; i++)
        bytes += (double)store_context_bytes(&self->store, &done->contexts[i]);
    fprintf(stderr, "These contexts take %.0f MB there. The folder can be deleted at any time.\n\n",
            bytes * 1e-6);
    session_set_context(self, NULL, (saved_context){0});
    engine_free(&self->model);
    self->plugin->hook = NULL;
    kvs_context_free(self->audit.context);
    free(self->audit.by_layer);
    free(self->fed.ids);
    free(self->store.folder);
    free(self);
}

journal session_journal(const session *self, const eval_context *context) {
    return journal_open(self->store.folder,
                        store_name(&self->store, self->store.result_key, context));
}

bool session_shares_reading(const char *runner) { return !reading_key(runner); }

bool session_has_saved(const session *self, const eval_context *context, const char *runner) {
    const store folder = store_for_reading(&self->store, reading_key(runner));
    return store_context_bytes(&folder, context);
}

cJSON *session_load(session *self, const eval_context *context, const char *runner, bool afresh,
                    const char *what) {
    session_set_context(self, NULL, (saved_context){0});
    self->model.options.cache_type = cache_type_of(self, runner);
    self->audit.nudges =
        is_cache_type(runner) && self->model.options.cache_type == self->cache_type;
    self->reading = reading_key(runner);
    session_set_policy(self, policy_of(runner));
    store folder = store_for_reading(&self->store, self->reading);
    saved_context state = afresh ? (saved_context){0} : store_load_context(&folder, context);
    cJSON *counts = NULL;
    if (!state.rows.bytes) {
        state = session_read(self, context, what);
        const plugin_stats *stats = self->plugin->stats;
        counts = cJSON_CreateObject();
        cJSON_AddNumberToObject(counts, "logits_rounded", (double)stats->logits_rounded);
        cJSON_AddNumberToObject(counts, "logits_skipped", (double)stats->logits_skipped);
        store_save_context(&folder, context, state);
        self->store.full = folder.full;
    }
    session_set_context(self, context, state);
    session_start(self, ENGINE_KVSKIM);
    return counts;
}
