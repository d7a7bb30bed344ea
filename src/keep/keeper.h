/* A keeper decides which of a store's rows stay, for every step to read. */
#ifndef KVS_KEEPER_H
#define KVS_KEEPER_H

#include "cache/sequence.h"
#include "pack/pack.h"

typedef enum kvs_layer_rule {
    KVS_LAYERS_EQUAL,
    KVS_LAYERS_PYRAMID,
    KVS_LAYERS_CAKE
} kvs_layer_rule;

struct kvs_scoring;

typedef struct kvs_keeper {
    /* The longest sequence of which it keeps all. */
    int (*whole_tokens)(const kvs_settings *settings);
    bool (*is_due)(const struct kvs_keeper *keeper, const kvs_layer *layer);
    /* All that can fail comes before the first change. The ranking has been checked. */
    kvs_status (*evict)(kvs_context *context, const struct kvs_keeper *keeper, kvs_layer *layer,
                        const kvs_ranking *ranking);

    /* For one that keeps the top scores, and otherwise 0. */
    void (*score)(struct kvs_scoring *job); /* fills in the candidates' scores */
    int key_passes;
    bool sums_attention, fits_queries, replays; /* as in kvs_policy_info */
    kvs_layer_rule layers;

    int least_queries; /* in the window; 0 if it takes none */
    bool recalls;      /* it loses no row, and sets layer->kept */
    /* NULL, or a refusal of rows or, unless it is NULL, of a batch. */
    kvs_status (*check)(kvs_context *context, const kvs_view *rows, const kvs_batch *batch);
    /* For a layer that has a state. */
    kvs_status (*transfer)(kvs_stream *io, kvs_layer *layer); /* reading makes it */
    void (*truncate)(kvs_layer *layer, int tokens);           /* to 0, it frees all */
    void (*describe)(const kvs_layer *layer, kvs_store_info *info);
} kvs_keeper;

extern const kvs_keeper kvs_keep_all, kvs_keep_salient, kvs_keep_newest;

/* kvs_keep_newest's work, in a layer that has no sliding window. */
kvs_status kvs_pack_aged(kvs_context *context, kvs_layer *layer);
/* Undoes it for good: every token gets a row again, as its codes stand for it. */
kvs_status kvs_unpack_layer(kvs_context *context, kvs_layer *layer);

static inline kvs_packed *kvs_packed_of(const kvs_layer *layer) {
    return layer->sequence->pack ? &layer->sequence->pack->layers[layer->number] : NULL;
}

static inline int kvs_protected_rows(const kvs_settings *settings) {
    return (int)(settings->window + settings->sinks);
}

static inline int kvs_scored_queries(const kvs_keeper *keeper, const kvs_settings *settings) {
    return keeper->least_queries ? (int)settings->window : 0;
}

/* Adds a ranking's queries, if it has any, to the layer's window, if that has one. */
void kvs_take_window(kvs_layer *layer, const kvs_ranking *given);
/* Gives the layer a query window for this batch's heads, if the keeper scores by one. */
kvs_status kvs_reserve_window(kvs_context *context, const kvs_keeper *keeper, kvs_layer *layer,
                              const kvs_batch *batch);

#endif
