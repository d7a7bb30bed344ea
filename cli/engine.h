/* Runs a model through libllama, with the plug-in or as stock llama.cpp. Failures exit. */
#ifndef KVSKIM_ENGINE_H
#define KVSKIM_ENGINE_H

#include "cli.h"
#include "json.h"
#include "llama.h"
#include "util/controls.h"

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
    struct llama_batch_ext *batch;
    bool shares_model; /* with another engine, which frees it */
    char *opening;     /* see chat_open */
    const char *closing;
    char *turn; /* see chat_open_turns */
    /* If these are set, the plug-in is switched to them whenever this engine runs. */
    const char *policy;
    plugin_stats *stats;
} engine;

typedef struct saved_state {
    uint8_t *bytes;
    size_t size;
} saved_state;

/* Loads the plug-in. Call it once, before the rest. */
plugin_controls *engine_attach(const char *policy);
enum ggml_type parse_cache_type(const char *name);

void engine_load(engine *self, engine_kind kind, engine_options options);
/* A second engine on the same weights, which must be freed first. */
engine engine_share(const engine *other, engine_kind kind);
/* The path of one of the model's files, or NULL past the last. The caller frees it. */
char *engine_model_file(const engine *self, int number);
/* Makes an empty cache for `tokens` tokens, in place of any earlier one. */
void engine_start(engine *self, int tokens);
void engine_free(engine *self);

/* Appends tokens in one batch, and keeps the logits of the last `outputs` of them. */
void engine_feed(const engine *self, const llama_token *tokens, int count, int outputs);
/* Appends a long run of tokens to each engine, with a progress line unless `what` is NULL. They
 * take turns batch by batch, so a busy moment slows all alike. Adds their times to seconds[]. */
void engines_read(const engine *const *engines, int engine_count, const llama_token *tokens,
                  int count, const char *what, double *seconds);
saved_state engine_save(const engine *self);
/* Returns false, with the cache empty, if the state does not fit this engine. */
bool engine_restore(const engine *self, saved_state state);

#endif
