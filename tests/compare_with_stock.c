/* For each model named, prints how far its logits under the plug-in are from stock llama.cpp's,
 * with llama.cpp's default settings, and how many attention nodes the plug-in ran. Each of
 * llama.cpp's warnings that it has turned a fused operation off adds to a last number. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"
#include "util/controls.h"

enum { PROMPT = 100, STEPS = 3 };

typedef struct outcome {
    float *logits; /* NULL for a model that does not generate */
    int vocabulary, disabled;
} outcome;

static int disabled;

static void count_disabled(enum ggml_log_level level, const char *text, void *user) {
    (void)user;
    disabled += strstr(text, "set to disabled") != NULL;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

/* The caller frees them. */
static float *last_logits(struct llama_model *model) {
    struct llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = 256;
    parameters.n_threads = parameters.n_threads_batch = 1;
    parameters.kv_unified = true;
    struct llama_context *context = llama_init_from_model(model, parameters);
    if (!context) exit(EXIT_FAILURE);
    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (llama_pos position = 0; position < PROMPT + STEPS; position++) {
        const int i = llama_batch_ext_add_token(batch, 0, position * 37 % vocabulary);
        llama_batch_ext_set_pos(batch, i, &position);
        if (position < PROMPT - 1) continue;
        llama_batch_ext_set_output_logits(batch, i, true);
        if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch)) exit(EXIT_FAILURE);
        llama_batch_ext_clear(batch);
    }
    float *logits = malloc(vocabulary * sizeof *logits);
    if (!logits) exit(EXIT_FAILURE);
    memcpy(logits, llama_get_logits_ith(context, -1), vocabulary * sizeof *logits);
    llama_batch_ext_free(batch);
    llama_free(context);
    return logits;
}

static outcome run_model(const char *path) {
    struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
    if (!model) exit(EXIT_FAILURE);
    outcome own = {.vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model))};
    disabled = 0;
    if (!llama_model_has_encoder(model) && !llama_model_is_diffusion(model))
        own.logits = last_logits(model);
    own.disabled = disabled;
    llama_model_free(model);
    return own;
}

static void compare(const char *path, outcome stock, const plugin_stats *stats) {
    const uint64_t nodes = stats->attention_nodes;
    const outcome ours = run_model(path);
    if (!ours.logits) exit(EXIT_FAILURE);
    double error = 0, size = 0;
    for (int i = 0; i < stock.vocabulary; i++) {
        error += pow(ours.logits[i] - stock.logits[i], 2);
        size += pow(stock.logits[i], 2);
    }
    printf("%s %g %d %d\n", strrchr(path, '/') + 1, error / size,
           (int)(stats->attention_nodes - nodes), ours.disabled - stock.disabled);
    free(stock.logits);
    free(ours.logits);
}

int main(int argc, char **argv) {
    if (argc < 3) return fputs("usage: compare_with_stock PLUG-IN GGUF...\n", stderr), EXIT_FAILURE;
    llama_log_set(count_disabled, NULL);
    llama_backend_init();
    outcome stock[argc]; /* from before the plug-in is loaded */
    for (int i = 2; i < argc; i++) stock[i] = run_model(argv[i]);
    ggml_backend_reg_t registry = ggml_backend_load(argv[1]);
    if (!registry) exit(EXIT_FAILURE);
    const plugin_controls *plugin = ggml_backend_reg_get_proc_address(registry, PLUGIN_CONTROLS);
    for (int i = 2; i < argc; i++) {
        if (stock[i].logits) compare(argv[i], stock[i], plugin->stats);
    }
    return EXIT_SUCCESS;
}
