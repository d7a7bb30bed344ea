/* Attention over ragged lists of spans, split evenly over threads. */
#ifndef KVS_RAGGED_H
#define KVS_RAGGED_H

#include "attend/sweep.h"

typedef struct kvs_list {
    kvs_block block; /* of one query */
    int count;
    kvs_span *spans;
    uint8_t *chosen; /* as in kvs_tile_source */
    size_t chosen_stride;
    float *result; /* [the block's query heads] partials, which the list's rows are added to */
} kvs_list;

/* One thread's part of the lists. */
typedef struct kvs_share {
    int list, span; /* where it starts; it ends where the next one starts */
    /* A list's result belongs to the share that holds its first span. A share that starts inside
     * a list leaves that list's partials here, to be added afterwards. */
    float *spill;
    uint64_t rows_read;
} kvs_share;

typedef struct kvs_ragged {
    const kvs_call *call;
    kvs_sweep *sweeps;
    kvs_share *shares;
    const kvs_list *lists;
    int list_count;
} kvs_ragged;

void kvs_ragged_take(kvs_arena *arena, const kvs_call *call, kvs_ragged *ragged);
/* Returns the rows read, summed over KV heads. */
uint64_t kvs_ragged_attend(kvs_ragged *ragged, const kvs_list *lists, int count);

#endif
