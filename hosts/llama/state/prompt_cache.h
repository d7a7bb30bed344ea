/* Saved state in which packed rows stay packed, for llama-server's prompt cache. */
#ifndef KVSKIM_PROMPT_CACHE_H
#define KVSKIM_PROMPT_CACHE_H

#include "util/controls.h"

size_t prompt_cache_save(const host_state *llama, size_t full_bytes, uint8_t *to, size_t room);
size_t prompt_cache_restore(const host_state *llama, const uint8_t *from, size_t bytes);

#endif
