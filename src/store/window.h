/* The latest queries of one layer, with their lse, for the scorers that go by them. */
#ifndef KVS_STORE_WINDOW_H
#define KVS_STORE_WINDOW_H

#include "attend/call.h"
#include "keep/keep.h"

/* Position p has entry p % capacity, for p from `first` up to `end`. */
typedef struct kvs_query_ring {
    float *entries; /* each is [heads][width], then lse[heads] */
    int capacity, heads, width;
    int first, end;
    float scale, softcap;
} kvs_query_ring;

size_t kvs_ring_bytes(const kvs_query_ring *ring);
kvs_status kvs_ring_reserve(const kvs_call *call, const kvs_allocator *allocator, int capacity,
                            kvs_query_ring *ring);
/* `copy` is the ring already, but for its entries. */
kvs_status kvs_ring_copy(kvs_context *context, const kvs_allocator *allocator,
                         const kvs_query_ring *ring, kvs_query_ring *copy);
/* Notes the queries of a call that has run, the last of which is token `tokens - 1`. */
void kvs_ring_add(kvs_query_ring *ring, const kvs_call *call, const float *lse, int tokens);
void kvs_ring_truncate(kvs_query_ring *ring, int tokens);

/* Fills a window whose two lists have room for `capacity` queries. */
void kvs_window_of_ring(const kvs_query_ring *ring, int tokens, kvs_window *window);

#endif
