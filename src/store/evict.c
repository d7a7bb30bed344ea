/* Eviction from a store. All that can fail comes before the first row moves. */
#include <math.h>
#include <string.h>

#include "store/store.h"

enum {
    /* While generating, a layer outgrows its budget or window by this much before it is cut. */
    LEAST_SLACK = 128,
    ROWS_PER_SLACK = 8,
    ROLLBACK_TOKENS = 128
};

static int slack_of(int rows) { return kvs_max(LEAST_SLACK, rows / ROWS_PER_SLACK); }

static bool is_over_budget(const kvs_store *store, const kvs_layer *layer) {
    return store->policy.scorer &&
           layer->tokens > kvs_mean_budget(&store->policy.settings, layer->tokens);
}

/* The oldest token that the next one sees. */
static int oldest_seen(const kvs_layer *layer) {
    return layer->sliding_window ? kvs_max(layer->tokens - layer->sliding_window + 1, 0) : 0;
}

/* The token before which a layer within its budget needs no rows. An archive is only written at an
 * eviction, and must get them all. */
static int oldest_needed(const kvs_store *store, const kvs_layer *layer) {
    return store->archive.file >= 0 ? 0 : oldest_seen(layer) - ROLLBACK_TOKENS;
}

bool kvs_eviction_is_due(const kvs_store *store, const kvs_layer *layer) {
    if (store->policy.vestige)
        return kvs_vestige_is_due(&store->policy, &layer->vestige, layer->tokens);
    const int added = layer->tokens - layer->evicted_at;
    if (!is_over_budget(store, layer))
        return oldest_needed(store, layer) - layer->expired >= slack_of(layer->sliding_window);
    /* A rollback can take back all the queries that the scorer goes by. */
    if (store->policy.scorer->least_queries && layer->queries.first >= layer->queries.end)
        return false;
    const int budget = kvs_mean_budget(&store->policy.settings, layer->tokens);
    return added >= (layer->generating ? slack_of(budget) : 1);
}

static void expire(const kvs_context *context, kvs_layer *layer, int token) {
    if (token <= layer->expired) return;
    kvs_packed_drop_before(context, &layer->rows, token);
    kvs_forget_index(layer);
    layer->expired = token;
}

static kvs_status check_scores(kvs_context *context, const kvs_packed *rows,
                               const kvs_ranking *given) {
    KVS_REQUIRE(given->head_scores >= (size_t)kvs_packed_longest(rows),
                "ranking->head_scores is %zu, and a head has %d rows", given->head_scores,
                kvs_packed_longest(rows));
    for (int head = 0; head < rows->view.heads; head++) {
        for (int row = 0; row < rows->lengths[head]; row++)
            KVS_REQUIRE(isfinite(given->scores[head * given->head_scores + row]),
                        "the score of row %d of head %d is not finite", row, head);
    }
    return KVS_OK;
}

/* What a caller gave, checked. */
typedef struct checked_ranking {
    kvs_ranking given;
    kvs_call window; /* if given.window */
    int32_t longest;
} checked_ranking;

static kvs_status open_window(kvs_context *context, const kvs_store *store, kvs_layer *layer,
                              checked_ranking *ranking) {
    kvs_call *call = &ranking->window;
    KVS_REQUIRE(ranking->given.lse, "ranking->window needs ranking->lse");
    const kvs_status status =
        kvs_open_store_call(context, layer, ranking->given.window, &ranking->longest, call);
    if (status) return status;
    KVS_REQUIRE(kvs_query_count(call, 0) >= 1 && kvs_query_count(call, 0) <= layer->tokens,
                "ranking->window has %d queries, and the layer %d tokens", kvs_query_count(call, 0),
                layer->tokens);
    return kvs_ring_reserve(call, &store->allocator, kvs_window_queries(&store->policy),
                            &layer->queries);
}

static void save_scores(const float *scores, size_t stride, kvs_packed *rows) {
    for (int head = 0; head < rows->view.heads; head++)
        memcpy(kvs_packed_at(rows, KVS_PART_SCORES, head, 0), scores + head * stride,
               rows->lengths[head] * sizeof *scores);
}

/* The layer keeps these for its later evictions. */
static void take_ranking(const kvs_store *store, kvs_layer *layer, const checked_ranking *ranking) {
    const kvs_ranking *given = &ranking->given;
    if (given->window) kvs_ring_add(&layer->queries, &ranking->window, given->lse, layer->tokens);
    if (given->scores && store->policy.scorer->sums_attention)
        save_scores(given->scores, given->head_scores, &layer->rows);
}

static kvs_keeping job_of(kvs_context *context, const kvs_store *store, const kvs_layer *layer) {
    return (kvs_keeping){.context = context,
                         .settings = &store->policy.settings,
                         .rows = &layer->rows.view,
                         .lengths = layer->rows.lengths,
                         .saved = (const float *)layer->rows.parts[KVS_PART_SCORES],
                         .stride = kvs_packed_longest(&layer->rows)};
}

static void cut(const kvs_keeping *job, kvs_layer *layer, int budget) {
    kvs_cut(job, budget);
    kvs_packed_compact(job->context, &layer->rows, job->ranks, job->stride);
}

/* ---- CAKE's cascade ---- */

/* A layer's share can only fall as later layers make their claims, so it is safe to cut to. */
static void claim_share(kvs_store *store, int number, double preference) {
    double preferences[KVS_MAX_LAYERS], shares[KVS_MAX_LAYERS];
    kvs_layer *layers = store->layers;
    layers[number].preference = preference;
    /* A layer with no claim, or one that is not a number, gets its protected rows. */
    for (int i = 0; i <= number; i++) preferences[i] = fmax(layers[i].preference, 1e-100);
    kvs_cake_shares(&store->policy.settings, layers[number].tokens, preferences, number + 1,
                    store->layer_count, shares);
    for (int i = 0; i <= number; i++) layers[i].share = shares[i];
}

