#include "modes/shift.h"

#include <math.h>
#include <string.h>

#include "kvskim_pack.h"
#include "util/util.h"

enum { CELLS = 2 };

/* Runs the node on `count` of its cells from `first`. */
static void rotate_cells(const ggml_tensor *node, int64_t first, int64_t count) {
    ggml_tensor part = *node, keys = *node->src[ROTATED], shifts = *node->src[POSITIONS];
    part.src[ROTATED] = &keys;
    part.src[POSITIONS] = &shifts;
    part.ne[CELLS] = keys.ne[CELLS] = shifts.ne[0] = count;
    part.data = keys.data = (uint8_t *)node->data + first * node->nb[CELLS];
    shifts.data = (int32_t *)shifts.data + first;
    if (!host_run_node(&part)) refuse("out of memory");
}

static bool shift_pages(cache_tensor *cache, const ggml_tensor *node, bool *scales) {
    cache_buffer *buffer = cache->buffer;
    rope found;
    if (node->op != host.ops.rope || cache->keys != cache || !rope_probe(node, &found))
        return false;
    const ggml_tensor *shifts = node->src[POSITIONS];
    const int64_t slots = (int64_t)cache->cells * cache->streams;
    const size_t offset = (const uint8_t *)node->data - cache->data;
    found.rotation.first_channel += (int)(offset / node->nb[0]);
    kvs_view *view = &cache->view;
    view->pack = buffer->pack;
    view->pack_layer = cache->number;
    *scales = !(fabsf(found.scale - 1) < 1e-5F);
    return node->src[ROTATED]->data == node->data && offset < cache->cell_bytes &&
           node->ne[0] == 2L * found.rotation.pairs && node->ne[1] == view->heads &&
           node->nb[1] * view->heads == cache->cell_bytes && node->ne[CELLS] == slots &&
           node->nb[CELLS] == cache->cell_bytes && node->ne[3] == 1 &&
           shifts->type == GGML_TYPE_I32 && shifts->ne[0] == slots &&
           kvs_pack_shift(buffer->context, view, &found.rotation, shifts->data, (int)slots) ==
               KVS_OK &&
           (!*scales ||
            kvs_pack_scale(buffer->context, buffer->pack, cache->number, found.scale) == KVS_OK);
}

/* Writing to such a cell would only take memory. */
static bool is_blank(const cache_tensor *cache, int slot) {
    const uint8_t *row = cache->data + slot * cache->cell_bytes;
    return !*row && memcmp(row, row + 1, cache->cell_bytes - 1) == 0;
}

bool shift_packed(cache_tensor *cache, const ggml_tensor *node) {
    bool scales;
    if (!shift_pages(cache, node, &scales)) return false;
    const int32_t *shifts = node->src[POSITIONS]->data;
    for (int first = 0, end = 0; first < node->ne[CELLS]; first = ++end) {
        while (end < node->ne[CELLS] && !kvs_pack_holds(cache->buffer->pack, cache->number, end) &&
               (shifts[end] || (scales && !is_blank(cache, end))))
            end++;
        if (end > first) rotate_cells(node, first, end - first);
    }
    return true;
}
