/* Eviction on top of a cache that llama.cpp owns. A prompt is attended in the cache, exactly. At
 * the first decode step its kept rows are copied to a store, which serves the steps from then on.
 */
#include <stdlib.h>

#include "observed.h"
#include "plugin.h"

static kvs_store_info describe(const cache_buffer *buffer, const kvs_store *store, int layer) {
    kvs_store_info info = {.size = sizeof info};
    kvs_store_describe(buffer->context, store, layer, &info);
    return info;
}

/* Whether the call is decode steps, as a policy that evicts sees it. */
static bool is_decode(const sequence_call *call) {
    return !call->batch.query_counts || (call->queries == 1 && !*call->batch.prefill);
}

/* Under a policy that evicts, its steps count under `fallback`. */
static kvs_status attend_cache(const sequence_call *call, kvs_fallback fallback) {
    const bool evicts = settings_info()->evicts;
    if (call->cache) {
        call->cache->buffer->archive.needed = true;
        archive_wake(call->cache->buffer);
    }
    if (evicts && is_decode(call)) settings_count_fallbacks(fallback, call->queries);
    const bool unpacked = settings_info()->packs && !(call->view->pack && call->run);
    if (unpacked && is_decode(call))
        settings_count_fallbacks(call->view->pack ? KVS_FALLBACK_NO_PAGES : KVS_FALLBACK_NO_INDEX,
                                 call->queries);
    return kvs_attend(call->context, evicts || unpacked ? NULL : settings_policy(),
                      call->run && call->cache ? call->cache->index : NULL, call->view,
                      &call->batch, call->out, call->lse);
}

/* Up to this length a store would only be a second copy of every row. With an archive it is the one
 * copy in memory, and a sequence without it would keep every slot from being paged out. */
static int64_t tokens_without_store(void) {
    return settings_info()->archive ? -1 : settings_info()->whole_tokens;
}

const kvs_policy_info *eviction_observes(const run *own) {
    const kvs_policy_info *policy = settings_info();
    /* An observation holds two windows, so queries before that are gone by the first eviction. */
    const int64_t gone_at = own->first_token + own->queries + 2 * policy->window_queries;
    return needs_every_query(policy) || (policy->window_queries && gone_at > tokens_without_store())
               ? policy
               : NULL;
}

/* Copies some of the sequence's tokens from the cache to its store. */
static kvs_status append(kvs_context *context, const cache_tensor *cache, const sequence *own,
                         int first, int count) {
    kvs_view tokens = cache->view;
    tokens.slot_map = own->slots + first;
    tokens.blocks = 1;
    tokens.block_tokens = own->tokens - first;
    return kvs_store_append(context, own->store, cache->number, &tokens, NULL, count);
}

/* ---- Once for each run in a graph ---- */

/* All layers at once, since under cake each one's budget depends on the others. */
static kvs_status choose_rows(kvs_context *context, cache_buffer *buffer, run *next) {
    const kvs_policy_info *policy = settings_info();
    sequence *own = next->sequence;
    const int tokens = next->first_token;
    if (own->tokens - own->hidden - 1 <= tokens_without_store()) {
        next->fallback = KVS_FALLBACK_SHORT;
        return KVS_OK;
    }
    if (tokens < own->settled_at) return KVS_OK;
    for (int i = 0; i < buffer->layer_count; i++) {
        if (!buffer->layers[i]->view.heads) return KVS_OK;
    }
    next->fallback = KVS_FALLBACK_NO_QUERIES;
    for (int i = 0; i < buffer->layer_count; i++) {
        if (!observation_suffices(own->observed[buffer->layers[i]->layer], policy, tokens))
            return KVS_OK;
    }
    next->fallback = KVS_FALLBACK_NO_STORE;
    archive_wake(buffer);
    kvs_status status =
        kvs_store_create(context, settings_store_policy(), buffer->layer_count, &own->store);
    for (int i = 0; !status && i < buffer->layer_count; i++) {
        const cache_tensor *cache = buffer->layers[i];
        status = append(context, cache, own, 0, tokens);
        if (!status)
            status = observation_evict(context, own->observed[cache->layer], policy, own->store, i);
    }
    own->policy_version = settings_version();
    /* Sums of attention cannot go back, but the observations still have them as they are now. */
    own->least_tokens = tokens + (policy->sums_attention != 0);
    return status;
}

