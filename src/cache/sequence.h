/* One sequence's cache, in memory that the library owns. */
#ifndef KVS_SEQUENCE_H
#define KVS_SEQUENCE_H

#include "base/settings.h"
#include "cache/archive.h"
#include "common/window.h"

typedef struct kvs_layer {
    struct kvs_sequence *sequence;
    int number;
    kvs_resident
        rows; /* its scores are h2o's sums or kvzip's, or else those of the latest eviction */
    kvs_index *index;   /* of the rows that a selector chooses among */
    kvs_window *window; /* or NULL */
    kvs_view host;      /* that has all its tokens, for kvs_store_recall_from; or no heads */
    int tokens;
    int evicted_at;     /* every head has all the tokens from here on */
    int archived;       /* tokens in the archive */
    int packed;         /* the pack has been offered the tokens before this one */
    int sliding_window; /* of its batches */
    int expired;        /* tokens before this one left that window, and their rows are gone */
    int replayed;       /* under kvzip, the tokens before this one have their scores */
    bool attended;
    bool unpacked;            /* under auto, for good: see kvs_unpack_layer */
    bool awaits_batch;        /* tokens have come since the last one */
    bool generating;          /* no prompt has come since the latest eviction */
    double preference, share; /* under cake, from the latest prompt */

    /* From a keeper that loses no row, or NULL. Of the first `closed` tokens, a step reads those
     * with a bit here, and its selector chooses among the others. */
    const uint64_t *kept;
    int closed;
    void *state; /* that keeper's, or under expected a kvs_moments */
} kvs_layer;

typedef struct kvs_sequence {
    const kvs_settings *settings;
    kvs_allocator allocator;
    kvs_archive archive;
    kvs_pack *pack; /* or NULL */
    int layer_count;
    kvs_layer *layers;
} kvs_sequence;

static inline bool kvs_has_archive(const kvs_layer *layer) {
    return layer->sequence->archive.file >= 0;
}

static inline void kvs_forget_index(kvs_layer *layer) {
    kvs_index_free(layer->index);
    layer->index = NULL;
}

#endif
