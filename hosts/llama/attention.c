/* Turns a FLASH_ATTN_EXT node into calls of kvs_attend, one for each stream.
 *
 * ggml lists dimensions fastest first: Q, K and V are [width, tokens, heads, streams], the mask is
 * [cells, queries, 1, streams], and the result is [width, heads, queries, streams]. */
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

enum { QUERIES, KEYS, VALUES, MASK, SINKS, KNOWN_INPUTS };
enum { TOKENS = 1, HEADS = 2, STREAMS = 3 };

typedef struct parameters {
    float scale, max_bias, softcap;
    int32_t precision;    /* we always sum in f32 */
    int32_t most_visible; /* a hint that the mask already holds */
    int32_t unknown[GGML_MAX_OP_PARAMS / sizeof(int32_t) - 5];
} parameters;

static parameters parameters_of(const struct ggml_tensor *node) {
    parameters read;
    memcpy(&read, node->op_params, sizeof read);
    return read;
}

/* Returns -1 for rows that we have no kernel for. */
static int row_type(const struct ggml_tensor *rows) {
    if (rows->nb[0] != ggml_type_size(rows->type) || rows->ne[0] > KVS_MAX_WIDTH) return -1;
    switch (rows->type) {
    case GGML_TYPE_F32: return KVS_F32;
    case GGML_TYPE_F16: return KVS_F16;
    case GGML_TYPE_BF16: return KVS_BF16;
    case GGML_TYPE_Q8_0: return KVS_Q8_0;
    case GGML_TYPE_Q4_0: return KVS_Q4_0;
    default: return -1;
    }
}

bool attention_knows_inputs(const struct ggml_tensor *node) {
    for (int i = KNOWN_INPUTS; i < GGML_MAX_SRC; i++) {
        if (node->src[i]) return false;
    }
    return true;
}

static bool is_understood(const struct ggml_tensor *node) {
    const parameters given = parameters_of(node);
    for (size_t i = 0; i < sizeof given.unknown / sizeof *given.unknown; i++) {
        if (given.unknown[i]) return false;
    }
    return given.scale != 0 && given.softcap >= 0;
}

bool attention_has_kernel(const struct ggml_tensor *node) {
    const struct ggml_tensor *q = node->src[QUERIES], *k = node->src[KEYS], *v = node->src[VALUES];
    const struct ggml_tensor *mask = node->src[MASK], *sinks = node->src[SINKS];
    return is_understood(node) && row_type(q) == KVS_F32 && row_type(k) >= 0 && row_type(v) >= 0 &&
           !ggml_is_empty(k) && k->ne[HEADS] == v->ne[HEADS] && k->ne[HEADS] <= KVS_MAX_KV_HEADS &&
           k->ne[TOKENS] == v->ne[TOKENS] && q->ne[HEADS] <= KVS_MAX_QUERY_HEADS &&
           k->ne[STREAMS] == q->ne[STREAMS] && v->ne[STREAMS] == q->ne[STREAMS] &&
           (!mask || (mask->type == GGML_TYPE_F16 && mask->ne[HEADS] == 1)) &&
           (!sinks || ggml_is_contiguous(sinks)) && ggml_is_contiguous(node);
}

/* An MLA query is its absorbed part joined to its branch, a few nodes up. */
static bool is_rotated(const struct ggml_tensor *query) {
    enum { MOST_NODES = 6 };
    for (int i = 0; query && i < MOST_NODES; i++, query = query->src[query->op == GGML_OP_CONCAT]) {
        if (query->op == GGML_OP_ROPE) return true;
    }
    return false;
}

void attention_check_model(const struct ggml_tensor *node) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    const struct ggml_tensor *k = node->src[KEYS], *v = node->src[VALUES];
    if (!settings_info()->recalls) return;
    if (k->ne[HEADS] != 1 || v->ne[0] >= k->ne[0])
        refuse("vestige needs an MLA cache, and this model has none");
    if (is_rotated(node->src[QUERIES]) && !atomic_flag_test_and_set(&warned))
        say("this model rotates its MLA rows, and vestige's salience signal is not known to hold "
            "for such models");
}

