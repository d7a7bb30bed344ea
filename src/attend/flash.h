/* The inner loop of all attention, as in FlashAttention: QK, online softmax and PV over the tiles
 * of one work list, on one thread.
 *
 * A KV head's lanes are its query heads of each query in turn. They are cut into panels, and every
 * panel uses a tile while it is in the nearest cache, so each row leaves memory once. */
#ifndef KVS_FLASH_H
#define KVS_FLASH_H

#include "attend/tiles.h"

typedef struct kvs_flash {
    const kvs_call *call;
    kvs_queries run;
    int lanes, padded_lanes; /* for each KV head */
    bool as_gemm;            /* `dequantise` and `gemm`, rather than `qk` and `pv` */
    bool latent;             /* dequantising the keys also gives the values */

    /* For each KV head, panel after panel. A panel is [lane][padded dim], or its transpose when
     * as_gemm. */
    float *queries, *sums;
    float *max, *sum; /* [heads][padded_lanes] */

    float *scores;        /* [KVS_PAGE][lanes of a panel] */
    float *keys, *values; /* the dequantised tile */
    float *bias;          /* [queries][KVS_PAGE] */
    bool *sees_tile;      /* [queries] */
    float *partial;       /* room for one */
    kvs_tile tiles[2];    /* the running one, and the one being prefetched */
} kvs_flash;

/* The most that a call's lists need. Nothing in it depends on the length of a sequence. */
typedef struct kvs_flash_room {
    int queries, lanes;
} kvs_flash_room;

void kvs_flash_make_room(const kvs_call *call, const kvs_queries *run, kvs_flash_room *room);
/* One for each thread. */
kvs_flash *kvs_flash_take(kvs_arena *arena, const kvs_call *call, kvs_flash_room room);

void kvs_flash_attend(kvs_flash *flash, const kvs_list *list);
/* Adds up the softmax weights of the list's rows. mass and squares are the sequence's
 * [heads][positions]; squares may be NULL. */
void kvs_flash_mass(kvs_flash *flash, const kvs_list *list, const float *lse, size_t positions,
                    float *mass, float *squares);

#endif
