/* The kernels of kernels.h, written once over the vector operations of the including tier.
 *
 * The inline bodies take the row type and lane count as constants, so that each combination
 * compiles to its own loop with its accumulators in registers. */

#ifndef FOR_UNROLLED
#define FOR_UNROLLED(...) _Pragma("GCC unroll 16") for (__VA_ARGS__)
#endif

enum { QUADS = VECTOR / KVS_QUAD, CHUNK_VECTORS = KVS_CHUNK / VECTOR };

#define WITH_LANES(type, lanes, body, ...)                                                         \
    switch (lanes) {                                                                               \
    case 1: body(type, 1, __VA_ARGS__); break;                                                     \
    case 2: body(type, 2, __VA_ARGS__); break;                                                     \
    case 3: body(type, 3, __VA_ARGS__); break;                                                     \
    default: body(type, 4, __VA_ARGS__);                                                           \
    }

/* The vector at any multiple of VECTOR in a row, with zeros past the row's end. */
KVS_INLINE vec load_column(kvs_type type, const uint8_t *row, int column, int dim) {
    if (!kvs_is_quantised(type))
        return load_few(type, row + kvs_row_bytes(type, column), kvs_min(dim - column, VECTOR));
    return load_stored(type, row + (size_t)(column / KVS_CHUNK) * kvs_chunk_bytes(type),
                       (size_t)column % KVS_CHUNK / VECTOR);
}

/* In each quad, float i is the sum of that quad of x[i]. */
KVS_INLINE vec fold_floats(const vec x[KVS_QUAD]) {
    return add_neighbours(add_neighbours(x[0], x[1]), add_neighbours(x[2], x[3]));
}

#include "kernels/integer_kernels.h"

/* ---- QK ---- */

KVS_INLINE void qk_vector(int lanes, const vec keys[QK_ROWS], const float *queries, size_t stride,
                          vec dots[QK_ROWS][KVS_QUAD]) {
    FOR_UNROLLED (int lane = 0; lane < lanes; lane++) {
        const vec query = load(queries + lane * stride);
        FOR_UNROLLED (int i = 0; i < QK_ROWS; i++)
            dots[i][lane] = fused(keys[i], query, dots[i][lane]);
    }
}

KVS_INLINE void qk_rows(kvs_type type, int lanes, const kvs_rows *given, const float *queries,
                        float *scores) {
    if (kvs_is_quantised(type)) {
        qk_codes(type, lanes, given, queries, scores);
        return;
    }
    const kvs_rows rows = *given;
    const int dim = rows.dim, whole = dim / KVS_CHUNK * KVS_CHUNK;
    const size_t stride = kvs_padded(dim), row_bytes = kvs_row_bytes(type, dim);
    const size_t chunk = kvs_chunk_bytes(type), ahead_step = rows.stream ? QK_ROWS * chunk : chunk;
    for (int first = 0; first < kvs_round_up(rows.count, KVS_STRIP); first += QK_ROWS) {
        const uint8_t *row[QK_ROWS], *ahead[QK_ROWS];
        vec dots[QK_ROWS][KVS_QUAD], keys[QK_ROWS];
        FOR_UNROLLED (int i = 0; i < QK_ROWS; i++) {
            row[i] = rows.at[first + i] + rows.offset;
            ahead[i] = rows.stream ? rows.stream + first * row_bytes + i * chunk
                                   : rows.ahead[first + i] + rows.ahead_offset;
            FOR_UNROLLED (int lane = 0; lane < KVS_QUAD; lane++) dots[i][lane] = splat(0);
        }
        size_t byte = 0, ahead_byte = 0;
        for (int column = 0; column < whole;
             column += KVS_CHUNK, byte += chunk, ahead_byte += ahead_step) {
            FOR_UNROLLED (int i = 0; i < QK_ROWS; i++)
                kvs_prefetch_bytes(ahead[i] + ahead_byte, chunk);
            FOR_UNROLLED (size_t part = 0; part < CHUNK_VECTORS; part++) {
                FOR_UNROLLED (int i = 0; i < QK_ROWS; i++)
                    keys[i] = load_stored(type, row[i] + byte, part);
                qk_vector(lanes, keys, queries + column + part * VECTOR, stride, dots);
            }
        }
        for (int column = whole; column < dim; column += VECTOR) {
            FOR_UNROLLED (int i = 0; i < QK_ROWS; i++) {
                kvs_prefetch(ahead[i] + ahead_byte);
                keys[i] = load_column(type, row[i], column, dim);
            }
            qk_vector(lanes, keys, queries + column, stride, dots);
        }
        vec folded[QK_ROWS];
        FOR_UNROLLED (int i = 0; i < QK_ROWS; i++) {
            if (!rows.stream) kvs_prefetch(ahead[i] + row_bytes - 1); /* rows may straddle lines */
            folded[i] = fold_floats(dots[i]);
        }
        FOR_UNROLLED (size_t i = 0; i < QK_ROWS; i += QUADS)
            store(scores + (first + i) * KVS_QUAD, fold_quads(folded + i));
    }
}

