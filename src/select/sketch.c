#include "select/sketch.h"

#include <math.h>
#include <string.h>

enum { TASK_TILES = 16 };
static const float largest_code = 6e4F, half_rounding = 0x1p-11F;

float kvs_sketch_rounding(const kvs_sketch *sketch) {
    return (sqrtf((float)sketch->rank) + 2) * (float)(sketch->content + sketch->branch) * 0x1p-23F;
}

/* The length that a projection left out, from two squared lengths, and never too short. */
static float left_out(const kvs_sketch *sketch, float whole, float projected) {
    return sqrtf(fmaxf(whole - projected, 0) + 2 * kvs_sketch_rounding(sketch) * whole);
}

kvs_sketch kvs_sketch_shape(const kvs_settings *settings, const kvs_view *rows) {
    enum { CONTENT_PER_RANK = 8 };
    const int content = rows->value_width;
    const int rank =
        settings->rank ? (int)settings->rank : kvs_divide_up(content, CONTENT_PER_RANK);
    return (kvs_sketch){.content = content,
                        .branch = rows->key_width - content,
                        .rank = settings->recall == KVS_RECALL_NONE ? 0 : kvs_min(rank, content)};
}

float kvs_most_trust(const kvs_sketch *sketch) {
    return fminf(8 / sqrtf((float)(sketch->content - sketch->rank)), 1);
}

void kvs_sketch_start(kvs_sketch *sketch, bool sound) {
    memset(sketch->basis, 0, kvs_basis_floats(sketch) * sizeof *sketch->basis);
    for (int i = 0; i < sketch->rank; i++) sketch->basis[(size_t)i * sketch->content + i] = 1;
    sketch->trust = sound ? 1 : kvs_most_trust(sketch);
}

/* ---- Coding rows ---- */

void kvs_coder_take(kvs_arena *arena, const kvs_context *context, const kvs_sketch *sketch,
                    kvs_coder *coder) {
    coder->context = context;
    kvs_panels_take(arena, context->kernels, sketch->rank, sketch->content, &coder->basis);
    coder->workers = kvs_tile_scratch_take(arena, context, sketch->content + sketch->branch);
    KVS_TAKE(arena, coder->codes, kvs_padded(kvs_code_dim(sketch)) * KVS_PAGE * context->threads);
    KVS_TAKE(arena, coder->longest, context->threads);
}

typedef struct coding {
    const kvs_coder *coder;
    const kvs_view *view;
    const kvs_sketch *sketch;
    int slot, first, end;
} coding;

/* `code` has its first part. Returns the row's length, or 0 if it cannot be coded. */
static float finish_code(const coding *job, const float *row, float *code, int number) {
    const kvs_sketch *sketch = job->sketch;
    const float *branch = row + sketch->content;
    const float whole = kvs_dot(row, row, sketch->content);
    const float length = sqrtf(whole + kvs_dot(branch, branch, sketch->branch));
    uint16_t *halves = sketch->codes + (size_t)number * kvs_code_dim(sketch);
    if (!(length < largest_code)) {
        memset(halves, 0, kvs_code_dim(sketch) * sizeof *halves);
        sketch->residuals[number] = NAN;
        return 0;
    }
    memcpy(code + sketch->rank, branch, sketch->branch * sizeof *code);
    job->coder->context->kernels->to_f16(code, kvs_code_dim(sketch), halves);
    sketch->residuals[number] = left_out(sketch, whole, kvs_dot(code, code, sketch->rank));
    return length;
}

static void code_rows(void *argument, int task, int worker) {
    const coding *job = argument;
    const kvs_coder *coder = job->coder;
    const kvs_kernels *kernels = coder->context->kernels;
    const kvs_tile_scratch *scratch = &coder->workers[worker];
    const size_t stride = kvs_padded(job->view->key_width);
    const size_t code_stride = kvs_padded(kvs_code_dim(job->sketch));
    float *codes = coder->codes + code_stride * KVS_PAGE * worker, longest = coder->longest[worker];
    const int start = job->first + task * TASK_TILES * KVS_PAGE;
    for (int first = start; first < kvs_min(start + TASK_TILES * KVS_PAGE, job->end);
         first += KVS_PAGE) {
        kvs_dequantise_slots(kernels, job->view, 0, job->slot + first - job->first, KVS_PAGE, 0,
                             scratch->rows);
        KVS_FOR_PANELS (panel, &coder->basis) {
            kvs_panel_multiply(kernels, &panel, job->sketch->content, scratch->rows, stride,
                               KVS_PAGE, scratch->dots);
            for (size_t i = 0; i < KVS_PAGE; i++)
                memcpy(codes + i * code_stride + panel.first, scratch->dots + i * panel.lanes,
                       panel.count * sizeof *codes);
        }
        for (int i = 0; i < KVS_PAGE; i++)
            longest = fmaxf(longest, finish_code(job, scratch->rows + i * stride,
                                                 codes + i * code_stride, first + i));
    }
    coder->longest[worker] = longest;
}

