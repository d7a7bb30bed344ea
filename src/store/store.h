/* One sequence's cache, owned by the library. */
#ifndef KVS_STORE_H
#define KVS_STORE_H

#include "store/archive.h"
#include "store/vestige.h"
#include "store/window.h"

typedef struct kvs_layer {
    kvs_packed rows;  /* its scores are h2o's sums, or else those of the latest eviction */
    kvs_index *index; /* of the rows, or under recall=skim of the archive */
    kvs_query_ring queries;
    kvs_vestige vestige;
    int tokens;
    int evicted_at;     /* every head has all the tokens from here on */
    int archived;       /* tokens in the archive */
    int sliding_window; /* of its batches */
    int expired;        /* tokens before this one left the window, and their rows are gone */
    bool attended;
    bool generating;          /* no prompt has come since the latest eviction */
    double preference, share; /* under cake, from the latest prompt */
} kvs_layer;

struct kvs_store {
    kvs_policy policy;
    kvs_allocator allocator;
    kvs_archive archive;
    int layer_count;
    kvs_layer layers[];
};

kvs_status kvs_check_layer(kvs_context *context, const kvs_store *store, int layer);
/* Checks a batch of the layer's last tokens. The call points at `longest`. */
kvs_status kvs_open_store_call(kvs_context *context, const kvs_layer *layer, const kvs_batch *batch,
                               int32_t *longest, kvs_call *call);
void kvs_forget_index(kvs_layer *layer);
bool kvs_eviction_is_due(const kvs_store *store, const kvs_layer *layer);
kvs_status kvs_skim_step(const kvs_call *call, kvs_store *store, int number);

#endif
