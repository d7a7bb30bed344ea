/* The AVX2 tier: the vector operations that vector_kernels.h is written in. avx512.c says what
 * each one means. */
#include <immintrin.h>

#include "kernels/kernels.h"

typedef __m256 vec;
enum { VECTOR = 8, QK_ROWS = 2, PV_VECTORS = 2, GEMM_ROWS = 4 };

KVS_INLINE vec splat(float x) { return _mm256_set1_ps(x); }
KVS_INLINE vec load(const float *at) { return _mm256_loadu_ps(at); }
KVS_INLINE void store(float *at, vec x) { _mm256_storeu_ps(at, x); }
KVS_INLINE vec fused(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
KVS_INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
KVS_INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); }

KVS_INLINE vec square_root(vec x) { return _mm256_sqrt_ps(x); }

KVS_INLINE vec keep_where(vec x, unsigned bits) {
    const __m256i to_sign = _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24);
    const __m256i signs = _mm256_sllv_epi32(_mm256_set1_epi32((int)bits), to_sign);
    return _mm256_blendv_ps(splat(0), x, _mm256_castsi256_ps(signs));
}

KVS_INLINE unsigned differs(vec a, vec b) {
    return (unsigned)_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NEQ_UQ));
}

KVS_INLINE void store_halves(uint16_t *at, vec x) {
    _mm_storeu_si128((__m128i *)at, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

KVS_INLINE vec load_stored(kvs_type type, const uint8_t *chunk, size_t part) {
    if (type == KVS_F32) return _mm256_loadu_ps((const float *)(chunk + part * sizeof(vec)));
    if (type == KVS_F8_E4M3) {
        const __v8hu wide = (__v8hu)_mm_cvtepi8_epi16(_mm_loadu_si64(chunk + part * VECTOR));
        return _mm256_cvtph_ps((__m128i)KVS_F8_TO_HALVES(wide)) * splat(KVS_F8_FACTOR);
    }
    if (!kvs_is_quantised(type)) {
        const __m128i halves = _mm_loadu_si128((const __m128i_u *)(chunk + part * VECTOR * 2));
        if (type == KVS_F16) return _mm256_cvtph_ps(halves);
        return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
    }
    const vec scale = _mm256_cvtph_ps(_mm_set1_epi16((short)kvs_load_u16(chunk)));
    if (type == KVS_Q8_0) {
        const __m128i codes = _mm_loadu_si64(chunk + 2 + part * VECTOR);
        return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(codes)) * scale;
    }
    const __m256i pairs = _mm256_cvtepu8_epi32(_mm_loadu_si64(chunk + 2 + part % 2 * VECTOR));
    const __m256i codes =
        part < 2 ? _mm256_and_si256(pairs, _mm256_set1_epi32(15)) : _mm256_srli_epi32(pairs, 4);
    return fused(_mm256_cvtepi32_ps(codes), scale, scale * splat(-8));
}

KVS_INLINE vec splat_quad(const float *at) { return _mm256_loadu2_m128(at, at); }
KVS_INLINE void store_quad(float *at, vec x) { _mm_storeu_ps(at, _mm256_castps256_ps128(x)); }

KVS_INLINE vec swap_quads(vec x, int distance) {
    (void)distance;
    return _mm256_permute2f128_ps(x, x, 1);
}

KVS_INLINE vec evens(vec a, vec b) { return _mm256_shuffle_ps(a, b, 0x88); }
KVS_INLINE vec odds(vec a, vec b) { return _mm256_shuffle_ps(a, b, 0xDD); }
KVS_INLINE vec add_neighbours(vec a, vec b) { return evens(a, b) + odds(a, b); }

KVS_INLINE vec fold_quads(const vec x[VECTOR / KVS_QUAD]) {
    return _mm256_blend_ps(x[0], x[1], 0xF0) + _mm256_permute2f128_ps(x[0], x[1], 0x21);
}

typedef __m256i integers;

KVS_INLINE integers splat_pair(int32_t pair) { return _mm256_set1_epi32(pair); }
KVS_INLINE integers multiply_pairs(integers a, integers b) { return _mm256_madd_epi16(a, b); }
KVS_INLINE integers add_pairs(integers sum, integers a, integers b) {
    /* With the intrinsic, GCC copies every sum at each turn of a loop. */
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(multiply_pairs(a, b)));
    return sum;
}