/* ---- PV ---- */

/* PV for `vectors` vectors of every row, starting at `column`, which is `part` vectors into its
 * chunk. One vector alone may run past the row's end. */
KVS_INLINE void pv_columns(kvs_type type, int lanes, int vectors, size_t part, int column,
                           const kvs_rows *rows, const float *weights, const float *rescale,
                           float *sums) {
    const size_t byte = (size_t)(column / KVS_CHUNK) * kvs_chunk_bytes(type);
    const size_t span = kvs_row_bytes(type, kvs_max(vectors * VECTOR, KVS_CHUNK));
    const uint8_t *stream = rows->stream ? rows->stream + byte * rows->count : NULL;
    vec added[KVS_QUAD][PV_VECTORS], values[PV_VECTORS];
    FOR_UNROLLED (int lane = 0; lane < lanes; lane++) {
        FOR_UNROLLED (int i = 0; i < vectors; i++) added[lane][i] = splat(0);
    }
    for (int first = 0; first < rows->count; first++, weights += KVS_QUAD) {
        const uint8_t *row = rows->at[first] + rows->offset;
        if (part == 0 && stream) {
            kvs_prefetch_bytes(stream + first * span, span);
        } else if (part == 0) {
            const uint8_t *ahead = rows->ahead[first] + rows->ahead_offset + byte;
            kvs_prefetch_bytes(ahead, span);
        }
        FOR_UNROLLED (int i = 0; i < vectors; i++) {
            const uint8_t *chunk = row + byte + (part + i) / CHUNK_VECTORS * kvs_chunk_bytes(type);
            values[i] = vectors == 1 ? load_column(type, row, column, rows->dim)
                                     : load_stored(type, chunk, (part + i) % CHUNK_VECTORS);
        }
        FOR_UNROLLED (int lane = 0; lane < lanes; lane++) {
            const vec weight = splat(weights[lane]);
            FOR_UNROLLED (int i = 0; i < vectors; i++)
                added[lane][i] = fused(values[i], weight, added[lane][i]);
        }
    }
    FOR_UNROLLED (int lane = 0; lane < lanes; lane++) {
        float *sum = sums + lane * kvs_padded(rows->dim) + column;
        FOR_UNROLLED (int i = 0; i < vectors; i++, sum += VECTOR)
            store(sum, fused(load(sum), splat(rescale[lane]), added[lane][i]));
    }
}

