/* The vector operations that need no intrinsic where a vector is one quad. The including tier has
 * named `vec` and `integers`, and avx512.c says what each operation means. */
#ifndef KVS_QUAD_H
#define KVS_QUAD_H

#include "kernels/kernels.h"

enum { VECTOR = KVS_QUAD };

typedef uint32_t quad_bits __attribute__((vector_size(sizeof(vec))));
typedef float loose_quad __attribute__((vector_size(sizeof(vec)), aligned(1), may_alias));

KVS_INLINE vec splat(float x) { return (vec){x, x, x, x}; }
KVS_INLINE vec load(const void *at) { return *(const loose_quad *)at; }
KVS_INLINE void store(float *at, vec x) { *(loose_quad *)at = x; }

KVS_INLINE vec either(quad_bits first, vec a, vec b) {
    return (vec)(((quad_bits)a & first) | ((quad_bits)b & ~first));
}

/* Neither of Arm's maximums gives the second argument for a NaN, as the kernels expect. */
KVS_INLINE vec larger(vec a, vec b) { return either((quad_bits)(a > b), a, b); }
KVS_INLINE vec smaller(vec a, vec b) { return either((quad_bits)(a < b), a, b); }

KVS_INLINE vec keep_where(vec x, unsigned bits) {
    return either((quad_bits)(((quad_bits){1, 2, 4, 8} & bits) != 0), x, splat(0));
}

KVS_INLINE vec splat_quad(const float *at) { return load(at); }
KVS_INLINE void store_quad(float *at, vec x) { store(at, x); }
KVS_INLINE vec fold_quads(const vec x[1]) { return x[0]; }

KVS_INLINE vec swap_quads(vec x, int distance) {
    (void)distance;
    return x;
}

KVS_INLINE integers quads_in_order(integers x) { return x; }
KVS_INLINE integers in_column_order(const integers sums[2], int half) { return sums[half]; }
KVS_INLINE integers splat_shorts(const int16_t *at) { return (integers)load(at); }

KVS_INLINE void transpose_bytes(integers x[1]) {
    typedef int8_t bytes __attribute__((vector_size(sizeof(vec))));
    const bytes a = (bytes)*x;
    *x = (integers)(bytes){a[0], a[4], a[8],  a[12], a[1], a[5], a[9],  a[13],
                           a[2], a[6], a[10], a[14], a[3], a[7], a[11], a[15]};
}

KVS_INLINE integers load_quads(const uint8_t *const row[1], size_t byte) {
    return (integers)load(row[0] + byte);
}

#endif
