/* Reads a text in llama.cpp, and records each layer's attention call for the chunk that ends at
 * each depth. It is faster under `kvskim exec`. */
#include <string.h>

#include "cli.h"
#include "llama.h"
#include "recorded.h"

typedef struct recorder {
    FILE *file; /* NULL between the chunks that are recorded */
    int32_t tokens, layer;
} recorder;

/* The tensor is [heads][tokens][width], with any strides. */
static void write_rows(FILE *file, const struct ggml_tensor *rows, int tokens) {
    for (int token = 0; token < tokens; token++) {
        for (int head = 0; head < rows->ne[2]; head++)
            fwrite((const char *)rows->data + token * rows->nb[1] + head * rows->nb[2], rows->nb[0],
                   rows->ne[0], file);
    }
}

/* One sequence fills a new cache in order, so the last query of a plain layer sees cell 0. */
static bool record(struct ggml_tensor *node, bool is_question, void *user) {
    recorder *self = user;
    if (is_question) return self->file && node->op == GGML_OP_FLASH_ATTN_EXT;
    const struct ggml_tensor *queries = node->src[0], *keys = node->src[1], *values = node->src[2],
                             *mask = node->src[3];
    if (keys->ne[0] != values->ne[0] || keys->ne[1] < self->tokens || mask->ne[0] != keys->ne[1] ||
        *(const ggml_fp16_t *)((const char *)mask->data + (RECORDED_QUERIES - 1) * mask->nb[1]))
        fail("only plain causal attention can be recorded");
    struct {
        float scale, alibi, softcap;
    } given;
    memcpy(&given, node->op_params, sizeof given);
    const recorded_call header = {RECORDED_MARK,    self->layer++,       self->tokens,
                                  (int)keys->ne[2], (int)queries->ne[2], (int)keys->ne[0],
                                  given.scale,      given.softcap};
    fwrite(&header, sizeof header, 1, self->file);
    write_rows(self->file, keys, self->tokens);
    write_rows(self->file, values, self->tokens);
    write_rows(self->file, queries, RECORDED_QUERIES);
    return true;
}

static void show_errors(enum ggml_log_level level, const char *text, void *user) {
    (void)user;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static void feed(struct llama_context *context, const llama_token *tokens, int first, int end) {
    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    for (llama_pos at = first; at < end; at++)
        llama_batch_ext_set_pos(batch, llama_batch_ext_add_token(batch, 0, tokens[at]), &at);
    if (first < end && llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch))
        fail("llama.cpp could not run the model");
    llama_batch_ext_free(batch);
}

int main(int argc, char **argv) {
    enum { MODEL = 1, TEXT, ROWS, DEPTHS };
    if (argc <= DEPTHS) fail_usage("usage: record_rows GGUF TEXT ROWS DEPTH...");
    char *text = NULL, *part = format_text("%s.part", argv[ROWS]);
    FILE *source = fopen(argv[TEXT], "rbe"), *file = fopen(part, "wbe");
    const int bytes = source ? (int)getdelim(&text, &(size_t){0}, '\0', source) : 0;
    if (bytes <= 0 || fclose(source)) fail("cannot read a text from %s", argv[TEXT]);
    if (!file) fail("cannot write %s", part);

    llama_log_set(show_errors, NULL);
    llama_backend_init();
    struct llama_model_params on_the_cpu = llama_model_default_params();
    on_the_cpu.devices = (ggml_backend_dev_t[]){NULL};
    struct llama_model *model = llama_model_load_from_file(argv[MODEL], on_the_cpu);
    if (!model) fail("cannot load %s", argv[MODEL]);
    llama_token *tokens = allocate(bytes + 1, sizeof *tokens);
    const int count =
        llama_tokenize(llama_model_get_vocab(model), text, bytes, tokens, bytes + 1, false, false);
    const int longest = parse_count("the last depth", argv[argc - 1], 1, count);

    recorder own = {0};
    struct llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = parameters.n_batch = longest;
    parameters.n_ubatch = RECORDED_QUERIES;
    parameters.n_threads = parameters.n_threads_batch = default_threads();
    parameters.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    parameters.cb_eval = record;
    parameters.cb_eval_user_data = &own;
    struct llama_context *context = llama_init_from_model(model, parameters);
    if (!context) fail("cannot make a context of %d tokens", longest);
    for (int i = DEPTHS; i < argc; i++) {
        const int end = parse_count("a depth", argv[i], own.tokens + RECORDED_QUERIES, longest);
        own.file = NULL;
        feed(context, tokens, own.tokens, end - RECORDED_QUERIES);
        own = (recorder){.file = file, .tokens = end};
        feed(context, tokens, end - RECORDED_QUERIES, end);
        if (!own.layer) fail("the model has no flash attention to record");
    }
    if (ferror(file) || fclose(file) || rename(part, argv[ROWS])) fail("cannot write %s", part);
    llama_free(context);
    llama_model_free(model);
    free(tokens);
    free(part);
    free(text);
    return EXIT_SUCCESS;
}
