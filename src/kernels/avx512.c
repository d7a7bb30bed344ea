/* The AVX-512 tier: the vector operations that vector_kernels.h is written in. */
#include <immintrin.h>

#include "kernels/kernels.h"

typedef __m512 vec;
enum { VECTOR = 16, QK_ROWS = 4, PV_VECTORS = 4, GEMM_ROWS = 8 };

KVS_INLINE vec splat(float x) { return _mm512_set1_ps(x); }
KVS_INLINE vec load(const float *at) { return _mm512_loadu_ps(at); }
KVS_INLINE void store(float *at, vec x) { _mm512_storeu_ps(at, x); }
KVS_INLINE vec fused(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
KVS_INLINE vec larger(vec a, vec b) { return _mm512_max_ps(a, b); }
KVS_INLINE vec smaller(vec a, vec b) { return _mm512_min_ps(a, b); }
KVS_INLINE vec square_root(vec x) { return _mm512_sqrt_ps(x); }
KVS_INLINE vec keep_where(vec x, unsigned bits) { return _mm512_maskz_mov_ps((__mmask16)bits, x); }
KVS_INLINE unsigned differs(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_NEQ_UQ); }

KVS_INLINE vec zero_where_below(vec x, vec test, float limit) {
    return _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(test, splat(limit), _CMP_NLT_UQ), x);
}

/* x * 2^n, where rounded is n + ROUNDER. */
KVS_INLINE vec times_power_of_two(vec x, vec n, vec rounded) {
    (void)rounded;
    return _mm512_scalef_ps(x, n);
}

KVS_INLINE void store_halves(uint16_t *at, vec x) {
    _mm256_storeu_si256((__m256i *)at, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

KVS_INLINE vec from_halves(kvs_type type, __m256i halves) {
    if (type == KVS_F16) return _mm512_cvtph_ps(halves);
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}

KVS_INLINE vec from_f8(__m128i bytes) {
    const __v16hu wide = (__v16hu)_mm256_cvtepi8_epi16(bytes);
    return _mm512_cvtph_ps((__m256i)KVS_F8_TO_HALVES(wide)) * splat(KVS_F8_FACTOR);
}

KVS_INLINE vec chunk_scale(const uint8_t *chunk) {
    return _mm512_cvtph_ps(_mm256_set1_epi16((short)kvs_load_u16(chunk)));
}

/* Vector `part` of the 32 numbers at chunk. */
KVS_INLINE vec load_stored(kvs_type type, const uint8_t *chunk, size_t part) {
    if (type == KVS_F32) return _mm512_loadu_ps(chunk + part * sizeof(vec));
    if (type == KVS_F8_E4M3)
        return from_f8(_mm_loadu_si128((const __m128i_u *)(chunk + part * VECTOR)));
    if (type == KVS_Q8_0) {
        const __m128i codes = _mm_loadu_si128((const __m128i_u *)(chunk + 2 + part * VECTOR));
        return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(codes)) * chunk_scale(chunk);
    }
    if (type == KVS_Q4_0) {
        /* The permute reads four bits of each index, so it is both the mask and the decoder. */
        const vec levels = _mm512_setr_ps(-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7);
        const __m512i codes = _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i_u *)(chunk + 2)));
        return _mm512_permutexvar_ps(part ? _mm512_srli_epi32(codes, 4) : codes,
                                     levels * chunk_scale(chunk));
    }
    return from_halves(type, _mm256_loadu_si256((const __m256i_u *)(chunk + part * VECTOR * 2)));
}

/* Up to a vector of unquantised numbers, then zeros. Touches nothing past them. */
KVS_INLINE vec load_few(kvs_type type, const uint8_t *at, int count) {
    const __mmask16 wanted = (__mmask16)kvs_low_bits(count);
    if (type == KVS_F32) return _mm512_maskz_loadu_ps(wanted, at);
    if (type == KVS_F8_E4M3) return from_f8(_mm_maskz_loadu_epi8(wanted, at));
    return from_halves(type, _mm256_maskz_loadu_epi16(wanted, at));
}