void kvs_sketch_rows(const kvs_coder *coder, const kvs_view *view, int slot, int first, int end,
                     kvs_sketch *sketch) {
    const kvs_context *context = coder->context;
    kvs_panels_fill(&coder->basis, sketch->basis, sketch->content, 1);
    memset(coder->longest, 0, context->threads * sizeof *coder->longest);
    kvs_run_tasks(context, kvs_divide_up(end - first, TASK_TILES * KVS_PAGE), code_rows,
                  &(coding){coder, view, sketch, slot, first, end});
    for (int i = 0; i < context->threads; i++)
        sketch->longest = fmaxf(sketch->longest, coder->longest[i]);
}

/* ---- The trigger ---- */

void kvs_trigger_take(kvs_arena *arena, const kvs_kernels *kernels, const kvs_sketch *sketch,
                      int count, kvs_trigger *trigger) {
    const size_t lanes = kvs_round_up(count, kernels->vector);
    kvs_panels_take(arena, kernels, count, sketch->content + sketch->branch, &trigger->queries);
    kvs_panels_take(arena, kernels, count, kvs_code_dim(sketch), &trigger->projected);
    KVS_TAKE(arena, trigger->gaps, lanes);
    KVS_TAKE(arena, trigger->lengths, lanes);
    KVS_TAKE(arena, trigger->slopes, lanes);
    KVS_TAKE(arena, trigger->limits, lanes);
}

static void add_squares(const float *numbers, int depth, int lanes, float *sums) {
    for (int i = 0; i < depth; i++, numbers += lanes) {
#pragma omp simd
        for (int lane = 0; lane < lanes; lane++) sums[lane] += numbers[lane] * numbers[lane];
    }
}

void kvs_trigger_project(const kvs_sketch *sketch, const kvs_trigger *trigger) {
    KVS_FOR_PANELS (query, &trigger->queries) {
        float *projection = kvs_panel_at(&trigger->projected, query.first).numbers;
        const float *branch = query.numbers + (size_t)sketch->content * query.lanes;
        kvs_panel_multiply(trigger->queries.kernels, &query, sketch->content, sketch->basis,
                           sketch->content, sketch->rank, projection);
        // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): both have the same panels
        memcpy(projection + (size_t)sketch->rank * query.lanes, branch,
               sizeof *projection * sketch->branch * query.lanes);
        float whole[KVS_PANEL_LANES] = {0}, projected[KVS_PANEL_LANES] = {0};
        add_squares(query.numbers, sketch->content, query.lanes, whole);
        add_squares(projection, sketch->rank, query.lanes, projected);
        for (int lane = 0; lane < query.lanes; lane++)
            trigger->gaps[query.first + lane] = left_out(sketch, whole[lane], projected[lane]);
        add_squares(branch, sketch->branch, query.lanes, whole);
        for (int lane = 0; lane < query.lanes; lane++)
            trigger->lengths[query.first + lane] = sqrtf(whole[lane]);
    }
}

uint64_t kvs_trigger_scan(const kvs_sketch *sketch, const kvs_trigger *trigger, int page, int next,
                          const kvs_tile_scratch *scratch) {
    const kvs_kernels *kernels = trigger->projected.kernels;
    const int dim = kvs_code_dim(sketch);
    const size_t code_bytes = dim * sizeof *sketch->codes;
    const uint8_t *codes = (const uint8_t *)sketch->codes, *at[KVS_STRIP];
    for (int i = 0; i < KVS_STRIP; i++) at[i] = codes + (page * KVS_PAGE + i) * code_bytes;
    kvs_rows strip = {.at = at, .count = KVS_STRIP, .dim = dim, .type = KVS_F16};
    uint64_t fired = 0;
    /* A strip at a time, so that it stays in the nearest cache beside the trigger. */
    for (int row = 0; row < KVS_PAGE; row += KVS_STRIP) {
        const int first = page * KVS_PAGE + row;
        kvs_prefetch_bytes(codes + (next * KVS_PAGE + row) * code_bytes, KVS_STRIP * code_bytes);
        strip.offset = row * code_bytes;
        kernels->of_type[KVS_F16].dequantise(&strip, scratch->rows);
        KVS_FOR_PANELS (panel, &trigger->projected) {
            kernels->gemm(scratch->rows, kvs_padded(dim), 1, panel.numbers, dim, panel.lanes, NULL,
                          scratch->dots, NULL);
            fired |= (uint64_t)kernels->exceeds(
                         scratch->dots, panel.lanes, sketch->residuals + first,
                         trigger->slopes + panel.first, trigger->limits + panel.first)
                     << row;
        }
    }
    return fired;
}

/* The 1/64 covers numbers too small for f16. */
float kvs_trigger_slack(const kvs_sketch *sketch, int halves) {
    const float error = (float)halves * half_rounding + kvs_sketch_rounding(sketch);
    return sketch->trust < 1 ? 0 : error * (sketch->longest + 0x1p-6F);
}

void kvs_trigger_arm(const kvs_sketch *sketch, const kvs_trigger *trigger) {
    const float slack = kvs_trigger_slack(sketch, 1);
    const int count = trigger->projected.count;
    for (int lane = 0; lane < kvs_round_up(count, trigger->projected.kernels->vector); lane++) {
        trigger->slopes[lane] = sketch->trust * trigger->gaps[lane];
        trigger->limits[lane] =
            lane < count ? trigger->limits[lane] - slack * trigger->lengths[lane] : INFINITY;
    }
}
