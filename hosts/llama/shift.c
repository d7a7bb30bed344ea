/* A context shift under pack. llama.cpp's node turns every cell's keys in place, which would take
 * memory for them all again. Here packed pages only note their shift, and ggml turns the rest. */
#include "plugin.h"

enum { TURNED, SHIFTS, CELLS = 2 };

/* The node for `count` of its cells from `first`. It points into `inputs`. */
static ggml_tensor part_of(const ggml_tensor *node, int64_t first, int64_t count,
                           ggml_tensor inputs[2]) {
    ggml_tensor part = *node;
    inputs[TURNED] = *node->src[TURNED];
    inputs[SHIFTS] = *node->src[SHIFTS];
    part.src[TURNED] = &inputs[TURNED];
    part.src[SHIFTS] = &inputs[SHIFTS];
    part.ne[CELLS] = inputs[TURNED].ne[CELLS] = inputs[SHIFTS].ne[0] = count;
    part.data = inputs[TURNED].data = (uint8_t *)node->data + first * node->nb[CELLS];
    inputs[SHIFTS].data = (int32_t *)inputs[SHIFTS].data + first;
    return part;
}

bool shift_packed(ggml_backend *backend, cache_tensor *cache, const ggml_tensor *node) {
    cache_buffer *buffer = cache->buffer;
    rope found;
    if (node->op != host.ops.rope || !cache->view.pack || !rope_probe(backend, node, &found))
        return false;
    const ggml_tensor *shifts = node->src[SHIFTS];
    const int64_t slots = (int64_t)cache->cells * cache->streams;
    const size_t offset = (const uint8_t *)node->data - cache->data;
    found.rotation.first_channel += (int)(offset / node->nb[0]);
    const kvs_view *view = &cache->view;
    return !found.scales && node->src[TURNED]->data == node->data && offset < cache->cell_bytes &&
           node->ne[0] == 2L * found.rotation.pairs && node->ne[1] == view->heads &&
           node->nb[1] * view->heads == cache->cell_bytes && node->ne[CELLS] == slots &&
           node->nb[CELLS] == cache->cell_bytes && node->ne[3] == 1 &&
           shifts->type == GGML_TYPE_I32 && shifts->ne[0] == slots &&
           kvs_pack_shift(buffer->context, view, &found.rotation, shifts->data, (int)slots) ==
               KVS_OK;
}

enum ggml_status shift_exact(ggml_backend *backend, cache_tensor *cache, const ggml_tensor *node) {
    const int32_t *shifts = node->src[SHIFTS]->data;
    enum ggml_status status = GGML_STATUS_SUCCESS;
    for (int first = 0, end = 0; status == GGML_STATUS_SUCCESS && first < node->ne[CELLS];
         first = ++end) {
        while (end < node->ne[CELLS] && shifts[end] &&
               !kvs_pack_holds(cache->buffer->pack, cache->number, end))
            end++;
        if (end == first) continue;
        ggml_tensor inputs[2], part = part_of(node, first, end - first, inputs);
        status = backend_forward(backend, &part);
    }
    packing_count_bytes(cache->buffer);
    return status;
}
