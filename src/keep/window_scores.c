/* SnapKV and CAKE: scores from the attention that the window's queries give each row.
 *
 * Each query's lse is known, so one pass over the keys gives the final weights, a tile at a time.
 */
#include <float.h>
#include <math.h>
#include <string.h>

#include "keep/scoring.h"

enum { MOST_PANEL_LANES = 32 };
/* CAKE's weight of a row's variance over the queries, beside its mean. */
static const float variance_weight = 200;

typedef struct pass {
    kvs_scoring *scoring;
    bool with_variance;
    int group, queries;
    int head_lanes; /* one query head's queries, padded to whole panels */
} pass;

/* Sums over one query head's queries, for each row of a tile. */
typedef struct tile_sums {
    float weights[KVS_PAGE], squares[KVS_PAGE];
    float entropy;
} tile_sums;

static void fill_panels(const pass *job, int head, const kvs_scoring_worker *scratch) {
    const kvs_window *window = job->scoring->window;
    const size_t dim = job->scoring->rows->key_width, lanes = kvs_panel_lanes(job->scoring);
    for (int lane = 0; lane < job->group * job->head_lanes; lane++) {
        const int query = lane % job->head_lanes;
        const int query_head = head * job->group + lane / job->head_lanes;
        float *column = scratch->panels + lane / lanes * lanes * dim + lane % lanes;
        if (query < job->queries) {
            const float *numbers =
                kvs_window_queries(window, window->first + query) + query_head * dim;
            for (size_t i = 0; i < dim; i++) column[i * lanes] = window->scale * numbers[i];
            scratch->lanes[lane] = kvs_window_lse(window, window->first + query)[query_head];
        } else {
            for (size_t i = 0; i < dim; i++) column[i * lanes] = 0;
            scratch->lanes[lane] = FLT_MAX; /* which gives every row a weight of 0 */
        }
    }
}

static void add_panel(const pass *job, const kvs_scoring_worker *scratch, int first_lane, int rows,
                      tile_sums *sums) {
    const kvs_scoring *scoring = job->scoring;
    const kvs_kernels *kernels = scoring->context->kernels;
    const int lanes = kvs_panel_lanes(scoring), padded_rows = kvs_round_up(rows, KVS_STRIP);
    const size_t count = (size_t)padded_rows * lanes;
    float *weights = scratch->dots, *logits = weights + count;
    float lse[MOST_PANEL_LANES], unused[2][MOST_PANEL_LANES] = {0};
    kvs_multiply_keys(scoring, scratch->keys, rows,
                      scratch->panels + (size_t)first_lane * scoring->rows->key_width, weights);
    if (scoring->window->softcap > 0) kernels->softcap(weights, count, scoring->window->softcap);
    if (job->with_variance) memcpy(logits, weights, count * sizeof *logits);
    memcpy(lse, scratch->lanes + first_lane, lanes * sizeof *lse);
    kernels->softmax(weights, padded_rows, lanes, lse, unused[0], unused[1]);

    for (int row = 0; row < rows; row++, weights += lanes, logits += lanes) {
        float sum = 0, squares = 0, entropy = 0;
#pragma omp simd reduction(+ : sum)
        for (int lane = 0; lane < lanes; lane++) sum += weights[lane];
        sums->weights[row] += sum;
        if (!job->with_variance) continue;
#pragma omp simd reduction(+ : squares, entropy)
        for (int lane = 0; lane < lanes; lane++) {
            squares += weights[lane] * weights[lane];
            entropy += weights[lane] * (lse[lane] - logits[lane]);
        }
        sums->squares[row] += squares;
        sums->entropy += entropy;
    }
}

/* Leaves the scores in `spare`, unpooled, and the task's entropy and variance in task_sums. */
static void score_rows(void *argument, int task, int worker) {
    const pass *job = argument;
    const kvs_scoring *scoring = job->scoring;
    const kvs_scoring_worker *scratch = &scoring->workers[worker];
    const int head = task / kvs_head_tasks(scoring);
    const int start = task % kvs_head_tasks(scoring) * KVS_TASK_ROWS;
    const int end = kvs_min(start + KVS_TASK_ROWS, kvs_candidates_end(scoring, head));
    const float queries = (float)job->queries;
    double entropy = 0, variances = 0;
    if (start < end) fill_panels(job, head, scratch);
    for (int first = start; first < end; first += KVS_PAGE) {
        const int rows = kvs_dequantise_keys(scoring, head, first, end, scratch->keys);
        float *scores = scoring->spare + head * scoring->stride + first;
        memset(scores, 0, rows * sizeof *scores);
        for (int member = 0; member < job->group; member++) {
            tile_sums sums = {0};
            for (int lane = 0; lane < job->head_lanes; lane += kvs_panel_lanes(scoring))
                add_panel(job, scratch, member * job->head_lanes + lane, rows, &sums);
            entropy += sums.entropy;
            for (int row = 0; row < rows; row++) {
                const float mean = sums.weights[row] / queries;
                const float spread = sums.squares[row] - mean * sums.weights[row];
                const float variance = spread > 0 && queries > 1 ? spread / (queries - 1) : 0;
                scores[row] += (mean + variance_weight * variance) / (float)job->group;
                variances += variance;
            }
        }
    }
    scoring->task_sums[(size_t)2 * task] = entropy;
    scoring->task_sums[(size_t)2 * task + 1] = variances;
}

/* The mean over `pool` rows, with zeros past the ends. */
static void pool_head(void *argument, int head, int worker) {
    (void)worker;
    const kvs_scoring *job = argument;
    const int end = kvs_candidates_end(job, head), reach = (int)job->settings->pool / 2;
    const float *raw = job->spare + head * job->stride, share = 1 / (float)job->settings->pool;
    float *pooled = job->scores + head * job->stride;
    memset(pooled, 0, end * sizeof *pooled);
    for (int shift = -reach; shift <= reach; shift++) {
        const int first = kvs_max(-shift, 0), last = kvs_min(end, end - shift);
#pragma omp simd
        for (int row = first; row < last; row++) pooled[row] += raw[row + shift] * share;
    }
}

static void score(kvs_scoring *scoring, bool with_variance) {
    const int heads = scoring->rows->heads, tasks = heads * kvs_head_tasks(scoring);
    const int queries = scoring->window->end - scoring->window->first;
    pass job = {.scoring = scoring,
                .with_variance = with_variance,
                .group = scoring->window->heads / heads,
                .queries = queries,
                .head_lanes = kvs_round_up(queries, kvs_panel_lanes(scoring))};
    kvs_run_tasks(scoring->context, tasks, score_rows, &job);
    kvs_run_tasks(scoring->context, heads, pool_head, scoring);
    double entropy = 0, variance = 0;
    for (size_t task = 0; task < (size_t)tasks; task++) {
        entropy += scoring->task_sums[2 * task];
        variance += scoring->task_sums[2 * task + 1];
    }
    scoring->preference = entropy * variance;
}

static void snapkv(kvs_scoring *job) { score(job, false); }
static void cake(kvs_scoring *job) { score(job, true); }

const kvs_keeper kvs_keep_snapkv = {KVS_KEEPS_TOP(snapkv), .key_passes = 1, .least_queries = 1};
const kvs_keeper kvs_keep_pyramidkv = {KVS_KEEPS_TOP(snapkv), .key_passes = 1, .least_queries = 1,
                                       .layers = KVS_LAYERS_PYRAMID};
const kvs_keeper kvs_keep_cake = {KVS_KEEPS_TOP(cake), .key_passes = 1, .least_queries = 2,
                                  .layers = KVS_LAYERS_CAKE};
