/* A seeded run of prompts, steps, overwrites, rollbacks, evictions and copies, on a store. */
#ifndef KVSKIM_TESTS_CONVERSATION_H
#define KVSKIM_TESTS_CONVERSATION_H

#include "stored.h"

/* Each preset, and each way to bring rows back. It ends with NULL. */
extern const char *const every_policy[];

/* A store of two layers, with rows that the policy takes. */
stored *conversation_new(const char *policy, uint64_t seed, int most_tokens);
/* Returns a hash of all outputs. Unless it is NULL, `check` is called after each attention. The
 * scene's rows and index follow the store's, as a host's own cache would. */
uint64_t converse(stored *self, int turns, void (*check)(stored *self));
uint64_t mix_bytes(uint64_t hash, const void *bytes, size_t count);

#endif
