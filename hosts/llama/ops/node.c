#include "ops/node.h"

#include <math.h>
#include <string.h>

#include "settings/settings.h"
#include "util/util.h"

typedef struct parameters {
    float scale, max_bias, softcap;
    int32_t precision;    /* we always sum in f32 */
    int32_t most_visible; /* a hint that the mask already holds */
    int32_t unknown[GGML_OP_PARAMS - 5];
} parameters;

static parameters parameters_of(const ggml_tensor *node) {
    parameters read;
    memcpy(&read, node->op_params, sizeof read);
    return read;
}

/* Returns -1 for rows that we have no kernel for. */
static int row_type(const ggml_tensor *rows) {
    static const char *const names[] = {
        [KVS_F32] = "f32",   [KVS_F16] = "f16",   [KVS_BF16] = "bf16",
        [KVS_Q8_0] = "q8_0", [KVS_Q4_0] = "q4_0", [KVS_F8_E4M3] = "f8_e4m3"};
    if (rows->nb[0] != ggml_type_size(rows->type) || rows->ne[0] > KVS_MAX_WIDTH) return -1;
    int type = sizeof names / sizeof *names - 1;
    while (type >= 0 && strcmp(names[type], ggml_type_name(rows->type)) != 0) type--;
    return type;
}

bool node_inputs_are_known(const ggml_tensor *node) {
    for (int i = KNOWN_INPUTS; i < GGML_MAX_SRC; i++) {
        if (node->src[i]) return false;
    }
    return true;
}

static bool is_understood(const ggml_tensor *node) {
    const parameters given = parameters_of(node);
    for (size_t i = 0; i < sizeof given.unknown / sizeof *given.unknown; i++) {
        if (given.unknown[i]) return false;
    }
    return given.scale != 0 && given.softcap >= 0;
}

bool node_has_kernel(const ggml_tensor *node) {
    const ggml_tensor *q = node->src[QUERIES], *k = node->src[KEYS], *v = node->src[VALUES];
    const ggml_tensor *mask = node->src[MASK], *sinks = node->src[SINKS];
    return is_understood(node) && row_type(q) == KVS_F32 && row_type(k) >= 0 && row_type(v) >= 0 &&
           !ggml_is_empty(k) && k->ne[HEADS] == v->ne[HEADS] && k->ne[HEADS] <= KVS_MAX_KV_HEADS &&
           k->ne[TOKENS] == v->ne[TOKENS] && q->ne[HEADS] <= KVS_MAX_QUERY_HEADS &&
           k->ne[STREAMS] == q->ne[STREAMS] && v->ne[STREAMS] == q->ne[STREAMS] &&
           (!mask || (mask->type == GGML_TYPE_F16 && mask->ne[HEADS] == 1)) &&
           (!sinks || ggml_is_contiguous(sinks)) && ggml_is_contiguous(node);
}

/* An MLA query is its absorbed part joined to its branch, a few nodes up. */
static bool is_rotated(const ggml_tensor *query) {
    enum { MOST_NODES = 6 };
    for (int i = 0; query && i < MOST_NODES;
         i++, query = query->src[query->op == host.ops.concat]) {
        if (query->op == host.ops.rope) return true;
    }
    return false;
}

void node_check_model(const ggml_tensor *node) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    const ggml_tensor *k = node->src[KEYS], *v = node->src[VALUES];
    if (!settings_info()->recalls) return;
    if (k->ne[HEADS] != 1 || v->ne[0] >= k->ne[0])
        refuse("vestige needs an MLA cache, and this model has none");
    if (is_rotated(node->src[QUERIES]) && !atomic_flag_test_and_set(&warned))
        say("this model rotates its MLA rows, and vestige's salience signal is not known to hold "
            "for such models");
}

cache_tensor *node_cache(const ggml_tensor *node, int *first_stream) {
    const ggml_tensor *k = node->src[KEYS], *v = node->src[VALUES];
    cache_tensor *cache = cache_of(k);
    if (!cache || !cache->index) return NULL;
    const size_t stream_bytes = cache->cell_bytes * cache->cells;
    const size_t offset = (const uint8_t *)k->data - cache->data;
    const size_t row_end = (k->ne[HEADS] - 1) * k->nb[HEADS] + ggml_row_size(k->type, k->ne[0]);
    if (k->nb[TOKENS] != cache->cell_bytes || k->ne[TOKENS] > cache->cells ||
        offset % stream_bytes + row_end > cache->cell_bytes ||
        (k->ne[STREAMS] > 1 && k->nb[STREAMS] != stream_bytes) ||
        (cache->streams > 1 && v->nb[STREAMS] != cache->cells * v->nb[TOKENS]))
        return NULL;
    *first_stream = (int)(offset / stream_bytes);
    return cache;
}

kvs_view node_view(const ggml_tensor *node, const cache_tensor *cache, int first_stream) {
    const ggml_tensor *k = node->src[KEYS], *v = node->src[VALUES];
    const size_t key_stride = cache ? cache->cell_bytes * cache->cells : k->nb[STREAMS];
    return (kvs_view){.size = sizeof(kvs_view),
                      .keys = (const uint8_t *)k->data - first_stream * key_stride,
                      .values = (const uint8_t *)v->data - first_stream * v->nb[STREAMS],
                      .key_block_stride = key_stride,
                      .key_token_stride = k->nb[TOKENS],
                      .key_head_stride = k->nb[HEADS],
                      .value_block_stride = v->nb[STREAMS],
                      .value_token_stride = v->nb[TOKENS],
                      .value_head_stride = v->nb[HEADS],
                      .key_type = (kvs_type)row_type(k),
                      .value_type = (kvs_type)row_type(v),
                      .key_width = (int32_t)k->ne[0],
                      .value_width = (int32_t)v->ne[0],
                      .blocks = cache ? cache->streams : (int32_t)k->ne[STREAMS],
                      .block_tokens = cache ? cache->cells : (int32_t)k->ne[TOKENS],
                      .heads = (int32_t)k->ne[HEADS]};
}

/* ALiBi's slopes fall geometrically over the largest power of two of heads, and the remaining
 * heads take the midpoints. */
static void fill_slopes(float max_bias, int heads, float *slopes) {
    int power = 1;
    while (power * 2 <= heads) power *= 2;
    for (int head = 0; head < heads; head++) {
        const float steps = head < power ? (float)(head + 1) : (float)(head - power) + 0.5F;
        slopes[head] = exp2f(-max_bias * steps / (float)power);
    }
}

kvs_batch node_batch(const ggml_tensor *node, float *slopes) {
    const ggml_tensor *q = node->src[QUERIES];
    const parameters given = parameters_of(node);
    if (given.max_bias > 0) fill_slopes(given.max_bias, (int)q->ne[HEADS], slopes);
    return (kvs_batch){.size = sizeof(kvs_batch),
                       .query_stride = q->nb[TOKENS],
                       .query_head_stride = q->nb[HEADS],
                       .mask_type = KVS_F16,
                       .alibi_slopes = given.max_bias > 0 ? slopes : NULL,
                       .sinks = node->src[SINKS] ? node->src[SINKS]->data : NULL,
                       .sequences = 1,
                       .query_heads = (int32_t)q->ne[HEADS],
                       .scale = given.scale,
                       .softcap = given.softcap};
}
