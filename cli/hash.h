/* Keys for saved work. Each call goes on from the hash that it is given. */
#ifndef KVSKIM_HASH_H
#define KVSKIM_HASH_H

#include "tokens.h"

uint64_t hash_bytes(uint64_t hash, const void *data, size_t bytes);
uint64_t hash_text(uint64_t hash, const char *text);
uint64_t hash_tokens(uint64_t hash, const token_list *tokens);

#endif
