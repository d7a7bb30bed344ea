/* Eviction on top of a cache that llama.cpp owns. A prompt is attended in the cache, exactly. At
 * the first decode step its kept rows are copied to a store, which serves the steps from then on.
 */
#include <stdlib.h>

#include "notes.h"
#include "plugin.h"

static kvs_store_info describe(const cache_buffer *buffer, const kvs_store *store, int layer) {
    kvs_store_info info = {.size = sizeof info};
    kvs_store_describe(buffer->context, store, layer, &info);
    return info;
}

/* Whether the batch's sequence is decode steps, as a policy that evicts sees it. */
static bool is_decode(const stream_call *call, int number) {
    const kvs_batch *batch = &call->batch;
    return call->stepwise ||
           (batch->query_counts[number] == 1 && !(batch->prefill && batch->prefill[number]));
}

static kvs_status attend_cache(const stream_call *call, kvs_fallback fallback) {
    const bool evicts = settings_info()->evicts;
    const kvs_batch *batch = &call->batch;
    if (call->cache) {
        call->cache->buffer->archive.needed = true;
        archive_wake(call->cache->buffer);
    }
    for (int i = 0; evicts && i < batch->sequences; i++)
        settings_count_fallbacks(fallback, is_decode(call, i));
    return kvs_attend(call->context, evicts ? NULL : settings_policy(),
                      call->cache ? call->cache->index : NULL, call->view, batch, call->out,
                      call->lse);
}

/* Up to this length a store would only be a second copy of every row. With an archive it is the one
 * copy in memory, and a sequence without it would keep every slot from being paged out. */
static int64_t tokens_without_store(void) {
    return settings_info()->archive ? -1 : settings_info()->whole_tokens;
}

/* ---- Once for each run in a graph ---- */

/* All layers at once, since under cake each one's budget depends on the others. */
static kvs_status choose_rows(kvs_context *context, cache_buffer *buffer, run *planned) {
    const kvs_policy_info *policy = settings_info();
    sequence *own = planned->sequence;
    const int tokens = planned->first_token;
    if (own->tokens - 1 <= tokens_without_store()) {
        planned->fallback = KVS_FALLBACK_SHORT;
        return KVS_OK;
    }
    if (tokens < own->settled_at) return KVS_OK;
    for (int i = 0; i < own->layers; i++) {
        if (!buffer->layers[i]->view.heads) return KVS_OK;
    }
    planned->fallback = KVS_FALLBACK_NO_QUERIES;
    for (int i = 0; i < own->layers; i++) {
        if (!notes_suffice(own->notes[i], policy, tokens)) return KVS_OK;
    }
    planned->fallback = KVS_FALLBACK_NO_STORE;
    archive_wake(buffer);
    kvs_status status =
        kvs_store_create(context, settings_store_policy(), own->layers, &own->store);
    for (int i = 0; !status && i < own->layers; i++) {
        status =
            kvs_store_append(context, own->store, i, &buffer->layers[i]->view, own->slots, tokens);
        if (!status) status = notes_evict(context, own->notes[i], policy, own->store, i);
    }
    own->policy_version = settings_version();
    /* Sums of attention cannot go back, but the notes still have them as they are now. */
    own->least_tokens = tokens + (policy->sums_attention != 0);
    return status;
}

static void recall_notes(const cache_buffer *buffer, sequence *own) {
    for (int i = 0; i < own->layers; i++) {
        if (buffer->layers[i]->layer >= KVS_MAX_LAYERS) continue;
        free(own->notes[i]);
        own->notes[i] = notes_copy(controls.notes->by_layer[buffer->layers[i]->layer]);
    }
}

static kvs_status plan(const stream_call *call, int queries, run *planned) {
    cache_buffer *buffer = call->cache->buffer;
    const kvs_batch *batch = &call->batch;
    const run_shape shape = {.first_mask = batch->mask,
                             .last_mask = stream_part(call, queries - 1, NULL).batch.mask,
                             .cells = batch->lengths[0],
                             .first_slot = (int64_t)batch->block_table[0] * call->cache->cells,
                             .slots = call->cache->new_slots + call->first_query,
                             .queries = queries};
    bool went_back;
    sequence *own = tracker_follow(&buffer->tracker, &shape, buffer->layer_count, &went_back);
    *planned = (run){.graph = buffer->tracker.graph,
                     .mask = call->mask,
                     .sequence = own,
                     .first_token = own ? own->tokens - queries : 0,
                     .fallback = KVS_FALLBACK_NO_STORE};
    if (!own) return KVS_OK;
    const bool steps = settings_info()->evicts && is_decode(call, 0);
    if (!steps || own->policy_version != settings_version()) sequence_drop_store(own);
    if (went_back && controls.notes && !controls.notes->recording &&
        controls.notes->tokens == planned->first_token)
        recall_notes(buffer, own);
    if (own->store) return kvs_store_truncate(call->context, own->store, planned->first_token);
    return steps ? choose_rows(call->context, buffer, planned) : KVS_OK;
}

