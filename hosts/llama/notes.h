/* What one layer's exact attention tells a scorer: the latest queries, and each token's mass. */
#ifndef KVSKIM_NOTES_H
#define KVSKIM_NOTES_H

#include "controls.h"

struct layer_notes {
    size_t bytes;
    int end;    /* one past the latest token whose query was noted */
    int streak; /* tokens in a row, up to there, that were */
    int held;   /* of those, the latest, whose queries are here */
    int capacity, heads, width, mass_heads;
    float scale, softcap;
    /* queries[capacity][heads][width], lse[capacity][heads], then mass[end][mass_heads] */
    _Alignas(size_t) float numbers[];
};

/* One sequence's queries, which have been attended. */
typedef struct noted_call {
    const kvs_view *view;
    const kvs_batch *batch;
    const float *lse;
    int queries;
    const int64_t *slots; /* of all its tokens, the queries' last */
    int tokens;
} noted_call;

/* Makes or moves *notes, as realloc does. */
kvs_status notes_add(kvs_context *context, layer_notes **notes, const noted_call *call,
                     int window_queries, bool sums_attention);
void notes_truncate(layer_notes *notes, int tokens);
layer_notes *notes_copy(const layer_notes *notes);
/* Whether the policy can score a sequence of this length by them. They may be NULL. */
bool notes_suffice(const layer_notes *notes, const kvs_policy_info *policy, int tokens);
/* kvs_store_evict, ranked by them. */
kvs_status notes_evict(kvs_context *context, const layer_notes *notes,
                       const kvs_policy_info *policy, kvs_store *store, int layer);

#endif
