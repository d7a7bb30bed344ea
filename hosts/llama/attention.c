/* Turns a FLASH_ATTN_EXT node into calls of the library: one, unless the policy evicts.
 *
 * ggml lists dimensions fastest first: Q, K and V are [width, tokens, heads, streams], the mask is
 * [cells, queries, 1, streams], and the result is [width, heads, queries, streams]. */
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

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

bool attention_knows_inputs(const ggml_tensor *node) {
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

bool attention_has_kernel(const ggml_tensor *node) {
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

void attention_check_model(const ggml_tensor *node) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    const ggml_tensor *k = node->src[KEYS], *v = node->src[VALUES];
    if (!settings_info()->recalls) return;
    if (k->ne[HEADS] != 1 || v->ne[0] >= k->ne[0])
        refuse("vestige needs an MLA cache, and this model has none");
    if (is_rotated(node->src[QUERIES]) && !atomic_flag_test_and_set(&warned))
        say("this model rotates its MLA rows, and vestige's salience signal is not known to hold "
            "for such models");
}

/* The cache that the keys are a plain view of, and the stream of it that they start in. An f32
 * cache reaches us as a temporary copy, and has none. */
static cache_tensor *cache_behind(const ggml_tensor *node, int *first_stream) {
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

/* Each stream is a block. With a cache the view covers all of it. */
static kvs_view view_of(const ggml_tensor *node, const cache_tensor *cache, int first_stream) {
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

/* Read at a graph's first attention, since the list's memory is reused later in the graph. */
static void note_outputs(attention *state, const ggml_tensor *node, size_t queries) {
    const ggml_tensor *outputs = buffer_of(node) ? buffer_of(node)->outputs : NULL;
    if (!outputs) {
        state->graph_queries = 0;
        return;
    }
    if (queries != state->graph_queries) state->unwanted = reallocate(state->unwanted, queries, 1);
    state->graph_queries = queries;
    memset(state->unwanted, 1, queries);
    for (int64_t i = 0; i < outputs->ne[0]; i++) {
        const size_t query = ((const int32_t *)outputs->data)[i];
        if (query < queries) state->unwanted[query] = 0;
    }
}

/* A node's queries, numbered through its streams. */
typedef struct node_call {
    const ggml_tensor *node, *given_mask;
    sequence_call common; /* with the view of the cells */
    int first_stream;
    bool by_mask; /* some queries in a cache had no pages */
} node_call;

const float *query_at(const ggml_tensor *queries, int query) {
    return (const float *)((const uint8_t *)queries->data +
                           query / queries->ne[TOKENS] * queries->nb[STREAMS] +
                           query % queries->ne[TOKENS] * queries->nb[TOKENS]);
}

static sequence_call call_from(const node_call *all, int query, int32_t queries) {
    sequence_call call = all->common;
    call.batch.queries = query_at(all->node->src[QUERIES], query);
    call.out += (size_t)query * call.batch.query_heads * call.view->value_width;
    call.queries = queries;
    return call;
}

static kvs_status serve(sequence_call call) {
    return controls.hook && call.cache ? controls.hook(controls.user, call, attend_sequence)
                                       : attend_sequence(call);
}

/* Exactly, for queries of one stream that we cannot follow. */
static kvs_status attend_by_mask(node_call *all, int query, int32_t queries,
                                 const uint8_t *unwanted) {
    const ggml_tensor *mask = all->node->src[MASK];
    const int64_t per_stream = all->node->src[QUERIES]->ne[TOKENS], stream = query / per_stream;
    const int32_t cells = (int32_t)all->node->src[KEYS]->ne[TOKENS],
                  block = all->first_stream + (int32_t)stream;
    const uint8_t prefill = is_prompt(unwanted, query, queries);
    sequence_call call = call_from(all, query, queries);
    kvs_batch *batch = &call.batch;
    batch->query_counts = &queries;
    batch->lengths = &cells;
    batch->block_table = &block;
    batch->table_width = batch->bidirectional = 1;
    batch->prefill = &prefill;
    if (mask) {
        batch->mask_stride = mask->nb[TOKENS];
        batch->mask = (const uint8_t *)mask->data + stream % mask->ne[STREAMS] * mask->nb[STREAMS] +
                      query % per_stream * mask->nb[TOKENS];
    }
    all->by_mask |= call.cache != NULL;
    return serve(call);
}

/* How many runs from `first` can share a batch, and so a fork. They have one sliding window. */
static int count_batchable(const node_call *all, const graph_plan *plan, int first,
                           int32_t *window) {
    const ggml_tensor *q = all->node->src[QUERIES];
    const bool alone = settings_info()->evicts || controls.hook ||
                       (q->ne[STREAMS] > 1 && q->nb[STREAMS] != q->ne[TOKENS] * q->nb[TOKENS]);
    int end = first, longest = 0;
    for (*window = 0; end < (alone ? first + 1 : plan->run_count) && plan->runs[end].sequence;
         end++) {
        const int own = plan->runs[end].window, shared = *window ? *window : own;
        if (!own && plan->lengths[end] > longest) longest = plan->lengths[end];
        if ((own && own != shared) || (shared && longest > shared)) break;
        *window = shared;
    }
    return end - first;
}

static kvs_status attend_runs(node_call *all, const uint8_t *unwanted) {
    cache_buffer *buffer = all->common.cache->buffer;
    graph_plan *plan = &buffer->plan;
    const bool planned = plan->mask == all->given_mask && plan->first_stream == all->first_stream &&
                         !all->common.batch.alibi_slopes;
    kvs_view pages = *all->common.view;
    pages.slot_map = buffer->tracker.table.slot_map;
    pages.blocks = buffer->tracker.table.page_count;
    pages.block_tokens = PAGE_CELLS;
    kvs_context *context = all->common.context;
    const ggml_tensor *queries = all->node->src[QUERIES];
    kvs_status status =
        planned ? packing_age(context, all->common.cache, queries, all->common.batch, false)
                : KVS_OK;
    for (int i = 0; !status && i < plan->run_count;) {
        run *own = &plan->runs[i];
        if (!planned || !own->sequence) {
            status = attend_by_mask(all, own->first_query, own->queries, unwanted);
            i++;
            continue;
        }
        sequence_call call = call_from(all, own->first_query, own->queries);
        kvs_batch *batch = &call.batch;
        batch->sequences = count_batchable(all, plan, i, &batch->sliding_window);
        batch->query_counts = plan->query_counts + i;
        batch->lengths = plan->lengths + i;
        batch->block_table = plan->tables + (size_t)i * plan->table_width;
        batch->table_width = plan->table_width;
        batch->prefill = plan->prefill + i;
        call.view = &pages;
        call.run = own;
        call.first_token = own->first_token;
        call.went_back = own->went_back && !own->begun;
        call.observes = eviction_observes(own);
        call.observed = own->sequence->observed;
        status = serve(call);
        i += batch->sequences;
    }
    if (!status && planned)
        status = packing_age(context, all->common.cache, queries, all->common.batch, true);
    if (status) tracker_forget(&buffer->tracker), plan->mask = NULL;
    return status;
}

static kvs_status attend_node(const attention *state, node_call *all) {
    const ggml_tensor *q = all->node->src[QUERIES], *mask = all->node->src[MASK];
    const int queries = (int)q->ne[TOKENS], streams = (int)q->ne[STREAMS];
    const size_t total = (size_t)queries * streams;
    const uint8_t *unwanted = state->graph_queries == total ? state->unwanted : NULL;
    const cache_tensor *cache = all->common.cache;
    graph_plan *plan = cache ? &cache->buffer->plan : NULL;
    if (plan && mask && plan->host_graph == state->graph && plan->slot_count == total &&
        cache->graph == cache->buffer->tracker.table.graph) {
        if (!plan->mask) {
            plan_graph(cache->buffer, mask, (int)all->node->src[KEYS]->ne[TOKENS],
                       all->first_stream, streams, unwanted);
            plan->mask = all->given_mask;
        }
        return attend_runs(all, unwanted);
    }
    kvs_status status = KVS_OK;
    for (int stream = 0; !status && stream < streams; stream++)
        status = attend_by_mask(all, stream * queries, queries, unwanted);
    return status;
}

enum ggml_status attention_run(ggml_backend *backend, attention *state,
                               const resolved_node *resolved) {
    const ggml_tensor *node = &resolved->node, *q = node->src[QUERIES];
    if (state->new_graph) note_outputs(state, node, (size_t)(q->ne[TOKENS] * q->ne[STREAMS]));
    node_call all = {.node = node, .given_mask = resolved->given_mask};
    cache_tensor *cache = cache_behind(node, &all.first_stream);
    kvs_view view = view_of(node, cache, all.first_stream);
    if (cache) {
        packing_join(cache, cache_of(node->src[VALUES]), &view);
    } else {
        packing_note_reader(node->src[KEYS]);
        packing_note_reader(node->src[VALUES]);
    }
    const parameters given = parameters_of(node);
    float slopes[KVS_MAX_QUERY_HEADS];
    if (given.max_bias > 0) fill_slopes(given.max_bias, (int)q->ne[HEADS], slopes);
    const bool fits = cache && settings_info()->fits_queries;
    /* An evaluation may observe for a policy that is not yet set. */
    if (cache && !cache->rope_sought && (fits || controls.hook)) {
        cache->rope_sought = true;
        rope_of_queries(backend, q, &cache->rope);
    }
    const kvs_batch batch = {.size = sizeof batch,
                             .query_stride = q->nb[TOKENS],
                             .query_head_stride = q->nb[HEADS],
                             .mask_type = KVS_F16,
                             .alibi_slopes = given.max_bias > 0 ? slopes : NULL,
                             .sinks = node->src[SINKS] ? node->src[SINKS]->data : NULL,
                             .sequences = 1,
                             .query_heads = (int32_t)q->ne[HEADS],
                             .scale = given.scale,
                             .softcap = given.softcap,
                             .rotation = fits ? rotation_needed(cache) : NULL};
    all.common = (sequence_call){
        state->context, &view, batch, .out = node->data, .layer = cache ? cache->layer : 0,
        .cache = cache};
    if (cache) cache->view = view;
    if (attend_node(state, &all)) {
        say("attention failed: %s", kvs_context_error(state->context));
        return GGML_STATUS_FAILED;
    }
    if (cache) cache_note_index_size(cache);
    if (cache) eviction_end_node(cache);
    const kvs_counters counters = settings_collect(state->context, all.by_mask);
    if (state->new_graph) { /* every layer sees the same tokens, so a graph's first counts them */
        controls.stats->prompt_tokens += counters.prompt_queries;
        controls.stats->decode_tokens += counters.decode_steps;
    }
    state->new_graph = false;
    return GGML_STATUS_SUCCESS;
}