/* A quad is four floats; a vector holds four quads. */
KVS_INLINE vec splat_quad(const float *at) { return _mm512_broadcast_f32x4(_mm_loadu_ps(at)); }
KVS_INLINE void store_quad(float *at, vec x) { _mm_storeu_ps(at, _mm512_castps512_ps128(x)); }

KVS_INLINE vec swap_quads(vec x, int distance) {
    return distance == 1 ? _mm512_shuffle_f32x4(x, x, 0xB1) : _mm512_shuffle_f32x4(x, x, 0x4E);
}

/* In each quad, the even or the odd floats of a, and then those of b. */
KVS_INLINE vec evens(vec a, vec b) { return _mm512_shuffle_ps(a, b, 0x88); }
KVS_INLINE vec odds(vec a, vec b) { return _mm512_shuffle_ps(a, b, 0xDD); }
KVS_INLINE vec add_neighbours(vec a, vec b) { return evens(a, b) + odds(a, b); }

/* Quad i is the sum of the quads of x[i]. */
KVS_INLINE vec fold_quads(const vec x[VECTOR / KVS_QUAD]) {
    const vec low = _mm512_shuffle_f32x4(x[0], x[1], 0x44) + _mm512_shuffle_f32x4(x[0], x[1], 0xEE);
    const vec high =
        _mm512_shuffle_f32x4(x[2], x[3], 0x44) + _mm512_shuffle_f32x4(x[2], x[3], 0xEE);
    return _mm512_shuffle_f32x4(low, high, 0x88) + _mm512_shuffle_f32x4(low, high, 0xDD);
}

/* ---- Integers. A pair is two shorts in the place of one int. ---- */

typedef __m512i integers;

KVS_INLINE integers splat_pair(int32_t pair) { return _mm512_set1_epi32(pair); }
KVS_INLINE integers multiply_pairs(integers a, integers b) { return _mm512_madd_epi16(a, b); }

/* With the intrinsics for these dot products, GCC copies every sum at each turn of a loop. */
KVS_INLINE integers add_pairs(integers sum, integers a, integers b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

/* Whether such sums have 32 bits before they are finished, and not 16. */
enum { WIDE_BYTE_SUMS = true };

/* Adds four products of an unsigned and a signed byte to each int, once it is finished. */
KVS_INLINE integers add_byte_products(integers sum, integers codes, integers factors) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(factors));
    return sum;
}

KVS_INLINE integers finish_byte_products(integers sum) { return sum; }

KVS_INLINE integers nearest(vec x) { return _mm512_cvtps_epi32(x); }

/* Narrows four vectors to one of signed bytes. Each of its quads has that quad of each in turn. */
KVS_INLINE integers pack_quads(const integers x[4]) {
    return _mm512_packs_epi16(_mm512_packs_epi32(x[0], x[1]), _mm512_packs_epi32(x[2], x[3]));
}

/* Puts those bytes one vector after another. */
KVS_INLINE integers quads_in_order(integers x) {
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return _mm512_permutexvar_epi32(order, x);
}

/* Word i of x[j] is four columns of row i. Word i of x[j] becomes four rows of column i. */
KVS_INLINE void transpose_bytes(integers x[4]) {
    const __m512i order = _mm512_set4_epi32(0x0F0B0703, 0x0E0A0602, 0x0D090501, 0x0C080400);
    const __m512i pairs[] = {
        _mm512_shuffle_i32x4(x[0], x[1], 0x44), _mm512_shuffle_i32x4(x[2], x[3], 0x44),
        _mm512_shuffle_i32x4(x[0], x[1], 0xEE), _mm512_shuffle_i32x4(x[2], x[3], 0xEE)};
    for (int i = 0; i < 4; i += 2) {
        x[i] = _mm512_shuffle_epi8(_mm512_shuffle_i32x4(pairs[i], pairs[i + 1], 0x88), order);
        x[i + 1] = _mm512_shuffle_epi8(_mm512_shuffle_i32x4(pairs[i], pairs[i + 1], 0xDD), order);
    }
}

/* The same eight shorts in every quad. */
KVS_INLINE integers splat_shorts(const int16_t *at) {
    return _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i_u *)at));
}

