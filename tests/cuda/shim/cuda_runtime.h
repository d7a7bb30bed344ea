/* CUDA C++ on the CPU, so that the kernels' own source can be tested without a GPU.
 *
 * Blocks run one after another, and each thread is a coroutine. A warp runs as far ahead of the
 * others as its barriers let it, and each block takes its warps and lanes in another order than the
 * last, so a missing barrier gives a wrong result. Lanes that part ways at a shuffle, or warps at a
 * barrier, end the program. */
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#include "cuda_runtime_api.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names
#define __host__
#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }

struct dim3 {
    unsigned x, y, z;
    explicit dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(2) uchar2 {
    unsigned char x, y;
};
struct alignas(8) float2 {
    float x, y;
};
struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

extern dim3 threadIdx, blockIdx, gridDim;

constexpr int SHIM_WARP = 32;

/* What each lane brings to a shuffle or a matrix product. */
struct shim_offer {
    float numbers[12];
};

/* Waits for the warp's other lanes, which must come with the same `line`, and returns all offers.
 */
const shim_offer *shim_meet(const shim_offer &own, int line);
void __syncthreads(int line = __builtin_LINE());

template <typename T> T shim_shuffle(unsigned lanes, T value, unsigned from, int line) {
    if (lanes != 0xFFFFFFFF) abort();
    shim_offer own = {};
    memcpy(&own, &value, sizeof value);
    memcpy(&value, &shim_meet(own, line)[from % SHIM_WARP], sizeof value);
    return value;
}

template <typename T>
T __shfl_sync(unsigned lanes, T value, int from, int line = __builtin_LINE()) {
    return shim_shuffle(lanes, value, from, line);
}

template <typename T>
T __shfl_xor_sync(unsigned lanes, T value, int bits, int line = __builtin_LINE()) {
    return shim_shuffle(lanes, value, threadIdx.x ^ bits, line);
}

template <typename T>
T __shfl_up_sync(unsigned lanes, T value, unsigned distance, int line = __builtin_LINE()) {
    const unsigned lane = threadIdx.x % SHIM_WARP;
    return shim_shuffle(lanes, value, lane >= distance ? lane - distance : lane, line);
}

inline unsigned __ballot_sync(unsigned lanes, bool vote, int line = __builtin_LINE()) {
    if (lanes != 0xFFFFFFFF) abort();
    const shim_offer *offers = shim_meet({{(float)vote}}, line);
    unsigned votes = 0;
    for (int i = 0; i < SHIM_WARP; i++) votes |= (unsigned)offers[i].numbers[0] << i;
    return votes;
}

inline int __popcll(uint64_t bits) { return __builtin_popcountll(bits); }

template <typename T> T atomicAdd(T *at, T amount) { return (*at += amount) - amount; }

inline unsigned __float_as_uint(float number) {
    unsigned bits;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}

inline float __uint_as_float(unsigned bits) {
    float number;
    memcpy(&number, &bits, sizeof number);
    return number;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const uint64_t bytes = (uint64_t)high << 32 | low;
    unsigned result = 0;
    for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
    return result;
}
// NOLINTEND(bugprone-reserved-identifier)

struct cudaLaunchConfig_t {
    dim3 gridDim{0}, blockDim{0};
    cudaStream_t stream = nullptr;
};

void shim_run_grid(const cudaLaunchConfig_t &config, const std::function<void()> &kernel);
cudaError_t shim_launch(const cudaLaunchConfig_t &config, const std::function<void()> &kernel);

template <typename... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t *config, void (*kernel)(Parameters...),
                               Parameters... arguments) {
    return shim_launch(*config, [=] { kernel(arguments...); });
}
