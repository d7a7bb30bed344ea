/* The GEMMs of prefill on quantised rows, over the vector operations of the including tier.
 *
 * As in integer_kernels.h, the codes are exact and the queries and weights are rounded to 16 bits.
 * One instruction multiplies a pair of them, which is twice the work of an f32 FMA. */

enum { PANEL_VECTORS = WIDE_BYTE_SUMS ? KVS_PANEL_VECTORS : 2 };

KVS_INLINE void widen_rows(kvs_type type, const kvs_rows *rows, bool by_rows, float *out) {
    const size_t dim = rows->dim;
    float *scales = kvs_scales_of_pairs(out, rows->dim);
    for (size_t row = 0; row < (size_t)kvs_round_up(rows->count, KVS_STRIP); row += 2) {
        const uint8_t *chunks[] = {rows->at[row] + rows->offset, rows->at[row + 1] + rows->offset};
        for (size_t column = 0; column < dim; column += KVS_CHUNK) {
            FOR_UNROLLED (size_t part = 0; part < CHUNK_VECTORS / 2; part++) {
                const size_t at = column + part * 2 * VECTOR;
                integers codes[] = {load_codes(type, chunks[0], part),
                                    load_codes(type, chunks[1], part)};
                if (by_rows) interleave(codes[0], codes[1], codes);
                FOR_UNROLLED (size_t i = 0; i < 2; i++)
                    store(out + (by_rows ? row / 2 * dim + at + i * VECTOR
                                         : ((row + i) * dim + at) / 2),
                          (vec)(by_rows ? in_column_order(codes, (int)i) : codes[i]));
            }
            FOR_UNROLLED (size_t i = 0; i < 2; i++) {
                scales[column / KVS_CHUNK * KVS_PAGE + row + i] =
                    halves_to_quads(kvs_load_u16(chunks[i]))[0];
                chunks[i] += kvs_chunk_bytes(type);
            }
        }
    }
}

static void widen(const kvs_rows *rows, bool by_rows, float *out) {
    assert(kvs_is_quantised(rows->type) && kvs_rows_fit(rows, rows->type, KVS_PAGE));
    if (rows->type == KVS_Q8_0) {
        by_rows ? widen_rows(KVS_Q8_0, rows, true, out) : widen_rows(KVS_Q8_0, rows, false, out);
    } else {
        by_rows ? widen_rows(KVS_Q4_0, rows, true, out) : widen_rows(KVS_Q4_0, rows, false, out);
    }
}

KVS_INLINE vec scaled_row(const float *numbers, const float *scales, size_t row, size_t lanes) {
    return load(numbers + row * lanes) * splat(scales ? scales[row] : 1);
}

KVS_INLINE void pair_vector(const float *numbers, const float *scales, size_t rows, size_t lanes,
                            float *pairs) {
    vec peaks[KVS_QUAD] = {splat(least_peak)}, poison = splat(0);
    for (size_t first = 0; first < rows; first += KVS_QUAD) {
        vec own[KVS_QUAD];
        FOR_UNROLLED (size_t i = 0; i < KVS_QUAD; i++) {
            own[i] = scaled_row(numbers, scales, first + i, lanes);
            peaks[i] = larger(magnitude(own[i]), peaks[i]);
        }
        poison += own[0] + own[1] + (own[2] + own[3]);
    }
    const vec peak = larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3]));
    const vec factor = splat(largest_short) / peak;
    for (size_t row = 0; row < rows; row += 2)
        store(pairs + row / 2 * lanes,
              (vec)pair_up(scaled_row(numbers, scales, row, lanes) * factor,
                           scaled_row(numbers, scales, row + 1, lanes) * factor));
    store(pairs + rows / 2 * lanes, fused(poison, splat(0), peak * splat(1 / largest_short)));
}

static void pair_lanes(const float *numbers, const float *scales, int rows, int lanes,
                       float *pairs) {
    assert(rows % KVS_QUAD == 0 && lanes % VECTOR == 0);
    for (int i = 0; scales && i < lanes; i += VECTOR)
        pair_vector(numbers + i, scales, rows, lanes, pairs + i);
    for (int i = 0; !scales && i < lanes; i += VECTOR)
        pair_vector(numbers + i, NULL, rows, lanes, pairs + i);
}