KVS_INLINE void pv_rows(kvs_type type, int lanes, const kvs_rows *rows, const float *weights,
                        const float *rescale, float *sums) {
    if (kvs_is_quantised(type)) {
        pv_codes(type, lanes, rows, weights, rescale, sums);
        return;
    }
    enum { WIDE = PV_VECTORS * VECTOR, PASS = WIDE > (int)KVS_CHUNK ? CHUNK_VECTORS : PV_VECTORS };
    int column = 0;
    for (; WIDE > (int)KVS_CHUNK && column + WIDE <= rows->dim; column += WIDE)
        pv_columns(type, lanes, PV_VECTORS, 0, column, rows, weights, rescale, sums);
    while (column + KVS_CHUNK <= rows->dim) {
        FOR_UNROLLED (size_t part = 0; part < CHUNK_VECTORS; part += PASS, column += PASS * VECTOR)
            pv_columns(type, lanes, PASS, part, column, rows, weights, rescale, sums);
    }
    for (; column < rows->dim; column += VECTOR)
        pv_columns(type, lanes, 1, 0, column, rows, weights, rescale, sums);
}

/* ---- dequantise and GEMM ---- */

KVS_INLINE void dequantise_rows(kvs_type type, const kvs_rows *rows, float *out) {
    const int dim = rows->dim, padded = (int)kvs_padded(dim);
    for (int i = 0; i < kvs_round_up(rows->count, KVS_STRIP); i++, out += padded) {
        const uint8_t *row = rows->at[i] + rows->offset, *chunk = row;
        int column = 0;
        for (; column + KVS_CHUNK <= dim; column += KVS_CHUNK, chunk += kvs_chunk_bytes(type)) {
            FOR_UNROLLED (size_t part = 0; part < CHUNK_VECTORS; part++)
                store(out + column + part * VECTOR, load_stored(type, chunk, part));
        }
        for (; column < padded; column += VECTOR)
            store(out + column, column < dim ? load_column(type, row, column, dim) : splat(0));
    }
}

/* The share of a pass over `rows` of a strip, with `numbers` of the depth in each turn. */
KVS_INLINE kvs_fetch fetch_of_pass(const kvs_fetch *ahead, size_t rows, size_t numbers) {
    return (kvs_fetch){ahead->at, (ahead->step * rows * numbers + KVS_STRIP - 1) / KVS_STRIP};
}

KVS_INLINE void gemm_rows(int rows, int vectors, const float *a, size_t a_row, size_t a_step,
                          const float *b, int depth, const float *rescale, float *c,
                          kvs_fetch *ahead) {
    vec sums[KVS_STRIP][KVS_PANEL_VECTORS], lanes[KVS_PANEL_VECTORS];
    FOR_UNROLLED (int i = 0; i < rows; i++) {
        FOR_UNROLLED (int j = 0; j < vectors; j++) sums[i][j] = splat(0);
    }
    kvs_fetch own = fetch_of_pass(ahead, rows, 1);
    _Pragma("GCC unroll 4") for (int k = 0; k < depth; k++, a += a_step, own.at += own.step) {
        kvs_prefetch(own.at);
        FOR_UNROLLED (int j = 0; j < vectors; j++, b += VECTOR) lanes[j] = load(b);
        FOR_UNROLLED (int i = 0; i < rows; i++) {
            const vec factor = splat(a[i * a_row]);
            FOR_UNROLLED (int j = 0; j < vectors; j++)
                sums[i][j] = fused(factor, lanes[j], sums[i][j]);
        }
    }
    ahead->at = own.at;
    FOR_UNROLLED (int i = 0; i < rows; i++) {
        FOR_UNROLLED (int j = 0; j < vectors; j++, c += VECTOR)
            store(c, rescale ? fused(load(c), load(rescale + (size_t)j * VECTOR), sums[i][j])
                             : sums[i][j]);
    }
}

static void gemm(const float *a, size_t a_row, size_t a_step, const float *b, int depth, int lanes,
                 const float *rescale, float *c, kvs_fetch *ahead) {
    assert(lanes > 0 && lanes % VECTOR == 0 && lanes <= KVS_PANEL_VECTORS * VECTOR);
    kvs_fetch nothing = {(const uint8_t *)b, 0};
    if (!ahead) ahead = &nothing;
    if (lanes == VECTOR) {
        gemm_rows(KVS_STRIP, 1, a, a_row, a_step, b, depth, rescale, c, ahead);
        return;
    }
    for (size_t i = 0; i < KVS_STRIP; i += GEMM_ROWS) {
        if (lanes == 2 * VECTOR)
            gemm_rows(GEMM_ROWS, 2, a + i * a_row, a_row, a_step, b, depth, rescale, c + i * lanes,
                      ahead);
        else
            gemm_rows(GEMM_ROWS, 3, a + i * a_row, a_row, a_step, b, depth, rescale, c + i * lanes,
                      ahead);
    }
}