static kvs_status begin_run(const sequence_call *call) {
    sequence *own = call->run->sequence;
    const bool steps = settings_info()->evicts && is_decode(call);
    call->run->begun = true;
    call->run->fallback = KVS_FALLBACK_NO_STORE;
    if (!steps || own->policy_version != settings_version()) sequence_drop_store(own);
    if (own->store) return kvs_store_truncate(call->context, own->store, call->first_token);
    return steps ? choose_rows(call->context, call->cache->buffer, call->run) : KVS_OK;
}

/* ---- For each layer ---- */

static kvs_status attend_store(sequence_call call) {
    sequence *own = call.run->sequence;
    kvs_batch *batch = &call.batch;
    const int layer = call.cache->number;
    batch->sequences = 1;
    batch->query_counts = NULL;
    kvs_status status = KVS_OK;
    for (int token = call.first_token; !status && token < call.first_token + call.queries;
         token++) {
        status = append(call.context, call.cache, own, token, 1);
        if (!status)
            status = kvs_store_attend(call.context, own->store, layer, batch, call.out, call.lse);
        if (!status && describe(call.cache->buffer, own->store, layer).eviction_due) {
            if (own->least_tokens <= token) own->least_tokens = token + 1;
            controls.stats->late_evictions++;
            status = kvs_store_evict(call.context, own->store, layer, NULL);
        }
        batch->queries += batch->query_stride / sizeof(float);
        call.out += (size_t)batch->query_heads * call.view->value_width;
        if (call.lse) call.lse += batch->query_heads;
        if (batch->rows_read) batch->rows_read += call.view->heads;
    }
    return status;
}

static kvs_status attend_and_observe(sequence_call call) {
    float *own_lse = NULL;
    if (!call.lse)
        call.lse = own_lse =
            reallocate(NULL, (size_t)call.queries * call.batch.query_heads, sizeof *own_lse);
    kvs_status status = attend_cache(&call, call.run->fallback);
    if (!status) status = observe(&call, &call.observed[call.layer]);
    free(own_lse);
    return status;
}

kvs_status attend_sequence(sequence_call call) {
    if (!call.run) return attend_cache(&call, KVS_FALLBACK_NO_STORE);
    const kvs_status status = call.run->begun ? KVS_OK : begin_run(&call);
    const sequence *own = call.run->sequence;
    if (status) return status;
    if (!own->store)
        return call.observes && !own->hidden ? attend_and_observe(call)
                                             : attend_cache(&call, call.run->fallback);
    /* The store has moved on if this layer reads an earlier layer's cache. */
    return describe(call.cache->buffer, own->store, call.cache->number).tokens == call.first_token
               ? attend_store(call)
               : attend_cache(&call, KVS_FALLBACK_NO_STORE);
}

void eviction_end_node(cache_tensor *cache) {
    cache_buffer *buffer = cache->buffer;
    buffer->archive.layers_served++;
    if (cache->number != buffer->layer_count - 1) return;
    buffer->bytes_kept = 0;
    for (sequence *own = buffer->tracker.sequences; own; own = own->next) {
        /* A sequence whose run shared a batch was not asked whether its store still holds. */
        if (!settings_info()->evicts && own->graph == buffer->tracker.table.graph)
            sequence_drop_store(own);
        for (int i = 0; i < buffer->layer_count; i++) {
            const observation *observed = own->observed[buffer->layers[i]->layer];
            if (own->store) buffer->bytes_kept += describe(buffer, own->store, i).bytes_resident;
            if (settings_info()->evicts) buffer->bytes_kept += observation_bytes(observed);
        }
    }
    buffer_count_bytes(buffer);
}
