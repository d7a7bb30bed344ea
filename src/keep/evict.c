/* The keepers that keep every row, or the top scores. Both free what leaves a sliding window. */
#include <string.h>

#include "keep/scoring.h"

enum {
    /* While generating, a layer outgrows its budget or window by this much before it is cut. */
    LEAST_SLACK = 128,
    ROWS_PER_SLACK = 8,
    ROLLBACK_TOKENS = 128
};

static int slack_of(int rows) { return kvs_max(LEAST_SLACK, rows / ROWS_PER_SLACK); }

/* The oldest token that the next one sees. */
static int oldest_seen(const kvs_layer *layer) {
    return layer->sliding_window ? kvs_max(layer->tokens - layer->sliding_window + 1, 0) : 0;
}

/* The token before which a layer within its budget needs no rows. An archive or recall's pack is
 * only written at an eviction, and must get them all. */
static int oldest_needed(const kvs_layer *layer) {
    return kvs_has_archive(layer) || layer->sequence->settings->skims
               ? 0
               : oldest_seen(layer) - ROLLBACK_TOKENS;
}

static bool is_before(const void *first, int token) { return token < *(const int *)first; }

static void expire(const kvs_context *context, kvs_layer *layer, int token) {
    if (token <= layer->expired) return;
    kvs_resident_drop_tokens(context, &layer->rows, is_before, &token);
    kvs_forget_index(layer);
    layer->expired = token;
}

static bool expiry_is_due(const kvs_keeper *keeper, const kvs_layer *layer) {
    (void)keeper;
    return oldest_needed(layer) - layer->expired >= slack_of(layer->sliding_window);
}

static kvs_status evict_expired(kvs_context *context, const kvs_keeper *keeper, kvs_layer *layer,
                                const kvs_ranking *ranking) {
    (void)keeper, (void)ranking;
    expire(context, layer, oldest_needed(layer));
    return KVS_OK;
}

const kvs_keeper kvs_keep_all = {.is_due = expiry_is_due, .evict = evict_expired};

/* ---- The top scores ---- */

/* A rollback can take back all the queries that the scorer goes by. */
static bool lacks_queries(const kvs_keeper *keeper, const kvs_layer *layer) {
    const kvs_window *window = layer->window;
    if (keeper->fits_queries) return !kvs_has_moments(layer);
    return keeper->least_queries &&
           (!window || kvs_max(window->first, layer->tokens - window->capacity) >= window->end);
}

bool kvs_top_is_due(const kvs_keeper *keeper, const kvs_layer *layer) {
    if (layer->tokens <= kvs_layer_budget(layer)) return expiry_is_due(keeper, layer);
    return !lacks_queries(keeper, layer) &&
           layer->tokens - layer->evicted_at >=
               (layer->generating ? slack_of(kvs_layer_budget(layer)) : 1);
}

kvs_status kvs_reserve_window(kvs_context *context, const kvs_keeper *keeper, kvs_layer *layer,
                              const kvs_batch *batch) {
    const kvs_window shape = {.capacity = kvs_scored_queries(keeper, layer->sequence->settings),
                              .heads = batch->query_heads,
                              .dim = layer->rows.view.key_width};
    KVS_REQUIRE(!layer->window || layer->window->heads == shape.heads,
                "the batch has %d query heads, and this layer's earlier ones had %d", shape.heads,
                layer->window->heads);
    if (layer->window || !shape.capacity) return KVS_OK;
    layer->window = kvs_allocate(context, &layer->sequence->allocator, kvs_window_bytes(&shape));
    if (!layer->window) return KVS_ERR_MEMORY;
    *layer->window = shape;
    return KVS_OK;
}

void kvs_take_window(kvs_layer *layer, const kvs_ranking *given) {
    const kvs_batch *batch = given->window;
    if (batch && layer->window)
        kvs_window_add(layer->window, batch, batch->query_counts ? *batch->query_counts : 1,
                       given->lse, layer->tokens);
}

/* The layer keeps these for its later evictions. */
static void take_ranking(const kvs_keeper *keeper, kvs_layer *layer, const kvs_ranking *given) {
    kvs_take_window(layer, given);
    if (given->scores && keeper->sums_attention)
        kvs_save_scores(given->scores, given->head_scores, &layer->rows);
}

