#include "recall/sketch.h"

#include <math.h>
#include <string.h>

enum { TASK_TILES = 16 };
static const float largest_code = 6e4F, half_rounding = 0x1p-11F;

/* Bounds the f32 error of a projection or a product, relative to the lengths that went in. */
static float rounding_of(const kvs_sketch *sketch) {
    return (sqrtf((float)sketch->rank) + 2) * (float)(sketch->content + sketch->branch) * 0x1p-23F;
}

/* The length that a projection left out, from two squared lengths, and never too short. */
static float left_out(const kvs_sketch *sketch, float whole, float projected) {
    return sqrtf(fmaxf(whole - projected, 0) + 2 * rounding_of(sketch) * whole);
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
    KVS_TAKE(arena, coder->codes, kvs_padded(kvs_code_width(sketch)) * KVS_TILE * context->threads);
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
    uint16_t *halves = sketch->codes + (size_t)number * kvs_code_width(sketch);
    if (!(length < largest_code)) {
        memset(halves, 0, kvs_code_width(sketch) * sizeof *halves);
        sketch->residuals[number] = NAN;
        return 0;
    }
    memcpy(code + sketch->rank, branch, sketch->branch * sizeof *code);
    job->coder->context->kernels->narrow(code, kvs_code_width(sketch), halves);
    sketch->residuals[number] = left_out(sketch, whole, kvs_dot(code, code, sketch->rank));
    return length;
}

