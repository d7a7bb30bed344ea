/* Allocation through the caller's hooks, and scratch arenas. */
#include "base/context.h"

void *kvs_allocate(kvs_context *context, const kvs_allocator *allocator, size_t bytes) {
    void *memory = allocator->allocate(allocator->user, bytes);
    if (!memory) kvs_fail(context, KVS_ERR_MEMORY, "could not allocate %zu bytes", bytes);
    return memory;
}

void kvs_release(const kvs_allocator *allocator, void *memory) {
    if (memory) allocator->release(allocator->user, memory);
}

void *kvs_arena_take(kvs_arena *arena, size_t count, size_t size) {
    const size_t start = arena->used;
    arena->used += (count * size + KVS_CACHE_LINE - 1) / KVS_CACHE_LINE * KVS_CACHE_LINE;
    return arena->memory && arena->used <= arena->capacity ? arena->memory + start : NULL;
}

kvs_status kvs_arena_lay_out(kvs_context *context, kvs_arena *arena,
                             void (*layout)(kvs_arena *arena, void *job), void *job) {
    arena->used = 0;
    layout(arena, job);
    if (arena->used <= arena->capacity) return KVS_OK;
    /* The margin lets a sequence grow for a long while between allocations. */
    const size_t capacity = arena->used + arena->used / 2;
    uint8_t *memory = kvs_allocate(context, &context->allocator, capacity);
    if (!memory) return KVS_ERR_MEMORY;
    kvs_release(&context->allocator, arena->memory);
    *arena = (kvs_arena){.memory = memory, .capacity = capacity};
    layout(arena, job);
    return KVS_OK;
}
