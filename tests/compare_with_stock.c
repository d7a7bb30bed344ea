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

static plugin_controls *plugin;
static int disabled;

static void count_disabled(enum ggml_log_level level, const char *text, void *user) {
    (void)user;
    disabled += strstr(text, "set to disabled") != NULL;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

/* The caller frees them. */
static float *last_logits(struct llama_model *model, bool stock) {
    struct llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = 256;
    parameters.n_threads = parameters.n_threads_batch = 1;
    parameters.kv_unified = true;
    plugin->bypassed = stock;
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

static void compare(const char *path, struct llama_model *model) {
    const uint64_t nodes = plugin->stats->attention_nodes;
    disabled = 0;
    float *stock = last_logits(model, true);
    if (plugin->stats->attention_nodes != nodes) exit(EXIT_FAILURE);
    disabled = -disabled;
    float *ours = last_logits(model, false);
    double error = 0, size = 0;
    for (int i = 0; i < llama_vocab_n_tokens(llama_model_get_vocab(model)); i++) {
        error += pow(ours[i] - stock[i], 2);
        size += pow(stock[i], 2);
    }
    printf("%s %g %d %d\n", strrchr(path, '/') + 1, error / size,
           (int)(plugin->stats->attention_nodes - nodes), disabled);
    free(stock);
    free(ours);
}

int main(int argc, char **argv) {
    llama_log_set(count_disabled, NULL);
    llama_backend_init();
    ggml_backend_reg_t registry = argc > 2 ? ggml_backend_load(argv[1]) : NULL;
    if (!registry)
        return fputs("usage: compare_with_stock PLUG-IN GGUF...\n", stderr), EXIT_FAILURE;
    plugin = ggml_backend_reg_get_proc_address(registry, PLUGIN_CONTROLS);
    for (int i = 2; i < argc; i++) {
        struct llama_model *model =
            llama_model_load_from_file(argv[i], llama_model_default_params());
        if (!model) return EXIT_FAILURE;
        if (!llama_model_has_encoder(model) && !llama_model_is_diffusion(model))
            compare(argv[i], model);
        llama_model_free(model);
    }
    return EXIT_SUCCESS;
}
