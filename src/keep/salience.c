/* The trend is the lowest bins of the block's DFT along the tokens. So few bins are a projection on
 * their sines and cosines, and need no FFT. */
#include "keep/salience.h"

#include <math.h>
#include <string.h>

enum { BINS = 16, WAVES = 2 * BINS }; /* bin 0's sine is zero */

static int branch_of(const kvs_view *rows) { return rows->key_width - rows->value_width; }

void kvs_salience_take(kvs_arena *arena, kvs_salience *job) {
    const int branch = branch_of(job->rows);
    KVS_TAKE(arena, job->circle, (size_t)2 * job->block);
    KVS_TAKE(arena, job->trends, kvs_padded(branch) * WAVES * job->context->threads);
    job->workers = kvs_tile_scratch_take(arena, job->context, branch);
}

/* waves[KVS_PAGE][WAVES] at the tokens from `first`. */
static void fill_waves(const kvs_salience *job, int first, float *waves) {
    for (int token = first; token < first + KVS_PAGE; token++) {
        for (size_t bin = 0, step = 0; bin < BINS; bin++, waves += 2) {
            memcpy(waves, job->circle + 2 * step, 2 * sizeof *waves);
            step += token;
            if (step >= (size_t)job->block) step -= job->block;
        }
    }
}

/* The branch is taken in panels of this many channels. Each has a trend of [WAVES][channels]. */
static int channels_of(const kvs_salience *job) { return job->context->kernels->vector; }

static void fit_tile(const kvs_salience *job, const float *waves, const float *rows, float *trend) {
    static const float ones[] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    const size_t channels = channels_of(job), stride = kvs_padded(branch_of(job->rows));
    for (size_t first = 0; first < (size_t)branch_of(job->rows); first += channels) {
        float columns[KVS_PAGE * sizeof ones / sizeof *ones];
        for (size_t row = 0; row < KVS_PAGE; row++)
            memcpy(columns + row * channels, rows + row * stride + first, channels * sizeof *rows);
        for (size_t wave = 0; wave < WAVES; wave += KVS_STRIP)
            job->context->kernels->gemm(waves + wave, 1, WAVES, columns, KVS_PAGE, (int)channels,
                                        ones, trend + first * WAVES + wave * channels, NULL);
    }
}

static void score_tile(const kvs_salience *job, float *waves, float *rows, float *trend,
                       float *scores) {
    const int channels = channels_of(job), branch = branch_of(job->rows);
    const size_t stride = kvs_padded(branch);
    /* The inverse transform counts every bin but the first twice, for its mirror image. */
    for (int i = 0; i < KVS_PAGE * WAVES; i++)
        waves[i] *= (i % WAVES ? 2.0F : 1) / (float)job->block;
    for (int first = 0; first < branch; first += channels) {
        float smooth[KVS_PAGE * KVS_PANEL_LANES];
        const kvs_panel panel = {.numbers = trend + (size_t)first * WAVES, .lanes = channels};
        kvs_panel_multiply(job->context->kernels, &panel, WAVES, waves, WAVES, KVS_PAGE, smooth);
        for (int row = 0; row < KVS_PAGE; row++) {
#pragma omp simd
            for (int i = 0; i < channels; i++)
                rows[row * stride + first + i] -= smooth[row * channels + i];
        }
    }
    for (int row = 0; row < KVS_PAGE; row++, rows += stride)
        scores[row] = sqrtf(kvs_dot(rows, rows, branch));
}

static void score_block(void *argument, int block, int worker) {
    const kvs_salience *job = argument;
    const size_t trend_floats = kvs_padded(branch_of(job->rows)) * WAVES;
    float *trend = job->trends + worker * trend_floats;
    float *rows = job->workers[worker].rows, *waves = job->workers[worker].dots;
    const int start = block * job->block;
    memset(trend, 0, trend_floats * sizeof *trend);
    for (int pass = 0; pass < 2; pass++) {
        for (int token = 0; token < job->block; token += KVS_PAGE) {
            kvs_dequantise_slots(job->context->kernels, job->rows, 0, job->first + start + token,
                                 KVS_PAGE, job->rows->value_width, rows);
            fill_waves(job, token, waves);
            if (pass == 0) {
                fit_tile(job, waves, rows, trend);
            } else {
                score_tile(job, waves, rows, trend, job->scores + start + token);
            }
        }
    }
}

void kvs_salience_score(kvs_salience *job, int first, int count, float *scores) {
    const double turn = 2 * acos(-1);
    for (size_t step = 0; count && step < (size_t)job->block; step++) {
        job->circle[2 * step] = (float)cos(turn * (double)step / job->block);
        job->circle[2 * step + 1] = (float)sin(turn * (double)step / job->block);
    }
    job->first = first;
    job->scores = scores;
    kvs_run_tasks(job->context, count / job->block, score_block, job);
}