/* Quad i is 16 bytes of row[i]. */
KVS_INLINE integers load_quads(const uint8_t *const row[4], size_t byte) {
    integers quads = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i_u *)(row[0] + byte)));
    quads = _mm512_inserti32x4(quads, _mm_loadu_si128((const __m128i_u *)(row[1] + byte)), 1);
    quads = _mm512_inserti32x4(quads, _mm_loadu_si128((const __m128i_u *)(row[2] + byte)), 2);
    return _mm512_inserti32x4(quads, _mm_loadu_si128((const __m128i_u *)(row[3] + byte)), 3);
}

/* Quad i is four copies of f16 number i. */
KVS_INLINE vec halves_to_quads(uint64_t halves) {
    const __m512i spread = _mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3);
    return _mm512_permutexvar_ps(
        spread, _mm512_castps128_ps512(_mm_cvtph_ps(_mm_cvtsi64_si128((long long)halves))));
}

/* load_quads of 16 bytes, and of the next 16. */
KVS_INLINE void load_quad_pairs(const uint8_t *const row[4], size_t byte, integers quads[2]) {
    integers two_rows[2];
    for (int i = 0; i < 2; i++, row += 2)
        two_rows[i] = _mm512_inserti64x4(
            _mm512_castsi256_si512(_mm256_loadu_si256((const __m256i_u *)(row[0] + byte))),
            _mm256_loadu_si256((const __m256i_u *)(row[1] + byte)), 1);
    quads[0] = _mm512_shuffle_i32x4(two_rows[0], two_rows[1], 0x88);
    quads[1] = _mm512_shuffle_i32x4(two_rows[0], two_rows[1], 0xDD);
}

/* Rounds both to shorts, and pairs them place by place. */
KVS_INLINE integers pair_up(vec first, vec second) {
    return _mm512_mask_blend_epi16(0xAAAAAAAA, nearest(first),
                                   _mm512_slli_epi32(nearest(second), 16));
}

/* Vector `part` of a chunk's codes, as shorts. */
KVS_INLINE integers load_codes(kvs_type type, const uint8_t *chunk, size_t part) {
    (void)part;
    if (type == KVS_Q8_0)
        return _mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i_u *)(chunk + 2)));
    const __m256i twice =
        _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i_u *)(chunk + 2)));
    const __m256i nibbles =
        _mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4)) & _mm256_set1_epi8(15);
    return _mm512_cvtepi8_epi16(_mm256_sub_epi8(nibbles, _mm256_set1_epi8(8)));
}

/* Pairs two vectors of shorts, in an order that in_column_order undoes. */
KVS_INLINE void interleave(integers a, integers b, integers pairs[2]) {
    pairs[0] = _mm512_unpacklo_epi16(a, b);
    pairs[1] = _mm512_unpackhi_epi16(a, b);
}

KVS_INLINE integers in_column_order(const integers sums[2], int half) {
    const __m512i first = _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11);
    return _mm512_permutex2var_epi64(sums[0], first + 4LL * half, sums[1]);
}

/* ---- For weights ---- */

/* The vectors of rows in a panel, the uses that share a pass over it, and what is added to a signed
 * byte for add_byte_products. */
enum { WEIGHT_VECTORS = 3, TILE_USES = 4, BYTE_ZERO = 128 };

/* Negates the bytes whose signs are negative. Where a sign is 0, it may give 0. */
KVS_INLINE integers times_signs(integers bytes, integers signs) {
    return _mm512_mask_sub_epi8(bytes, _mm512_movepi8_mask(signs), splat_pair(0), bytes);
}

/* Or GCC loads it again for each use. */
KVS_INLINE integers in_register(integers x) {
    __asm__("" : "+v"(x));
    return x;
}

/* The f16 number at the bottom of each int. */
KVS_INLINE vec low_halves(integers x) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(x)); }

/* Each byte's entry in a table of 16. */
KVS_INLINE integers look_up(const int8_t *table, integers bytes) {
    return _mm512_shuffle_epi8(splat_shorts((const int16_t *)table), bytes);
}

#include "kernels/vector_kernels.h"

#include "kernels/pair_kernels.h"
#include "kernels/weight_kernels.h"

const kvs_kernels kvs_kernels_avx512 =
    VECTOR_KERNELS("avx512", kvs_cpu_has_avx512, &pair_kernels, weight_kernels);
