#include "hash.h"

#include <string.h>

#include "random.h"

uint64_t hash_bytes(uint64_t hash, const void *data, size_t bytes) {
    for (size_t at = 0; at < bytes; at += sizeof hash) {
        uint64_t word = 0;
        if (bytes - at >= sizeof word) {
            memcpy(&word, (const uint8_t *)data + at, sizeof word);
        } else {
            memcpy(&word, (const uint8_t *)data + at, bytes - at);
        }
        hash = random_next(&(uint64_t){hash ^ word});
    }
    return random_next(&(uint64_t){hash ^ bytes});
}

uint64_t hash_text(uint64_t hash, const char *text) { return hash_bytes(hash, text, strlen(text)); }

uint64_t hash_tokens(uint64_t hash, const token_list *tokens) {
    return hash_bytes(hash, tokens->ids, tokens->count * sizeof *tokens->ids);
}
