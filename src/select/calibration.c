#include "select/calibration.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    LEAST_STEPS = 8,
    MOST_STEPS = 64,
    /* Scoring every row for two steps' queries is about the work of one dense step. */
    STEPS_PER_SLICE = 2,
    ITERATIONS_PER_SLICE = 2,
    TASK_ROWS = 4 * KVS_PAGE
};

static int row_dim(const kvs_sketch *sketch) { return sketch->content + sketch->branch; }

kvs_calibration kvs_calibration_plan(const kvs_sketch *sketch, int heads,
                                     const kvs_settings *settings) {
    /* The paper leaves half of the misses to an entropy gate, which in its runs never shuts. */
    const double tau = settings->tau;
    const double coverage = settings->recall == KVS_RECALL_SOUND ? 0 : 2 * tau / (1 + tau);
    /* A basis would fit as many samples as its rank exactly, and they would tell nothing. */
    const double least = fmax(2.0 * sketch->rank, coverage < 1 ? coverage / (1 - coverage) : 0);
    const int steps = (int)fmin(fmax(ceil(least / heads), LEAST_STEPS), MOST_STEPS);
    return (kvs_calibration){
        .coverage = coverage, .wanted = steps * heads, .slices = steps / STEPS_PER_SLICE};
}

void kvs_calibration_take(kvs_arena *arena, const kvs_sketch *sketch, kvs_calibration *state) {
    KVS_TAKE(arena, state->samples, (size_t)state->wanted * row_dim(sketch));
    KVS_TAKE(arena, state->basis, (size_t)sketch->rank * sketch->content);
    KVS_TAKE(arena, state->bests, state->wanted);
}

void kvs_calibration_sample(kvs_calibration *state, const kvs_sketch *sketch,
                            const kvs_batch *step) {
    for (int head = 0; head < step->query_heads && state->count < state->wanted; head++) {
        const float *query = step->queries + head * step->query_head_stride / sizeof(float);
        float *sample = state->samples + (size_t)state->count * row_dim(sketch);
        for (int i = 0; i < row_dim(sketch); i++) sample[i] = step->scale * query[i];
        state->bests[state->count++] = (kvs_best_row){-INFINITY, -1};
    }
}

void kvs_calibrator_take(kvs_arena *arena, kvs_calibrator *job) {
    const kvs_calibration *state = job->state;
    job->fit = (kvs_basis_fit){.samples = state->samples,
                               .stride = row_dim(job->sketch),
                               .count = state->wanted,
                               .dim = job->sketch->content,
                               .rank = job->sketch->rank,
                               .basis = state->basis};
    kvs_basis_take(arena, job->context->kernels, &job->fit);
    kvs_coder_take(arena, job->context, job->sketch, &job->coder);
    kvs_trigger_take(arena, job->context->kernels, job->sketch, state->wanted, &job->trigger);
    KVS_TAKE(arena, job->found, (size_t)job->context->threads * state->wanted);
}

void kvs_calibrator_reads(const kvs_calibrator *job, int *first, int *end) {
    const kvs_calibration *state = job->state;
    const int64_t tiles = state->coverage > 0 ? job->rows / KVS_PAGE : 0;
    const bool last = state->stage == state->slices;
    *first = last ? 0 : (int)(tiles * state->stage / state->slices) * KVS_PAGE;
    *end = last ? job->rows : (int)(tiles * (state->stage + 1) / state->slices) * KVS_PAGE;
}

/* ---- Each sample's best archived row ---- */

static void keep_better(kvs_best_row *best, kvs_best_row other) {
    if (other.logit > best->logit || (other.logit == best->logit && other.row > best->row))
        *best = other;
}

