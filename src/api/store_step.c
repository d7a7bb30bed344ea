/* The public calls that take a batch of a store's latest tokens: attention, and eviction. */
#include "api/step.h"
#include "api/store.h"
#include "attend/mass.h"
#include "keep/moments.h"

kvs_status kvs_open_layer_call(kvs_context *context, const kvs_store *store, int number,
                               const kvs_batch *batch, int32_t *longest, kvs_call *call) {
    kvs_batch own;
    kvs_status status = kvs_check_layer(context, store, number);
    if (!status) status = kvs_copy_sized(context, "batch", batch, &own, sizeof own);
    if (status) return status;
    const kvs_layer *layer = &store->layers[number];
    KVS_REQUIRE(own.sequences == 1, "batch->sequences is %d; a store holds one", own.sequences);
    KVS_REQUIRE(layer->rows.view.heads, "the layer has no rows; append them first");
    *longest = kvs_resident_longest(&layer->rows);
    own.size = sizeof own;
    own.lengths = longest;
    own.block_table = NULL;
    return kvs_call_open(context, &layer->rows.view, &own, call);
}

static bool is_causal(const kvs_batch *batch) {
    return !batch->mask && !batch->alibi_slopes && !batch->bidirectional;
}

kvs_status kvs_check_causal(const kvs_call *call, const char *subject) {
    kvs_context *context = call->context;
    KVS_REFUSE_IF(!is_causal(&call->batch), "%s takes no mask, ALiBi or bidirectional batch",
                  subject);
    return KVS_OK;
}

/* The plan gets the layer's packed tokens before `end`. */
static void offer_packed(kvs_call *call, kvs_plan *plan, const kvs_layer *layer, int end) {
    if (!end || !layer->sequence->pack || !kvs_packed_of(layer)->pages_held) return;
    call->packed = kvs_packed_of(layer);
    call->tokens = layer->tokens;
    plan->packed_end = end;
}

static bool follows_packed(const kvs_layer *layer, int queries) {
    return queries <= kvs_max(layer->tokens - layer->packed, 1);
}

/* The exact rows serve as a view, before all of whose queries the packed ones lie. */
static kvs_status attend_packed(kvs_call *call, kvs_plan *plan, const kvs_layer *layer) {
    kvs_context *context = call->context;
    const int queries = kvs_query_count(call, 0);
    KVS_REQUIRE(follows_packed(layer, queries),
                "the batch has %d queries, and only the last %d tokens are not packed", queries,
                layer->tokens - layer->packed);
    offer_packed(call, plan, layer, layer->packed);
    const kvs_status status = kvs_check_causal(call, "pack in a store");
    return status ? status : kvs_run_steps(plan);
}

static kvs_status offer_hosts_rows(kvs_call *call, kvs_plan *plan, const kvs_layer *layer) {
    kvs_context *context = call->context;
    const kvs_view *host = &layer->host;
    KVS_REQUIRE(host->heads && kvs_rows_join(&call->view, host) &&
                    layer->evicted_at <= (int64_t)host->blocks * host->block_tokens,
                "give kvs_store_recall_from a view of this layer's %d tokens", layer->evicted_at);
    KVS_REFUSE_IF(kvs_query_count(call, 0) > 1,
                  "a store that recalls from a host's view takes one query at a time");
    plan->archive = *host;
    plan->archived = layer->evicted_at;
    if (host->pack && host->pack->layers[host->pack_layer].pages_held)
        call->packed = &host->pack->layers[host->pack_layer];
    call->tokens = layer->tokens;
    return KVS_OK;
}

static kvs_status check_evicting(const kvs_call *call, const kvs_policy *policy,
                                 const kvs_layer *layer) {
    kvs_context *context = call->context;
    const int queries = kvs_query_count(call, 0);
    const kvs_status status = kvs_check_causal(call, "a policy that evicts");
    if (status) return status;
    KVS_REQUIRE(queries <= kvs_max(layer->tokens - layer->evicted_at, 1),
                "the batch has %d queries, and %d tokens were appended since the last eviction",
                queries, layer->tokens - layer->evicted_at);
    KVS_REQUIRE(queries <= 1 || !layer->evicted_at || !(layer->kept || policy->selector),
                "append a prompt's tokens in one call, to bring the rows back");
    return policy->keeper->check ? policy->keeper->check(context, &call->view, &call->batch)
                                 : KVS_OK;
}

