#include "ops/attention.h"

#include <string.h>

#include "memory/plan.h"
#include "modes/events.h"
#include "ops/node.h"
#include "settings/settings.h"
#include "tracker/observed.h"
#include "util/clock.h"
#include "util/util.h"

/* Read at a graph's first attention, since the list's memory is reused later in the graph. */
static void note_outputs(attention *state, const ggml_tensor *node, size_t queries) {
    const ggml_tensor *outputs = buffer_of(node) ? buffer_of(node)->outputs : NULL;
    if (!outputs) {
        state->graph_queries = 0;
        return;
    }
    if (queries != state->graph_queries)
        state->no_logits = reallocate(state->no_logits, queries, 1);
    state->graph_queries = queries;
    memset(state->no_logits, 1, queries);
    for (int64_t i = 0; i < outputs->ne[0]; i++) {
        const size_t query = ((const int32_t *)outputs->data)[i];
        if (query < queries) state->no_logits[query] = 0;
    }
}

/* A node's queries, numbered through its streams. */
typedef struct node_call {
    const ggml_tensor *node;
    const cache_mode *mode;
    sequence_call common; /* with the view of the cells */
    masked_queries queries;
    bool by_mask; /* some queries in a cache had no pages */
} node_call;

static sequence_call call_from(const node_call *all, int query) {
    const ggml_tensor *q = all->node->src[QUERIES];
    sequence_call call = all->common;
    call.batch.queries =
        (const float *)((const uint8_t *)q->data + query / q->ne[TOKENS] * q->nb[STREAMS] +
                        query % q->ne[TOKENS] * q->nb[TOKENS]);
    call.out += (size_t)query * call.batch.query_heads * call.view->value_width;
    return call;
}

/* Exactly, for queries of one stream that we cannot follow. */
static kvs_status attend_by_mask(node_call *all, int query, int32_t queries, uint8_t prefill) {
    const ggml_tensor *mask = all->queries.mask;
    const int per_stream = all->queries.queries, stream = query / per_stream;
    const int32_t block = all->queries.first_stream + stream;
    sequence_call call = call_from(all, query);
    kvs_batch *batch = &call.batch;
    batch->query_counts = &queries;
    batch->lengths = &all->queries.cells;
    batch->block_table = &block;
    batch->table_width = batch->bidirectional = 1;
    batch->prefill = &prefill;
    if (mask) {
        batch->mask_stride = mask->nb[TOKENS];
        batch->mask = (const uint8_t *)mask->data + stream % mask->ne[STREAMS] * mask->nb[STREAMS] +
                      query % per_stream * mask->nb[TOKENS];
    }
    all->by_mask |= call.cache != NULL;
    return all->mode->attend(call);
}