/* ---- softmax ---- */

/* For x up to KVS_HEADROOM, within 3e-7 of exp(x) plus the rounding of x * log2(e). Below -80 it
 * gives 0, which keeps denormals out of the sums. NaN stays NaN. Up to KVS_QUAD vectors take
 * each step together, since a core cannot look far enough ahead to overlap whole chains. */
KVS_INLINE void exp_of_each(int count, vec x[]) {
    /* Adding this leaves the nearest integer, plus the exponent's bias, in the low bits. */
    const vec rounder = splat(0x1.8p23F + 127), log2_e = splat(1.44269504F);
    /* A minimax fit of 2^f on [-1/2, 1/2]. */
    static const float terms[] = {0.00132647352F, 0.00967151753F, 0.0555073377F,
                                  0.24022242F,    0.693146978F,   1};
    vec rounded[KVS_QUAD], fraction[KVS_QUAD], power[KVS_QUAD];
    FOR_UNROLLED (int i = 0; i < count; i++) rounded[i] = fused(x[i], log2_e, rounder);
    FOR_UNROLLED (int i = 0; i < count; i++)
        fraction[i] = fused(x[i], log2_e, rounder - rounded[i]);
    FOR_UNROLLED (int term = 0; term < 6; term++) {
        FOR_UNROLLED (int i = 0; i < count; i++)
            power[i] = term ? fused(power[i], fraction[i], splat(terms[term])) : splat(*terms);
    }
    FOR_UNROLLED (int i = 0; i < count; i++)
        x[i] = zero_where_below(times_power_of_two(power[i], rounded[i] - rounder, rounded[i]),
                                x[i], -80);
}

KVS_INLINE vec exp_negative(vec x) {
    exp_of_each(1, &x);
    return x;
}

/* The softmax of one vector of lanes, or of one quad repeated through the vector. */
KVS_INLINE void softmax_vectors(bool quad, float *scores, size_t count, size_t stride, float *max,
                                float *sum, float *rescale) {
    const vec old_top = quad ? splat_quad(max) : load(max);
    vec top = old_top, added = splat(0);
    for (size_t i = 0; i < count; i++) top = larger(load(scores + i * stride), top);
    FOR_UNROLLED (int distance = 1; quad && distance < QUADS; distance *= 2)
        top = larger(top, swap_quads(top, distance));
    const vec shift = zero_where_below(top, top, -0x1.fffffep127F);
    for (size_t i = 0; i < count; i++) {
        const vec weight = exp_negative(load(scores + i * stride) - shift);
        store(scores + i * stride, weight);
        added += weight;
    }
    FOR_UNROLLED (int distance = 1; quad && distance < QUADS; distance *= 2)
        added += swap_quads(added, distance);
    const vec factor = exp_negative(old_top - shift);
    if (quad) {
        store_quad(sum, fused(splat_quad(sum), factor, added));
        store_quad(max, top);
        store_quad(rescale, factor);
    } else {
        store(sum, fused(load(sum), factor, added));
        store(max, top);
        store(rescale, factor);
    }
}

static void softmax(float *scores, int rows, int lanes, float *max, float *sum, float *rescale) {
    assert(rows % KVS_QUAD == 0 && (lanes == KVS_QUAD || lanes % VECTOR == 0));
    if (lanes == KVS_QUAD) {
        softmax_vectors(true, scores, rows / QUADS, VECTOR, max, sum, rescale);
        return;
    }
    for (int i = 0; i < lanes; i += VECTOR)
        softmax_vectors(false, scores + i, rows, lanes, max + i, sum + i, rescale + i);
}

