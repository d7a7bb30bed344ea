/* What is known of a context's sequences. A prompt's tokens are deferred for as long as the folder
 * has their rows: the host is told that they were computed. At the first miss or output, the rows
 * are loaded at once and the rest is computed. */
#ifndef KVSKIM_FOLLOWER_H
#define KVSKIM_FOLLOWER_H

#include "disk/blocks.h"

/* LoRA adapters and their scales, as a context has had them. */
typedef struct adapter_set {
    struct adapter_set *next;
    digest key;
    size_t count;
    void **list;
    float *scales;
} adapter_set;

typedef struct followed {
    chain chain;
    int held;   /* of those tokens, the ones in llama.cpp's memory; the rest are deferred */
    int stored; /* those that are known to be in the folder's blocks */
    int loaded, snapshot_at;
    adapter_set *adapters;
    bool lost;     /* more follows in memory, which is not known; nothing is deferred */
    bool stale;    /* its rows may not be those of a plain reading, and are not stored */
    bool broken;   /* deferred tokens could not be computed, so its batches fail */
    bool shares;   /* cells with another sequence */
    bool replying; /* its last batch had outputs */
} followed;

enum { ALL_INDEXES_FIRST = -1 }; /* as an index_count */

typedef struct follower {
    struct follower *next;
    llama_context *context;
    llama_memory *memory;
    blocks blocks;
    digest key, control_vector;
    enum { UNTRIED, FOLLOWING, STOPPED } state;
    int vocabulary, sliding_window, window_queries;
    bool is_hybrid;
    bool embeds, is_non_causal; /* for now */
    /* llama.cpp makes a shift, and a copy between streams, only with its next batch. */
    bool is_pending, is_shifting, has_shifted;
    adapter_set *adapters, *adapter_sets;
    followed *sequences;
    int sequence_count;

    int32_t *indexes; /* of the last batch's tokens, in what was left of it */
    int index_count;
    struct {
        int id, position;
    } sole_output; /* of the last batch; no id if it had none or several */
    struct remembered *remembered;
} follower;

/* The one with this id, or under 0 all of them. The follower may be NULL. */
// NOLINTBEGIN(bugprone-macro-parentheses): it declares i
#define FOR_SEQUENCES(self, id, i)                                                                 \
    for (int i = (id) < 0 ? 0 : (id);                                                              \
         (self) && (i) < (self)->sequence_count && ((id) < 0 || (i) == (id)); (i)++)
// NOLINTEND(bugprone-macro-parentheses)

/* By its context or its memory, or NULL. */
follower *follower_of(const void *handle);
/* NULL for an id that the context does not have. */
followed *follower_sequence(follower *self, int id);
/* Says once for each cause that these tokens are computed as usual. */
void follower_explain(const char *what, const char *cause);
/* For good. The cause may be NULL. Takes a NULL follower, as do all that take a negative id. */
void follower_stop(follower *self, const char *cause);

/* Tries to leave nothing deferred. If that fails, nothing is lost, and the state must not be saved.
 */
bool follower_can_save(follower *self, int id);
/* The same for a context's whole state, which has the rows before a sliding window too. */
bool follower_can_save_all(follower *self);
/* Leaves nothing deferred. */
void follower_catch_up(follower *self, int id);
/* The same, and makes again the rows before a sliding window, which a snapshot lacks. */
void follower_fill_in(follower *self, int id);
/* Its tokens from `first` on are about to become unknown. The cause may be NULL. */
void follower_lose(follower *self, int id, int first, const char *cause);
/* It has become unknown or empty. */
void follower_forget(follower *self, int id);

static inline bool defers(const followed *own) { return own && own->held < own->chain.count; }
int follower_tokens_in_memory(const follower *self, int id);
/* The key of a chain that starts under these adapters. */
digest follower_key(const follower *self, const adapter_set *adapters);
/* Learns the layout on this empty sequence, before the first batch. */
void follower_begin(follower *self, int id);
/* Loads what it can up to `most`, and computes what is then still deferred before `end`. Returns a
 * batch's result. */
int follower_settle(follower *self, int id, int most, int end);
/* Takes the rows out of memory, which leaves all its tokens deferred. */
void follower_unload(follower *self, int id);
/* llama.cpp has removed its tokens from `count` on. */
void follower_cut(follower *self, int id, int count);
void follower_note_batch_run(follower *self);

/* Where a sequence has got to, which decides how soon after the last snapshot another is due. */
typedef enum pause_kind { AT_BOUNDARY, IN_REPLY, IN_PROMPT } pause_kind;
void follower_store(follower *self, int id, pause_kind pause);

#endif
