/* Hashes of everything that can change a saved context or result. */
#ifndef KVSKIM_FINGERPRINT_H
#define KVSKIM_FINGERPRINT_H

#include "chat.h"
#include "hash.h"

/* What decides the model's numbers: each of its files, the libraries of llama.cpp and kvskim, their
 * environment, the kernel tier, the threads and the cache type. */
uint64_t hash_engine(const engine *model);
/* Tokens as they are read into a context of this size. */
uint64_t hash_reading(uint64_t hash, const engine *model, const token_list *tokens,
                      int context_tokens);
/* This program, which chooses and judges the replies. */
uint64_t hash_program(uint64_t hash);

#endif
