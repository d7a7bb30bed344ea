/* What a warp or a thread block computes together, in a fixed order, so that results repeat. */
#pragma once

#include <math.h>

#include "cuda/instructions.cuh"
#include "cuda/step.h"

namespace kvs {

constexpr int WARP = 32, QUAD = 4, TILE_ROWS = 16, LOAD_BYTES = 16, LOAD_COLUMNS = 8;
constexpr int FLASH_THREADS = KVS_FLASH_WARPS * WARP;
constexpr int WIDE_WARPS = 8, WIDE_THREADS = WIDE_WARPS * WARP;
constexpr unsigned ALL_LANES = 0xFFFFFFFF;

__device__ inline int thread() { return (int)threadIdx.x; }
__device__ inline int lane() { return thread() % WARP; }
__device__ inline int warp() { return thread() / WARP; }
/* The matrix instruction gives a row or a column to each quad of lanes. */
__device__ inline int quad() { return lane() / QUAD; }
__device__ inline int quad_lane() { return thread() % QUAD; }
/* A grid's z is the panel of a GQA group. */
__device__ inline int first_member() { return (int)blockIdx.z * KVS_PANEL_HEADS; }

__host__ __device__ inline int divide_up(int a, int b) { return (a + b - 1) / b; }
__device__ inline int clamped(int value, int low, int high) { return min(max(value, low), high); }

__device__ inline unsigned word_of(uint4 words, int i) {
    return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

struct Add {
    template <typename T> __device__ T operator()(T a, T b) const { return a + b; }
};

struct Larger {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/* Over the lanes whose numbers differ only in the bits from FIRST up to END. */
template <int FIRST = 1, int END = WARP, typename T, typename Join>
__device__ inline T across_lanes(T value, Join join) {
#pragma unroll
    for (int distance = FIRST; distance < END; distance *= 2)
        value = join(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

template <typename T> struct Prefix {
    T through, total; /* of the threads up to this one, and of all */
};

template <int THREADS = WIDE_THREADS, typename T> __device__ inline Prefix<T> prefix_sum(T value) {
    __shared__ T of_warps[THREADS / WARP];
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const T earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane() >= distance) value += earlier;
    }
    __syncthreads(); /* the last call's readers are done */
    if (lane() == WARP - 1) of_warps[warp()] = value;
    __syncthreads();
    Prefix<T> sums = {value, 0};
#pragma unroll
    for (int i = 0; i < THREADS / WARP; i++) {
        if (i == warp()) sums.through += sums.total;
        sums.total += of_warps[i];
    }
    return sums;
}

/* ---- Softmax masses. Logits are in base 2 on the device. ---- */

constexpr float LOG2_E = 1.44269504F, LN_2 = 0.693147181F;

/* 2^(logit - top), where top is at least logit and either may be -INFINITY. */
__device__ inline float relative(float logit, float top) {
    return logit == top ? 1 : exp2f(logit - top);
}

__device__ inline kvs_mass no_mass() { return {-INFINITY, 0}; }

__device__ inline kvs_mass joined(kvs_mass a, kvs_mass b) {
    const float top = fmaxf(a.top, b.top);
    return {top, a.sum * relative(a.top, top) + b.sum * relative(b.top, top)};
}

template <int FIRST = 1, int END = WARP> __device__ inline kvs_mass mass_of_lanes(kvs_mass own) {
    const float top = across_lanes<FIRST, END>(own.top, Larger());
    return {top, across_lanes<FIRST, END>(own.sum * relative(own.top, top), Add())};
}

/* A warp joins `count` masses that lie `stride` apart. */
__device__ inline kvs_mass mass_of_array(const kvs_mass *masses, int count, int stride = 1) {
    kvs_mass own = no_mass();
    for (int i = lane(); i < count; i += WARP) own = joined(own, masses[i * stride]);
    return mass_of_lanes(own);
}

/* ---- QK of a panel's queries with a tile's rows, a chunk of columns at a time ---- */

/* Which of a tile's rows Dots gives this lane, for i below 4. */
__device__ inline int own_row(int i) { return i / 2 * 8 + 2 * quad_lane() + i % 2; }

/* Each lane gives 8 neighbouring columns of its quad's query and of its quad's rows, just as it
 * loaded them: a dot product does not care about the order of its terms. */
template <kvs_type TYPE> struct Dots {
    /* The lower rows of the query operand hold the query's later columns, and so no zeros. */
    float earlier[2][4] = {}, later[2][4] = {};

    __device__ static uint4 operand(uint4 query) { return {query.x, query.z, query.y, query.w}; }

    /* Rows quad() and quad() + 8. */
    __device__ void add(uint4 query_operand, uint4 upper, uint4 lower) {
        add_product<TYPE>(earlier[0], query_operand, {upper.x, upper.y});
        add_product<TYPE>(later[0], query_operand, {upper.z, upper.w});
        add_product<TYPE>(earlier[1], query_operand, {lower.x, lower.y});
        add_product<TYPE>(later[1], query_operand, {lower.z, lower.w});
    }

    /* Of head quad() with own_row(i). */
    __device__ float get(int i) const { return earlier[i / 2][i % 2] + later[i / 2][2 + i % 2]; }
};

} // namespace kvs