/* tanh is (e^x - e^-x) / (e^x + e^-x); dividing through by e^|x| avoids overflow. */
KVS_INLINE vec capped(vec scores, float cap) {
    const vec twice = scores * splat(2 / cap);
    const vec up = exp_negative(smaller(splat(0), twice));
    const vec down = exp_negative(smaller(splat(0), -twice));
    return splat(cap) * (up - down) / (up + down);
}

static void softcap(float *scores, size_t count, float cap) {
    assert(count % VECTOR == 0 && cap > 0);
    for (size_t i = 0; i < count; i += VECTOR) store(scores + i, capped(load(scores + i), cap));
}

#include "kernels/packed_kernels.h"

#include "kernels/code_kernels.h"

#include "kernels/byte_tile_kernels.h"

#include "kernels/latent_kernels.h"

/* ---- sketches ---- */

static unsigned exceeds(const float *dots, int lanes, const float *factors, const float *slopes,
                        const float *limits) {
    assert(lanes % VECTOR == 0);
    unsigned rows = 0;
    for (int lane = 0; lane < lanes; lane += VECTOR) {
        const vec slope = load(slopes + lane), limit = load(limits + lane);
        FOR_UNROLLED (size_t row = 0; row < KVS_STRIP; row++) {
            const vec bound = fused(splat(factors[row]), slope, load(dots + row * lanes + lane));
            /* `larger` gives its second argument if either is NaN. */
            rows |= (unsigned)(differs(larger(limit, bound), limit) != 0) << row;
        }
    }
    return rows;
}

static void to_f16(const float *numbers, int count, uint16_t *halves) {
    int done = 0;
    for (; done + VECTOR <= count; done += VECTOR)
        store_halves(halves + done, load(numbers + done));
    if (done == count) return;
    uint16_t last[VECTOR];
    store_halves(last, load(numbers + done));
    memcpy(halves + done, last, (count - done) * sizeof *last);
}

/* ---- masks and page summaries ---- */

KVS_INLINE void scan_entries(kvs_type type, const uint8_t *entries, int count, uint64_t *visible,
                             uint64_t *nonzero) {
    FOR_UNROLLED (int i = 0; i < KVS_PAGE; i += VECTOR) {
        if (i >= count) break;
        const vec entry = load_column(type, entries, i, count);
        *visible |= (uint64_t)differs(entry, splat(-INFINITY)) << i;
        *nonzero |= (uint64_t)differs(entry, splat(0)) << i;
    }
}

static uint64_t scan_mask(const uint8_t *entries, kvs_type type, int count, bool *biased) {
    assert(count <= KVS_PAGE && !kvs_is_quantised(type));
    uint64_t visible = 0, nonzero = 0;
    if (type == KVS_F16 && count == KVS_PAGE) {
        scan_entries(KVS_F16, entries, KVS_PAGE, &visible, &nonzero);
    } else {
        scan_entries(type, entries, count, &visible, &nonzero);
    }
    if (visible & nonzero) *biased = true;
    return visible & kvs_low_bits(count);
}

/* Returns whether every number fits an f16. */
KVS_INLINE bool store_summary(uint16_t *at, vec x, int count) {
    _Alignas(vec) uint16_t halves[VECTOR];
    store_halves(halves, x);
    memcpy(at, halves, count * sizeof *halves);
    return !differs(smaller(larger(x, splat(-65504)), splat(65504)), x);
}

