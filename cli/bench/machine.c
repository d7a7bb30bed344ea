#include "machine.h"

#include <math.h>
#include <stdint.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "cli.h"

enum { LINE = 64, PREFETCH_BYTES = 2048, FMA_CHAINS = 12, FMA_ROUNDS = 1 << 22 };

static volatile double observed; /* keeps the loops alive */

/* One word of each cache line moves the whole line, so this loop is never short of arithmetic. */
static inline uint64_t read_streams(const uint8_t *memory, size_t bytes, size_t streams,
                                    bool prefetch) {
    const size_t length = bytes / streams / LINE * LINE;
    uint64_t sum = 0;
    for (size_t at = 0; at < length; at += LINE) {
        for (size_t stream = 0; stream < streams; stream++) {
            const uint8_t *line = memory + stream * length + at;
            if (prefetch) __builtin_prefetch(line + PREFETCH_BYTES, 0, 2);
            sum += *(const uint64_t *)line;
        }
    }
    return sum;
}

double stream_rate(const void *memory, size_t bytes, int threads, int pattern) {
    const size_t share = bytes / threads / LINE * LINE;
    uint64_t sum = 0;
    const double start = seconds_now();
#pragma omp parallel for num_threads(threads) reduction(+ : sum)
    for (int i = 0; i < threads; i++)
        sum += read_streams((const uint8_t *)memory + i * share, share, 1U << pattern / 2,
                            pattern % 2);
    observed = (double)sum;
    return (double)bytes / (seconds_now() - start);
}

/* Twelve independent chains cover the latency of two FMA units, and fit AVX2's registers. */
#define FMA_BURST(name, bytes, ...)                                                                \
    __VA_ARGS__ static int name(float seed) {                                                      \
        typedef float vector __attribute__((vector_size(bytes)));                                  \
        const vector step = (vector){0} + seed;                                                    \
        vector chains[FMA_CHAINS];                                                                 \
        for (int i = 0; i < FMA_CHAINS; i++) chains[i] = step + (float)i;                          \
        for (int round = 0; round < FMA_ROUNDS; round++) {                                         \
            _Pragma("GCC unroll 12") for (int i = 0; i < FMA_CHAINS; i++) chains[i] =              \
                chains[i] * step + step;                                                           \
        }                                                                                          \
        vector sum = step;                                                                         \
        for (int i = 0; i < FMA_CHAINS; i++) sum += chains[i];                                     \
        for (size_t i = 0; i < (bytes) / sizeof(float); i++) observed = sum[i];                    \
        return (bytes) / sizeof(float);                                                            \
    }

FMA_BURST(burst_128, 16, __attribute__((noinline)))
#ifdef __x86_64__
FMA_BURST(burst_256, 32, __attribute__((target("avx2,fma"))))
FMA_BURST(burst_512, 64, __attribute__((target("avx512f"))))
#endif

/* Returns the floats in a vector. */
static int widest_burst(void) {
    static const volatile float seed = 0.5F;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) return burst_512(seed);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return burst_256(seed);
#endif
    return burst_128(seed);
}

/* A burst returns the numbers in its vectors, or 0 if this CPU has none for it. */
static double burst_rate(int (*burst)(void), int threads) {
    int numbers = 0;
    const double start = seconds_now();
#pragma omp parallel for num_threads(threads) reduction(+ : numbers)
    for (int i = 0; i < threads; i++) numbers += burst();
    return numbers ? 2.0 * numbers * FMA_CHAINS * FMA_ROUNDS / (seconds_now() - start) : NAN;
}

double fma_rate(int threads) { return burst_rate(widest_burst, threads); }

/* ---- Bytes ---- */

#ifdef __x86_64__
/* In assembly, or a compiler would hoist the products. Each returns its bytes in a vector. */
__attribute__((target("avx512f"))) static int byte_burst_512(void) {
    __m512i sums[FMA_CHAINS] = {0}, codes = {0};
    for (int round = 0; round < FMA_ROUNDS; round++) {
        _Pragma("GCC unroll 12") for (int i = 0; i < FMA_CHAINS; i++) __asm__ volatile(
            "vpdpbusd %1, %1, %0" : "+v"(sums[i]) : "v"(codes));
    }
    return sizeof codes;
}

__attribute__((target("avx2"))) static int byte_burst_256(void) {
    __m256i sums[FMA_CHAINS] = {0}, codes = {0}, products;
    for (int round = 0; round < FMA_ROUNDS; round++) {
        _Pragma("GCC unroll 12") for (int i = 0; i < FMA_CHAINS; i++) __asm__ volatile(
            "vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0" : "+x"(sums[i]),
            "=&x"(products) : "x"(codes));
    }
    return sizeof codes;
}
#endif

static int widest_byte_burst(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512vnni")) return byte_burst_512();
    if (__builtin_cpu_supports("avx2")) return byte_burst_256();
#endif
    return 0;
}

double byte_rate(int threads) { return burst_rate(widest_byte_burst, threads); }
