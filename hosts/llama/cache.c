/* Follows every write to llama.cpp's K and V tensors, which are [streams][cells][heads][width]. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

/* What the caches that are alive add up to. */
static _Atomic uint64_t live_cache_bytes, live_index_bytes;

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

cache_tensor *cache_create(const struct ggml_tensor *tensor, kvs_context *context) {
    cache_tensor *cache = calloc(1, sizeof *cache);
    if (!cache) return NULL;
    *cache = (cache_tensor){.data = tensor->data,
                            .cell_bytes = tensor->nb[1],
                            .layer = (int)strtol(strrchr(tensor->name, 'l') + 1, NULL, 10),
                            .cells = (int)tensor->ne[1],
                            .streams = (int)tensor->ne[2],
                            .cells_used = calloc(tensor->ne[2], sizeof(int)),
                            .context = context};
    if (!cache->cells_used ||
        (holds_keys(tensor) &&
         kvs_index_create(context, cache->streams, cache->cells, &cache->index))) {
        cache_free(cache);
        return NULL;
    }
    return cache;
}

void cache_free(cache_tensor *cache) {
    if (cache->cells_used) cache_note_cleared(cache);
    live_index_bytes -= cache->index_bytes;
    kvs_index_free(cache->index);
    free(cache->new_slots);
    free(cache->cells_used);
    free(cache);
}

static void note_used(cache_tensor *cache, int64_t slot) {
    int *used = &cache->cells_used[slot / cache->cells];
    const int end = (int)(slot % cache->cells) + 1;
    if (end <= *used) return;
    controls.stats->bytes_resident = live_cache_bytes += (end - *used) * cache->cell_bytes;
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
        if (cache->index) kvs_index_update(cache->context, cache->index, &slot, 1);
    }
}

void cache_note_cleared(cache_tensor *cache) {
    for (int stream = 0; stream < cache->streams; stream++) {
        live_cache_bytes -= cache->cells_used[stream] * cache->cell_bytes;
        cache->cells_used[stream] = 0;
    }
    if (cache->index)
        kvs_index_invalidate(cache->context, cache->index, 0,
                             (size_t)cache->streams * cache->cells);
}

/* Whether the node stores whole cells, listed by slot. */
static bool appends_tokens(const cache_tensor *cache, const struct ggml_tensor *node) {
    const struct ggml_tensor *slots = node->src[1];
    return node->op == GGML_OP_SET_ROWS && node->data == cache->data &&
           node->nb[1] == cache->cell_bytes && slots->type == GGML_TYPE_I64 &&
           ggml_is_vector(slots) && ggml_is_contiguous(slots) && ggml_is_matrix(node);
}

enum ggml_status cache_note_node(cache_tensor *cache, const struct ggml_tensor *node) {
    if (!appends_tokens(cache, node)) {
        /* A context shift, or something we do not know: the same tokens, with other keys. */
        int64_t end;
        const int64_t first = slots_of(cache, node->data, ggml_nbytes(node), &end);
        for (int64_t slot = end - 1; slot >= first; slot -= slot % cache->cells + 1)
            note_used(cache, slot);
        if (cache->index) kvs_index_invalidate(cache->context, cache->index, first, end - first);
        return GGML_STATUS_SUCCESS;
    }
    const int64_t *slots = node->src[1]->data;
    const size_t count = node->src[1]->ne[0];
    for (size_t i = 0; i < count; i++) note_used(cache, slots[i]);
    if (!cache->index) return GGML_STATUS_SUCCESS;
    kvs_index_update(cache->context, cache->index, slots, count);

    /* Later layers may share this cache, by when the graph has reused the list's memory. */
    if (count > cache->new_capacity) {
        int64_t *grown = reallocarray(cache->new_slots, count, sizeof *slots);
        if (!grown) return GGML_STATUS_ALLOC_FAILED;
        cache->new_slots = grown;
        cache->new_capacity = count;
    }
    memcpy(cache->new_slots, slots, count * sizeof *slots);
    cache->new_count = count;
    return GGML_STATUS_SUCCESS;
}

void cache_note_index_size(cache_tensor *cache) {
    const size_t bytes = kvs_index_bytes(cache->index);
    if (bytes == cache->index_bytes) return;
    controls.stats->bytes_index = live_index_bytes += bytes - cache->index_bytes;
    cache->index_bytes = bytes;
}
