/* In place of src/cuda/instructions.cuh: the same five instructions, from the PTX manual. */
#pragma once

#include <cuda_runtime.h>

#include "kernels/half.h"
#include "kvskim.h"

namespace kvs {

template <kvs_type TYPE> unsigned to_16_bits(float number) {
    if (TYPE == KVS_F16) return kvs_to_half(number);
    const unsigned bits = __float_as_uint(number);
    return std::isnan(number) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <kvs_type TYPE> unsigned to_pair(float first, float second) {
    return to_16_bits<TYPE>(first) | to_16_bits<TYPE>(second) << 16;
}

template <kvs_type TYPE> float2 from_pair(unsigned pair) {
    if (TYPE == KVS_F16) return {kvs_from_half(pair & 0xFFFF), kvs_from_half(pair >> 16)};
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

inline unsigned fuse_pairs(unsigned a, unsigned b, unsigned c) {
    const float2 p = from_pair<KVS_F16>(a), q = from_pair<KVS_F16>(b), r = from_pair<KVS_F16>(c);
    return to_pair<KVS_F16>(p.x * q.x + r.x, p.y * q.y + r.y);
}

inline uint4 load_streamed(const uint8_t *at) {
    if (reinterpret_cast<uintptr_t>(at) % sizeof(uint4)) abort();
    return *reinterpret_cast<const uint4 *>(at);
}

/* mma.m16n8k16. A lane offers a0 to a7, and then b0 to b3. */
template <kvs_type TYPE>
__attribute__((noinline)) void add_product(float (&sums)[4], uint4 a, uint2 b,
                                           int line = __builtin_LINE()) {
    shim_offer own = {};
    float *next = own.numbers;
    for (const unsigned pair : {a.x, a.y, a.z, a.w, b.x, b.y}) {
        const float2 numbers = from_pair<TYPE>(pair);
        *next++ = numbers.x;
        *next++ = numbers.y;
    }
    const shim_offer *lanes = shim_meet(own, line);
    const unsigned lane = threadIdx.x % SHIM_WARP;
    for (unsigned i = 0; i < 4; i++) {
        const unsigned row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
        for (unsigned k = 0; k < 16; k++)
            sums[i] += lanes[row % 8 * 4 + k % 8 / 2].numbers[k / 8 * 4 + row / 8 * 2 + k % 2] *
                       lanes[column * 4 + k % 8 / 2].numbers[8 + k / 8 * 2 + k % 2];
    }
}

} // namespace kvs