/* How many runs from `first` can share a batch, and so a fork. They have one sliding window. */
static int count_batchable(const node_call *all, const graph_plan *plan, int first,
                           int32_t *window) {
    const ggml_tensor *q = all->node->src[QUERIES];
    const bool alone = all->mode->attends_one_run ||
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

/* The call for run number `i` alone. */
static sequence_call call_of_run(const node_call *all, const graph_plan *plan, int i,
                                 const kvs_view *pages) {
    run *own = &plan->runs[i];
    sequence_call call = call_from(all, own->first_query);
    call.batch.query_counts = plan->query_counts + i;
    call.batch.lengths = plan->lengths + i;
    call.batch.block_table = own->pages;
    call.batch.table_width = plan->table_width;
    call.batch.prefill = plan->prefill + i;
    call.view = pages;
    call.run = own;
    /* Of layers that share their rows, only the first. */
    call.observes =
        call.cache->attentions == 1 && observation_is_wanted(settings_info(), plan->lengths[i]);
    return call;
}

static kvs_status age_runs(const node_call *all, const graph_plan *plan, const kvs_view *pages,
                           bool attended) {
    kvs_status status = KVS_OK;
    for (int i = 0; all->mode->age && !status && i < plan->run_count; i++) {
        if (!plan->runs[i].sequence || all->common.batch.alibi_slopes) continue;
        const sequence_call call = call_of_run(all, plan, i, pages);
        status = all->mode->age(&call, attended);
    }
    return status;
}

static kvs_status attend_runs(node_call *all, graph_plan *plan) {
    cache_tensor *keys = all->common.cache;
    if (++keys->attentions > keys->most_attentions) keys->most_attentions = keys->attentions;
    kvs_view pages = keys->view;
    pages.slot_map = keys->buffer->tracker.table.slot_map;
    pages.blocks = keys->buffer->tracker.table.page_count;
    pages.block_tokens = PAGE_CELLS;
    kvs_status status = age_runs(all, plan, &pages, false);
    for (int i = 0; !status && i < plan->run_count;) {
        run *own = &plan->runs[i];
        if (!own->sequence || all->common.batch.alibi_slopes) {
            status = attend_by_mask(all, own->first_query, own->queries, own->prefill);
            i++;
            continue;
        }
        sequence_call call = call_of_run(all, plan, i, &pages);
        call.batch.sequences = count_batchable(all, plan, i, &call.batch.sliding_window);
        status = all->mode->attend(call);
        own->begun = true;
        i += call.batch.sequences;
    }
    if (!status) status = age_runs(all, plan, &pages, true);
    if (status) cache_note_moved(keys);
    return status;
}

static kvs_status attend_queries(node_call *all) {
    const masked_queries *own = &all->queries;
    graph_plan *plan = all->common.cache ? plan_for(all->common.cache, own) : NULL;
    if (plan) return attend_runs(all, plan);
    kvs_status status = KVS_OK;
    for (int first = 0; !status && first < own->queries * own->streams; first += own->queries)
        status = attend_by_mask(all, first, own->queries,
                                is_prompt(own->no_logits, first, own->queries));
    return status;
}

/* Gives the call the node's cache, and the mode's view of it. */
static void join_cache(node_call *all, cache_tensor *keys) {
    all->mode = mode_of(keys->buffer);
    keys->view = *all->common.view;
    if (all->mode->before_attention)
        all->mode->before_attention(keys, cache_of(all->node->src[VALUES]));
    if (!keys->rope_sought && settings_info()->fits_queries) {
        keys->rope_sought = true;
        rope_of_queries(all->node->src[QUERIES], &keys->rope);
    }
    all->common.view = &keys->view;
    all->common.cache = keys;
    if (keys->rope.rotation.size) all->common.batch.rotation = &keys->rope.rotation;
}

static void count_work(attention *state, const node_call *all) {
    cache_tensor *keys = all->common.cache;
    if (keys) {
        keys->buffer->bytes_index -= keys->index_bytes;
        keys->buffer->bytes_index += keys->index_bytes = kvs_index_bytes(keys->index);
    }
    const kvs_counters counters = settings_collect(state->context, all->by_mask);
    if (state->new_graph) { /* every layer sees the same tokens, so a graph's first counts them */
        controls.stats->prompt_tokens += counters.prompt_queries;
        controls.stats->decode_tokens += counters.decode_steps;
    }
    state->new_graph = false;
}

static bool attend_node(attention *state, const ggml_tensor *node, const ggml_tensor *given_mask) {
    const ggml_tensor *q = node->src[QUERIES];
    const size_t total = q->ne[TOKENS] * q->ne[STREAMS];
    if (state->new_graph) note_outputs(state, node, total);
    node_call all = {
        node, mode_of_policy(),
        .queries = {state->graph, node->src[MASK], given_mask,
                    .cells = (int)node->src[KEYS]->ne[TOKENS], .queries = (int)q->ne[TOKENS],
                    .streams = (int)q->ne[STREAMS],
                    .no_logits = state->graph_queries == total ? state->no_logits : NULL}};
    cache_tensor *keys = node_cache(node, &all.queries.first_stream);
    const kvs_view view = node_view(node, keys, all.queries.first_stream);
    float slopes[KVS_MAX_QUERY_HEADS];
    all.common =
        (sequence_call){state->context, &view, node_batch(node, slopes), .out = node->data};
    if (keys) {
        join_cache(&all, keys);
    } else {
        events_before_reader(node);
    }
    if (attend_queries(&all)) return false;
    count_work(state, &all);
    return true;
}

node_outcome attention_run(attention *state, const ggml_tensor *node) {
    resolved_node resolved;
    if (!node_inputs_are_known(node) ||
        !cell_lists_resolve(&state->masks, state->graph, node, &resolved) ||
        !node_has_kernel(&resolved.node)) {
        if (controls.stats->forwarded_nodes++ == 0)
            say("no kernel for attention of this kind (%s keys, %s values); ggml runs it, with no "
                "policy",
                ggml_type_name(node->src[KEYS]->type), ggml_type_name(node->src[VALUES]->type));
        return events_before_node(node, state->graph);
    }
    const uint64_t start = nanoseconds_now();
    const bool attended = attend_node(state, &resolved.node, node->src[MASK]);
    if (!attended) say("attention failed: %s", kvs_context_error(state->context));
    controls.stats->attention_nodes++;
    controls.stats->attention_nanoseconds += nanoseconds_now() - start;
    return attended ? NODE_DONE : NODE_FAILED;
}

void attention_free(attention *state) {
    kvs_context_free(state->context);
    free(state->no_logits);
    for (int i = 0; i < 2; i++) free(state->masks.latest[i].entries);
}