static void cut(const kvs_scoring *job, kvs_layer *layer, int budget) {
    kvs_cut_heads(job, budget);
    const kvs_packed *packed = kvs_packed_of(layer);
    for (int head = 0; packed && head < job->rows->heads; head++) {
        const int32_t *tokens = kvs_resident_at(&layer->rows, KVS_PART_POSITIONS, head, 0);
        for (int row = 0; row < job->lengths[head]; row++) {
            if (kvs_home_of(packed, tokens[row]) == KVS_UNCODABLE)
                job->sort_keys[head * job->stride + row] = KVS_KEPT;
        }
    }
    kvs_resident_compact(job->context, &layer->rows, job->sort_keys, job->stride);
}

/* Cuts the layers before the last to their final shares, by the scores that they were first cut by.
 * A dry run only takes the scratch, after which the real one cannot fail. */
static kvs_status settle_shares(kvs_context *context, const kvs_layer *last, bool dry) {
    for (kvs_layer *layer = last->sequence->layers; layer < last; layer++) {
        if (!layer->generating || layer->evicted_at != layer->tokens) continue;
        kvs_scoring job = kvs_scoring_of(context, layer);
        const kvs_status status = kvs_scoring_open(&job);
        if (status) return status;
        if (dry) continue;
        kvs_saved_scores(&job);
        cut(&job, layer, kvs_shared_budget(layer));
    }
    return KVS_OK;
}

kvs_status kvs_top_evict(kvs_context *context, const kvs_keeper *keeper, kvs_layer *layer,
                         const kvs_ranking *given) {
    kvs_sequence *sequence = layer->sequence;
    int budget = kvs_layer_budget(layer);
    if (layer->tokens <= budget) {
        take_ranking(keeper, layer, given);
        return evict_expired(context, keeper, layer, given);
    }
    const bool shared = keeper->layers == KVS_LAYERS_CAKE, claims = shared && !layer->generating;
    const bool settles = claims && layer->number == sequence->layer_count - 1;
    const bool scores = claims || !given->scores;
    KVS_REQUIRE(!scores || (given->window && layer->window) || !lacks_queries(keeper, layer),
                "the policy scores by the last tokens' queries; attend them first");
    if (keeper->layers == KVS_LAYERS_PYRAMID) budget = kvs_pyramid_budget(layer);
    kvs_scoring job = kvs_scoring_of(context, layer);
    job.window = layer->window;
    job.most_sources = kvs_source_count(&job, budget);

    kvs_status status = settles ? settle_shares(context, layer, true) : KVS_OK;
    if (!status) status = kvs_scoring_open(&job);
    if (!status && kvs_has_archive(layer))
        status = kvs_archive_write(context, &sequence->archive, layer->number, &layer->rows,
                                   layer->archived, layer->tokens);
    const kvs_source source = {job.rows, .lengths = job.lengths, .tokens = layer->tokens,
                               .batch = given->window};
    if (!status && sequence->pack)
        status = kvs_packed_fill(context, kvs_packed_of(layer), &source,
                                 kvs_next_page_start(kvs_packed_of(layer), layer->packed),
                                 layer->tokens);
    if (status) return status;
    if (sequence->pack) layer->packed = layer->tokens;

    /* Expected Attention reads the keys for each head of a GQA group, and then the values. */
    const int passes = job.moments ? job.moments->heads / job.rows->heads + 1 : keeper->key_passes;
    kvs_count_eviction(&job, (scores ? passes : 0) + (job.most_sources > 0));
    take_ranking(keeper, layer, given);
    int32_t given_rows[KVS_MAX_KV_HEADS];
    memcpy(given_rows, job.lengths, sizeof given_rows);
    expire(context, layer, oldest_seen(layer));
    /* Older queries do not see all the rows that they would score. */
    if (layer->window)
        layer->window->first =
            kvs_max(layer->window->first, layer->tokens - layer->window->capacity);
    if (scores) keeper->score(&job);
    for (int head = 0; given->scores && head < job.rows->heads; head++)
        memcpy(job.scores + head * job.stride,
               given->scores + head * given->head_scores + given_rows[head] - job.lengths[head],
               job.lengths[head] * sizeof *job.scores);
    kvs_decay(&job);
    if (claims) {
        layer->preference = job.preference;
        kvs_cake_shares(layer);
        kvs_save_scores(job.scores, job.stride, &layer->rows);
    }
    if (shared) budget = kvs_shared_budget(layer);
    cut(&job, layer, budget);
    layer->evicted_at = layer->tokens;
    layer->generating = true;
    if (kvs_has_archive(layer)) layer->archived = layer->tokens;
    return settles ? settle_shares(context, layer, false) : KVS_OK;
}