static void take_lse(kvs_arena *arena, void *job) {
    kvs_call *call = job;
    KVS_TAKE(arena, call->lse, (size_t)kvs_query_count(call, 0) * call->batch.query_heads);
}

/* Attends the kept rows and those that are recalled, and notes what the keeper will score by. */
static kvs_status attend_kept(kvs_call *call, kvs_plan *plan, kvs_layer *layer) {
    kvs_context *context = call->context;
    const kvs_keeper *keeper = plan->policy->keeper;
    call->batch.prefill = NULL;
    call->head_lengths = layer->rows.lengths;
    call->head_tokens = kvs_resident_at(&layer->rows, KVS_PART_POSITIONS, 0, 0);
    plan->layer = layer;
    offer_packed(call, plan, layer, layer->evicted_at);
    if (plan->policy->selector && layer->kept) plan->archived = layer->closed;
    plan->archive = call->view;
    if (plan->archived && kvs_has_archive(layer))
        plan->archive = kvs_archive_view(&layer->sequence->archive, layer->number, &layer->rows);

    kvs_mass_job mass = {.call = call,
                         .sums.positions = call->view.block_tokens,
                         .sums.mass = kvs_resident_at(&layer->rows, KVS_PART_SCORES, 0, 0)};
    /* After an eviction, a step is not worth a pass over the covariances. */
    const bool fits = keeper->fits_queries && !(layer->generating && kvs_has_moments(layer));
    kvs_moments_job moments;
    kvs_status status = check_evicting(call, plan->policy, layer);
    if (!status && layer->evicted_at && plan->policy->packs_evicted && !layer->sequence->pack)
        status = offer_hosts_rows(call, plan, layer);
    if (!status && fits) status = kvs_moments_open_in(layer, call, &moments);
    if (!status && keeper->sums_attention) status = kvs_mass_open(&mass);
    if (!status && !call->lse)
        status = kvs_arena_lay_out(context, &context->keep_scratch, take_lse, call);
    if (!status) status = kvs_reserve_window(context, keeper, layer, &call->batch);
    if (!status) status = kvs_run_steps(plan);
    if (status) return status;
    if (layer->window)
        kvs_window_add(layer->window, &call->batch, kvs_query_count(call, 0), call->lse,
                       layer->tokens);
    mass.sums.lse = call->lse;
    if (keeper->sums_attention) kvs_mass_run(&mass);
    if (fits) kvs_moments_run(&moments);
    return KVS_OK;
}

/* auto unpacks a layer for a batch that pack would refuse, or would leave alone. */
static kvs_status unpack_for(kvs_context *context, const kvs_store *store, kvs_layer *layer,
                             const kvs_batch *batch) {
    if (store->policy.packs || !kvs_layer_policy(store, layer)->packs || batch->sequences != 1 ||
        !layer->rows.view.heads)
        return KVS_OK;
    const int queries = batch->query_counts ? *batch->query_counts : 1;
    if (!batch->sliding_window && is_causal(batch) &&
        (follows_packed(layer, queries) || queries > layer->tokens))
        return KVS_OK;
    const kvs_status status = kvs_check_queries(context, &layer->rows.view, batch);
    return status ? status : kvs_unpack_layer(context, layer);
}

