/* NEON with Armv8.2's dot product, which scans skim's codes in a quarter of the instructions. */
#include "common/system.h"
#include "kernels/neon.h"

enum { WIDE_BYTE_SUMS = true };

/* Codes are taken as signed, so one of 8 bits has a BYTE_ZERO of 0. */
KVS_INLINE integers add_byte_products(integers sum, integers codes, integers factors) {
    return vdotq_s32(sum, (int8x16_t)codes, (int8x16_t)factors);
}

KVS_INLINE integers finish_byte_products(integers sum) { return sum; }

enum { WEIGHT_VECTORS = 2, TILE_USES = 4, BYTE_ZERO = 0 };

KVS_INLINE integers times_signs(integers bytes, integers signs) {
    return (integers)vbslq_s8(vcltzq_s8((int8x16_t)signs), -(int8x16_t)bytes, (int8x16_t)bytes);
}

KVS_INLINE integers in_register(integers x) { return x; }

KVS_INLINE vec low_halves(integers x) { return vcvt_f32_f16((float16x4_t)vmovn_s32(x)); }

KVS_INLINE integers look_up(const int8_t *table, integers bytes) {
    return (integers)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)bytes);
}

#include "kernels/vector_kernels.h"

#include "kernels/weight_kernels.h"

const kvs_kernels kvs_kernels_dotprod =
    VECTOR_KERNELS("dotprod", kvs_cpu_has_dotprod, NULL, weight_kernels);