/* Cuts the earlier layers to their final shares, by the scores that they were first cut by. A dry
 * run only takes the scratch, after which the real one cannot fail. */
static kvs_status settle_shares(kvs_context *context, kvs_store *store, bool dry) {
    for (int number = 0; number < store->layer_count - 1; number++) {
        kvs_layer *layer = &store->layers[number];
        if (!layer->generating || layer->evicted_at != layer->tokens) continue;
        kvs_keeping job = job_of(context, store, layer);
        const kvs_status status = kvs_keeping_open(&job);
        if (status) return status;
        if (dry) continue;
        kvs_saved_scores(&job);
        cut(&job, layer, kvs_shared_budget(job.settings, layer->tokens, layer->share));
    }
    return KVS_OK;
}

/* ---- One layer ---- */

static int planned_budget(const kvs_store *store, int number) {
    const kvs_settings *settings = &store->policy.settings;
    const int tokens = store->layers[number].tokens;
    return store->policy.scorer->layers == KVS_LAYERS_PYRAMID
               ? kvs_pyramid_budget(settings, tokens, number, store->layer_count)
               : kvs_mean_budget(settings, tokens);
}

static kvs_status evict(kvs_context *context, kvs_store *store, int number,
                        const checked_ranking *ranking) {
    const kvs_ranking *given = &ranking->given;
    const kvs_scorer *scorer = store->policy.scorer;
    kvs_layer *layer = &store->layers[number];
    const bool shared = scorer->layers == KVS_LAYERS_CAKE, claims = shared && !layer->generating;
    const bool settles = claims && number == store->layer_count - 1;
    const bool scores = claims || !given->scores;
    const float *queries[KVS_MAX_WINDOW], *lse[KVS_MAX_WINDOW];
    kvs_keeping job = job_of(context, store, layer);
    job.window = (kvs_window){.queries = queries, .lse = lse};
    kvs_window_of_ring(&layer->queries, layer->tokens, &job.window);
    KVS_REQUIRE(!scores || !scorer->least_queries || job.window.count || given->window,
                "%.80s scores by the last tokens' queries; attend them first", store->policy.text);
    job.window.count = layer->queries.capacity; /* the most that scratch may be needed for */
    int budget = planned_budget(store, number);
    job.most_sources = kvs_min(kvs_source_count(job.settings, budget), (int)job.stride);

    kvs_status status = settles ? settle_shares(context, store, true) : KVS_OK;
    if (!status) status = kvs_keeping_open(&job);
    if (!status && store->archive.file >= 0)
        status = kvs_archive_write(context, &store->archive, number, &layer->rows, layer->archived,
                                   layer->tokens);
    if (status) return status;

    uint64_t key_bytes = 0;
    for (int head = 0; head < job.rows->heads; head++)
        key_bytes += job.lengths[head] * job.rows->key_token_stride;
    key_bytes *= (scores ? scorer->key_passes : 0) + (job.most_sources > 0);
    context->counters.bytes_read += key_bytes;
    context->counters.bytes_summarized += key_bytes;
    context->counters.evictions++;

    take_ranking(store, layer, ranking);
    int32_t ranked[KVS_MAX_KV_HEADS];
    memcpy(ranked, job.lengths, sizeof ranked);
    expire(context, layer, oldest_seen(layer));
    kvs_window_of_ring(&layer->queries, layer->tokens, &job.window);
    if (scores) scorer->score(&job);
    for (int head = 0; given->scores && head < job.rows->heads; head++)
        memcpy(job.scores + head * job.stride,
               given->scores + head * given->head_scores + ranked[head] - job.lengths[head],
               job.lengths[head] * sizeof *job.scores);
    kvs_decay(&job);
    if (claims) {
        claim_share(store, number, job.preference);
        save_scores(job.scores, job.stride, &layer->rows);
    }
    if (shared) budget = kvs_shared_budget(job.settings, layer->tokens, layer->share);
    cut(&job, layer, budget);
    layer->evicted_at = layer->tokens;
    layer->generating = true;
    if (store->archive.file >= 0) layer->archived = layer->tokens;
    return settles ? settle_shares(context, store, false) : KVS_OK;
}

kvs_status kvs_store_evict(kvs_context *context, kvs_store *store, int32_t layer,
                           const kvs_ranking *ranking) {
    checked_ranking checked = {0};
    kvs_ranking *given = &checked.given;
    kvs_status status = kvs_check_layer(context, store, layer);
    if (!status && ranking)
        status = kvs_copy_sized(context, "ranking", ranking, given, sizeof *given);
    if (status) return status;
    if (store->policy.vestige) {
        KVS_REQUIRE(!given->scores, "vestige ranks rows by their salience, and takes no scores");
        return kvs_vestige_rebalance(context, store, layer);
    }
    kvs_layer *own = &store->layers[layer];
    if (!store->policy.scorer) *given = (kvs_ranking){0};
    if (given->scores) status = check_scores(context, &own->rows, given);
    if (!status && given->window) status = open_window(context, store, own, &checked);
    if (status) return status;
    if (is_over_budget(store, own)) return evict(context, store, layer, &checked);
    take_ranking(store, own, &checked);
    expire(context, own, oldest_needed(store, own));
    return KVS_OK;
}
