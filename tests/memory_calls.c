/* An ordinary libllama program, which random_use.py runs with and without `kvskim exec`.
 *
 * It makes the call that each line of its input names, and answers with a line of JSON: the result,
 * each sequence's next position, and any logits. Sequence -1 stands for the whole state.
 *
 *     decode (SEQUENCE POSITION TOKEN WANTS_LOGITS)...
 *     seq_rm SEQUENCE FIRST END          seq_cp FROM TO FIRST END        seq_keep SEQUENCE
 *     seq_add SEQUENCE FIRST END SHIFT   clear DATA                      can_shift
 *     save_file SEQUENCE PATH            get_data SEQUENCE PATH
 *     load_file SEQUENCE PATH            set_data SEQUENCE PATH
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

enum { SEQUENCES = 3, MOST_BYTES = 1 << 28, MOST_TOKENS = 8192 };

static struct llama_context *context;

static void require(bool condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "memory_calls: %s\n", what);
    exit(EXIT_FAILURE);
}

/* Takes the next of the line's numbers. */
static int number(char **rest) { return (int)strtol(*rest, rest, 10); }

static int decode(char *rest) {
    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    int outputs[MOST_TOKENS], count = 0;
    while (*rest) {
        const int sequence = number(&rest), position = number(&rest);
        const int i = llama_batch_ext_add_token(batch, sequence, number(&rest));
        require(i >= 0 && llama_batch_ext_set_pos(batch, i, &position), "a bad token");
        if (!number(&rest)) continue;
        llama_batch_ext_set_output_logits(batch, i, true);
        outputs[count++] = i;
    }
    const int result = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch);
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    for (int i = 0; !result && i < count; i++) {
        const float *logits = llama_get_logits_ith(context, outputs[i]);
        printf("%s\"", i ? ", " : ""); /* as text, since JSON has no NaN */
        for (int token = 0; token < vocabulary; token++) printf(" %g", logits[token]);
        putchar('"');
    }
    llama_batch_ext_free(batch);
    return result;
}

static size_t get_data(int sequence, const char *path) {
    size_t size =
        sequence < 0 ? llama_state_get_size(context) : llama_state_seq_get_size(context, sequence);
    uint8_t *bytes = malloc(size);
    FILE *file = fopen(path, "wb");
    require(bytes && file, "cannot save");
    size = sequence < 0 ? llama_state_get_data(context, bytes, size)
                        : llama_state_seq_get_data(context, bytes, size, sequence);
    require(fwrite(bytes, 1, size, file) == size && !fclose(file), "cannot write");
    free(bytes);
    return size;
}

static size_t set_data(int sequence, const char *path) {
    uint8_t *bytes = malloc(MOST_BYTES);
    FILE *file = fopen(path, "rb");
    require(bytes && file, "cannot restore");
    size_t size = fread(bytes, 1, MOST_BYTES, file);
    size = sequence < 0 ? llama_state_set_data(context, bytes, size)
                        : llama_state_seq_set_data(context, bytes, size, sequence);
    fclose(file);
    free(bytes);
    return size;
}

static size_t move_state(const char *name, int sequence, const char *path) {
    llama_token token = 0;
    size_t tokens;
    if (!strcmp(name, "get_data")) return get_data(sequence, path);
    if (!strcmp(name, "set_data")) return set_data(sequence, path);
    if (!strcmp(name, "save_file"))
        return sequence < 0 ? llama_state_save_file(context, path, &token, 1)
                            : llama_state_seq_save_file(context, path, sequence, &token, 1);
    require(!strcmp(name, "load_file"), "no such call");
    return sequence < 0 ? llama_state_load_file(context, path, &token, 1, &tokens)
                        : llama_state_seq_load_file(context, path, sequence, &token, 1, &tokens);
}

static long call(const char *name, char *rest) {
    if (!strcmp(name, "decode")) return decode(rest);
    llama_memory_t memory = llama_get_memory(context);
    const int a = number(&rest);
    if (*rest && rest[1] == '/') return (long)move_state(name, a, rest + 1);
    const int b = number(&rest), c = number(&rest), d = number(&rest);
    if (!strcmp(name, "can_shift")) return llama_memory_can_shift(memory);
    if (!strcmp(name, "seq_rm")) return llama_memory_seq_rm(memory, a, b, c);
    if (!strcmp(name, "seq_cp")) return llama_memory_seq_cp(memory, a, b, c, d), 0;
    if (!strcmp(name, "seq_add")) return llama_memory_seq_add(memory, a, b, c, d), 0;
    if (!strcmp(name, "seq_keep")) return llama_memory_seq_keep(memory, a), 0;
    require(!strcmp(name, "clear"), "no such call");
    return llama_memory_clear(memory, a), 0;
}

int main(int argc, char **argv) {
    require(argc == 7,
            "usage: memory_calls GGUF TOKENS_OF_A_SEQUENCE UBATCH UNIFIED SWA_FULL Q8_0");
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    require(model, "cannot load the model");
    struct llama_context_params parameters = llama_context_default_params();
    parameters.n_seq_max = SEQUENCES;
    parameters.n_ctx = SEQUENCES * number(&argv[2]);
    parameters.n_batch = MOST_TOKENS;
    parameters.n_ubatch = number(&argv[3]);
    parameters.kv_unified = number(&argv[4]);
    parameters.swa_full = number(&argv[5]);
    if (number(&argv[6])) parameters.type_k = parameters.type_v = GGML_TYPE_Q8_0;
    parameters.n_threads = parameters.n_threads_batch = 1;
    context = llama_init_from_model(model, parameters);
    require(context, "cannot make a context");
    puts("ready");
    fflush(stdout);

    char *line = NULL;
    for (size_t room = 0; getline(&line, &room, stdin) > 0; fflush(stdout)) {
        line[strcspn(line, "\n")] = '\0';
        char *rest = line + strcspn(line, " ");
        if (*rest) *rest++ = '\0';
        printf("{\"logits\": [");
        printf("], \"result\": %ld, \"ends\": [", call(line, rest));
        for (int i = 0; i < SEQUENCES; i++)
            printf("%s%d", i ? ", " : "",
                   llama_memory_seq_pos_max(llama_get_memory(context), i) + 1);
        puts("]}");
    }
    free(line);
    llama_free(context);
    llama_model_free(model);
    return EXIT_SUCCESS;
}
