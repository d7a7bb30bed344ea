/* Expected Attention (arXiv 2510.00636). If a head's next queries are Gaussian, with mean u and
 * covariance S, a key's expected weight is exp(u.k + k.Sk / 2). A row scores its share of those,
 * over the GQA group, times the length of its value. */
#include <math.h>
#include <string.h>

#include "keep/scoring.h"

enum { FUTURE_TOKENS = 512 };

typedef struct pass {
    kvs_scoring *scoring;
    int member; /* of each GQA group */
    kvs_rotor future;
} pass;

/* The conjugate of the mean of the next tokens' rotations, which is a geometric series. */
static void set_future(const kvs_moments *moments, int tokens, kvs_rotor *turn) {
    for (int i = 0; i < moments->pairs; i++) {
        const double half = moments->frequencies[i] / 2.0;
        const double length =
            half != 0 ? sin(FUTURE_TOKENS * half) / (FUTURE_TOKENS * sin(half)) : 1;
        const double angle = -half * (2.0 * tokens + FUTURE_TOKENS - 1);
        turn->cosines[i] = (float)(length * cos(angle));
        turn->sines[i] = (float)(length * sin(angle));
    }
}

/* Leaves the exponents in `spare`. It turns the keys back, in place of turning u and S ahead. */
static void find_logits(void *argument, int task, int worker) {
    const pass *job = argument;
    const kvs_scoring *scoring = job->scoring;
    const kvs_moments *moments = scoring->moments;
    const kvs_scoring_worker *scratch = &scoring->workers[worker];
    const int head = task / kvs_head_tasks(scoring), dim = moments->dim;
    const int start = task % kvs_head_tasks(scoring) * KVS_TASK_ROWS;
    const int end = kvs_min(start + KVS_TASK_ROWS, scoring->lengths[head]);
    const int query_head = head * (moments->heads / scoring->rows->heads) + job->member;
    const size_t stride = kvs_padded(dim);
    const kvs_panels panels = {scoring->context->kernels, scratch->panels, dim, dim};
    const kvs_rotation rotation = kvs_moments_rotation(moments);
    if (start >= end) return;
    kvs_panels_fill(&panels, kvs_moments_scatter(moments, query_head), dim,
                    moments->scale * moments->scale / (2 * (float)kvs_max(moments->count, 1)));
    for (int first = start; first < end; first += KVS_PAGE) {
        const int rows = kvs_dequantise_keys(scoring, head, first, end, scratch->keys);
        float *logits = scoring->spare + head * scoring->stride + first;
        for (int row = 0; row < rows; row++) {
            float *key = scratch->keys + row * stride;
            kvs_apply_rotor(&rotation, &job->future, 1, key);
            logits[row] = moments->scale * kvs_dot(key, kvs_moments_mean(moments, query_head), dim);
        }
        KVS_FOR_PANELS (panel, &panels) {
            kvs_panel_multiply(panels.kernels, &panel, dim, scratch->keys, stride, rows,
                               scratch->dots);
            for (size_t row = 0; row < (size_t)rows; row++)
                logits[row] += kvs_dot(scratch->dots + row * panel.lanes,
                                       scratch->keys + row * stride + panel.first, panel.count);
        }
    }
}

/* The sinks would take nearly all of the softmax, so it leaves them out. */
static void add_shares(void *argument, int head, int worker) {
    (void)worker;
    const kvs_scoring *job = argument;
    const int start = kvs_candidates_start(job, head), end = job->lengths[head];
    float *weights = job->spare + head * job->stride, *scores = job->scores + head * job->stride;
    float most = -INFINITY;
    double sum = 0;
    for (int row = start; row < end; row++) most = fmaxf(most, weights[row]);
    for (int row = start; row < end; row++) sum += weights[row] = expf(weights[row] - most);
    const float share = (float)(job->rows->heads / (sum * job->moments->heads));
    for (int row = start; row < end; row++) scores[row] += weights[row] * share;
}

static void weigh_by_values(void *argument, int head, int worker) {
    const kvs_scoring *job = argument;
    const int dim = job->rows->value_width;
    float *values = job->workers[worker].keys, *scores = job->scores + head * job->stride;
    for (int first = 0; first < job->lengths[head]; first += KVS_PAGE) {
        const uint8_t *at[KVS_PAGE];
        const int count = kvs_min(job->lengths[head] - first, KVS_PAGE);
        const kvs_rows rows = kvs_rows_of_slots(job->rows, KVS_VALUES, head, first, count, at);
        job->context->kernels->of_type[rows.type].dequantise(&rows, values);
        for (int i = 0; i < count; i++) {
            const float *value = values + i * kvs_padded(dim);
            scores[first + i] *= sqrtf(kvs_dot(value, value, dim));
        }
    }
}

static void expected(kvs_scoring *scoring) {
    const int heads = scoring->rows->heads;
    pass job = {.scoring = scoring};
    set_future(scoring->moments, scoring->layer->tokens, &job.future);
    memset(scoring->scores, 0, heads * scoring->stride * sizeof *scoring->scores);
    for (; job.member < scoring->moments->heads / heads; job.member++) {
        kvs_run_tasks(scoring->context, heads * kvs_head_tasks(scoring), find_logits, &job);
        kvs_run_tasks(scoring->context, heads, add_shares, scoring);
    }
    kvs_run_tasks(scoring->context, heads, weigh_by_values, scoring);
}

const kvs_keeper kvs_keep_expected = {
    KVS_KEEPS_TOP(expected),          .fits_queries = true,
    .check = kvs_moments_check,       .transfer = kvs_moments_transfer,
    .truncate = kvs_moments_truncate, .describe = kvs_moments_describe};
