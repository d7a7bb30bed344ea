/* The calls of libllama and ggml that the cache folder makes or stands before. Its library is
 * preloaded before any of theirs, and is built without them. */
#ifndef KVSKIM_LIBLLAMA_H
#define KVSKIM_LIBLLAMA_H

#include "preload/attach.h"

typedef struct llama_model llama_model;
typedef struct llama_context llama_context;
typedef struct llama_memory llama_memory;
typedef struct llama_batch_ext llama_batch_ext;

typedef struct llama_batch {
    int32_t count, *tokens;
    float *embeddings;
    int32_t *positions, *sequence_counts, **sequences;
    int8_t *outputs;
} llama_batch;

/* A model's or a context's, whose fields move between releases. Larger than either, which does no
 * harm, since a struct of that size is passed in memory. */
typedef struct llama_parameters {
    uint8_t bytes[256];
} llama_parameters;
#define TAKES_PARAMETERS EXPORTED __attribute__((no_sanitize_address))

enum { LLAMA_PARTIAL_ONLY = 1, LLAMA_PROCESS_DECODE = 1 };
enum { LLAMA_NO_ROOM = 1, LLAMA_FATAL = -3 }; /* results of a batch */

llama_parameters llama_model_default_params(void);
llama_parameters llama_context_default_params(void);
const void *llama_model_get_vocab(const llama_model *model);
int32_t llama_vocab_n_tokens(const void *vocabulary);
int32_t llama_model_meta_val_str(const llama_model *model, const char *key, char *to, size_t room);
int32_t llama_model_n_ctx_train(const llama_model *model);
int32_t llama_model_n_swa(const llama_model *model);
bool llama_model_is_hybrid(const llama_model *model);
bool llama_model_has_encoder(const llama_model *model);
uint32_t llama_n_ctx_seq(const llama_context *context);
uint32_t llama_n_batch(const llama_context *context);
uint32_t llama_n_seq_max(const llama_context *context);
int llama_pooling_type(const llama_context *context);
llama_memory *llama_get_memory(const llama_context *context);

EXPORTED int32_t llama_decode(llama_context *context, llama_batch batch);
EXPORTED int32_t llama_set_adapters_lora(llama_context *context, void **list, size_t count,
                                         float *scales);
EXPORTED bool llama_memory_seq_rm(llama_memory *memory, int32_t id, int32_t first, int32_t end);
EXPORTED int32_t llama_memory_seq_pos_min(llama_memory *memory, int32_t id);
EXPORTED int32_t llama_memory_seq_pos_max(llama_memory *memory, int32_t id);
EXPORTED size_t llama_state_seq_get_size_ext(llama_context *context, int32_t id, uint32_t flags);
EXPORTED size_t llama_state_seq_get_data_ext(llama_context *context, uint8_t *to, size_t room,
                                             int32_t id, uint32_t flags);
EXPORTED size_t llama_state_seq_set_data_ext(llama_context *context, const uint8_t *from,
                                             size_t bytes, int32_t id, uint32_t flags);

void *libllama_find(const char *symbol, const void *caller);
/* One of its calls that could change a sequence or its rows out of our sight, or NULL. */
const char *libllama_unknown_call(void);

/* The function that would have been called without this library. */
#define NEXT(function) ((__typeof__(&(function)))NEXT_NAMED(#function))
#define NEXT_NAMED(symbol)                                                                         \
    __extension__({                                                                                \
        static void *_Atomic found;                                                                \
        if (!found) found = libllama_find(symbol, __builtin_return_address(0));                    \
        (void *)found;                                                                             \
    })

/* For the many calls whose arguments and result are all in integer registers, and that only need
 * a statement before or after. The first argument is `first`, and the next two are `a` and `b`. */
#define STAND_IN(function, symbol, before, after)                                                  \
    EXPORTED intptr_t function(void *first, intptr_t a, intptr_t b, intptr_t c,                    \
                               intptr_t d) __asm__(symbol);                                        \
    intptr_t function(void *first, intptr_t a, intptr_t b, intptr_t c, intptr_t d) {               \
        before;                                                                                    \
        const intptr_t result = ((__typeof__(&(function)))NEXT_NAMED(symbol))(first, a, b, c, d);  \
        after;                                                                                     \
        return result;                                                                             \
    }
#define BEFORE(function, statement) STAND_IN(function, #function, statement, )
#define AFTER(function, statement) STAND_IN(function, #function, , statement)

#endif
