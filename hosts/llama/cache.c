/* Follows every write to llama.cpp's K and V tensors, which are [streams][cells][heads][width]. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

static bool holds_keys(const ggml_tensor *root) {
    return fnmatch("cache_*k_l[0-9]*", root->name, 0) == 0;
}

/* Recurrent state is "cache_r_l0" or "cache_s_l0". Claiming its writes would only add splits. */
bool is_named_as_cache(const ggml_tensor *tensor) {
    return tensor->op == host.ops.none && fnmatch("cache_*[kv]_l[0-9]*", tensor->name, 0) == 0;
}

cache_tensor *cache_of(const ggml_tensor *tensor) {
    return buffer_of(root_of(tensor)) ? root_of(tensor)->extra : NULL;
}

cache_tensor *cache_create(const ggml_tensor *tensor, cache_buffer *buffer) {
    cache_tensor *cache = calloc(1, sizeof *cache);
    if (!cache) return NULL;
    *cache = (cache_tensor){.data = tensor->data,
                            .cell_bytes = tensor->nb[1],
                            .layer = (int)strtol(strrchr(tensor->name, 'l') + 1, NULL, 10),
                            .cells = (int)tensor->ne[1],
                            .streams = (int)tensor->ne[2],
                            .cells_used = calloc(tensor->ne[2], sizeof(int)),
                            .buffer = buffer};
    cell_table *table = &buffer->tracker.table;
    if (holds_keys(tensor) && !table->slots) cells_open(table, cache->streams * cache->cells);
    const cache_tensor *first = buffer->layer_count ? buffer->layers[0] : cache;
    const bool tracked = holds_keys(tensor) && cache->cells == first->cells &&
                         cache->streams == first->streams && cache->layer < KVS_MAX_LAYERS &&
                         buffer->layer_count < KVS_MAX_LAYERS;
    if (!cache->cells_used || (tracked && kvs_index_create(buffer->context, table->page_count,
                                                           PAGE_CELLS, &cache->index))) {
        cache_free(cache);
        return NULL;
    }
    if (tracked) buffer->layers[cache->number = buffer->layer_count++] = cache;
    return cache;
}

void cache_free(cache_tensor *cache) {
    kvs_index_free(cache->index);
    free(cache->cells_used);
    free(cache);
}

static void note_used(cache_tensor *cache, int64_t slot) {
    int *used = &cache->cells_used[slot / cache->cells];
    const int end = (int)(slot % cache->cells) + 1;
    if (end <= *used) return;
    cache->buffer->bytes_written += (end - *used) * cache->cell_bytes;
    *used = end;
}

/* The slots that these bytes touch. */
static int64_t slots_of(const cache_tensor *cache, const void *data, size_t bytes, int64_t *end) {
    const size_t offset = (const uint8_t *)data - cache->data;
    *end = (int64_t)((offset + bytes + cache->cell_bytes - 1) / cache->cell_bytes);
    return (int64_t)(offset / cache->cell_bytes);
}

/* The tracker hears of saves and restores from one tensor: the last keys, which depend most on the
 * context. llama.cpp takes the tensors in turn, so any other one marks a break. */
static cell_table *table_that_follows(const cache_tensor *cache) {
    cache_buffer *buffer = cache->buffer;
    if (cache->index && cache->number == buffer->layer_count - 1) return &buffer->tracker.table;
    buffer->tracker.table.last_position = -1;
    return NULL;
}

void cache_note_saved(cache_tensor *cache, const void *data, const uint8_t *copy, size_t bytes) {
    cell_table *table = table_that_follows(cache);
    int64_t end;
    const int64_t first = slots_of(cache, data, bytes, &end);
    if (bytes != (end - first) * cache->cell_bytes) return;
    for (int64_t slot = first; table && slot < end; slot++, copy += cache->cell_bytes)
        cells_note_saved(table, (int)slot, copy, cache->cell_bytes);
}

void cache_note_replaced(cache_tensor *cache, const void *data, const void *source, size_t bytes) {
    cell_table *table = table_that_follows(cache);
    int64_t end;
    const int64_t first = slots_of(cache, data, bytes, &end);
    const bool whole = source && bytes == (end - first) * cache->cell_bytes;
    packing_follow_policy(cache->buffer);
    if (!whole) packing_undo(cache);
    packing_forget(cache, first, end - first, true);
    for (int64_t slot = first; slot < end; slot++) {
        note_used(cache, slot);
        if (!table) continue;
        const uint8_t *row =
            whole ? (const uint8_t *)source + (slot - first) * cache->cell_bytes : NULL;
        const size_t from = ((uintptr_t)row - (uintptr_t)cache->data) / cache->cell_bytes;
        cells_note_restored(table, (int)slot, row && from < (size_t)table->slots ? (int)from : -1,
                            row, cache->cell_bytes);
    }
    if (cache->index && cache->buffer->pack) packing_count_bytes(cache->buffer);
    buffer_count_bytes(cache->buffer);
}

