#include "kernels/panels.h"

void kvs_panels_take(kvs_arena *arena, const kvs_kernels *kernels, int count, int dim,
                     kvs_panels *panels) {
    *panels = (kvs_panels){.kernels = kernels, .count = count, .dim = dim};
    /* A product may write a strip past the last panel's dim. */
    KVS_TAKE(arena, panels->numbers,
             (size_t)kvs_round_up(count, kernels->vector) * (dim + KVS_STRIP));
}

kvs_tile_scratch *kvs_tile_scratch_take(kvs_arena *arena, const kvs_context *context, int dim) {
    kvs_tile_scratch *workers, unplaced;
    KVS_TAKE(arena, workers, context->threads);
    for (int i = 0; i < context->threads; i++) {
        kvs_tile_scratch *own = workers ? &workers[i] : &unplaced;
        KVS_TAKE(arena, own->rows, KVS_PAGE * kvs_padded(dim));
        KVS_TAKE(arena, own->dots, (size_t)KVS_PAGE * KVS_PANEL_LANES);
    }
    return workers;
}

void kvs_panels_fill(const kvs_panels *panels, const float *vectors, size_t stride, float factor) {
    KVS_FOR_PANELS (panel, panels) {
        const float *first = vectors + panel.first * stride;
        for (size_t i = 0; i < (size_t)panels->dim; i++) {
            float *lanes = panel.numbers + i * panel.lanes;
            for (int lane = 0; lane < panel.count; lane++)
                lanes[lane] = factor * first[lane * stride + i];
            for (int lane = panel.count; lane < panel.lanes; lane++) lanes[lane] = 0;
        }
    }
}

void kvs_panel_multiply(const kvs_kernels *kernels, const kvs_panel *panel, int depth,
                        const float *rows, size_t stride, int count, float *dots) {
    for (int row = 0; row < count; row += KVS_STRIP)
        kernels->gemm(rows + row * stride, stride, 1, panel->numbers, depth, panel->lanes, NULL,
                      dots + (size_t)row * panel->lanes, NULL);
}

float kvs_dot(const float *a, const float *b, int dim) {
    enum { CHAINS = 16 }; /* independent sums, so that no addition waits for the one before */
    float sums[CHAINS] = {0}, sum = 0;
    int i = 0;
    for (; i + CHAINS <= dim; i += CHAINS) {
#pragma GCC unroll 16
        for (int j = 0; j < CHAINS; j++) sums[j] += a[i + j] * b[i + j];
    }
    for (; i < dim; i++) sum += a[i] * b[i];
    for (int j = 0; j < CHAINS; j++) sum += sums[j];
    return sum;
}
