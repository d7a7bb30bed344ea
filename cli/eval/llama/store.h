/* The folder where contexts' states and finished results wait for the next run. Files are named by
 * a hash of all that they depend on, so a stale one is never read, and any can be deleted. */
#ifndef KVSKIM_STORE_H
#define KVSKIM_STORE_H

#include "engine.h"
#include "suite.h"

typedef struct store {
    char *folder;
    const engine *model;
    uint64_t state_key;    /* see hash_engine */
    uint64_t observed_key; /* that, and what the policies observe; 0 if none */
    uint64_t result_key;   /* that, and this program */
    bool full;
} store;

/* A context that has been read. */
typedef struct saved_context {
    saved_state rows;
    saved_state observed; /* of its queries, for the policies that score by them */
} saved_context;

/* A NULL folder is the one in the user's cache. */
store store_open(const char *folder, const engine *model, const kvs_policy_info *observes);
/* The same folder, for contexts that are read in another way; see reading_key. */
store store_for_reading(const store *self, uint64_t reading);
/* What a context's file is named by, from one of the store's keys. */
uint64_t store_name(const store *self, uint64_t key, const eval_context *context);
/* The size of the context's files, or 0 if one is missing. */
size_t store_context_bytes(const store *self, const eval_context *context);
/* Has no rows if a file is missing or damaged. */
saved_context store_load_context(const store *self, const eval_context *context);
/* A full disk gets a warning, and the run goes on. */
void store_save_context(store *self, const eval_context *context, saved_context saved);

#endif
