/* Runs a model through libllama, with the plug-in or as stock llama.cpp. Failures exit. */
#ifndef KVSKIM_ENGINE_H
#define KVSKIM_ENGINE_H

#include "cli.h"
#include "link.h"
#include "llama.h"

enum { BATCH_TOKENS = 512 };

typedef enum engine_kind { ENGINE_KVSKIM, ENGINE_STOCK_FLASH, ENGINE_STOCK_NO_FLASH } engine_kind;

typedef struct engine_options {
    const char *model_path;
    int threads;
    enum ggml_type cache_type;
} engine_options;

typedef struct engine {
    engine_kind kind;
    engine_options options;
    struct llama_model *model;
    const struct llama_vocab *vocab;
    struct llama_context *context;
} engine;

typedef struct saved_state {
    uint8_t *bytes;
    size_t size;
} saved_state;

/* Loads the plug-in. Call it once, before the rest. */
plugin_controls *engine_attach(const char *policy);
enum ggml_type parse_cache_type(const char *name);

void engine_load(engine *self, engine_kind kind, engine_options options);
/* Makes an empty cache for `tokens` tokens, in place of any earlier one. */
void engine_start(engine *self, int tokens);
void engine_free(engine *self);

/* Appends tokens in one batch, and keeps the logits of the last `outputs` of them. */
void engine_feed(const engine *self, const llama_token *tokens, int count, int outputs);
/* Appends a long run of tokens with a progress line, and returns the seconds that it took. */
double engine_read(const engine *self, const llama_token *tokens, int count, const char *what);
saved_state engine_save(const engine *self);
/* Returns false, with the cache empty, if the state does not fit this engine. */
bool engine_restore(const engine *self, saved_state state);

#endif
