/* The results of one context, by key. In a file, they wait for the next run. */
#ifndef KVSKIM_JOURNAL_H
#define KVSKIM_JOURNAL_H

#include "hash.h"

typedef struct journal {
    char *path;
    cJSON *results;
} journal;

/* With a NULL folder it is kept only in memory. */
journal journal_open(const char *folder, uint64_t key);
const cJSON *journal_find(const journal *self, uint64_t key);
/* Takes over the result. */
const cJSON *journal_add(journal *self, uint64_t key, cJSON *result);
void journal_free(journal *self);

#endif
