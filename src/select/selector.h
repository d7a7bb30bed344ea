/* A selector decides which rows a decode step reads, by writing the masks of its work lists. */
#ifndef KVS_SELECTOR_H
#define KVS_SELECTOR_H

#include "attend/lists.h"
#include "attend/merge.h"
#include "cache/index.h"
#include "cache/sequence.h"
#include "cuda/method.h"

/* A decode query, or a run of prefill queries. */
typedef struct kvs_step {
    const kvs_call *call;
    const kvs_settings *settings;
    const kvs_index *index;
    kvs_layer *layer; /* NULL unless a keeper chose the pinned rows */
    kvs_queries queries;
    int dense_rows; /* that a KV head would read with no policy; -1 in prefill */

    kvs_pages pinned;     /* always read */
    kvs_pages strays;     /* the same: archived pages that have no summary */
    kvs_pages candidates; /* what the selector chooses from, oldest first */
    /* [KV heads][held_words], or NULL: a bit for each token that is both pinned and archived. */
    const uint64_t *held;
    size_t held_words;

    float *partials;       /* [sets][lanes]. The first set sums the rows that have been read */
    kvs_list *lists;       /* one for each split of the candidates */
    kvs_fallback fallback; /* what to count if every row is read */
    void *state;           /* the selector's */
} kvs_step;

/* The hooks run in this order, and any may be NULL. Those that take a KV head run once for each.
 * Those that take a list do the work that grows with the length, each on its list's thread. By the
 * end of `emit` every mask of the candidates must be set. */
typedef struct kvs_selector {
    /* What the index holds for each candidate, or NULL. */
    const kvs_format *summary;
    kvs_gpu_method gpu;
    /* With fewer rows, or in a view that it does not suit, a step reads all. */
    int least_rows;
    bool (*suits)(const kvs_view *view);

    size_t state_bytes;
    /* Only this can fail. It must change nothing that a caller can see. */
    kvs_status (*prepare)(kvs_step *step);
    /* Scratch lasts from the first `open` to the last `emit`. */
    void (*take)(kvs_arena *arena, kvs_step *step);

    /* How often, after the first, the hooks from `open` to `emit` run and their rows are read. */
    int more_rounds;
    void (*open)(kvs_step *step, int head, int round);
    void (*score)(kvs_step *step, kvs_list *list);
    void (*tally)(kvs_step *step, kvs_list *list);
    void (*cut)(kvs_step *step, int head);
    /* It may put a term for the unread rows in the list's partials. */
    void (*emit)(kvs_step *step, kvs_list *list);

    /* On the caller's thread, once the outputs are written. */
    void (*close)(kvs_step *step);
} kvs_selector;

/* The log of a query head's mass on the rows that have been read. */
static inline float kvs_mass_read(const kvs_step *step, int query_head) {
    const kvs_call *call = step->call;
    return kvs_partial_lse(call, step->partials + query_head * kvs_partial_floats(call),
                           query_head);
}

/* The rows of an archived page that are not among a KV head's pinned ones. */
static inline uint64_t kvs_rows_on_offer(const kvs_step *step, const kvs_item *item, int head) {
    if (!step->held) return item->rows;
    const uint64_t *words = step->held + head * step->held_words + item->position / KVS_PAGE;
    const int shift = item->position % KVS_PAGE;
    return item->rows & ~(words[0] >> shift | (shift ? words[1] << (KVS_PAGE - shift) : 0));
}

enum { KVS_ENTRIES_AHEAD = 2 * KVS_STRIP };

/* Lists a head's summaries for up to KVS_PAGE of a list's pages from `first`, and returns how many.
 * KVS_ENTRIES_AHEAD more follow, to prefetch. */
static inline int kvs_list_entries(const kvs_step *step, const kvs_list *list, int head, int first,
                                   const uint8_t *entries[KVS_PAGE + KVS_ENTRIES_AHEAD]) {
    const int count = kvs_min(list->count - first, KVS_PAGE);
    for (int i = 0; i < kvs_round_up(count, KVS_STRIP) + KVS_ENTRIES_AHEAD; i++) {
        const int page = kvs_page_of(list, kvs_min(first + i, list->count - 1));
        entries[i] = kvs_index_entry(step->index, head,
                                     kvs_index_page(step->index, list->pages->items[page].slot));
    }
    return count;
}

#endif
