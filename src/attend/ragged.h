/* Attention over ragged lists of spans, one list for each decode step, split evenly over threads. */
#ifndef KVS_RAGGED_H
#define KVS_RAGGED_H

#include "attend/sweep.h"

typedef struct kvs_list {
    kvs_block block; /* one query, every head */
    int count;
    kvs_span *spans;
    uint8_t *chosen; /* as in kvs_tile_source */
    size_t chosen_stride;
    float *result; /* [query heads] partials, which the list's rows are added to */
} kvs_list;

typedef struct kvs_ragged {
    const kvs_call *call;
    kvs_sweep *sweeps;
    struct kvs_share *shares;
    const kvs_list *lists;
    int list_count;
} kvs_ragged;

void kvs_ragged_take(kvs_arena *arena, const kvs_call *call, kvs_ragged *ragged);
/* Returns the rows read, summed over KV heads. */
uint64_t kvs_ragged_attend(kvs_ragged *ragged, const kvs_list *lists, int count);

#endif
