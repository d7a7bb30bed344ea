#include "engine.h"

#include <dlfcn.h>
#include <errno.h>
#include <fnmatch.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "progress.h"

static char first_error[400];
static plugin_controls *plugin;

/* llama.cpp reports a failure several times on its way out, and the first report has the cause. */
static void keep_first_error(enum ggml_log_level level, const char *text, void *user) {
    (void)user;
    if (level == GGML_LOG_LEVEL_ERROR && !*first_error)
        snprintf(first_error, sizeof first_error, "%.*s", (int)strcspn(text, "\n"), text);
}

static const char *cause(void) { return *first_error ? first_error : "llama.cpp gave no reason"; }

/* A portable build has one for each kind of CPU, and would look for them beside this program. */
static void load_hosts_backends(void) {
    Dl_info library;
    if (ggml_backend_reg_count() || !dladdr(ggml_version(), &library)) return;
    char *path = format_text("%s", library.dli_fname);
    ggml_backend_load_all_from_path(dirname(path));
    free(path);
}

plugin_controls *engine_attach(const char *policy) {
    llama_log_set(keep_first_error, NULL);
    char *path = library_path(PLUGIN_FILE);
    if (setenv("KVSKIM_POLICY", policy, 1) || unsetenv("GGML_BACKEND_PATH")) fail("out of memory");
    load_hosts_backends();
    llama_backend_init();
    ggml_backend_reg_t registry = ggml_backend_reg_by_name(PLUGIN_DEVICE); /* under exec */
    if (!registry) registry = ggml_backend_load(path);
    if (!registry) fail("cannot load %s: %s; run make build", path, cause());
    free(path);
    plugin = ggml_backend_reg_get_proc_address(registry, PLUGIN_CONTROLS);
    plugin->logs = false;
    return plugin;
}

enum ggml_type parse_cache_type(const char *name) {
    const bool is_ours =
        fnmatch("@(f16|bf16|f8_e4m3|q8_0|q4_0)", name, FNM_EXTMATCH | FNM_CASEFOLD) == 0;
    for (enum ggml_type type = 0; is_ours && type < GGML_TYPE_COUNT; type++) {
        if (ggml_type_name(type) && strcasecmp(name, ggml_type_name(type)) == 0) return type;
    }
    fail_usage("unknown cache type '%s'; choose from " CACHE_TYPES, name);
}

void engine_load(engine *self, engine_kind kind, engine_options options) {
    if (access(options.model_path, R_OK))
        fail("cannot read %s: %s", options.model_path, strerror(errno));
    ggml_backend_dev_t no_gpus[] = {NULL};
    struct llama_model_params parameters = llama_model_default_params();
    parameters.devices = no_gpus;
    *first_error = '\0';
    *self = (engine){.kind = kind, .options = options};
    self->model = llama_model_load_from_file(options.model_path, parameters);
    if (!self->model) fail("%s is damaged or is not a GGUF model: %s", options.model_path, cause());
    self->vocab = llama_model_get_vocab(self->model);
    if (llama_vocab_type(self->vocab) == LLAMA_VOCAB_TYPE_NONE)
        fail("%s has no tokenizer", options.model_path);
    if (llama_model_has_encoder(self->model) || !llama_model_has_decoder(self->model))
        fail("%s is not a decoder-only model", options.model_path);
}

engine engine_share(const engine *other, engine_kind kind) {
    return (engine){.kind = kind,
                    .options = other->options,
                    .model = other->model,
                    .vocab = other->vocab,
                    .shares_model = true};
}

char *engine_model_file(const engine *self, int number) {
    const char *first = self->options.model_path;
    if (number == 0) return format_text("%s", first);
    char prefix[PATH_MAX], path[PATH_MAX], text[16] = "";
    llama_model_meta_val_str(self->model, "split.count", text, sizeof text);
    const int count = (int)strtol(text, NULL, 10);
    if (number >= count) return NULL;
    if (!llama_split_prefix(prefix, sizeof prefix, first, 0, count) ||
        !llama_split_path(path, sizeof path, prefix, number, count))
        fail("cannot name the other parts of %s", first);
    return format_text("%s", path);
}

static void switch_plugin(const engine *self) {
    if (!self->policy || plugin->stats == self->stats) return;
    if (!plugin->set_policy(self->policy)) exit(EXIT_FAILURE);
    plugin->stats = self->stats;
}

static void free_context(engine *self) {
    if (self->batch) llama_batch_ext_free(self->batch);
    llama_free(self->context);
}

/* llama.cpp rotates a quantised cache's rows, and some models' graphs have no room for that. */
static void explain_quantised_abort(const char *message) {
    fail("llama.cpp cannot make a quantised cache for this model (%s); try "
         "LLAMA_ATTN_ROT_DISABLE=1",
         message);
}

