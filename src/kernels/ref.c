/* The tier for CPUs with no other: the vector operations in the compiler's own vectors. */
#include <stdint.h>

typedef float vec __attribute__((vector_size(16)));
typedef int32_t integers __attribute__((vector_size(sizeof(vec))));
typedef int16_t eight_shorts __attribute__((vector_size(sizeof(vec))));

#include "kernels/quad.h"

enum { QK_ROWS = 2, PV_VECTORS = 4, GEMM_ROWS = 4, WIDE_BYTE_SUMS = true };

KVS_INLINE vec fused(vec a, vec b, vec c) { return a * b + c; }
static vec square_root(vec x) { return (vec){sqrtf(x[0]), sqrtf(x[1]), sqrtf(x[2]), sqrtf(x[3])}; }
static vec halves_to_quads(uint64_t half) { return splat(kvs_from_half((uint16_t)half)); }

KVS_INLINE unsigned differs(vec a, vec b) {
    const integers bits = (a != b) & (integers){1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
}

static void store_halves(uint16_t *at, vec x) {
    for (int i = 0; i < VECTOR; i++) at[i] = kvs_to_half(x[i]);
}

/* The first half of a q4_0 chunk is its low nibbles. */
KVS_INLINE int16_t code_at(kvs_type type, const uint8_t *chunk, size_t i) {
    return (int16_t)(type == KVS_Q8_0 ? (int8_t)chunk[2 + i]
                                      : (chunk[2 + i % 16] >> i / 16 * 4 & 15) - 8);
}

__attribute__((noinline)) static vec load_stored(kvs_type type, const uint8_t *chunk, size_t part) {
    vec x = {0};
    for (size_t i = 0, at = part * VECTOR; i < VECTOR; i++, at++)
        x[i] = kvs_is_quantised(type)
                   ? kvs_number_at(chunk, KVS_F16, 0) * (float)code_at(type, chunk, at)
                   : kvs_number_at(chunk, type, at);
    return x;
}

KVS_INLINE vec evens(vec a, vec b) { return (vec){a[0], a[2], b[0], b[2]}; }
KVS_INLINE vec odds(vec a, vec b) { return (vec){a[1], a[3], b[1], b[3]}; }
KVS_INLINE vec add_neighbours(vec a, vec b) { return evens(a, b) + odds(a, b); }

/* The signed lower half of each int. */
KVS_INLINE integers lower(integers x) { return (integers)((quad_bits)x << 16) >> 16; }
KVS_INLINE integers splat_pair(int32_t pair) { return (integers){0} + pair; }

KVS_INLINE integers multiply_pairs(integers a, integers b) {
    return lower(a) * lower(b) + (a >> 16) * (b >> 16);
}

KVS_INLINE integers add_pairs(integers sum, integers a, integers b) {
    return sum + multiply_pairs(a, b);
}

/* Codes have at most 7 bits, so two products fit a short. */
KVS_INLINE integers add_byte_products(integers sum, integers codes, integers factors) {
    const eight_shorts low = (eight_shorts)((quad_bits)factors << 8) >> 8,
                       high = (eight_shorts)factors >> 8;
    const integers both =
        (integers)(((eight_shorts)codes & 255) * low + ((eight_shorts)codes >> 8) * high);
    return sum + lower(both) + (both >> 16);
}

KVS_INLINE integers finish_byte_products(integers sum) { return sum; }

KVS_INLINE integers nearest(vec x) { return lower((integers)(x + splat(0x1.8p23F))); }

KVS_INLINE integers pair_up(vec first, vec second) {
    return (nearest(first) & UINT16_MAX) | (integers)((quad_bits)nearest(second) << 16);
}

static integers pack_quads(const integers x[4]) {
    uint8_t bytes[sizeof(vec)];
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = (uint8_t)x[i / VECTOR][i % VECTOR];
    return (integers)load(bytes);
}

static integers load_codes(kvs_type type, const uint8_t *chunk, size_t part) {
    eight_shorts codes = {0};
    for (int i = 0; i < 2 * VECTOR; i++) codes[i] = code_at(type, chunk, part * 2 * VECTOR + i);
    return (integers)codes;
}

KVS_INLINE void interleave(integers first, integers second, integers both[2]) {
    const eight_shorts a = (eight_shorts)first, b = (eight_shorts)second;
    both[0] = (integers)(eight_shorts){a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3]};
    both[1] = (integers)(eight_shorts){a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
}

#include "kernels/unmasked.h"

#define FOR_UNROLLED for /* which compiles much sooner */
#include "kernels/vector_kernels.h"

const kvs_kernels kvs_kernels_ref = VECTOR_KERNELS("ref", kvs_any_cpu, NULL, NULL);