static void forget_summaries(const cache_tensor *cache) {
    const size_t slots = (size_t)cache->buffer->tracker.table.page_count * PAGE_CELLS;
    if (cache->index) kvs_index_invalidate(cache->buffer->context, cache->index, 0, slots);
}

void cache_note_moved(cache_tensor *cache) {
    forget_summaries(cache);
    tracker_forget(&cache->buffer->tracker);
    cache->buffer->plan.mask = NULL;
}

void cache_note_cleared(cache_tensor *cache) {
    packing_forget(cache, 0, (int64_t)cache->cells * cache->streams, false);
    memset(cache->cells_used, 0, cache->streams * sizeof *cache->cells_used);
    forget_summaries(cache);
}

/* Whether the node stores whole cells, listed by slot. */
static bool appends_tokens(const cache_tensor *cache, const ggml_tensor *node) {
    const ggml_tensor *slots = node->src[1];
    return node->op == host.ops.set_rows && node->data == cache->data &&
           node->nb[1] == cache->cell_bytes && slots->type == GGML_TYPE_I64 &&
           ggml_is_vector(slots) && ggml_is_contiguous(slots) && ggml_is_matrix(node);
}

static bool prepare_slots(cache_tensor *cache, const int64_t *slots, size_t count) {
    for (size_t first = 0, end = 1; first < count; first = end++) {
        while (end < count && slots[end] == slots[end - 1] + 1) end++;
        packing_forget(cache, slots[first], (int64_t)(end - first), false);
        if (!archive_prepare_write(cache->buffer, cache->data + slots[first] * cache->cell_bytes,
                                   (end - first) * cache->cell_bytes))
            return false;
    }
    return true;
}

/* A context shift, or something we do not know: the same tokens, with other keys. */
static bool note_rewrite(cache_tensor *cache, const ggml_tensor *node) {
    int64_t end;
    const int64_t first = slots_of(cache, node->data, ggml_nbytes(node), &end);
    for (int64_t slot = end - 1; slot >= first; slot -= slot % cache->cells + 1)
        note_used(cache, slot);
    cache_note_moved(cache);
    packing_undo(cache);
    archive_wake(cache->buffer);
    return archive_prepare_write(cache->buffer, node->data, ggml_nbytes(node));
}

static bool note_tokens(cache_tensor *cache, const int64_t *slots, size_t count, uint64_t graph) {
    cache_buffer *buffer = cache->buffer;
    graph_plan *plan = &buffer->plan;
    /* A graph writes each layer's keys once, and all to the same slots. */
    if (cache->index &&
        (cache->graph == buffer->tracker.table.graph || graph != plan->host_graph ||
         count != plan->slot_count || memcmp(slots, plan->slots, count * sizeof *slots) != 0)) {
        if (!archive_begin_graph(buffer, count)) return false;
        packing_follow_policy(buffer);
        tracker_begin_graph(&buffer->tracker, slots, count);
        /* A copy, since the graph reuses the list's memory before its last attention. */
        plan->slots =
            memcpy(reallocate(plan->slots, count, sizeof *slots), slots, count * sizeof *slots);
        plan->slot_count = count;
        plan->host_graph = graph;
        plan->mask = NULL;
    }
    cache->graph = buffer->tracker.table.graph;
    for (size_t i = 0; i < count; i++) note_used(cache, slots[i]);
    return prepare_slots(cache, slots, count);
}

enum ggml_status cache_note_node(cache_tensor *cache, const ggml_tensor *node, uint64_t graph) {
    const bool ready = appends_tokens(cache, node)
                           ? note_tokens(cache, node->src[1]->data, node->src[1]->ne[0], graph)
                           : note_rewrite(cache, node);
    buffer_count_bytes(cache->buffer);
    return ready ? GGML_STATUS_SUCCESS : GGML_STATUS_FAILED;
}

void cache_note_index_size(cache_tensor *cache) {
    const size_t bytes = kvs_index_bytes(cache->index);
    if (bytes == cache->index_bytes) return;
    cache->buffer->bytes_index += bytes - cache->index_bytes;
    cache->index_bytes = bytes;
    buffer_count_bytes(cache->buffer);
}
