/* What the scorers and the graph share: scratch, arithmetic on keys, and the cut. */
#include "keep/scoring.h"

#include <math.h>
#include <string.h>

static void lay_out(kvs_arena *arena, void *argument) {
    kvs_scoring *job = argument;
    const size_t heads = job->rows->heads, dim = kvs_padded(job->rows->key_width);
    const int panel_lanes = kvs_panel_lanes(job);
    const kvs_window *window = job->window;
    const size_t window_lanes =
        window ? (size_t)kvs_round_up(window->capacity, panel_lanes) * window->heads / heads : 0;
    const size_t query_lanes = job->moments ? dim + KVS_PANEL_LANES : window_lanes;
    const size_t lanes = query_lanes > KVS_TASK_SOURCES ? query_lanes : KVS_TASK_SOURCES;
    const size_t row_dim = kvs_padded(kvs_max(job->rows->key_width, job->rows->value_width));
    KVS_TAKE(arena, job->scores, heads * job->stride);
    KVS_TAKE(arena, job->sort_keys, heads * job->stride);
    KVS_TAKE(arena, job->spare, heads * job->stride);
    KVS_TAKE(arena, job->task_sums, 2 * heads * kvs_head_tasks(job));
    KVS_TAKE(arena, job->sources, heads * job->most_sources);
    KVS_TAKE(arena, job->edges, heads * job->most_sources * (size_t)job->settings->neighbours);
    KVS_TAKE(arena, job->workers, job->context->threads);
    for (int i = 0; i < job->context->threads; i++) {
        kvs_scoring_worker unplaced, *worker = job->workers ? &job->workers[i] : &unplaced;
        KVS_TAKE(arena, worker->keys, KVS_PAGE * row_dim);
        KVS_TAKE(arena, worker->panels, lanes * dim);
        KVS_TAKE(arena, worker->dots, (size_t)2 * KVS_PAGE * panel_lanes);
        KVS_TAKE(arena, worker->lanes, lanes);
    }
}

void kvs_save_scores(const float *scores, size_t stride, kvs_resident *rows) {
    for (int head = 0; head < rows->view.heads; head++)
        memcpy(kvs_resident_at(rows, KVS_PART_SCORES, head, 0), scores + head * stride,
               rows->lengths[head] * sizeof *scores);
}

kvs_scoring kvs_scoring_of(kvs_context *context, const kvs_layer *layer) {
    return (kvs_scoring){.context = context,
                         .layer = layer,
                         .settings = layer->sequence->settings,
                         .rows = &layer->rows.view,
                         .lengths = layer->rows.lengths,
                         .moments = layer->state,
                         .stride = kvs_resident_longest(&layer->rows)};
}

void kvs_count_eviction(const kvs_scoring *job, int key_passes) {
    kvs_counters *counters = &job->context->counters;
    uint64_t bytes = 0;
    for (int head = 0; head < job->rows->heads; head++)
        bytes += job->lengths[head] * job->rows->key_token_stride * key_passes;
    counters->bytes_read += bytes;
    counters->bytes_summarized += bytes;
    counters->evictions++;
}

kvs_status kvs_scoring_open(kvs_scoring *job) {
    return kvs_arena_lay_out(job->context, &job->context->keep_scratch, lay_out, job);
}

int kvs_dequantise_keys(const kvs_scoring *job, int head, int first, int end, float *keys) {
    const int count = kvs_min(end - first, KVS_PAGE);
    kvs_dequantise_slots(job->context->kernels, job->rows, head, first, count, 0, keys);
    return count;
}

void kvs_multiply_keys(const kvs_scoring *job, const float *keys, int rows, const float *panel,
                       float *dots) {
    const int dim = job->rows->key_width;
    kvs_panel_multiply(job->context->kernels,
                       &(kvs_panel){.numbers = (float *)panel, .lanes = kvs_panel_lanes(job)}, dim,
                       keys, kvs_padded(dim), rows, dots);
}

float kvs_inverse_norm(const float *key, int dim) {
    const float square = kvs_dot(key, key, dim);
    return square > 0 ? 1 / sqrtf(square) : 0;
}

/* ---- The cut. A protected row is kept by its index, whatever any score is. ---- */

/* AdaKV's floor: each head keeps this share of the budget before the heads compete. */
static const double own_share = 0.2;

void kvs_sort_head(const kvs_scoring *job, int head) {
    const float *scores = job->scores + head * job->stride;
    uint32_t *sort_keys = job->sort_keys + head * job->stride;
    const int start = kvs_candidates_start(job, head), end = kvs_candidates_end(job, head);
    const int length = job->lengths[head];
    for (int row = 0; row < start; row++) sort_keys[row] = KVS_KEPT;
    for (int row = start; row < end; row++) sort_keys[row] = kvs_sort_key(scores[row]);
    for (int row = end; row < length; row++) sort_keys[row] = KVS_KEPT;
    memset(sort_keys + length, 0, (job->stride - length) * sizeof *sort_keys);
}

typedef struct cut_job {
    const kvs_scoring *scoring;
    size_t each;
} cut_job;

static void cut_head(void *argument, int head, int worker) {
    (void)worker;
    const cut_job *job = argument;
    const kvs_scoring *scoring = job->scoring;
    kvs_sort_head(scoring, head);
    kvs_top_k(scoring->sort_keys + head * scoring->stride, scoring->lengths[head], job->each);
}

void kvs_cut_heads(const kvs_scoring *job, int budget) {
    const int heads = job->rows->heads;
    const bool adaptive = job->settings->adaptive;
    cut_job each = {job, adaptive ? kvs_max((int)(own_share * budget), 1) : budget};
    kvs_run_tasks(job->context, heads, cut_head, &each);
    if (adaptive) kvs_top_k(job->sort_keys, heads * job->stride, (size_t)heads * budget);
}
