#include "store/window.h"

#include <string.h>

static size_t query_floats(const kvs_query_ring *ring) { return (size_t)ring->heads * ring->width; }

static float *entry_of(const kvs_query_ring *ring, int position) {
    return ring->entries + position % ring->capacity * (query_floats(ring) + ring->heads);
}

size_t kvs_ring_bytes(const kvs_query_ring *ring) {
    return ring->capacity * (query_floats(ring) + ring->heads) * sizeof *ring->entries;
}

kvs_status kvs_ring_reserve(const kvs_call *call, const kvs_allocator *allocator, int capacity,
                            kvs_query_ring *ring) {
    kvs_context *context = call->context;
    const int heads = call->batch.query_heads;
    KVS_REQUIRE(!ring->entries || ring->heads == heads,
                "the batch has %d query heads, and this layer's earlier ones had %d", heads,
                ring->heads);
    if (ring->entries || !capacity) return KVS_OK;
    kvs_query_ring made = {.capacity = capacity, .heads = heads, .width = call->view.key_width};
    made.entries = kvs_allocate(context, allocator, kvs_ring_bytes(&made));
    if (!made.entries) return KVS_ERR_MEMORY;
    *ring = made;
    return KVS_OK;
}

kvs_status kvs_ring_copy(kvs_context *context, const kvs_allocator *allocator,
                         const kvs_query_ring *ring, kvs_query_ring *copy) {
    if (!ring->entries) return KVS_OK;
    copy->entries = kvs_allocate(context, allocator, kvs_ring_bytes(ring));
    if (!copy->entries) return KVS_ERR_MEMORY;
    memcpy(copy->entries, ring->entries, kvs_ring_bytes(ring));
    return KVS_OK;
}

void kvs_ring_add(kvs_query_ring *ring, const kvs_call *call, const float *lse, int tokens) {
    const int queries = kvs_query_count(call, 0), start = tokens - queries;
    if (!ring->entries || !queries || !tokens) return;
    for (int query = kvs_max(queries - ring->capacity, 0); query < queries; query++) {
        float *entry = entry_of(ring, start + query);
        for (int head = 0; head < ring->heads; head++, entry += ring->width)
            memcpy(entry, kvs_query(call, query, head), ring->width * sizeof *entry);
        memcpy(entry, lse + (size_t)query * ring->heads, ring->heads * sizeof *entry);
    }
    if (start > ring->end || start < ring->first) ring->first = start;
    ring->first = kvs_max(ring->first, tokens - ring->capacity);
    ring->end = tokens;
    ring->scale = call->batch.scale;
    ring->softcap = call->batch.softcap;
}

void kvs_ring_truncate(kvs_query_ring *ring, int tokens) {
    ring->first = kvs_min(ring->first, tokens);
    ring->end = kvs_min(ring->end, tokens);
}

void kvs_window_of_ring(const kvs_query_ring *ring, int tokens, kvs_window *window) {
    window->count = 0;
    window->heads = ring->heads;
    window->head_stride = ring->width * sizeof(float);
    window->scale = ring->scale;
    window->softcap = ring->softcap;
    for (int position = kvs_max(ring->first, tokens - ring->capacity); position < ring->end;
         position++, window->count++) {
        window->queries[window->count] = entry_of(ring, position);
        window->lse[window->count] = entry_of(ring, position) + query_floats(ring);
    }
}
