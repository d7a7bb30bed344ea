/* A context shift under pack. llama.cpp's node turns every cell's keys in place, which would take
 * memory for them all again. Here packed pages only note their shift, and ggml turns the rest. */
#include <math.h>
#include <string.h>

#include "plugin.h"

enum { TURNED, SHIFTS, CELLS = 2, MOST_CHANNELS = 1024 };

/* The start of a ROPE node's parameters. */
typedef struct parameters {
    int32_t unused, channels, mode;
} parameters;

static parameters parameters_of(const ggml_tensor *node) {
    parameters read;
    memcpy(&read, node->op_params, sizeof read);
    return read;
}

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

/* Has ggml move a row of unit vectors by one position, so that whatever scaling the model uses, the
 * angles are the host's own. False if the node does more than turn. */
static bool find_frequencies(ggml_backend *backend, const ggml_tensor *node, bool interleaved,
                             float *frequencies) {
    const size_t pairs = node->ne[0] / 2, stride = interleaved ? 2 : 1;
    float row[MOST_CHANNELS] = {0}, *second = row + (interleaved ? 1 : pairs);
    for (size_t i = 0; i < pairs; i++) row[i * stride] = 1;
    ggml_tensor inputs[2], probe = part_of(node, 0, 1, inputs);
    inputs[SHIFTS].data = &(int32_t){1};
    for (ggml_tensor *own = &probe; own; own = own == &probe ? &inputs[TURNED] : NULL) {
        own->type = GGML_TYPE_F32;
        own->data = row;
        own->ne[1] = 1;
        own->nb[0] = sizeof *row;
        own->nb[1] = own->nb[2] = own->nb[3] = 2 * pairs * sizeof *row;
    }
    bool turns = backend_forward(backend, &probe) == GGML_STATUS_SUCCESS;
    for (size_t i = 0; i < pairs; i++) {
        frequencies[i] = atan2f(second[i * stride], row[i * stride]);
        turns &= fabsf(hypotf(second[i * stride], row[i * stride]) - 1) < 1e-4F;
    }
    return turns;
}

bool shift_packed(ggml_backend *backend, cache_tensor *cache, const ggml_tensor *node) {
    cache_buffer *buffer = cache->buffer;
    if (node->op != host.ops.rope || !cache->view.pack) return false;
    const parameters given = parameters_of(node);
    const ggml_tensor *shifts = node->src[SHIFTS];
    const int64_t slots = (int64_t)cache->cells * cache->streams;
    const size_t offset = (const uint8_t *)node->data - cache->data;
    float frequencies[MOST_CHANNELS / 2];
    const kvs_rotation rotation = {sizeof rotation, frequencies, (int)(offset / node->nb[0]),
                                   given.channels / 2, given.mode == GGML_ROPE_TYPE_NORMAL};
    const kvs_view *view = &cache->view;
    return (rotation.interleaved || given.mode == GGML_ROPE_TYPE_NEOX) &&
           node->src[TURNED]->data == node->data && offset < cache->cell_bytes &&
           node->ne[0] == given.channels && given.channels <= MOST_CHANNELS &&
           node->ne[1] == view->heads && node->nb[1] * view->heads == cache->cell_bytes &&
           node->ne[CELLS] == slots && node->nb[CELLS] == cache->cell_bytes && node->ne[3] == 1 &&
           shifts->type == GGML_TYPE_I32 && shifts->ne[0] == slots &&
           find_frequencies(backend, node, rotation.interleaved, frequencies) &&
           kvs_pack_shift(buffer->context, view, &rotation, shifts->data, (int)slots) == KVS_OK;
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
