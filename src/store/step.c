/* Attention over a store's layer, which also notes what its scorer will need. */
#include "attend/decode.h"
#include "attend/prompt.h"
#include "attend/uneven.h"
#include "store/store.h"

kvs_status kvs_open_store_call(kvs_context *context, const kvs_layer *layer, const kvs_batch *batch,
                               int32_t *longest, kvs_call *call) {
    kvs_batch own;
    const kvs_status status = kvs_copy_sized(context, "batch", batch, &own, sizeof own);
    if (status) return status;
    KVS_REQUIRE(own.sequences == 1, "batch->sequences is %d; a store holds one", own.sequences);
    KVS_REQUIRE(layer->rows.view.heads, "the layer has no rows; append them first");
    *longest = kvs_packed_longest(&layer->rows);
    own.size = sizeof own;
    own.lengths = longest;
    own.block_table = NULL;
    return kvs_call_open(context, &layer->rows.view, &own, call);
}

static kvs_status attend_whole(const kvs_call *call, const kvs_policy *policy, kvs_layer *layer) {
    kvs_prompt prompt;
    kvs_status status = KVS_OK;
    if (policy->recall && !layer->index)
        status = kvs_index_create(call->context, 1, call->view.block_tokens, &layer->index);
    if (!status)
        status = kvs_prompt_plan(call, kvs_most_step_queries(policy, layer->index) + 1, &prompt);
    if (!status) status = kvs_decode(call, policy, layer->index);
    if (!status) kvs_prompt_run(&prompt);
    return status;
}

static void take_lse(kvs_arena *arena, void *job) {
    kvs_call *call = job;
    KVS_TAKE(arena, call->lse, (size_t)kvs_query_count(call, 0) * call->batch.query_heads);
}

static kvs_status check_evicting(const kvs_call *call, const kvs_layer *layer) {
    kvs_context *context = call->context;
    const int queries = kvs_query_count(call, 0);
    if (call->batch.mask || call->batch.alibi_slopes || call->batch.bidirectional)
        return kvs_fail(context, KVS_ERR_UNSUPPORTED,
                        "a policy that evicts takes no mask, ALiBi or bidirectional batch");
    KVS_REQUIRE(queries <= kvs_max(layer->tokens - layer->evicted_at, 1),
                "the batch has %d queries, and %d tokens were appended since the last eviction",
                queries, layer->tokens - layer->evicted_at);
    return KVS_OK;
}

static kvs_status attend_tiers(const kvs_call *call, kvs_store *store, int number) {
    kvs_context *context = call->context;
    kvs_layer *layer = &store->layers[number];
    const int queries = kvs_query_count(call, 0);
    if (call->batch.softcap || call->batch.sliding_window)
        return kvs_fail(context, KVS_ERR_UNSUPPORTED,
                        "vestige takes no soft-cap or sliding window");
    if (queries == 1 && layer->vestige.chosen) return kvs_vestige_step(call, store, number);
    KVS_REQUIRE(!layer->evicted_at, "append a prompt's tokens in one call, to bring the rows back");
    const kvs_status status = attend_whole(call, &store->policy, layer);
    if (!status && queries == 1) context->counters.fallbacks[KVS_FALLBACK_SHORT]++;
    return status;
}

static kvs_status attend_kept(kvs_call *call, kvs_store *store, int number) {
    kvs_layer *layer = &store->layers[number];
    kvs_context *context = call->context;
    const int queries = kvs_query_count(call, 0);
    const bool sums = store->policy.scorer->sums_attention;
    KVS_REQUIRE(queries <= 1 || !store->policy.settings.skims || !layer->evicted_at,
                "append a prompt's tokens in one call, to bring the rows back");
    call->head_lengths = layer->rows.lengths;
    call->head_tokens = kvs_packed_at(&layer->rows, KVS_PART_POSITIONS, 0, 0);

    kvs_prompt prompt;
    kvs_status status = kvs_prompt_plan(call, sums ? 1 : 2, &prompt);
    if (!status && !call->lse)
        status = kvs_arena_lay_out(context, &context->keep_scratch, take_lse, call);
    if (!status)
        status = kvs_ring_reserve(call, &store->allocator, kvs_window_queries(&store->policy),
                                  &layer->queries);
    if (!status && queries == 1)
        status = store->policy.settings.skims && layer->evicted_at
                     ? kvs_skim_step(call, store, number)
                     : kvs_decode_uneven(call, layer->tokens);
    if (status) return status;
    if (queries > 1) kvs_prompt_run(&prompt);
    kvs_ring_add(&layer->queries, call, call->lse, layer->tokens);
    if (!sums) return KVS_OK;

    kvs_prompt_add_mass(&prompt, call->lse, call->view.block_tokens,
                        kvs_packed_at(&layer->rows, KVS_PART_SCORES, 0, 0), NULL);
    return KVS_OK;
}

kvs_status kvs_store_attend(kvs_context *context, kvs_store *store, int32_t layer,
                            const kvs_batch *batch, float *out, float *lse) {
    kvs_call call = {.context = context};
    int32_t longest;
    kvs_status status = kvs_check_layer(context, store, layer);
    if (!status)
        status = kvs_open_store_call(context, &store->layers[layer], batch, &longest, &call);
    if (status) return status;
    KVS_REQUIRE(out, "out is NULL");
    kvs_layer *own = &store->layers[layer];
    KVS_REQUIRE(!own->attended || own->sliding_window == call.batch.sliding_window,
                "batch->sliding_window is %d, and this layer's earlier one was %d",
                call.batch.sliding_window, own->sliding_window);
    call.out = out;
    call.lse = lse;
    if (kvs_needs_store(&store->policy)) {
        call.batch.prefill = NULL;
        status = check_evicting(&call, own);
    }
    if (status) return status;
    status = store->policy.scorer    ? attend_kept(&call, store, layer)
             : store->policy.vestige ? attend_tiers(&call, store, layer)
                                     : attend_whole(&call, &store->policy, own);
    if (status) return status;
    own->attended = true;
    own->sliding_window = call.batch.sliding_window;
    return KVS_OK;
}
