/* Stands before the calls that save and restore state. Its bytes stay as they are, and we remember
 * by their hash which tokens they hold, so that a sequence is still known when it comes back. */
#include "disk/state_calls.h"

#include <string.h>

#include "disk/follower.h"
#include "util/util.h"

#define RESTORED "it was restored from a file, or from state whose tokens are not known"

/* A hybrid's or sliding-window model's checkpoint of a sequence with deferred tokens would need a
 * load of its own. This stands in for it, with the tokens after it. llama.cpp would refuse it. */
typedef struct ticket {
    char magic[8];
    digest key;
} ticket;

static const char ticket_magic[8] = "KVSKtckt";

typedef struct remembered {
    struct remembered *next; /* and older */
    digest state, key;
    int count;
    bool lost, stale;
    int32_t tokens[];
} remembered;

void forget_states(remembered **link) {
    for (remembered *old; (old = *link); free(old)) *link = old->next;
}

static void remember(follower *self, const followed *own, const uint8_t *state, size_t bytes) {
    enum { MOST_BYTES = 16 << 20 };
    const size_t token_bytes = own->chain.count * sizeof *own->chain.tokens;
    remembered *added = reallocate(NULL, 1, sizeof *added + token_bytes),
               **link = &self->remembered;
    *added = (remembered){
        *link,     digest_of((digest){0}, state, bytes), *own->chain.names, own->chain.count,
        own->lost, own->stale || self->is_pending};
    memcpy(added->tokens, own->chain.tokens, token_bytes);
    *link = added;
    for (size_t total = 0; *link && total < MOST_BYTES; link = &(*link)->next)
        total += sizeof **link + (*link)->count * sizeof(int32_t);
    forget_states(link);
}

/* The adapters under which a chain has this key, or NULL. */
static adapter_set *adapters_for(const follower *self, digest key) {
    adapter_set *set = self->adapter_sets;
    while (set && !is_same_digest(follower_key(self, set), key)) set = set->next;
    return set;
}

static bool recall(follower *self, followed *own, const uint8_t *state, size_t bytes) {
    const digest hash = digest_of((digest){0}, state, bytes);
    const remembered *found = self->remembered;
    while (found && !is_same_digest(found->state, hash)) found = found->next;
    adapter_set *adapters = found ? adapters_for(self, found->key) : NULL;
    if (!adapters) return false;
    chain_set(&own->chain, found->key, found->tokens, found->count);
    *own = (followed){own->chain,
                      .held = found->count,
                      .adapters = adapters,
                      .lost = found->lost,
                      .stale = found->stale || self->is_pending,
                      .snapshot_at = found->count,
                      .replying = true};
    return true;
}

static bool redeem(follower *self, int id, kvs_reader in) {
    followed *own = &self->sequences[id];
    ticket given;
    kvs_take(&in, &given, sizeof given);
    adapter_set *adapters = adapters_for(self, given.key);
    /* A context is also stopped when one of its adapters is freed. */
    if (!adapters || (adapters->count && self->state == STOPPED)) return false;
    follower_unload(self, id);
    follower_forget(self, id);
    own->adapters = adapters;
    chain_set(&own->chain, given.key, NULL, 0);
    for (int32_t token; kvs_take(&in, &token, sizeof token);) chain_append(&own->chain, token);
    return true;
}

/* ---- One sequence ---- */

/* With nowhere to write, it gives the size. 0 if no ticket is called for. */
static size_t write_ticket(follower *self, int id, uint32_t flags, kvs_writer out) {
    const followed *own = follower_sequence(self, id);
    if (!defers(own) || !(flags & LLAMA_PARTIAL_ONLY) || !self->blocks.layout.has_snapshots)
        return 0;
    kvs_put(&out, ticket_magic, sizeof ticket_magic);
    kvs_put(&out, own->chain.names, sizeof(digest));
    kvs_put(&out, own->chain.tokens, own->chain.count * sizeof *own->chain.tokens);
    return out.used;
}

/* The other preloaded library keeps state packed if llama-server is the caller. */
#define FOR_CALLER(call)                                                                           \
    __extension__({                                                                                \
        kvskim_caller = __builtin_return_address(0);                                               \
        const size_t result = call;                                                                \
        kvskim_caller = NULL;                                                                      \
        result;                                                                                    \
    })