/* ---- For each layer ---- */

static kvs_status step(stream_call call, sequence *own, int token) {
    const int layer = call.cache->rank;
    call.batch.mask = NULL;
    call.batch.bidirectional = 0;
    kvs_status status =
        kvs_store_append(call.context, own->store, layer, call.view, own->slots + token, 1);
    if (!status)
        status = kvs_store_attend(call.context, own->store, layer, &call.batch, call.out, call.lse);
    if (status || !describe(call.cache->buffer, own->store, layer).eviction_due) return status;
    if (own->least_tokens <= token) own->least_tokens = token + 1;
    if (controls.audit) controls.audit->evicted = true;
    return kvs_store_evict(call.context, own->store, layer, NULL);
}

static kvs_status attend_and_note(stream_call call, int32_t queries, const run *planned) {
    const kvs_policy_info *policy = settings_info();
    plugin_notes *wanted = controls.notes;
    const int window = wanted ? wanted->window_queries : policy->window_queries;
    const bool sums = wanted ? wanted->sums_attention : policy->sums_attention;
    const bool recording = wanted && wanted->recording && call.cache->layer < KVS_MAX_LAYERS;
    /* Notes hold two windows, so queries before that are gone by the first eviction. */
    const bool too_early =
        !wanted && !sums && planned->first_token + queries + 2 * window <= tokens_without_store();
    if ((!window && !sums) || too_early || (is_decode(&call, 0) && !recording && !policy->evicts))
        return attend_cache(&call, planned->fallback);

    float *own_lse = NULL;
    if (!call.lse)
        call.lse = own_lse =
            reallocate(NULL, (size_t)queries * call.batch.query_heads, sizeof *own_lse);
    kvs_status status = attend_cache(&call, planned->fallback);
    const kvs_batch whole = stream_part(&call, 0, &queries).batch;
    const noted_call noted = {.view = call.view,
                              .batch = &whole,
                              .lse = call.lse,
                              .queries = queries,
                              .slots = planned->sequence->slots,
                              .tokens = planned->first_token + queries};
    layer_notes **notes = recording ? &wanted->by_layer[call.cache->layer]
                                    : &planned->sequence->notes[call.cache->rank];
    if (!status) status = notes_add(call.context, notes, &noted, window, sums);
    free(own_lse);
    return status;
}

static kvs_status attend_run(const stream_call *call, int queries) {
    cache_buffer *buffer = call->cache->buffer;
    run *planned = &buffer->tracker.runs[call->first_query];
    kvs_status status =
        planned->graph == buffer->tracker.graph ? KVS_OK : plan(call, queries, planned);
    if (status) return status;
    sequence *own = planned->sequence;
    if (!own || planned->mask != call->mask) return attend_cache(call, KVS_FALLBACK_NO_STORE);
    if (!own->store) return attend_and_note(*call, queries, planned);
    /* The store has moved on if this layer reads an earlier layer's cache. */
    if (describe(buffer, own->store, call->cache->rank).tokens != planned->first_token)
        return attend_cache(call, KVS_FALLBACK_NO_STORE);
    for (int i = 0; !status && i < queries; i++)
        status = step(stream_part(call, i, NULL), own, planned->first_token + i);
    return status;
}

static kvs_status attend_runs(const stream_call *call) {
    if (call->stepwise) return attend_run(call, call->batch.sequences);
    kvs_status status = KVS_OK;
    for (int i = 0, first = 0; !status && i < call->batch.sequences; i++) {
        const int32_t *queries = &call->batch.query_counts[i];
        stream_call part = stream_part(call, first, queries);
        if (part.batch.prefill) part.batch.prefill += i;
        status = attend_run(&part, *queries);
        first += *queries;
    }
    return status;
}

kvs_status attend_stream(const stream_call *call) {
    if (!(settings_info()->evicts || controls.notes) || !call->mask || call->batch.alibi_slopes ||
        call->cache->new_count > call->cache->buffer->tracker.run_capacity)
        return attend_cache(call, KVS_FALLBACK_NO_STORE);
    const kvs_status status = attend_runs(call);
    if (status) tracker_forget(&call->cache->buffer->tracker);
    return status;
}

void eviction_end_node(cache_tensor *cache) {
    cache_buffer *buffer = cache->buffer;
    buffer->archive.layers_served++;
    if (cache->rank != buffer->layer_count - 1) return;
    buffer->bytes_kept = 0;
    for (const sequence *own = buffer->tracker.sequences; own; own = own->next) {
        for (int i = 0; i < own->layers; i++) {
            if (own->store) buffer->bytes_kept += describe(buffer, own->store, i).bytes_resident;
            if (own->notes[i] && !controls.notes) buffer->bytes_kept += own->notes[i]->bytes;
        }
    }
    buffer_count_bytes(buffer);
}