/* `gemm_rows` on pairs. */
KVS_INLINE void multiply_rows(int rows, int vectors, const float *a, size_t a_row, size_t a_step,
                              const float *b, int depth,
                              integers sums[KVS_STRIP][KVS_PANEL_VECTORS], kvs_fetch *ahead) {
    kvs_fetch own = fetch_of_pass(ahead, rows, 2);
    FOR_UNROLLED (int i = 0; i < rows; i++) {
        FOR_UNROLLED (int j = 0; j < vectors; j++) sums[i][j] = (integers)(ints){0};
    }
    _Pragma("GCC unroll 2") for (int k = 0; k < depth; k++, a += a_step, own.at += own.step) {
        kvs_prefetch(own.at);
        FOR_UNROLLED (int i = 0; i < rows; i++) {
            const integers pair = splat_word(a + i * a_row);
            FOR_UNROLLED (size_t j = 0; j < (size_t)vectors; j++)
                sums[i][j] = add_pairs(sums[i][j], pair, (integers)load(b + j * VECTOR));
        }
        b += (size_t)vectors * VECTOR;
    }
    ahead->at = own.at;
    /* Or GCC keeps a second copy of each sum through the loop, for its cast. */
    FOR_UNROLLED (int i = 0; i < rows; i++) {
        FOR_UNROLLED (int j = 0; j < vectors; j++) __asm__("" : "+v"(sums[i][j]));
    }
}

KVS_INLINE void qk_pair_rows(int rows, int vectors, const float *codes, const float *scales,
                             size_t dim, const float *queries, float *scores, kvs_fetch *ahead) {
    const size_t lanes = (size_t)vectors * VECTOR;
    const float *steps = queries + dim / 2 * lanes;
    for (size_t column = 0; column < dim; column += KVS_CHUNK, scales += KVS_PAGE) {
        integers sums[KVS_STRIP][KVS_PANEL_VECTORS];
        multiply_rows(rows, vectors, codes + column / 2, dim / 2, 1, queries + column / 2 * lanes,
                      KVS_CHUNK / 2, sums, ahead);
        FOR_UNROLLED (size_t i = 0; i < (size_t)rows; i++) {
            FOR_UNROLLED (size_t j = 0; j < lanes; j += VECTOR) {
                float *at = scores + i * lanes + j;
                const vec dot = fused(to_floats((ints)sums[i][j / VECTOR]), splat(scales[i]),
                                      column ? load(at) : splat(0));
                store(at, dot);
                if (column + KVS_CHUNK == dim) store(at, dot * load(steps + j));
            }
        }
    }
}

KVS_INLINE void pv_pair_rows(int rows, int vectors, const float *codes, size_t dim,
                             const float *weights, int depth, const float *rescale, float *sums,
                             kvs_fetch *ahead) {
    const size_t lanes = (size_t)vectors * VECTOR;
    integers added[KVS_STRIP][KVS_PANEL_VECTORS];
    multiply_rows(rows, vectors, codes, 1, dim, weights, depth, added, ahead);
    FOR_UNROLLED (size_t j = 0; j < lanes; j += VECTOR) {
        const vec step = load(weights + depth * lanes + j), keep = load(rescale + j);
        FOR_UNROLLED (size_t i = 0; i < (size_t)rows; i++)
            store(sums + i * lanes + j, fused(load(sums + i * lanes + j), keep,
                                              to_floats((ints)added[i][j / VECTOR]) * step));
    }
}

#define FOR_STRIP(i, lanes, body, ...)                                                             \
    for (size_t i = 0; (i) < KVS_STRIP; (i) += (lanes) == VECTOR ? KVS_STRIP : GEMM_ROWS) {        \
        if ((lanes) == VECTOR) body(KVS_STRIP, 1, __VA_ARGS__);                                    \
        if ((lanes) == 2 * VECTOR) body(GEMM_ROWS, 2, __VA_ARGS__);                                \
        if (PANEL_VECTORS > 2 && (lanes) == 3 * VECTOR) body(GEMM_ROWS, 3, __VA_ARGS__);           \
    }

static void qk_pairs(float *keys, int row, int dim, const float *queries, int lanes, float *scores,
                     kvs_fetch *ahead) {
    FOR_STRIP(i, lanes, qk_pair_rows, keys + (row + i) * dim / 2,
              kvs_scales_of_pairs(keys, dim) + row + i, dim, queries, scores + i * lanes, ahead)
}

static void pv_pairs(const float *values, int dim, const float *weights, int rows, int lanes,
                     const float *rescale, float *sums, kvs_fetch *ahead) {
    FOR_STRIP(i, lanes, pv_pair_rows, values + i, dim, weights, rows / 2, rescale, sums + i * lanes,
              ahead)
}

static const kvs_pair_kernels pair_kernels = {PANEL_VECTORS, widen, pair_lanes, qk_pairs, pv_pairs};