static void search_rows(void *argument, int task, int worker) {
    const kvs_calibrator *job = argument;
    const kvs_kernels *kernels = job->context->kernels;
    const kvs_tile_scratch *scratch = &job->coder.workers[worker];
    const int dim = row_dim(job->sketch);
    kvs_best_row *found = job->found + (size_t)worker * job->state->wanted;
    int first, end;
    kvs_calibrator_reads(job, &first, &end);
    first += task * TASK_ROWS;
    for (end = kvs_min(end, first + TASK_ROWS); first < end; first += KVS_PAGE) {
        kvs_dequantise_slots(kernels, job->view, 0, first, KVS_PAGE, 0, scratch->rows);
        KVS_FOR_PANELS (panel, &job->trigger.queries) {
            kvs_panel_multiply(kernels, &panel, dim, scratch->rows, kvs_padded(dim), KVS_PAGE,
                               scratch->dots);
            for (uint64_t left = ~job->kept[first / KVS_PAGE]; left; left &= left - 1) {
                const int row = __builtin_ctzll(left);
                for (int lane = 0; lane < panel.count; lane++)
                    keep_better(
                        &found[panel.first + lane],
                        (kvs_best_row){scratch->dots[row * panel.lanes + lane], first + row});
            }
        }
    }
}

static void search_slice(const kvs_calibrator *job) {
    const size_t count = job->state->wanted, copies = count * job->context->threads;
    int first, end;
    kvs_calibrator_reads(job, &first, &end);
    for (size_t i = 0; i < copies; i++) job->found[i] = job->state->bests[i % count];
    kvs_run_tasks(job->context, kvs_divide_up(end - first, TASK_ROWS), search_rows, (void *)job);
    for (size_t i = 0; i < copies; i++) keep_better(&job->state->bests[i % count], job->found[i]);
}

/* ---- The trust ---- */

/* The least trust under which a sample's bound reaches its best row's logit. */
static float trust_needed(const kvs_calibrator *job, const kvs_panel *panel, int lane) {
    const kvs_sketch *sketch = job->sketch;
    const kvs_best_row best = job->state->bests[panel->first + lane];
    if (best.row < 0) return NAN;
    const uint16_t *code = sketch->codes + (size_t)best.row * kvs_code_dim(sketch);
    float estimate = 0;
    for (int i = 0; i < kvs_code_dim(sketch); i++)
        estimate += panel->numbers[i * panel->lanes + lane] * kvs_from_half(code[i]);
    return (best.logit - estimate) /
           (job->trigger.gaps[panel->first + lane] * sketch->residuals[best.row] + 1e-12F);
}

static int by_size(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

static float conformal_trust(const kvs_calibrator *job) {
    float *needed = job->trigger.slopes;
    int count = 0;
    kvs_trigger_project(job->sketch, &job->trigger);
    KVS_FOR_PANELS (panel, &job->trigger.projected) {
        for (int lane = 0; lane < panel.count; lane++) {
            needed[count] = trust_needed(job, &panel, lane);
            count += !isnan(needed[count]);
        }
    }
    qsort(needed, count, sizeof *needed, by_size);
    const int place = kvs_max((int)ceil((count + 1) * job->state->coverage - 1e-9), 1);
    return fminf(place <= count ? needed[place - 1] : INFINITY, kvs_most_trust(job->sketch));
}

bool kvs_calibrator_run(const kvs_calibrator *job) {
    kvs_calibration *state = job->state;
    kvs_sketch *sketch = job->sketch;
    kvs_panels_fill(&job->trigger.queries, state->samples, row_dim(sketch), 1);
    if (state->stage < state->slices) {
        kvs_basis_improve(&job->fit, ITERATIONS_PER_SLICE, state->stage == 0);
        search_slice(job);
        state->stage++;
        return false;
    }
    memcpy(sketch->basis, state->basis, sizeof *state->basis * sketch->rank * sketch->content);
    kvs_sketch_rows(&job->coder, job->view, 0, 0, job->rows, sketch);
    if (state->coverage > 0) sketch->trust = conformal_trust(job);
    return true;
}
