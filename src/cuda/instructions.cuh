/* The instructions that CUDA C++ has no plain function for. A pair is two 16-bit numbers in a word,
 * the first in its low half. */
#pragma once

#include <cuda_runtime.h>

#include "kvskim.h"

namespace kvs {

template <kvs_type TYPE> __device__ inline unsigned to_pair(float first, float second) {
    unsigned pair;
    if constexpr (TYPE == KVS_F16) {
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    } else {
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    }
    return pair;
}

template <kvs_type TYPE> __device__ inline float2 from_pair(unsigned pair) {
    float2 numbers;
    if constexpr (TYPE == KVS_F16) {
        asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
            : "=f"(numbers.x), "=f"(numbers.y)
            : "r"(pair));
    } else {
        numbers = {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
    }
    return numbers;
}

/* a * b + c, on f16 pairs. */
__device__ inline unsigned fuse_pairs(unsigned a, unsigned b, unsigned c) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
}

/* For memory that is read once, and that no running kernel writes. It is volatile so that the loads
 * of a tile stay together, ahead of their first use. */
__device__ inline uint4 load_streamed(const uint8_t *at) {
    uint4 words;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(at));
    return words;
}

/* A warp adds a[16][16] times b[16][8] to sums[16][8]. With g = lane / 4 and t = 2 * (lane % 4), a
 * lane holds the pairs that start at
 *     a[g][t], a[g + 8][t], a[g][t + 8], a[g + 8][t + 8]     along a row,
 *     b[t][g], b[t + 8][g]                                   down a column,
 * and sums[g][t], sums[g][t + 1], sums[g + 8][t], sums[g + 8][t + 1]. */
template <kvs_type TYPE> __device__ inline void add_product(float (&sums)[4], uint4 a, uint2 b) {
#define KVS_PRODUCT(type)                                                                          \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                    \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                      \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
    if constexpr (TYPE == KVS_F16) {
        KVS_PRODUCT("f16");
    } else {
        KVS_PRODUCT("bf16");
    }
#undef KVS_PRODUCT
}

} // namespace kvs
