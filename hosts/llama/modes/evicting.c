/* Eviction on top of a cache that llama.cpp owns. A prompt is attended in the cache, exactly. At
 * the first decode step its kept rows are copied to a store, which serves the steps from then on.
 *
 * Under recall=skim with no archive, the cells are then packed, and the packed mode holds them. */
#include "kvskim_pack.h"
#include "memory/archive.h"
#include "modes/packed.h"
#include "modes/plain.h"
#include "settings/settings.h"
#include "tracker/observed.h"

static kvs_store_info describe(const cache_buffer *buffer, const kvs_store *store, int layer) {
    kvs_store_info info = {.size = sizeof info};
    kvs_store_describe(buffer->context, store, layer, &info);
    return info;
}

static bool recalls_from_cells(const cache_buffer *buffer) {
    return buffer->mode == &recalling_mode;
}

/* Copies some of the sequence's tokens from the cache to its store. */
static kvs_status append(kvs_context *context, const cache_tensor *cache, const sequence *own,
                         int first, int count) {
    kvs_view tokens = cache->view;
    tokens.slot_map = own->slots;
    tokens.blocks = 1;
    tokens.block_tokens = own->tokens;
    const kvs_status status =
        recalls_from_cells(cache->buffer)
            ? kvs_store_recall_from(context, own->store, cache->number, &tokens)
            : KVS_OK;
    tokens.slot_map += first;
    tokens.block_tokens -= first;
    return status ? status
                  : kvs_store_append(context, own->store, cache->number, &tokens, NULL, count);
}

/* ---- Once for each run in a graph ---- */

static kvs_status evict(kvs_context *context, cache_tensor *cache, const sequence *own,
                        int tokens) {
    const bool packs = recalls_from_cells(cache->buffer);
    /* The view may be from before the pack was made. */
    if (packs && cache->keys)
        packed_mode.before_attention(cache, cache->values ? cache->values : cache);
    observed_ranking by;
    observation_rank(own->observed[cache->number], settings_info(), &by);
    kvs_status status = append(context, cache, own, 0, tokens);
    if (!status) status = kvs_store_evict(context, own->store, cache->number, &by.ranking);
    if (!status && packs)
        status = pack_sequence(context, cache, own, tokens, by.ranking.window, &(bool){false});
    free(by.memory);
    return status;
}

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
        if (!observation_suffices(own->observed[i], policy, tokens)) return KVS_OK;
    }
    next->fallback = KVS_FALLBACK_NO_STORE;
    archive_wake(buffer);
    kvs_status status =
        kvs_store_create(context, settings_store_policy(), buffer->layer_count, &own->store);
    for (int i = 0; !status && i < buffer->layer_count; i++)
        status = evict(context, buffer->layers[i], own, tokens);
    /* Sums of attention cannot go back, but the observations still have them as they are now. */
    own->least_tokens = tokens + (policy->sums_attention != 0);
    return status;
}

static kvs_status begin_run(const sequence_call *call) {
    sequence *own = call->run->sequence;
    const bool steps = is_decode(call);
    call->run->fallback = KVS_FALLBACK_NO_STORE;
    if (!steps) sequence_drop_store(own);
    if (own->store) return kvs_store_truncate(call->context, own->store, call->run->first_token);
    return steps ? choose_rows(call->context, call->cache->buffer, call->run) : KVS_OK;
}

/* ---- For each layer ---- */

/* One decode step: any other run has ended the store. */
static kvs_status attend_store(sequence_call call) {
    sequence *own = call.run->sequence;
    const int layer = call.cache->number, token = call.run->first_token;
    kvs_status status = append(call.context, call.cache, own, token, 1);
    if (!status)
        status = kvs_store_attend(call.context, own->store, layer, &call.batch, call.out, NULL);
    if (status || !describe(call.cache->buffer, own->store, layer).eviction_due) return status;
    if (own->least_tokens <= token) own->least_tokens = token + 1;
    return kvs_store_evict(call.context, own->store, layer, NULL);
}

static kvs_status attend_cache(sequence_call call, kvs_fallback reason) {
    if (call.cache) {
        call.cache->buffer->archive.needed = true;
        archive_wake(call.cache->buffer);
    }
    /* Sums of attention are taken over the cells. */
    if (call.observes && settings_info()->sums_attention && call.view->pack) {
        packed_mode.expose(call.cache);
    }
    return attend_all_cells(call, reason);
}

static kvs_status attend(sequence_call call) {
    if (!call.run) return attend_cache(call, KVS_FALLBACK_NO_STORE);
    const kvs_status status = call.run->begun ? KVS_OK : begin_run(&call);
    const kvs_store *store = call.run->sequence->store;
    if (status) return status;
    if (!store) return attend_cache(call, call.run->fallback);
    call.observes = false;
    /* The store has moved on if this layer reads an earlier layer's cache. */
    return describe(call.cache->buffer, store, call.cache->number).tokens == call.run->first_token
               ? attend_store(call)
               : attend_cache(call, KVS_FALLBACK_NO_STORE);
}

/* ---- The cells, which keep every row ---- */

static void close_mode(cache_buffer *buffer) {
    for (sequence *own = buffer->tracker.sequences; own; own = own->next) sequence_drop_store(own);
}

static size_t kept_bytes(const cache_buffer *buffer) {
    size_t kept = 0;
    for (const sequence *own = buffer->tracker.sequences; own; own = own->next) {
        for (int i = 0; i < buffer->layer_count; i++) {
            if (own->store) kept += describe(buffer, own->store, i).bytes_resident;
            kept += observation_bytes(own->observed[i]);
        }
    }
    return kept;
}

static void count_bytes(cache_buffer *buffer) {
    buffer->of_mode = (struct mode_bytes){kept_bytes(buffer), buffer->archive.bytes_out,
                                          buffer->archive.bytes_out};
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

/* ---- Or the cells and a pack ---- */

static void close_packed(cache_buffer *buffer) {
    close_mode(buffer);
    packed_mode.close(buffer);
}

static void count_packed_bytes(cache_buffer *buffer) {
    packed_mode.count_bytes(buffer);
    buffer->of_mode.resident += kept_bytes(buffer);
}

/* Rows stay exact until a store has had its choice of them. */
static kvs_status age(const sequence_call *call, bool attended) {
    call->cache->buffer->slides |= call->run->window != 0;
    return attended && call->run->sequence->store ? packed_mode.age(call, attended) : KVS_OK;
}

cache_mode recalling_mode;

__attribute__((constructor)) static void compose_recalling_mode(void) {
    recalling_mode = packed_mode;
    recalling_mode.close = close_packed;
    recalling_mode.count_bytes = count_packed_bytes;
    recalling_mode.attend = attend;
    recalling_mode.attends_one_run = true;
    recalling_mode.age = age;
}
