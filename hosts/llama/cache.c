/* Follows every write to llama.cpp's K and V tensors, which are [streams][cells][heads][width]. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

static bool holds_keys(const struct ggml_tensor *root) {
    return fnmatch("cache_*k_l[0-9]*", root->name, 0) == 0;
}

const struct ggml_tensor *cache_root(const struct ggml_tensor *tensor) {
    const struct ggml_tensor *root = tensor->view_src ? tensor->view_src : tensor;
    /* Recurrent state is "cache_r_l0" or "cache_s_l0". Claiming its writes would only add splits.
     */
    return root->op == GGML_OP_NONE && root->buffer && root->buffer->buft == &buffer_type &&
                   fnmatch("cache_*[kv]_l[0-9]*", root->name, 0) == 0
               ? root
               : NULL;
}

cache_tensor *cache_of(const struct ggml_tensor *tensor) {
    const struct ggml_tensor *root = tensor->view_src ? tensor->view_src : tensor;
    return root->buffer && root->buffer->buft == &buffer_type ? root->extra : NULL;
}

cache_tensor *cache_create(const struct ggml_tensor *tensor, cache_buffer *buffer) {
    cache_tensor *cache = calloc(1, sizeof *cache);
    if (!cache) return NULL;
    *cache = (cache_tensor){.data = tensor->data,
                            .cell_bytes = tensor->nb[1],
                            .layer = (int)strtol(strrchr(tensor->name, 'l') + 1, NULL, 10),
                            .cells = (int)tensor->ne[1],
                            .streams = (int)tensor->ne[2],
                            .cells_used = calloc(tensor->ne[2], sizeof(int)),
                            .buffer = buffer};
    if (!cache->cells_used ||
        (holds_keys(tensor) &&
         (buffer->layer_count == KVS_MAX_LAYERS ||
          kvs_index_create(buffer->context, cache->streams, cache->cells, &cache->index)))) {
        cache_free(cache);
        return NULL;
    }
    if (cache->index) {
        tracker_cover(&buffer->tracker, (size_t)cache->streams * cache->cells);
        cache->rank = buffer->layer_count++;
        buffer->layers[cache->rank] = cache;
    }
    return cache;
}

void cache_free(cache_tensor *cache) {
    kvs_index_free(cache->index);
    free(cache->new_slots);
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

void cache_note_replaced(cache_tensor *cache, const void *data, size_t bytes) {
    int64_t end;
    for (int64_t slot = slots_of(cache, data, bytes, &end); slot < end; slot++) {
        note_used(cache, slot);
        if (!cache->index) continue;
        kvs_index_update(cache->buffer->context, cache->index, &slot, 1);
        tracker_note_written(&cache->buffer->tracker, slot);
    }
    buffer_count_bytes(cache->buffer);
}

void cache_note_cleared(cache_tensor *cache) {
    memset(cache->cells_used, 0, cache->streams * sizeof *cache->cells_used);
    if (cache->index)
        kvs_index_invalidate(cache->buffer->context, cache->index, 0,
                             (size_t)cache->streams * cache->cells);
}

/* Whether the node stores whole cells, listed by slot. */
static bool appends_tokens(const cache_tensor *cache, const struct ggml_tensor *node) {
    const struct ggml_tensor *slots = node->src[1];
    return node->op == GGML_OP_SET_ROWS && node->data == cache->data &&
           node->nb[1] == cache->cell_bytes && slots->type == GGML_TYPE_I64 &&
           ggml_is_vector(slots) && ggml_is_contiguous(slots) && ggml_is_matrix(node);
}

static bool prepare_slots(const cache_tensor *cache, const int64_t *slots, size_t count) {
    for (size_t first = 0, end = 1; first < count; first = end++) {
        while (end < count && slots[end] == slots[end - 1] + 1) end++;
        if (!archive_prepare_write(cache->buffer, cache->data + slots[first] * cache->cell_bytes,
                                   (end - first) * cache->cell_bytes))
            return false;
    }
    return true;
}

enum ggml_status cache_prepare_node(cache_tensor *cache, const struct ggml_tensor *node) {
    cache_buffer *buffer = cache->buffer;
    if (!appends_tokens(cache, node)) {
        tracker_forget(&buffer->tracker);
        archive_wake(buffer);
        return archive_prepare_write(buffer, node->data, ggml_nbytes(node)) ? GGML_STATUS_SUCCESS
                                                                            : GGML_STATUS_FAILED;
    }
    const int64_t *slots = node->src[1]->data;
    const size_t count = node->src[1]->ne[0];
    /* A graph writes each layer's keys once. */
    if (cache->index && cache->graph == buffer->tracker.graph) {
        if (!archive_begin_graph(buffer, count)) return GGML_STATUS_FAILED;
        tracker_begin_graph(&buffer->tracker, slots, count);
    }
    cache->graph = buffer->tracker.graph;
    return prepare_slots(cache, slots, count) ? GGML_STATUS_SUCCESS : GGML_STATUS_FAILED;
}

void cache_note_node(cache_tensor *cache, const struct ggml_tensor *node) {
    if (!appends_tokens(cache, node)) {
        /* A context shift, or something we do not know: the same tokens, with other keys. */
        int64_t end;
        const int64_t first = slots_of(cache, node->data, ggml_nbytes(node), &end);
        for (int64_t slot = end - 1; slot >= first; slot -= slot % cache->cells + 1)
            note_used(cache, slot);
        if (cache->index)
            kvs_index_invalidate(cache->buffer->context, cache->index, first, end - first);
        buffer_count_bytes(cache->buffer);
        return;
    }
    const int64_t *slots = node->src[1]->data;
    const size_t count = node->src[1]->ne[0];
    for (size_t i = 0; i < count; i++) note_used(cache, slots[i]);
    buffer_count_bytes(cache->buffer);
    if (!cache->index) return;
    kvs_index_update(cache->buffer->context, cache->index, slots, count);

    /* Later layers may share this cache, by when the graph has reused the list's memory. */
    if (count > cache->new_capacity) {
        cache->new_slots = reallocate(cache->new_slots, count, sizeof *slots);
        cache->new_capacity = count;
    }
    memcpy(cache->new_slots, slots, count * sizeof *slots);
    cache->new_count = count;
}

void cache_note_index_size(cache_tensor *cache) {
    const size_t bytes = kvs_index_bytes(cache->index);
    if (bytes == cache->index_bytes) return;
    cache->buffer->bytes_index += bytes - cache->index_bytes;
    cache->index_bytes = bytes;
    buffer_count_bytes(cache->buffer);
}