void engine_start(engine *self, int tokens) {
    static const enum llama_flash_attn_type flash[] = {
        [ENGINE_KVSKIM] = LLAMA_FLASH_ATTN_TYPE_ENABLED,
        [ENGINE_STOCK_FLASH] = LLAMA_FLASH_ATTN_TYPE_ENABLED,
        [ENGINE_STOCK_NO_FLASH] = LLAMA_FLASH_ATTN_TYPE_DISABLED};
    struct llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = tokens;
    parameters.n_batch = parameters.n_ubatch = BATCH_TOKENS;
    parameters.n_threads = parameters.n_threads_batch = self->options.threads;
    parameters.flash_attn_type = flash[self->kind];
    parameters.type_k = parameters.type_v = self->options.cache_type;
    /* Quantised values need flash attention. */
    if (self->kind == ENGINE_STOCK_NO_FLASH && ggml_type_size(parameters.type_v) != 2)
        parameters.type_v = GGML_TYPE_F16;
    free_context(self);
    switch_plugin(self);
    *first_error = '\0';
    plugin->bypassed = self->kind != ENGINE_KVSKIM;
    if (ggml_is_quantized(parameters.type_k)) ggml_set_abort_callback(explain_quantised_abort);
    self->context = llama_init_from_model(self->model, parameters);
    ggml_set_abort_callback(NULL);
    plugin->bypassed = false;
    if (!self->context) fail("cannot make a context of %d tokens: %s", tokens, cause());
    self->batch = llama_batch_ext_init(self->context);
}

void engine_free(engine *self) {
    free_context(self);
    if (!self->shares_model) llama_model_free(self->model);
    free(self->opening);
    free(self->turn);
    *self = (engine){0};
}

void engine_feed(const engine *self, const llama_token *tokens, int count, int outputs) {
    const llama_pos first = llama_memory_seq_pos_max(llama_get_memory(self->context), 0) + 1;
    llama_batch_ext_clear(self->batch);
    for (int i = 0; i < count; i++) {
        if (llama_batch_ext_add_token(self->batch, 0, tokens[i]) != i)
            fail("llama.cpp refused the token %d", tokens[i]);
        llama_batch_ext_set_pos(self->batch, i, &(llama_pos){first + i});
        llama_batch_ext_set_output_logits(self->batch, i, i >= count - outputs);
    }
    switch_plugin(self);
    *first_error = '\0';
    if (llama_process(self->context, LLAMA_PROCESS_TYPE_DECODE, self->batch))
        fail("llama.cpp could not run the model: %s", cause());
    const plugin_stats *stats =
        plugin->stats; /* a cache folder may defer a batch with no outputs */
    if (self->kind == ENGINE_KVSKIM && !stats->attention_nodes &&
        (outputs || !getenv(DISK_FOLDER_VARIABLE)))
        fail("kvskim has no kernel for this model's attention, so there is nothing for it to speed "
             "up");
}

/* A token costs a constant plus a share for each token before it. The first batch gives the
 * constant, and the average so far gives the growth. */
static double seconds_left(double first_batch, double elapsed, int done, int count) {
    const double constant = first_batch / BATCH_TOKENS, rest = count - done;
    const double growth =
        done > BATCH_TOKENS ? (elapsed / done - constant) / (done - BATCH_TOKENS) : 0;
    return rest * (constant + (growth > 0 ? growth * (count + done - BATCH_TOKENS) : 0));
}

void engines_read(const engine *const *engines, int engine_count, const llama_token *tokens,
                  int count, const char *what, double *seconds) {
    const double start = seconds_now();
    double first_batch = 0;
    for (int done = 0; done < count; done += BATCH_TOKENS) {
        const double elapsed = seconds_now() - start;
        if (done == BATCH_TOKENS) first_batch = elapsed;
        if (what)
            progress_show(what, done, count, "tokens",
                          done ? seconds_left(first_batch, elapsed, done, count) : -1);
        for (int i = 0; i < engine_count; i++) {
            const double turn = seconds_now();
            engine_feed(engines[i], tokens + done,
                        count - done < BATCH_TOKENS ? count - done : BATCH_TOKENS, 0);
            seconds[i] += seconds_now() - turn;
        }
    }
    if (what) progress_end();
}

saved_state engine_save(const engine *self) {
    saved_state state = {.size = llama_state_seq_get_size(self->context, 0)};
    state.bytes = allocate(state.size, 1);
    *first_error = '\0';
    if (llama_state_seq_get_data(self->context, state.bytes, state.size, 0) != state.size)
        fail("cannot save the cache: %s", cause());
    return state;
}

bool engine_restore(const engine *self, saved_state state) {
    llama_memory_clear(llama_get_memory(self->context), false);
    return llama_state_seq_set_data(self->context, state.bytes, state.size, 0) == state.size;
}
