/* A decode step for one sequence whose heads differ in length, as after an eviction. */
#ifndef KVS_UNEVEN_H
#define KVS_UNEVEN_H

#include "attend/ragged.h"

/* `tokens` is what a dense step would read for each head. */
kvs_status kvs_decode_uneven(const kvs_call *call, int tokens);

/* The same in parts, for a step that reads more rows. */
typedef struct kvs_uneven {
    const kvs_call *call;
    kvs_list *lists; /* one for each KV head */
    kvs_span *spans;
    float *results;
    kvs_ragged ragged;
} kvs_uneven;

void kvs_uneven_take(kvs_arena *arena, kvs_uneven *job);
/* Leaves partials in `results`, and returns the rows read, summed over KV heads. */
uint64_t kvs_uneven_attend(kvs_uneven *job);
/* A step that read every row is counted under `fallback`. */
void kvs_uneven_count(const kvs_call *call, uint64_t rows_read, int tokens, kvs_fallback fallback);

#endif
