/* A selector decides which rows a decode step reads, by writing the masks of its work lists. */
#ifndef KVS_SELECTOR_H
#define KVS_SELECTOR_H

#include "attend/integer.h"
#include "attend/merge.h"
#include "cache/index.h"
#include "cache/sequence.h"
#include "cuda/method.h"

/* A decode query, with its drafts if rows are packed, or a run of prefill queries. */
typedef struct kvs_step {
    const kvs_call *call;
    const kvs_settings *settings;
    const kvs_index *index;
    kvs_layer *layer; /* NULL unless a keeper chose the pinned rows */
    kvs_queries queries;
    int dense_rows; /* that a KV head would read with no policy; -1 in prefill */

    kvs_pages pinned; /* always read */
    kvs_pages
        strays; /* the same: archived pages that are not candidates, or prefill's packed ones */
    kvs_pages
        candidates;    /* what the selector chooses from, oldest first, or decode's packed pages */
    kvs_far_pages far; /* in integer prefill; the pinned ones and the strays are the rest */
    /* [KV heads][held_words], or NULL: a bit for each token that is both pinned and elsewhere. */
    const uint64_t *held;
    size_t held_words;

    float *partials; /* [sets][lanes]. The first set sums the rows that have been read */
    kvs_list *lists; /* one for each split of the candidates */
    const struct kvs_choice *choices; /* one for each KV head, if there are candidates */
    kvs_fallback fallback;            /* what to count if every row is read */
} kvs_step;

/* One KV head's choice in one step. It looks at no other head, since tensor parallelism may put
 * those on another device. */
typedef struct kvs_choice {
    kvs_step *step;
    const kvs_call *call;
    int head;
    void *state; /* the selector's; it starts as zeros */
} kvs_choice;

/* The hooks run in this order, and any may be NULL. Those that take a list do the work that grows
 * with the length: each runs for every split of the candidates, on that split's thread. By the end
 * of `emit` the head's masks must be set. */
typedef struct kvs_selector {
    /* What the index holds for each candidate, or NULL. */
    const kvs_format *summary;
    kvs_gpu_method gpu;
    /* With fewer rows, or in a view that it does not suit, a step reads all. */
    int least_rows;
    bool (*suits)(const kvs_view *view);

    size_t state_bytes;
    /* Only this can fail. It must change nothing that a caller can see. */
    kvs_status (*prepare)(const kvs_choice *choice);
    /* Scratch lasts only from `score` to `emit`. Heads take turns at it, so it stays in a cache. */
    void (*take)(const kvs_choice *choice, kvs_arena *lasting, kvs_arena *scratch);

    /* How often, after the first, the hooks from `open` to `emit` run and their rows are read. */
    int more_rounds;
    void (*open)(const kvs_choice *choice, int round);
    void (*score)(const kvs_choice *choice, kvs_list *list);
    void (*tally)(const kvs_choice *choice, kvs_list *list);
    void (*cut)(const kvs_choice *choice);
    /* It may put a term for the unread rows in the list's partials. */
    void (*emit)(const kvs_choice *choice, kvs_list *list);

    /* On the caller's thread, once the outputs are written. */
    void (*close)(const kvs_choice *choice);
} kvs_selector;

/* A lane is one of the head's query heads. */
static inline float *kvs_lane_partial(const kvs_choice *choice, float *partials, int lane) {
    return partials +
           (choice->head * choice->call->group + lane) * kvs_partial_floats(choice->call);
}

/* The log of a lane's mass on the rows that have been read. */
static inline float kvs_mass_read(const kvs_choice *choice, int lane) {
    return kvs_partial_lse(choice->call, kvs_lane_partial(choice, choice->step->partials, lane),
                           choice->head * choice->call->group + lane);
}

/* The rows of an archived page that are not among a KV head's pinned ones. */
static inline uint64_t kvs_rows_on_offer(const kvs_step *step, const kvs_item *item, int head) {
    if (!step->held) return item->rows;
    const uint64_t *words = step->held + head * step->held_words + item->position / KVS_PAGE;
    const int shift = item->position % KVS_PAGE;
    if (shift < 0) return item->rows & ~(words[0] << -shift); /* its first rows are gone */
    return item->rows & ~(words[0] >> shift | (shift ? words[1] << (KVS_PAGE - shift) : 0));
}

/* Writes a lane's scaled query, and zeros up to `floats`. */
void kvs_scale_query(const kvs_choice *choice, int lane, float *scaled, size_t floats);

enum { KVS_ENTRIES_AHEAD = 2 * KVS_STRIP };

/* Lists a head's summaries for up to KVS_PAGE of a list's pages from `first`, and returns how many.
 * KVS_ENTRIES_AHEAD more follow, to prefetch: those of the next pages, or of the next head. */
int kvs_list_entries(const kvs_choice *choice, const kvs_list *list, int first,
                     const uint8_t *entries[KVS_PAGE + KVS_ENTRIES_AHEAD]);

#endif
