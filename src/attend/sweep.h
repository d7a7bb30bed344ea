/* The inner loop of all attention: one block of queries over a stream of tiles, on one thread.
 *
 * A KV head's lanes are its query heads of each query in turn. They are cut into panels, and every
 * panel uses a tile while it is in the nearest cache, so each row leaves memory once. */
#ifndef KVS_SWEEP_H
#define KVS_SWEEP_H

#include "attend/tiles.h"

typedef struct kvs_sweep {
    const kvs_call *call;
    kvs_block block;
    int lanes, padded_lanes; /* for each KV head */
    bool as_product;         /* `widen` and `product`, rather than `score` and `blend` */
    bool latent;             /* widening the keys also widens the values */

    /* For each KV head, panel after panel. A panel is [lane][padded width], or its transpose when
     * as_product. */
    float *queries, *sums;
    float *max, *sum; /* [heads][padded_lanes] */

    float *scores;        /* [KVS_TILE][lanes of a panel] */
    float *keys, *values; /* the widened tile */
    float *bias;          /* [queries][KVS_TILE] */
    bool *sees_tile;      /* [queries] */
    float *partial;       /* room for one */
    kvs_tile tiles[2];    /* the running one, and the one being prefetched */
} kvs_sweep;

/* One sweep for each thread, for blocks with up to `head_lanes` padded lanes over all their heads
 * and up to `queries` queries. Nothing in them depends on the length of a sequence. */
kvs_sweep *kvs_sweeps_take(kvs_arena *arena, const kvs_call *call, int queries, int head_lanes);
int kvs_padded_lanes(const kvs_call *call, int queries);

/* Attends over the source's rows, and returns how many were read, summed over KV heads. */
uint64_t kvs_sweep_attend(kvs_sweep *sweep, const kvs_block *block, kvs_tile_source *source);
/* The result for a query and query head, both counted from the block's first. */
void kvs_sweep_partial(const kvs_sweep *sweep, int query, int head, float *partial);

/* Adds up the softmax weights of the source's rows. mass and squares are the sequence's
 * [heads][positions]; squares may be NULL. */
void kvs_sweep_mass(kvs_sweep *sweep, const kvs_block *block, kvs_tile_source *source,
                    const float *lse, size_t positions, float *mass, float *squares);

#endif
