/* The vector operations that both Arm tiers share. avx512.c says what each one means. */
#ifndef KVS_NEON_H
#define KVS_NEON_H

#include <arm_neon.h>

typedef float32x4_t vec;
typedef int32x4_t integers;

#include "kernels/quad.h"

enum { QK_ROWS = 4, PV_VECTORS = 4, GEMM_ROWS = 8 };

KVS_INLINE vec fused(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
KVS_INLINE vec square_root(vec x) { return vsqrtq_f32(x); }

KVS_INLINE unsigned differs(vec a, vec b) {
    return vaddvq_u32((uint32x4_t){1, 2, 4, 8} & ~vceqq_f32(a, b));
}

KVS_INLINE void store_halves(uint16_t *at, vec x) { vst1_u16(at, (uint16x4_t)vcvt_f16_f32(x)); }
KVS_INLINE vec halves_to_quads(uint64_t half) {
    return vcvt_f32_f16((float16x4_t)vdup_n_u16((uint16_t)half));
}

KVS_INLINE integers load_codes(kvs_type type, const uint8_t *chunk, size_t part) {
    if (type == KVS_Q8_0) return (integers)vmovl_s8((int8x8_t)vld1_u8(chunk + 2 + part * 8));
    const uint8x8_t bytes = vld1_u8(chunk + 2 + part % 2 * 8);
    return (integers)vsubl_u8(part < 2 ? bytes & 15 : bytes >> 4, vdup_n_u8(8));
}

KVS_INLINE vec load_stored(kvs_type type, const uint8_t *chunk, size_t part) {
    if (type == KVS_F32) return (vec)vld1q_u8(chunk + part * sizeof(vec));
    if (type == KVS_F16) return vcvt_f32_f16((float16x4_t)vld1_u8(chunk + part * VECTOR * 2));
    if (type == KVS_F8_E4M3) {
        uint32_t bytes;
        memcpy(&bytes, chunk + part * VECTOR, sizeof bytes);
        const uint16x4_t wide = (uint16x4_t)vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(bytes)));
        return vcvt_f32_f16((float16x4_t)KVS_F8_TO_HALVES(wide)) * splat(KVS_F8_FACTOR);
    }
    if (type == KVS_BF16)
        return (vec)vshll_n_u16((uint16x4_t)vld1_u8(chunk + part * VECTOR * 2), 16);
    const int16x8_t codes = (int16x8_t)load_codes(type, chunk, part / 2);
    return vcvtq_f32_s32(part % 2 ? vmovl_high_s16(codes) : vmovl_s16(vget_low_s16(codes))) *
           halves_to_quads(kvs_load_u16(chunk));
}

KVS_INLINE vec evens(vec a, vec b) { return vuzp1q_f32(a, b); }
KVS_INLINE vec odds(vec a, vec b) { return vuzp2q_f32(a, b); }
KVS_INLINE vec add_neighbours(vec a, vec b) { return vpaddq_f32(a, b); }

/* ---- Integers. In a register, a pair is short i of the low half and short i of the high. ---- */

KVS_INLINE integers splat_pair(int32_t pair) {
    return (integers)vcombine_s16(vdup_n_s16((int16_t)pair), vdup_n_s16((int16_t)(pair >> 16)));
}

KVS_INLINE integers multiply_pairs(integers a, integers b) {
    return vmlal_high_s16(vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b)),
                          (int16x8_t)a, (int16x8_t)b);
}

KVS_INLINE integers add_pairs(integers sum, integers a, integers b) {
    return vmlal_high_s16(vmlal_s16(sum, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b)),
                          (int16x8_t)a, (int16x8_t)b);
}

KVS_INLINE void interleave(integers a, integers b, integers pairs[2]) {
    pairs[0] = (integers)vzip1q_s64((int64x2_t)a, (int64x2_t)b);
    pairs[1] = (integers)vzip2q_s64((int64x2_t)a, (int64x2_t)b);
}

KVS_INLINE integers nearest(vec x) { return vcvtnq_s32_f32(x); }
KVS_INLINE integers pair_up(vec a, vec b) { return vsliq_n_s32(nearest(a), nearest(b), 16); }

KVS_INLINE integers pack_quads(const integers x[4]) {
    return (integers)vqmovn_high_s16(vqmovn_s16(vqmovn_high_s32(vqmovn_s32(x[0]), x[1])),
                                     vqmovn_high_s32(vqmovn_s32(x[2]), x[3]));
}

#include "kernels/unmasked.h"

#endif
