/* Reads a text exactly, and records each layer's attention call for the chunk that ends at each
 * depth. */
#include <stdlib.h>
#include <string.h>

#include "chat.h"
#include "files.h"
#include "recorded.h"

static const char usage[] = "usage: record_rows GGUF TEXT ROWS DEPTH...";

static void write_side(FILE *file, const sequence_call *call, const uint8_t *rows, size_t stride) {
    const kvs_view *view = call->view;
    for (int token = 0; token < *call->batch.lengths; token++) {
        const size_t block = call->batch.block_table[token / view->block_tokens];
        const int32_t cell =
            view->slot_map[block * view->block_tokens + token % view->block_tokens];
        fwrite(rows + cell * stride, sizeof(uint16_t), (size_t)view->heads * view->key_width, file);
    }
}

static kvs_status record(void *file, sequence_call call, sequence_server *serve) {
    const kvs_view *view = call.view;
    const kvs_batch *batch = &call.batch;
    if (!file) return serve(call);
    if (!view->slot_map || batch->sliding_window || view->key_width != view->value_width)
        fail("only plain causal attention can be recorded");
    const recorded_call header = {RECORDED_MARK, call.layer,         *batch->lengths,
                                  view->heads,   batch->query_heads, view->key_width,
                                  batch->scale,  batch->softcap};
    fwrite(&header, sizeof header, 1, file);
    write_side(file, &call, view->keys, view->key_token_stride);
    write_side(file, &call, view->values, view->value_token_stride);
    for (int i = 0; i < RECORDED_QUERIES * batch->query_heads; i++)
        fwrite((const uint8_t *)batch->queries + i / batch->query_heads * batch->query_stride +
                   i % batch->query_heads * batch->query_head_stride,
               sizeof(float), view->key_width, file);
    return serve(call);
}

int main(int argc, char **argv) {
    enum { MODEL = 1, TEXT, ROWS, DEPTHS };
    if (argc <= DEPTHS) fail_usage("%s", usage);
    plugin_controls *plugin = engine_attach("dense");
    plugin->hook = record;
    engine model;
    engine_load(&model, ENGINE_KVSKIM,
                (engine_options){argv[MODEL], default_threads(), GGML_TYPE_F16});
    token_list tokens = {0};
    char *text = read_text(argv[TEXT]), *part = format_text("%s.part", argv[ROWS]);
    tokens_append_text(&tokens, &model, text);
    FILE *file = fopen(part, "wbe");
    if (!file) fail("cannot write %s", part);

    const int longest = parse_count("the last depth", argv[argc - 1], 1, tokens.count);
    engine_start(&model, longest);
    for (int i = DEPTHS, done = 0; i < argc; i++) {
        const int end = parse_count("a depth", argv[i], done + RECORDED_QUERIES, longest);
        engines_read(&(const engine *){&model}, 1, tokens.ids + done, end - RECORDED_QUERIES - done,
                     "Reading", &(double){0});
        plugin->user = file;
        engine_feed(&model, tokens.ids + end - RECORDED_QUERIES, RECORDED_QUERIES, 0);
        plugin->user = NULL;
        done = end;
    }
    if (ferror(file) || fclose(file) || rename(part, argv[ROWS])) fail("cannot write %s", part);
    engine_free(&model);
    free(tokens.ids);
    free(part);
    free(text);
    return EXIT_SUCCESS;
}
