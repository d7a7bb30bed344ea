/* Eviction on top of a cache that llama.cpp owns. A prompt is attended in the cache, exactly. At
 * the first decode step its kept rows are copied to a store, which serves the steps from then on.
 */
#include "memory/archive.h"
#include "modes/plain.h"
#include "settings/settings.h"
#include "tracker/observed.h"

static kvs_store_info describe(const cache_buffer *buffer, const kvs_store *store, int layer) {
    kvs_store_info info = {.size = sizeof info};
    kvs_store_describe(buffer->context, store, layer, &info);
    return info;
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
    if (own->tokens - own->hidden - 1 <= tokens_without_store(policy)) {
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
    /* Sums of attention cannot go back, but the observations still have them as they are now. */
    own->least_tokens = tokens + (policy->sums_attention != 0);
    return status;
}

static kvs_status begin_run(const sequence_call *call) {
    sequence *own = call->run->sequence;
    const bool steps = is_decode(call);
    call->run->fallback = KVS_FALLBACK_NO_STORE;
    if (!steps) sequence_drop_store(own);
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

static kvs_status attend_cache(sequence_call call, kvs_fallback reason) {
    if (call.cache) {
        call.cache->buffer->archive.needed = true;
        archive_wake(call.cache->buffer);
    }
    return attend_all_cells(call, reason);
}

static kvs_status attend(sequence_call call) {
    if (!call.run) return attend_cache(call, KVS_FALLBACK_NO_STORE);
    const kvs_status status = call.run->begun ? KVS_OK : begin_run(&call);
    const kvs_store *store = call.run->sequence->store;
    if (status) return status;
    if (!store) return attend_cache(call, call.run->fallback);
    call.observes = NULL;
    /* The store has moved on if this layer reads an earlier layer's cache. */
    return describe(call.cache->buffer, store, call.cache->number).tokens == call.first_token
               ? attend_store(call)
               : attend_cache(call, KVS_FALLBACK_NO_STORE);
}

/* ---- The cells, which keep every row ---- */

static void close_mode(cache_buffer *buffer) {
    for (sequence *own = buffer->tracker.sequences; own; own = own->next) sequence_drop_store(own);
}

static void count_bytes(cache_buffer *buffer) {
    size_t kept = 0;
    for (const sequence *own = buffer->tracker.sequences; own; own = own->next) {
        for (int i = 0; i < buffer->layer_count; i++) {
            if (own->store) kept += describe(buffer, own->store, i).bytes_resident;
            kept += observation_bytes(own->observed[buffer->layers[i]->layer]);
        }
    }
    buffer->of_mode =
        (struct mode_bytes){kept, buffer->archive.bytes_out, buffer->archive.bytes_out};
}

static void expose(cache_tensor *cache) { archive_wake(cache->buffer); }

static bool before_write(cache_tensor *cache, slot_range slots, bool restored) {
    if (restored) archive_wake(cache->buffer);
    return archive_prepare_write(cache->buffer, cache->data + slots.first * cache->cell_bytes,
                                 slots.count * cache->cell_bytes);
}

static void before_attention(cache_tensor *keys, cache_tensor *values UNUSED) {
    keys->buffer->archive.layers_served++;
}

const cache_mode evicting_mode = {.close = close_mode,
                                  .count_bytes = count_bytes,
                                  .expose = expose,
                                  .before_tokens = archive_begin_graph,
                                  .before_write = before_write,
                                  .before_attention = before_attention,
                                  .attend = attend,
                                  .attends_one_run = true};