kvs_status kvs_store_attend(kvs_context *context, kvs_store *store, int32_t layer,
                            const kvs_batch *batch, float *out, float *lse) {
    kvs_call call = {.context = context};
    int32_t longest;
    kvs_status status = kvs_check_layer(context, store, layer);
    if (!status) status = kvs_copy_sized(context, "batch", batch, &call.batch, sizeof call.batch);
    if (status) return status;
    kvs_layer *own = &store->layers[layer];
    KVS_REQUIRE(out, "out is NULL");
    KVS_REQUIRE(!own->attended || own->sliding_window == call.batch.sliding_window,
                "batch->sliding_window is %d, and this layer's earlier one was %d",
                call.batch.sliding_window, own->sliding_window);
    status = unpack_for(context, store, own, &call.batch);
    if (!status) status = kvs_open_layer_call(context, store, layer, batch, &longest, &call);
    if (status) return status;
    call.out = out;
    call.lse = lse;
    const kvs_policy *policy = kvs_layer_policy(store, own);
    kvs_plan plan = {.call = &call, .policy = policy};
    kvs_packed *packed = policy->packs || policy->evicts ? kvs_packed_of(own) : NULL;
    if (packed && kvs_packed_reserve_squares(context, packed, &call.view)) return KVS_ERR_MEMORY;
    if (policy->evicts) {
        status = attend_kept(&call, &plan, own);
    } else if (policy->packs) {
        status = attend_packed(&call, &plan, own);
    } else {
        /* Within a short window auto would never use an index. */
        const int window = policy->may_pack ? call.batch.sliding_window : 0;
        if (policy->selector && !(window && window <= kvs_whole_rows(policy, KVS_PAGE))) {
            if (!own->index)
                status = kvs_index_create(context, 1, call.view.block_tokens, &own->index);
            plan.index = own->index;
        }
        if (!status) status = kvs_run_steps(&plan);
    }
    if (status) return status;
    if (packed) kvs_packed_note_queries(packed, &call.view, &call.batch);
    own->attended = true;
    own->awaits_batch = false;
    own->sliding_window = call.batch.sliding_window;
    return KVS_OK;
}

static kvs_status check_scores(kvs_context *context, const kvs_resident *rows,
                               const kvs_ranking *given) {
    KVS_REQUIRE(given->head_scores >= (size_t)kvs_resident_longest(rows),
                "ranking->head_scores is %zu, and a head has %d rows", given->head_scores,
                kvs_resident_longest(rows));
    for (int head = 0; head < rows->view.heads; head++) {
        for (int row = 0; row < rows->lengths[head]; row++)
            KVS_REQUIRE(isfinite(given->scores[head * given->head_scores + row]),
                        "the score of row %d of head %d is not finite", row, head);
    }
    return KVS_OK;
}

/* Taking the same ones again changes nothing, so an eviction that fails can be repeated. */
static kvs_status take_queries(kvs_context *context, kvs_layer *layer, const kvs_moments *moments,
                               const kvs_call *window) {
    KVS_REQUIRE(!moments || !window || layer->sequence->settings->skims,
                "give ranking->moments or ranking->window, not both");
    if (moments || !window) return moments ? kvs_moments_take(context, layer, moments) : KVS_OK;
    kvs_moments_job job;
    const kvs_status status = kvs_moments_open_in(layer, window, &job);
    if (!status) kvs_moments_run(&job);
    return status;
}

kvs_status kvs_store_evict(kvs_context *context, kvs_store *store, int32_t layer,
                           const kvs_ranking *ranking) {
    kvs_ranking given = {0};
    kvs_call window = {0};
    int32_t longest;
    kvs_status status = kvs_check_layer(context, store, layer);
    if (!status && ranking)
        status = kvs_copy_sized(context, "ranking", ranking, &given, sizeof given);
    if (status) return status;
    kvs_layer *own = &store->layers[layer];
    const kvs_keeper *keeper = kvs_layer_policy(store, own)->keeper;
    if (keeper->score && given.scores) status = check_scores(context, &own->rows, &given);
    if (!status && given.window &&
        (keeper->score || kvs_scored_queries(keeper, own->sequence->settings))) {
        KVS_REQUIRE(given.lse || keeper->fits_queries, "ranking->window needs ranking->lse");
        status = kvs_open_layer_call(context, store, layer, given.window, &longest, &window);
        if (status) return status;
        const int queries = kvs_query_count(&window, 0);
        KVS_REQUIRE(queries >= 1 && queries <= own->tokens,
                    "ranking->window has %d queries, and the layer %d tokens", queries,
                    own->tokens);
        given.window = &window.batch;
        status = kvs_reserve_window(context, keeper, own, given.window);
    }
    if (!status && keeper->fits_queries)
        status = take_queries(context, own, given.moments, given.window ? &window : NULL);
    return status ? status : keeper->evict(context, keeper, own, &given);
}
