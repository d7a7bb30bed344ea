#include "select/basis.h"

#include <math.h>
#include <string.h>

void kvs_basis_take(kvs_arena *arena, const kvs_kernels *kernels, kvs_basis_fit *fit) {
    const size_t count = kvs_round_up(fit->count, KVS_STRIP);
    const size_t dim = kvs_round_up(fit->dim, KVS_STRIP);
    kvs_panels_take(arena, kernels, fit->rank, fit->dim, &fit->panels);
    KVS_TAKE(arena, fit->centred, count * dim);
    KVS_TAKE(arena, fit->dots, count * KVS_PANEL_LANES);
    KVS_TAKE(arena, fit->columns, dim * KVS_PANEL_LANES);
}

static void add_multiple(float *to, const float *from, float factor, int dim) {
#pragma omp simd
    for (int i = 0; i < dim; i++) to[i] += factor * from[i];
}

static void centre(const kvs_basis_fit *fit, size_t stride) {
    float *mean = fit->columns;
    memset(mean, 0, fit->dim * sizeof *mean);
    memset(fit->centred, 0, kvs_round_up(fit->count, KVS_STRIP) * stride * sizeof *fit->centred);
    for (int i = 0; i < fit->count; i++)
        add_multiple(mean, fit->samples + i * fit->stride, 1 / (float)fit->count, fit->dim);
    for (int i = 0; i < fit->count; i++) {
        memcpy(fit->centred + i * stride, fit->samples + i * fit->stride, fit->dim * sizeof *mean);
        add_multiple(fit->centred + i * stride, mean, -1, fit->dim);
    }
}

/* Gram-Schmidt for one vector. False if it adds no direction to those before it. */
static bool make_orthonormal(const kvs_basis_fit *fit, int number) {
    float *vector = fit->basis + (size_t)number * fit->dim;
    const float before = kvs_dot(vector, vector, fit->dim);
    float after = before;
    /* A pass that cancels most of the vector leaves errors that only another removes. */
    for (int pass = 0; pass == 0 || (pass == 1 && after < before / 2); pass++) {
        for (const float *earlier = fit->basis; earlier < vector; earlier += fit->dim)
            add_multiple(vector, earlier, -kvs_dot(vector, earlier, fit->dim), fit->dim);
        after = kvs_dot(vector, vector, fit->dim);
    }
    if (!(after > 1e-8F * before && after > 1e-30F)) return false;
    const float factor = 1 / sqrtf(after);
    for (int i = 0; i < fit->dim; i++) vector[i] *= factor;
    return true;
}

/* Where the samples span too little, coordinate axes fill in. */
static void orthonormalise(const kvs_basis_fit *fit) {
    for (int number = 0, axis = 0; number < fit->rank; number++) {
        float *vector = fit->basis + (size_t)number * fit->dim;
        while (!make_orthonormal(fit, number) && axis < fit->dim) {
            memset(vector, 0, fit->dim * sizeof *vector);
            vector[axis++] = 1;
        }
    }
}

static void multiply_by_gram(const kvs_basis_fit *fit, size_t stride) {
    const kvs_kernels *kernels = fit->panels.kernels;
    kvs_panels_fill(&fit->panels, fit->basis, fit->dim, 1);
    KVS_FOR_PANELS (panel, &fit->panels) {
        kvs_panel_multiply(kernels, &panel, fit->dim, fit->centred, stride, fit->count, fit->dots);
        for (size_t i = 0; i < stride; i += KVS_STRIP)
            kernels->gemm(fit->centred + i, 1, stride, fit->dots, fit->count, panel.lanes, NULL,
                          fit->columns + i * panel.lanes, NULL);
        for (int lane = 0; lane < panel.count; lane++) {
            float *vector = fit->basis + (size_t)(panel.first + lane) * fit->dim;
            for (int i = 0; i < fit->dim; i++) vector[i] = fit->columns[i * panel.lanes + lane];
        }
    }
}

void kvs_basis_improve(const kvs_basis_fit *fit, int iterations, bool afresh) {
    const size_t stride = kvs_round_up(fit->dim, KVS_STRIP);
    centre(fit, stride);
    /* Neighbouring samples are different heads, so these are as varied as any. */
    for (size_t i = 0; afresh && i < (size_t)fit->rank; i++)
        memcpy(fit->basis + i * fit->dim, fit->centred + i % fit->count * stride,
               fit->dim * sizeof *fit->basis);
    for (int i = 0; i < iterations; i++) {
        multiply_by_gram(fit, stride);
        orthonormalise(fit);
    }
}