enum { WIDE_BYTE_SUMS = false };

KVS_INLINE integers add_byte_products(integers sum, integers codes, integers factors) {
    sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(codes, factors));
    __asm__("" : "+x"(sum)); /* or GCC regroups a run of these, and spills the products */
    return sum;
}

KVS_INLINE integers finish_byte_products(integers sum) {
    return multiply_pairs(sum, _mm256_set1_epi16(1));
}

KVS_INLINE integers nearest(vec x) { return _mm256_cvtps_epi32(x); }

KVS_INLINE integers pack_quads(const integers x[4]) {
    return _mm256_packs_epi16(_mm256_packs_epi32(x[0], x[1]), _mm256_packs_epi32(x[2], x[3]));
}

KVS_INLINE integers quads_in_order(integers x) {
    return _mm256_permutevar8x32_epi32(x, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

KVS_INLINE void transpose_bytes(integers x[2]) {
    const __m256i order =
        _mm256_broadcastsi128_si256(_mm_set_epi32(0x0F0B0703, 0x0E0A0602, 0x0D090501, 0x0C080400));
    const __m256i high = _mm256_permute2x128_si256(x[0], x[1], 0x31);
    x[0] = _mm256_shuffle_epi8(_mm256_permute2x128_si256(x[0], x[1], 0x20), order);
    x[1] = _mm256_shuffle_epi8(high, order);
}

KVS_INLINE integers splat_shorts(const int16_t *at) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i_u *)at));
}

KVS_INLINE integers load_quads(const uint8_t *const row[2], size_t byte) {
    return _mm256_loadu2_m128i((const __m128i_u *)(row[1] + byte),
                               (const __m128i_u *)(row[0] + byte));
}

KVS_INLINE vec halves_to_quads(uint64_t halves) {
    const __m128i spread = _mm_setr_epi8(0, 1, 0, 1, 0, 1, 0, 1, 2, 3, 2, 3, 2, 3, 2, 3);
    return _mm256_cvtph_ps(_mm_shuffle_epi8(_mm_cvtsi32_si128((int)halves), spread));
}

KVS_INLINE integers pair_up(vec first, vec second) {
    return _mm256_blend_epi16(nearest(first), _mm256_slli_epi32(nearest(second), 16), 0xAA);
}

KVS_INLINE integers load_codes(kvs_type type, const uint8_t *chunk, size_t part) {
    if (type == KVS_Q8_0)
        return _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i_u *)(chunk + 2 + part * 16)));
    const __m256i bytes = _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i_u *)(chunk + 2)));
    return _mm256_sub_epi16(part ? _mm256_srli_epi16(bytes, 4)
                                 : _mm256_and_si256(bytes, _mm256_set1_epi16(15)),
                            _mm256_set1_epi16(8));
}

KVS_INLINE void interleave(integers a, integers b, integers pairs[2]) {
    pairs[0] = _mm256_unpacklo_epi16(a, b);
    pairs[1] = _mm256_unpackhi_epi16(a, b);
}

KVS_INLINE integers in_column_order(const integers sums[2], int half) {
    return half ? _mm256_permute2x128_si256(sums[0], sums[1], 0x31)
                : _mm256_permute2x128_si256(sums[0], sums[1], 0x20);
}

enum { WEIGHT_VECTORS = 3, TILE_USES = 2, BYTE_ZERO = 0 };

KVS_INLINE integers times_signs(integers bytes, integers signs) {
    return _mm256_sign_epi8(bytes, signs);
}

KVS_INLINE integers in_register(integers x) {
    __asm__("" : "+x"(x));
    return x;
}

KVS_INLINE vec low_halves(integers x) {
    x &= _mm256_set1_epi32(UINT16_MAX);
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1)));
}

KVS_INLINE integers look_up(const int8_t *table, integers bytes) {
    return _mm256_shuffle_epi8(splat_shorts((const int16_t *)table), bytes);
}

#include "kernels/unmasked.h"

#include "kernels/vector_kernels.h"

#include "kernels/pair_kernels.h"
#include "kernels/weight_kernels.h"

const kvs_kernels kvs_kernels_avx2 =
    VECTOR_KERNELS("avx2", kvs_cpu_has_avx2, &pair_kernels, weight_kernels);