size_t llama_state_seq_get_size_ext(llama_context *context, int32_t id, uint32_t flags) {
    follower *self = follower_of(context);
    const size_t bytes = write_ticket(self, id, flags, (kvs_writer){0});
    if (bytes) return bytes;
    follower_can_save(self, id); /* only the data can fail: llama-server would keep 0 bytes */
    return FOR_CALLER(NEXT(llama_state_seq_get_size_ext)(context, id, flags));
}

size_t llama_state_seq_get_data_ext(llama_context *context, uint8_t *to, size_t room, int32_t id,
                                    uint32_t flags) {
    follower *self = follower_of(context);
    size_t bytes = write_ticket(self, id, flags, (kvs_writer){to, room, 0});
    if (bytes) return bytes <= room ? bytes : 0;
    if (!follower_can_save(self, id)) return 0;
    bytes = FOR_CALLER(NEXT(llama_state_seq_get_data_ext)(context, to, room, id, flags));
    const followed *own = follower_sequence(self, id);
    if (bytes && own && own->chain.count && !flags && self->state == FOLLOWING)
        remember(self, own, to, bytes);
    return bytes;
}

/* A checkpoint takes the sequence back. The host then removes the later rows of the other layers.
 */
static void note_checkpoint(follower *self, int id) {
    followed *own = &self->sequences[id];
    const int count = follower_tokens_in_memory(self, id);
    if (count > own->chain.count) own->lost = true;
    own->loaded = 0;
    own->stale |= self->has_shifted;
    if (count) follower_cut(self, id, count);
}

size_t llama_state_seq_set_data_ext(llama_context *context, const uint8_t *from, size_t bytes,
                                    int32_t id, uint32_t flags) {
    follower *self = follower_of(context);
    followed *own = follower_sequence(self, id);
    if (own && bytes > sizeof(ticket) && memcmp(from, ticket_magic, sizeof ticket_magic) == 0)
        return redeem(self, id, (kvs_reader){from, bytes}) ? bytes : 0;
    follower_catch_up(self, id);
    if (!flags) follower_store(self, id, AT_BOUNDARY);
    const size_t read =
        FOR_CALLER(NEXT(llama_state_seq_set_data_ext)(context, from, bytes, id, flags));
    if (flags & LLAMA_PARTIAL_ONLY && read == STATE_HEADER_BYTES)
        return read; /* of a plain cache */
    if (own && read && flags & LLAMA_PARTIAL_ONLY && self->blocks.layout.has_snapshots) {
        note_checkpoint(self, id);
    } else if (!own || !read || flags || !recall(self, own, from, read)) {
        follower_forget(self, id);
        if (own && own->lost && self->state == FOLLOWING) follower_explain("a sequence", RESTORED);
    }
    return read;
}

EXPORTED size_t llama_state_seq_get_size(llama_context *context, int32_t id) {
    return llama_state_seq_get_size_ext(context, id, 0);
}

EXPORTED size_t llama_state_seq_get_data(llama_context *context, uint8_t *to, size_t room,
                                         int32_t id) {
    return llama_state_seq_get_data_ext(context, to, room, id, 0);
}

EXPORTED size_t llama_state_seq_set_data(llama_context *context, const uint8_t *from, size_t bytes,
                                         int32_t id) {
    return llama_state_seq_set_data_ext(context, from, bytes, id, 0);
}

BEFORE(llama_state_seq_save_file, if (!follower_can_save(follower_of(first), b)) return 0)

/* A file may have been saved under other settings, so its rows never reach the folder. */
EXPORTED size_t llama_state_seq_load_file(llama_context *context, const char *path, int32_t id,
                                          int32_t *tokens, size_t room, size_t *count) {
    follower_lose(follower_of(context), id, 0, RESTORED);
    return NEXT(llama_state_seq_load_file)(context, path, id, tokens, room, count);
}

/* ---- The whole context, also by older names ---- */

#define SAVES(function) BEFORE(function, if (!follower_can_save_all(follower_of(first))) return 0)
#define RESTORES(function) BEFORE(function, follower_lose(follower_of(first), -1, 0, RESTORED))
SAVES(llama_state_get_size)
SAVES(llama_state_get_data)
SAVES(llama_state_save_file)
SAVES(llama_get_state_size)
SAVES(llama_copy_state_data)
SAVES(llama_save_session_file)
RESTORES(llama_state_set_data)
RESTORES(llama_state_load_file)
RESTORES(llama_set_state_data)
RESTORES(llama_load_session_file)