/* The cache that the keys are a plain view of, and the stream of it that they start in. An f32
 * cache reaches us as a temporary copy, and has none. */
static cache_tensor *cache_behind(const struct ggml_tensor *k, int *first_stream) {
    cache_tensor *cache = cache_of(k);
    if (!cache || !cache->index) return NULL;
    const size_t stream_bytes = cache->cell_bytes * cache->cells;
    const size_t offset = (const uint8_t *)k->data - cache->data;
    const size_t row_end = (k->ne[HEADS] - 1) * k->nb[HEADS] + ggml_row_size(k->type, k->ne[0]);
    if (k->nb[TOKENS] != cache->cell_bytes || k->ne[TOKENS] > cache->cells ||
        offset % stream_bytes + row_end > cache->cell_bytes ||
        (k->ne[STREAMS] > 1 && k->nb[STREAMS] != stream_bytes))
        return NULL;
    *first_stream = (int)(offset / stream_bytes);
    return cache;
}

/* Each stream is a block. With a cache the view covers all of it, as the index does. */
static kvs_view view_of(const struct ggml_tensor *node, const cache_tensor *cache,
                        int first_stream) {
    const struct ggml_tensor *k = node->src[KEYS], *v = node->src[VALUES];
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

/* One node can hold several requests' decode tokens and another's prompt. A backend is not told
 * which is which, but a query continues the one before it exactly when it sees that one's cell. */
static int split_into_sequences(const kvs_batch *batch, int queries, int cells,
                                const cache_tensor *cache, const int64_t *slots, int32_t *counts) {
    int sequences = 1;
    counts[0] = 1;
    for (int query = 1; query < queries; query++) {
        const ggml_fp16_t *mask =
            (const ggml_fp16_t *)((const uint8_t *)batch->mask + query * batch->mask_stride);
        const int64_t cell = slots[query - 1] % cache->cells;
        if (cell < cells && ggml_fp16_to_fp32(mask[cell]) == -INFINITY) counts[sequences++] = 0;
        counts[sequences - 1]++;
    }
    return sequences;
}

/* Read at a graph's first attention, since the list's memory is reused later in the graph. */
static void note_outputs(attention *state, const struct ggml_tensor *node, size_t queries) {
    const struct ggml_tensor *outputs = buffer_outputs_of(node);
    if (queries != state->graph_queries) state->unwanted = reallocate(state->unwanted, queries, 1);
    state->graph_queries = queries;
    memset(state->unwanted, outputs != NULL, queries);
    for (int64_t i = 0; outputs && i < outputs->ne[0]; i++) {
        const size_t query = ((const int32_t *)outputs->data)[i];
        if (query < queries) state->unwanted[query] = 0;
    }
}

/* The host samples from every decode token and every draft. So a sequence with a query whose logits
 * it does not take is a prompt, however the batch was cut. */
static void mark_prompts(const attention *state, size_t first_query, const kvs_batch *batch) {
    const uint8_t *unwanted = state->unwanted + first_query;
    for (int i = 0; i < batch->sequences; unwanted += batch->query_counts[i++])
        state->prefill[i] = memchr(unwanted, 1, batch->query_counts[i]) != NULL;
}

/* Every layer sees the same tokens, so a graph's first counts them. */
static void count_work(attention *state) {
    const kvs_counters counters = settings_collect(state->context);
    if (!state->new_graph) return;
    state->new_graph = false;
    controls.stats->prompt_tokens += counters.prompt_queries;
    controls.stats->decode_tokens += counters.decode_steps;
}

stream_call stream_part(const stream_call *call, int first, const int32_t *count) {
    stream_call part = *call;
    kvs_batch *batch = &part.batch;
    batch->queries = (const float *)((const uint8_t *)batch->queries + first * batch->query_stride);
    batch->mask = (const uint8_t *)batch->mask + first * batch->mask_stride;
    batch->sequences = 1;
    batch->query_counts = count;
    if (batch->rows_read) batch->rows_read += (size_t)first * call->view->heads;
    if (part.lse) part.lse += (size_t)first * batch->query_heads;
    part.out += (size_t)first * batch->query_heads * call->view->value_width;
    part.first_query += first;
    return part;
}

enum ggml_status attention_run(attention *state, const struct ggml_tensor *node) {
    const struct ggml_tensor *q = node->src[QUERIES], *k = node->src[KEYS], *mask = node->src[MASK];
    const int queries = (int)q->ne[TOKENS], streams = (int)q->ne[STREAMS],
              cells = (int)k->ne[TOKENS];
    if ((size_t)queries > state->capacity) {
        state->capacity = queries;
        state->sequences = reallocate(state->sequences, 3 * state->capacity, sizeof(int32_t));
        state->prefill = reallocate(state->prefill, state->capacity, 1);
    }
    if (state->new_graph) note_outputs(state, node, (size_t)queries * streams);
    int32_t *counts = state->sequences, *lengths = counts + queries, *blocks = lengths + queries;

    int first_stream = 0;
    cache_tensor *cache = cache_behind(k, &first_stream);
    const bool knows_cells = cache && mask && cache->new_count == (size_t)queries * streams;
    const bool audited = controls.audit && cache && mask;
    const kvs_view view = view_of(node, cache, first_stream);
    const parameters given = parameters_of(node);
    float slopes[KVS_MAX_QUERY_HEADS];
    if (given.max_bias > 0) fill_slopes(given.max_bias, (int)q->ne[HEADS], slopes);
    kvs_batch batch = {.size = sizeof batch,
                       .query_stride = q->nb[TOKENS],
                       .query_head_stride = q->nb[HEADS],
                       .lengths = lengths,
                       .query_counts = counts,
                       .block_table = blocks,
                       .table_width = 1,
                       .mask_stride = mask ? mask->nb[TOKENS] : 0,
                       .mask_type = KVS_F16,
                       .alibi_slopes = given.max_bias > 0 ? slopes : NULL,
                       .sinks = node->src[SINKS] ? node->src[SINKS]->data : NULL,
                       .query_heads = (int32_t)q->ne[HEADS],
                       .bidirectional = 1,
                       .scale = given.scale,
                       .softcap = given.softcap};

    if (cache) cache->view = view;
    for (int stream = 0; stream < streams; stream++) {
        batch.queries = (const float *)((const uint8_t *)q->data + stream * q->nb[STREAMS]);
        if (mask)
            batch.mask =
                (const uint8_t *)mask->data + stream % mask->ne[STREAMS] * mask->nb[STREAMS];
        counts[0] = queries;
        batch.sequences = 1;
        if (audited) {
            batch.sequences = queries;
            batch.query_counts = NULL;
        } else if (knows_cells) {
            batch.sequences = split_into_sequences(
                &batch, queries, cells, cache, cache->new_slots + (size_t)stream * queries, counts);
        }
        if (!audited && state->graph_queries == (size_t)queries * streams) {
            mark_prompts(state, (size_t)stream * queries, &batch);
            batch.prefill = state->prefill;
        }
        for (int i = 0; i < batch.sequences; i++) {
            lengths[i] = cells;
            blocks[i] = first_stream + stream;
        }
        const stream_call call = {
            .context = state->context,
            .cache = cache,
            .view = &view,
            .batch = batch,
            .stepwise = audited,
            .mask = knows_cells ? mask : NULL,
            .first_query = (size_t)stream * queries,
            .out = (float *)((uint8_t *)node->data + stream * node->nb[STREAMS])};
        if (audited ? audit_stream(call) : attend_stream(&call)) {
            say("attention failed: %s", kvs_context_error(state->context));
            return GGML_STATUS_FAILED;
        }
    }
    if (cache) cache_note_index_size(cache);
    if (cache) eviction_end_node(cache);
    count_work(state);
    return GGML_STATUS_SUCCESS;
}
