/* The key: a digest of all that decides a token's rows, apart from the tokens and the adapters. */
#ifndef KVSKIM_KEY_H
#define KVSKIM_KEY_H

#include "disk/digest.h"
#include "disk/libllama.h"

/* Of the files that a model or a LoRA adapter was loaded from. False if that was not seen. */
bool key_of_weights(const void *weights, digest *key);
void key_forget_weights(const void *weights);
/* Returns NULL, or why this context's rows cannot be named. */
const char *key_of_context(const llama_model *model, const llama_context *context,
                           const llama_parameters *given, digest *key);

#endif