KVS_INLINE bool summarize_rows(kvs_type type, const kvs_rows *rows, kvs_statistic kind,
                               uint16_t *summary) {
    bool finite = true;
    const vec share = splat(1 / (float)rows->count);
    for (int column = 0; column < rows->dim; column += VECTOR) {
        vec keys[KVS_PAGE], sum = splat(0), first = splat(-INFINITY), second = splat(INFINITY);
        for (int i = 0; i < rows->count; i++) {
            keys[i] = load_column(type, rows->at[i] + rows->offset, column, rows->dim);
            sum += keys[i];
            first = larger(first, keys[i]);
            second = smaller(second, keys[i]);
        }
        if (kind == KVS_MOMENTS) {
            first = sum * share;
            second = splat(0);
            for (int i = 0; i < rows->count; i++)
                second = fused(keys[i] - first, keys[i] - first, second);
            second *= share;
        }
        const int count = kvs_min(VECTOR, rows->dim - column);
        finite &= !differs(sum, sum); /* a maximum can lose a NaN */
        finite &= store_summary(summary + column, first, count);
        finite &= store_summary(summary + rows->dim + column, second, count);
    }
    return finite;
}

/* ---- The tables ---- */

#define FOR_TYPES(X) X(KVS_F32) X(KVS_F16) X(KVS_BF16) X(KVS_Q8_0) X(KVS_Q4_0) X(KVS_F8_E4M3)

#define DEFINE_ROW_KERNELS(TYPE)                                                                   \
    static void qk_##TYPE(const kvs_rows *rows, const float *queries, int lanes, float *scores) {  \
        assert(kvs_rows_fit(rows, TYPE, KVS_PAGE) && lanes > 0 && lanes <= KVS_QUAD);              \
        WITH_LANES(TYPE, lanes, qk_rows, rows, queries, scores)                                    \
    }                                                                                              \
    static void pv_##TYPE(const kvs_rows *rows, const float *weights, const float *rescale,        \
                          int lanes, float *sums) {                                                \
        assert(kvs_rows_fit(rows, TYPE, KVS_PAGE) && lanes > 0 && lanes <= KVS_QUAD);              \
        WITH_LANES(TYPE, lanes, pv_rows, rows, weights, rescale, sums)                             \
    }                                                                                              \
    static void dequantise_##TYPE(const kvs_rows *rows, float *out) {                              \
        assert(kvs_rows_fit(rows, TYPE, KVS_PAGE));                                                \
        dequantise_rows(TYPE, rows, out);                                                          \
    }                                                                                              \
    static bool summarize_##TYPE(const kvs_rows *rows, kvs_statistic kind, uint16_t *summary) {    \
        assert(kvs_rows_fit(rows, TYPE, KVS_PAGE));                                                \
        return summarize_rows(TYPE, rows, kind, summary);                                          \
    }
FOR_TYPES(DEFINE_ROW_KERNELS)

#define ROW_KERNELS(TYPE)                                                                          \
    [TYPE] = {(TYPE) == KVS_Q8_0 || (TYPE) == KVS_Q4_0 ? round_query : NULL, qk_##TYPE, pv_##TYPE, \
              dequantise_##TYPE, summarize_##TYPE},
static const kvs_row_kernels of_type[KVS_TYPES] = {FOR_TYPES(ROW_KERNELS)};

#include "kernels/encode_kernels.h"

#define VECTOR_KERNELS(tier, test, pair_table, weight_table)                                       \
    {                                                                                              \
        .name = (tier), .runs_here = (test), .vector = VECTOR, .of_type = of_type,                 \
        .pairs = (pair_table), .weights = (weight_table), .gemm = gemm, .softmax = softmax,        \
        .softcap = softcap, .exceeds = exceeds, .to_f16 = to_f16, .scan_mask = scan_mask,          \
        .encode_codes = encode_codes, .scan_codes = scan_codes, .mix = mix,                        \
        .unmark_heavy = unmark_heavy, .sum_marked = sum_marked, .qk_packed = qk_packed,            \
        .pv_packed = pv_packed, .fold_packed = fold_packed, .weigh_packed = weigh_packed,          \
        .encode_keys = encode_keys, .unpack = unpack, .round_tile = round_tile,                    \
        .round_lanes = round_lanes, .attend_byte_tile = attend_byte_tile,                          \
        .transpose_latent = transpose_latent, .pv_latent = pv_latent                               \
    }
