/* Scratch, and the arithmetic on keys that the scorers and the graph share. */
#include "keep/keep.h"

#include <math.h>

static void lay_out(kvs_arena *arena, void *argument) {
    kvs_keeping *job = argument;
    const size_t heads = job->rows->heads, width = kvs_padded(job->rows->key_width);
    const int panel_lanes = kvs_panel_lanes(job);
    const size_t window_lanes =
        (size_t)kvs_round_up(job->window.count, panel_lanes) * job->window.heads / heads;
    const size_t lanes = window_lanes > KVS_TASK_SOURCES ? window_lanes : KVS_TASK_SOURCES;
    KVS_TAKE(arena, job->scores, heads * job->stride);
    KVS_TAKE(arena, job->ranks, heads * job->stride);
    KVS_TAKE(arena, job->spare, heads * job->stride);
    KVS_TAKE(arena, job->task_sums, 2 * heads * kvs_head_tasks(job));
    KVS_TAKE(arena, job->sources, heads * job->most_sources);
    KVS_TAKE(arena, job->edges, heads * job->most_sources * (size_t)job->settings->neighbours);
    KVS_TAKE(arena, job->workers, job->context->threads);
    for (int i = 0; i < job->context->threads; i++) {
        kvs_keep_worker unplaced, *worker = job->workers ? &job->workers[i] : &unplaced;
        KVS_TAKE(arena, worker->keys, KVS_TILE * width);
        KVS_TAKE(arena, worker->panels, lanes * width);
        KVS_TAKE(arena, worker->dots, (size_t)2 * KVS_TILE * panel_lanes);
        KVS_TAKE(arena, worker->lanes, lanes);
    }
}

kvs_status kvs_keeping_open(kvs_keeping *job) {
    return kvs_arena_lay_out(job->context, &job->context->keep_scratch, lay_out, job);
}

int kvs_widen_keys(const kvs_keeping *job, int head, int first, int end, float *keys) {
    const int count = kvs_min(end - first, KVS_TILE);
    kvs_widen_slots(job->context->kernels, job->rows, head, first, count, 0, keys);
    return count;
}

void kvs_multiply_keys(const kvs_keeping *job, const float *keys, int rows, const float *panel,
                       float *dots) {
    const int width = job->rows->key_width;
    kvs_panel_multiply(job->context->kernels,
                       &(kvs_panel){.numbers = (float *)panel, .lanes = kvs_panel_lanes(job)},
                       width, keys, kvs_padded(width), rows, dots);
}

float kvs_inverse_norm(const float *key, int width) {
    const float square = kvs_dot(key, key, width);
    return square > 0 ? 1 / sqrtf(square) : 0;
}
