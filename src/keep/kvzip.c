/* KVzip (arXiv 2505.23416): a row scores the most attention that it gets while the model repeats
 * the prompt; see api/replay.c. All layers and heads are then cut at one threshold, and only once,
 * since later tokens have no scores. */
#include "keep/scoring.h"

static bool is_due(const kvs_keeper *keeper, const kvs_layer *layer) {
    (void)keeper;
    return !layer->evicted_at && layer->tokens > kvs_layer_budget(layer);
}

static kvs_status open_job(kvs_context *context, const kvs_layer *layer, kvs_scoring *job) {
    *job = kvs_scoring_of(context, layer);
    job->most_sources = kvs_source_count(job, kvs_layer_budget(layer));
    return kvs_scoring_open(job);
}

/* The protected rows, and the others whose sort key is at least this. */
static size_t count_from(const kvs_layer *layer, uint32_t least) {
    const kvs_scoring job = kvs_scoring_of(NULL, layer);
    size_t count = 0;
    for (int head = 0; head < job.rows->heads; head++) {
        const float *scores = kvs_resident_at(&layer->rows, KVS_PART_SCORES, head, 0);
        const int start = kvs_candidates_start(&job, head), end = kvs_candidates_end(&job, head);
        count += job.lengths[head] - (end - start);
        for (int row = start; row < end; row++) count += kvs_sort_key(scores[row]) >= least;
    }
    return count;
}

static size_t count_all_from(const kvs_sequence *sequence, uint32_t least) {
    size_t count = 0;
    for (int i = 0; i < sequence->layer_count; i++)
        count += count_from(&sequence->layers[i], least);
    return count;
}

/* The scratch has been taken, so nothing can fail. */
static void cut_all(kvs_context *context, const kvs_sequence *sequence) {
    kvs_layer *end = sequence->layers + sequence->layer_count;
    kvs_scoring job;
    size_t rows = 0;
    for (kvs_layer *layer = sequence->layers; layer < end; layer++) {
        open_job(context, layer, &job);
        kvs_count_eviction(&job, job.most_sources > 0);
        kvs_saved_scores(&job);
        kvs_decay(&job);
        kvs_save_scores(job.scores, job.stride, &layer->rows);
        rows += (size_t)kvs_layer_budget(layer) * job.rows->heads;
    }
    uint32_t tied = 0; /* the highest key from which there are too many rows */
    for (uint32_t bit = 1U << 31; bit; bit >>= 1)
        tied |= count_all_from(sequence, tied | bit) > rows ? bit : 0;
    size_t spare = rows - count_all_from(sequence, tied + 1);
    for (kvs_layer *layer = sequence->layers; layer < end; layer++) {
        const size_t above = count_from(layer, tied + 1), ties = count_from(layer, tied) - above;
        const size_t taken = ties < spare ? ties : spare;
        spare -= taken;
        open_job(context, layer, &job);
        kvs_saved_scores(&job);
        for (int head = 0; head < job.rows->heads; head++) kvs_sort_head(&job, head);
        kvs_top_k(job.sort_keys, job.rows->heads * job.stride, above + taken);
        kvs_resident_compact(context, &layer->rows, job.sort_keys, job.stride);
        layer->evicted_at = layer->tokens;
        layer->generating = true;
    }
}

static kvs_status evict(kvs_context *context, const kvs_keeper *keeper, kvs_layer *layer,
                        const kvs_ranking *given) {
    const kvs_sequence *sequence = layer->sequence;
    const bool is_last = layer->number == sequence->layer_count - 1;
    if (!is_due(keeper, layer)) return KVS_OK;
    for (const kvs_layer *each = is_last ? sequence->layers : layer; each <= layer; each++) {
        KVS_REQUIRE(each->tokens == layer->tokens && !each->evicted_at,
                    "kvzip cuts all layers at once, and layer %d has other tokens than the last",
                    each->number);
        KVS_REQUIRE(each->replayed == each->tokens || (each == layer && given->scores),
                    "kvzip scores by a replay, and layer %d has had one of %d of its %d tokens",
                    each->number, each->replayed, each->tokens);
        const kvs_status status = open_job(context, each, &(kvs_scoring){0});
        if (status) return status;
    }
    if (given->scores) kvs_save_scores(given->scores, given->head_scores, &layer->rows);
    layer->replayed = layer->tokens;
    if (is_last) cut_all(context, sequence);
    return KVS_OK;
}

static kvs_status check(kvs_context *context, const kvs_view *rows, const kvs_batch *batch) {
    (void)rows;
    KVS_REFUSE_IF(batch && batch->sliding_window,
                  "kvzip takes no sliding window, from which a replay could not see the prompt");
    return KVS_OK;
}

const kvs_keeper kvs_keep_kvzip = {kvs_top_whole_tokens,      is_due,          evict,
                                   .score = kvs_saved_scores, .replays = true, .check = check};
