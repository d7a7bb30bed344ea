#include "recall/basis.h"

#include <math.h>
#include <string.h>

void kvs_basis_take(kvs_arena *arena, const kvs_kernels *kernels, kvs_basis_fit *fit) {
    const size_t count = kvs_round_up(fit->count, KVS_STRIP);
    const size_t width = kvs_round_up(fit->width, KVS_STRIP);
    kvs_panels_take(arena, kernels, fit->rank, fit->width, &fit->panels);
    KVS_TAKE(arena, fit->centred, count * width);
    KVS_TAKE(arena, fit->dots, count * KVS_PANEL_LANES);
    KVS_TAKE(arena, fit->columns, width * KVS_PANEL_LANES);
}

static void add_multiple(float *to, const float *from, float factor, int width) {
#pragma omp simd
    for (int i = 0; i < width; i++) to[i] += factor * from[i];
}

static void centre(const kvs_basis_fit *fit, size_t stride) {
    float *mean = fit->columns;
    memset(mean, 0, fit->width * sizeof *mean);
    memset(fit->centred, 0, kvs_round_up(fit->count, KVS_STRIP) * stride * sizeof *fit->centred);
    for (int i = 0; i < fit->count; i++)
        add_multiple(mean, fit->samples + i * fit->stride, 1 / (float)fit->count, fit->width);
    for (int i = 0; i < fit->count; i++) {
        memcpy(fit->centred + i * stride, fit->samples + i * fit->stride,
               fit->width * sizeof *mean);
        add_multiple(fit->centred + i * stride, mean, -1, fit->width);
    }
}

/* Gram-Schmidt for one vector. False if it adds no direction to those before it. */
static bool make_orthonormal(const kvs_basis_fit *fit, int number) {
    float *vector = fit->basis + (size_t)number * fit->width;
    const float before = kvs_dot(vector, vector, fit->width);
    float after = before;
    /* A pass that cancels most of the vector leaves errors that only another removes. */
    for (int pass = 0; pass == 0 || (pass == 1 && after < before / 2); pass++) {
        for (const float *earlier = fit->basis; earlier < vector; earlier += fit->width)
            add_multiple(vector, earlier, -kvs_dot(vector, earlier, fit->width), fit->width);
        after = kvs_dot(vector, vector, fit->width);
    }
    if (!(after > 1e-8F * before && after > 1e-30F)) return false;
    const float factor = 1 / sqrtf(after);
    for (int i = 0; i < fit->width; i++) vector[i] *= factor;
    return true;
}

/* Where the samples span too little, coordinate axes fill in. */
static void orthonormalise(const kvs_basis_fit *fit) {
    for (int number = 0, axis = 0; number < fit->rank; number++) {
        float *vector = fit->basis + (size_t)number * fit->width;
        while (!make_orthonormal(fit, number) && axis < fit->width) {
            memset(vector, 0, fit->width * sizeof *vector);
            vector[axis++] = 1;
        }
    }
}

static void multiply_by_gram(const kvs_basis_fit *fit, size_t stride) {
    const kvs_kernels *kernels = fit->panels.kernels;
    kvs_panels_fill(&fit->panels, fit->basis, fit->width, 1);
    KVS_FOR_PANELS (panel, &fit->panels) {
        kvs_panel_multiply(kernels, &panel, fit->width, fit->centred, stride, fit->count,
                           fit->dots);
        for (size_t i = 0; i < stride; i += KVS_STRIP)
            kernels->product(fit->centred + i, 1, stride, fit->dots, fit->count, panel.lanes, NULL,
                             fit->columns + i * panel.lanes);
        for (int lane = 0; lane < panel.count; lane++) {
            float *vector = fit->basis + (size_t)(panel.first + lane) * fit->width;
            for (int i = 0; i < fit->width; i++) vector[i] = fit->columns[i * panel.lanes + lane];
        }
    }
}

void kvs_basis_improve(const kvs_basis_fit *fit, int iterations, bool afresh) {
    const size_t stride = kvs_round_up(fit->width, KVS_STRIP);
    centre(fit, stride);
    /* Neighbouring samples are different heads, so these are as varied as any. */
    for (size_t i = 0; afresh && i < (size_t)fit->rank; i++)
        memcpy(fit->basis + i * fit->width, fit->centred + i % fit->count * stride,
               fit->width * sizeof *fit->basis);
    for (int i = 0; i < iterations; i++) {
        multiply_by_gram(fit, stride);
        orthonormalise(fit);
    }
}
