/* The scorers that need no window of queries. */
#include <math.h>
#include <string.h>

#include "keep/scoring.h"

/* Short keys tend to draw attention. */
static void score_norms(void *argument, int task, int worker) {
    const kvs_scoring *job = argument;
    const int head = task / kvs_head_tasks(job), start = task % kvs_head_tasks(job) * KVS_TASK_ROWS;
    const int end = kvs_min(start + KVS_TASK_ROWS, job->lengths[head]);
    const int dim = job->rows->key_width;
    float *keys = job->workers[worker].keys, *scores = job->scores + head * job->stride;
    for (int first = start; first < end; first += KVS_PAGE) {
        const int rows = kvs_dequantise_keys(job, head, first, end, keys);
        for (int i = 0; i < rows; i++) {
            const float *key = keys + i * kvs_padded(dim);
            scores[first + i] = 1 / sqrtf(kvs_dot(key, key, dim));
        }
    }
}

static void knorm(kvs_scoring *job) {
    kvs_run_tasks(job->context, job->rows->heads * kvs_head_tasks(job), score_norms, job);
}

/* (1 - cosine) / 2 from the head's mean direction, so that unusual keys stay. */
static void score_differences(void *argument, int head, int worker) {
    const kvs_scoring *job = argument;
    const int dim = job->rows->key_width, length = job->lengths[head];
    float *keys = job->workers[worker].keys, *mean = job->workers[worker].panels;
    float *scores = job->scores + head * job->stride, *inverses = job->spare + head * job->stride;
    memset(mean, 0, dim * sizeof *mean);
    for (int first = 0; first < length; first += KVS_PAGE) {
        const int rows = kvs_dequantise_keys(job, head, first, length, keys);
        for (int i = 0; i < rows; i++) {
            const float *key = keys + i * kvs_padded(dim);
            const float inverse = inverses[first + i] = kvs_inverse_norm(key, dim);
            if (inverse == 0) continue;
#pragma omp simd
            for (int column = 0; column < dim; column++) mean[column] += key[column] * inverse;
        }
    }
    const float mean_inverse = kvs_inverse_norm(mean, dim);
    for (int first = 0; first < length; first += KVS_PAGE) {
        const int rows = kvs_dequantise_keys(job, head, first, length, keys);
        for (int i = 0; i < rows; i++) {
            const float dot = kvs_dot(keys + i * kvs_padded(dim), mean, dim);
            scores[first + i] = fmaxf((1 - dot * inverses[first + i] * mean_inverse) / 2, 0);
        }
    }
}

static void keydiff(kvs_scoring *job) {
    kvs_run_tasks(job->context, job->rows->heads, score_differences, job);
}

/* Later rows win ties. */
static void streaming(kvs_scoring *job) {
    for (size_t i = 0; i < job->rows->heads * job->stride; i++) job->scores[i] = 1;
}

/* SplitMix64's step. */
static uint64_t mix(uint64_t bits) {
    bits += UINT64_C(0x9E3779B97F4A7C15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94D049BB133111EB);
    return bits ^ bits >> 31;
}

/* A token's score never changes, so after any number of evictions the kept rows are a uniform
 * sample. Scores drawn afresh would wear the oldest away. */
static void by_chance(kvs_scoring *job) {
    const uint64_t of_layer = mix(mix((uint64_t)job->settings->seed) + job->layer->number);
    for (int head = 0; head < job->rows->heads; head++) {
        const int32_t *tokens = kvs_resident_at(&job->layer->rows, KVS_PART_POSITIONS, head, 0);
        const uint64_t of_head = mix(of_layer + head);
        float *scores = job->scores + head * job->stride;
        for (int row = 0; row < job->lengths[head]; row++)
            scores[row] = (float)(mix(of_head + tokens[row]) >> 40) * 0x1p-24F;
    }
}

void kvs_saved_scores(kvs_scoring *job) {
    for (int head = 0; head < job->rows->heads; head++)
        memcpy(job->scores + head * job->stride,
               kvs_resident_at(&job->layer->rows, KVS_PART_SCORES, head, 0),
               job->lengths[head] * sizeof *job->scores);
}

const kvs_keeper kvs_keep_knorm = {KVS_KEEPS_TOP(knorm), .key_passes = 1};
const kvs_keeper kvs_keep_keydiff = {KVS_KEEPS_TOP(keydiff), .key_passes = 2};
const kvs_keeper kvs_keep_streaming = {KVS_KEEPS_TOP(streaming)};
const kvs_keeper kvs_keep_random = {KVS_KEEPS_TOP(by_chance)};
const kvs_keeper kvs_keep_h2o = {KVS_KEEPS_TOP(kvs_saved_scores), .sums_attention = true};
