#include "ggml/rope.h"

#include <math.h>
#include <string.h>

/* A ROPE node's parameters. */
typedef struct parameters {
    int32_t unused, channels, mode, others[12], first_channel;
} parameters;

/* Rotates one head of one token by one position. */
static bool rotate_row(const ggml_tensor *node, bool sections, float *row) {
    /* M-RoPE has one for each section, and text has all alike. */
    int32_t positions[] = {1, 1, 1, 1};
    ggml_tensor probe = *node, rotated = *node->src[ROTATED], moves = *node->src[POSITIONS];
    probe.src[ROTATED] = &rotated;
    probe.src[POSITIONS] = &moves;
    moves.data = positions;
    moves.ne[0] = sections ? 4 : 1;
    for (ggml_tensor *own = &probe; own; own = own == &probe ? &rotated : NULL) {
        own->type = GGML_TYPE_F32;
        own->data = row;
        own->ne[1] = own->ne[2] = own->ne[3] = 1;
        own->nb[0] = sizeof *row;
        own->nb[1] = own->nb[2] = own->nb[3] = node->ne[0] * sizeof *row;
    }
    return host_run_node(&probe);
}

bool rope_probe(const ggml_tensor *node, rope *found) {
    parameters given;
    memcpy(&given, node->op_params, sizeof given);
    const bool interleaved = given.mode == GGML_ROPE_TYPE_NORMAL;
    const bool sections = given.mode == GGML_ROPE_TYPE_MROPE || given.mode == GGML_ROPE_TYPE_IMROPE;
    if (!(interleaved || sections || given.mode == GGML_ROPE_TYPE_NEOX) ||
        node->ne[0] > MOST_ROPE_CHANNELS)
        return false;
    const size_t pairs = given.channels / 2, stride = interleaved ? 2 : 1;
    float row[MOST_ROPE_CHANNELS] = {0};
    float *first = row + given.first_channel, *second = first + (interleaved ? 1 : pairs);
    for (size_t i = 0; i < pairs; i++) first[i * stride] = 1;
    if (!rotate_row(node, sections, row)) return false;
    found->rotation = (kvs_rotation){sizeof found->rotation, found->frequencies,
                                     given.first_channel, (int32_t)pairs, interleaved};
    found->scale = hypotf(*second, *first);
    for (size_t i = 0; i < pairs; i++)
        found->frequencies[i] = atan2f(second[i * stride], first[i * stride]);
    return true;
}

/* Between the projection and attention, queries are also reshaped, normalised and scaled. A product
 * that follows a rotation mixes its pairs, as llama.cpp does for a quantised cache. */
bool rope_of_queries(const ggml_tensor *queries, rope *found) {
    enum { MOST_NODES = 12 };
    const ggml_tensor *node = queries;
    for (int i = 0; node && i < MOST_NODES && node->op != host.ops.concat;
         i++, node = node->src[0]) {
        if (node->op == host.ops.rope)
            return node->ne[0] == queries->ne[0] && rope_probe(node, found);
        if (node->op != host.ops.product) continue;
        if (node->ne[0] <= queries->ne[0]) return false; /* it is within a head: no projection */
        found->rotation = (kvs_rotation){.size = sizeof found->rotation};
        return true;
    }
    return false;
}
