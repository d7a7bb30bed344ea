/* A store that is fed from a scene of one sequence. Every layer gets the same rows. */
#ifndef KVSKIM_TESTS_STORED_H
#define KVSKIM_TESTS_STORED_H

#include "scene_asserts.h"

typedef struct stored {
    scene *scene;
    kvs_context *context; /* the scene's */
    kvs_store *store;
    int layers, tokens;
    bool replays; /* the policy does, so that an eviction starts with one */
    /* Both or neither. They surround each call that can fail, which repeats while `after` says. */
    void (*before)(struct stored *self);
    bool (*after)(struct stored *self, kvs_status status);
} stored;

#define assert_ok(call) assert_int_equal(call, KVS_OK)

stored *stored_new(shape wanted, const char *policy, int layers);
/* Puts an empty store in place of the present one. */
void stored_restart(stored *self, const char *policy);
void stored_free(stored *self);

void stored_append(stored *self, int count);
/* Appends the scene's next tokens, and attends with its first `count` queries. The scene's oracle
 * then sees the rows that layer 0 holds. */
void stored_feed(stored *self, int count);
void stored_evict(stored *self, const kvs_ranking *ranking);
void stored_truncate(stored *self, int tokens);
/* Goes on with a copy of the store, and frees the store itself. */
void stored_swap_for_copy(stored *self);
/* All layers' exports, end to end. The caller frees them. */
uint8_t *stored_export(stored *self, size_t *size);
/* Goes on with what an export and an import make of the store. */
void stored_swap_for_import(stored *self, const char *policy);

kvs_store_info stored_info(const stored *self, int layer);
bool stored_holds(const stored *self, int layer, int head, int position);
/* The list ends with -1. */
void assert_holds_just(const stored *self, int head, const int *positions);

#endif
