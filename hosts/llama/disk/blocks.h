/* A sequence's rows as files. A block is BLOCK_TOKENS tokens, and is named by a chain of hashes of
 * all the tokens up to its end, so sequences share the blocks of their common prefix. A model with
 * snapshots can resume only where one was stored. That file also has the rows after the last block.
 */
#ifndef KVSKIM_BLOCKS_H
#define KVSKIM_BLOCKS_H

#include "disk/layout.h"

enum { BLOCK_TOKENS = 64 };

typedef struct chain {
    int32_t *tokens;
    digest *names; /* the key, and then each whole block's */
    int count, room;
} chain;

/* Keeps its memory. The tokens may be NULL. */
void chain_set(chain *self, digest key, const int32_t *tokens, int count);
void chain_append(chain *self, int32_t token);
void chain_free(chain *self);

/* A context's rows. */
typedef struct blocks {
    layout layout;
    int exact_window; /* the newest tokens, which are not packed yet */
} blocks;

/* Of so many tokens, those that lie in blocks whose rows no longer change. */
int blocks_final(const blocks *self, int tokens);
/* Where the folder's run of blocks from `first` ends, at `most` or before. */
int blocks_found(const chain *tokens, int first, int most);
/* The latest place from `least` to `most` that the folder can resume at, or 0. */
int blocks_best_start(const blocks *self, const chain *tokens, int least, int most);

/* Stores a sequence that holds `count` tokens. *stored of them need no look, and it moves that on.
 * Returns whether it did all, and otherwise leaves the rest for later. */
bool blocks_store(const blocks *self, int id, const chain *tokens, int count, bool snapshot,
                  int *stored);

enum { LOAD_REFUSED = -1 };
/* Replaces a sequence with its first `count` tokens, and returns that count. Otherwise the sequence
 * must be removed, and it returns LOAD_REFUSED, or the most tokens that are worth another try. */
int blocks_load(const blocks *self, int id, const chain *tokens, int count);

#endif