static void code_rows(void *argument, int task, int worker) {
    const coding *job = argument;
    const kvs_coder *coder = job->coder;
    const kvs_kernels *kernels = coder->context->kernels;
    const kvs_tile_scratch *scratch = &coder->workers[worker];
    const size_t stride = kvs_padded(job->view->key_width);
    const size_t code_stride = kvs_padded(kvs_code_width(job->sketch));
    float *codes = coder->codes + code_stride * KVS_TILE * worker, longest = coder->longest[worker];
    const int start = job->first + task * TASK_TILES * KVS_TILE;
    for (int first = start; first < kvs_min(start + TASK_TILES * KVS_TILE, job->end);
         first += KVS_TILE) {
        kvs_widen_slots(kernels, job->view, 0, job->slot + first - job->first, KVS_TILE, 0,
                        scratch->rows);
        KVS_FOR_PANELS (panel, &coder->basis) {
            kvs_panel_multiply(kernels, &panel, job->sketch->content, scratch->rows, stride,
                               KVS_TILE, scratch->dots);
            for (size_t i = 0; i < KVS_TILE; i++)
                memcpy(codes + i * code_stride + panel.first, scratch->dots + i * panel.lanes,
                       panel.count * sizeof *codes);
        }
        for (int i = 0; i < KVS_TILE; i++)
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
    kvs_run_tasks(context, kvs_divide_up(end - first, TASK_TILES * KVS_TILE), code_rows,
                  &(coding){coder, view, sketch, slot, first, end});
    for (int i = 0; i < context->threads; i++)
        sketch->longest = fmaxf(sketch->longest, coder->longest[i]);
}

/* ---- The trigger ---- */

void kvs_probes_take(kvs_arena *arena, const kvs_kernels *kernels, const kvs_sketch *sketch,
                     int count, kvs_probes *probes) {
    const size_t lanes = kvs_round_up(count, kernels->vector);
    kvs_panels_take(arena, kernels, count, sketch->content + sketch->branch, &probes->queries);
    kvs_panels_take(arena, kernels, count, kvs_code_width(sketch), &probes->probes);
    KVS_TAKE(arena, probes->gaps, lanes);
    KVS_TAKE(arena, probes->lengths, lanes);
    KVS_TAKE(arena, probes->slopes, lanes);
    KVS_TAKE(arena, probes->limits, lanes);
}

static void add_squares(const float *numbers, int depth, int lanes, float *sums) {
    for (int i = 0; i < depth; i++, numbers += lanes) {
#pragma omp simd
        for (int lane = 0; lane < lanes; lane++) sums[lane] += numbers[lane] * numbers[lane];
    }
}

void kvs_probes_project(const kvs_sketch *sketch, const kvs_probes *probes) {
    KVS_FOR_PANELS (query, &probes->queries) {
        float *probe = kvs_panel_at(&probes->probes, query.first).numbers;
        const float *branch = query.numbers + (size_t)sketch->content * query.lanes;
        kvs_panel_multiply(probes->queries.kernels, &query, sketch->content, sketch->basis,
                           sketch->content, sketch->rank, probe);
        // NOLINTNEXTLINE(clang-analyzer-core.NonNullParamChecker): both have the same panels
        memcpy(probe + (size_t)sketch->rank * query.lanes, branch,
               sizeof *probe * sketch->branch * query.lanes);
        float whole[KVS_PANEL_LANES] = {0}, projected[KVS_PANEL_LANES] = {0};
        add_squares(query.numbers, sketch->content, query.lanes, whole);
        add_squares(probe, sketch->rank, query.lanes, projected);
        for (int lane = 0; lane < query.lanes; lane++)
            probes->gaps[query.first + lane] = left_out(sketch, whole[lane], projected[lane]);
        add_squares(branch, sketch->branch, query.lanes, whole);
        for (int lane = 0; lane < query.lanes; lane++)
            probes->lengths[query.first + lane] = sqrtf(whole[lane]);
    }
}

typedef struct scan {
    const kvs_sketch *sketch;
    const kvs_probes *probes;
    const kvs_tile_scratch *workers;
    kvs_view codes;
    int tiles;
    const uint64_t *kept;
    uint64_t *fired;
} scan;

static uint64_t scan_tile(const scan *job, int tile, const kvs_tile_scratch *scratch) {
    const kvs_probes *probes = job->probes;
    const kvs_kernels *kernels = probes->probes.kernels;
    const int width = job->codes.key_width;
    const size_t code_bytes = job->codes.key_token_stride;
    const uint8_t *next = (const uint8_t *)job->codes.keys +
                          code_bytes * KVS_TILE * kvs_min(tile + 1, job->tiles - 1);
    uint64_t fired = 0;
    /* A strip at a time, so that it stays in the nearest cache beside the probes. */
    for (int row = 0; row < KVS_TILE; row += KVS_STRIP) {
        const int first = tile * KVS_TILE + row;
        kvs_prefetch_bytes(next + row * code_bytes, KVS_STRIP * code_bytes);
        kvs_widen_slots(kernels, &job->codes, 0, first, KVS_STRIP, 0, scratch->rows);
        KVS_FOR_PANELS (panel, &probes->probes) {
            kernels->product(scratch->rows, kvs_padded(width), 1, panel.numbers, width, panel.lanes,
                             NULL, scratch->dots);
            fired |= (uint64_t)kernels->exceeds(
                         scratch->dots, panel.lanes, job->sketch->residuals + first,
                         probes->slopes + panel.first, probes->limits + panel.first)
                     << row;
        }
    }
    return fired;
}

static void scan_rows(void *argument, int task, int worker) {
    const scan *job = argument;
    for (int tile = task * TASK_TILES; tile < kvs_min((task + 1) * TASK_TILES, job->tiles); tile++)
        job->fired[tile] = scan_tile(job, tile, &job->workers[worker]) & ~job->kept[tile];
}

static void set_thresholds(const kvs_sketch *sketch, const kvs_probes *probes) {
    /* A sound trigger also allows for rounding. The 1/64 covers numbers too small for f16. */
    const float slack =
        sketch->trust < 1 ? 0 : (half_rounding + rounding_of(sketch)) * (sketch->longest + 0x1p-6F);
    const int count = probes->probes.count;
    for (int lane = 0; lane < kvs_round_up(count, probes->probes.kernels->vector); lane++) {
        probes->slopes[lane] = sketch->trust * probes->gaps[lane];
        probes->limits[lane] =
            lane < count ? probes->limits[lane] - slack * probes->lengths[lane] : INFINITY;
    }
}

int kvs_sketch_scan(const kvs_context *context, const kvs_sketch *sketch, const kvs_probes *probes,
                    const kvs_tile_scratch *workers, int rows, const uint64_t *kept,
                    uint64_t *fired) {
    scan job = {.sketch = sketch,
                .probes = probes,
                .workers = workers,
                .codes = {.keys = sketch->codes,
                          .key_token_stride = kvs_code_width(sketch) * sizeof *sketch->codes,
                          .key_type = KVS_F16,
                          .key_width = kvs_code_width(sketch),
                          .block_tokens = rows},
                .tiles = rows / KVS_TILE,
                .kept = kept};
    job.fired = fired;
    set_thresholds(sketch, probes);
    kvs_run_tasks(context, kvs_divide_up(job.tiles, TASK_TILES), scan_rows, &job);
    int count = 0;
    for (int tile = 0; tile < job.tiles; tile++)
        count += fired[tile] ? __builtin_popcountll(fired[tile]) : 0;
    return count;
}
