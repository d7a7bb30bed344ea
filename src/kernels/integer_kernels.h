/* `qk` and `pv` for quantised rows, over the vector operations of the including tier.
 *
 * Turning codes into floats takes longer than reading twice the bytes, so the codes stay integers,
 * and the queries and weights are rounded to 16 bits to meet them. That adds an error of about
 * 2^-16 of the largest query number or weight, against 2^-8 that the rows already carry. */

typedef int16_t shorts __attribute__((vector_size(sizeof(vec))));
typedef uint16_t words __attribute__((vector_size(sizeof(vec))));
typedef int32_t ints __attribute__((vector_size(sizeof(vec))));
typedef uint32_t unsigned_ints __attribute__((vector_size(sizeof(vec))));

enum { CODES_AT = sizeof(uint16_t), QUAD_SHORTS = 8, CHUNK_PARTS = KVS_CHUNK / QUAD_SHORTS };
static const float largest_short = INT16_MAX, least_peak = 1e-30F;

KVS_INLINE vec to_floats(ints x) { return __builtin_convertvector(x, vec); }
KVS_INLINE vec magnitude(vec x) { return (vec)((ints)x & INT32_MAX); }

/* Rounds four vectors to one of signed bytes. */
KVS_INLINE integers pack_bytes(vec a, vec b, vec c, vec d) {
    return quads_in_order(pack_quads((integers[]){nearest(a), nearest(b), nearest(c), nearest(d)}));
}

/* The same for a chunk, which the widest vector holds twice. */
KVS_INLINE void store_bytes(int8_t *at, const vec x[CHUNK_VECTORS]) {
    FOR_UNROLLED (size_t i = 0; i < CHUNK_VECTORS; i += KVS_QUAD) {
        const integers bytes =
            pack_bytes(x[i], x[i + 1], x[(i + 2) % CHUNK_VECTORS], x[(i + 3) % CHUNK_VECTORS]);
        memcpy(at + i * VECTOR, &bytes, sizeof bytes < KVS_CHUNK ? sizeof bytes : KVS_CHUNK);
    }
}

/* Quad i is four copies of the scale of row[i]'s chunk. */
KVS_INLINE vec row_scales(const uint8_t *const row[QUADS], size_t byte) {
    uint64_t halves = 0;
    FOR_UNROLLED (int i = 0; i < QUADS; i++)
        halves |= (uint64_t)kvs_load_u16(row[i] + byte) << 16 * i;
    return halves_to_quads(halves);
}

/* The prefetches that go with reading `bytes` at `byte` of `count` rows, when `done` bytes have
 * been read before. Larger bursts than this stall. */
KVS_INLINE void prefetch_piece(const kvs_rows *rows, size_t done, int first, int count, size_t byte,
                               size_t bytes) {
    if (rows->stream) {
        kvs_prefetch_bytes(rows->stream + done, count * bytes);
        return;
    }
    FOR_UNROLLED (int i = 0; i < count; i++) {
        const uint8_t *piece = rows->ahead[first + i] + rows->ahead_offset + byte;
        if (byte == 0) kvs_prefetch(piece);
        if (bytes > KVS_CACHE_LINE) kvs_prefetch(piece + bytes / 2);
        kvs_prefetch(piece + bytes - 1);
    }
}

/* ---- QK: each quad of a vector works on a row of its own ---- */

/* Replaces a query with its shorts, then a float that says what one step of them stands for.
 * Part p of a chunk is its eight numbers 16 * (p % 2) + p / 2, + 2, + 4 and so on, because that is
 * how they fall out of the stored bytes. */
static void round_query(int dim, float *query) {
    assert(dim % KVS_CHUNK == 0);
    float peak = least_peak, not_finite = 0;
#pragma omp simd reduction(max : peak) reduction(+ : not_finite)
    for (int i = 0; i < dim; i++) {
        peak = fabsf(query[i]) > peak ? fabsf(query[i]) : peak;
        not_finite += query[i] * 0;
    }
    /* Adding `rounder` leaves the nearest integer in a float's low bits. */
    const float factor = largest_short / peak, rounder = 0x1.8p23F;
    for (int first = 0; first < dim; first += KVS_CHUNK) {
        int16_t parts[CHUNK_PARTS][QUAD_SHORTS];
        FOR_UNROLLED (int half = 0; half < 2; half++) {
            FOR_UNROLLED (int i = 0; i < 2 * QUAD_SHORTS; i++)
                parts[i % 2 * 2 + half][i / 2] =
                    (int16_t)kvs_float_bits(query[first + half * 16 + i] * factor + rounder);
        }
        memcpy(query + first / 2, parts, sizeof parts);
    }
    query[dim / 2] = peak / largest_short + not_finite;
}

KVS_INLINE void load_parts(kvs_type type, const uint8_t *const row[QUADS], size_t byte,
                           shorts parts[CHUNK_PARTS]) {
    if (type == KVS_Q4_0) {
        const words nibbles = (words)load_quads(row, byte + CODES_AT);
        FOR_UNROLLED (int i = 0; i < CHUNK_PARTS; i++)
            parts[i] = (shorts)(nibbles >> 4 * i & 15) - 8;
        return;
    }
    integers halves[2];
    load_quad_pairs(row, byte + CODES_AT, halves);
    FOR_UNROLLED (int half = 0; half < 2; half++) {
        parts[half] = (shorts)((words)halves[half] << 8) >> 8;
        parts[2 + half] = (shorts)halves[half] >> 8;
    }
}

KVS_INLINE void qk_codes(kvs_type type, int lanes, const kvs_rows *given, const float *queries,
                         float *scores) {
    enum { SETS = PV_VECTORS / 2 }; /* of QUADS rows, that share each load of a query */
    const kvs_rows rows = *given;
    const size_t dim = rows.dim;
    float steps[KVS_QUAD] = {0};
    FOR_UNROLLED (int lane = 0; lane < lanes; lane++) steps[lane] = queries[lane * dim + dim / 2];

    for (int first = 0; first < kvs_round_up(rows.count, KVS_STRIP); first += SETS * QUADS) {
        vec dots[SETS][KVS_QUAD] = {0}, scales[SETS];
        size_t byte = rows.offset;
        for (size_t column = 0; column < dim; column += KVS_CHUNK, byte += kvs_chunk_bytes(type)) {
            const size_t inside = byte - rows.offset;
            prefetch_piece(&rows, first * kvs_row_bytes(type, rows.dim) + inside * SETS * QUADS,
                           first, SETS * QUADS, inside, kvs_chunk_bytes(type));
            shorts parts[SETS][CHUNK_PARTS];
            FOR_UNROLLED (int set = 0; set < SETS; set++) {
                load_parts(type, rows.at + first + set * QUADS, byte, parts[set]);
                scales[set] = row_scales(rows.at + first + set * QUADS, byte);
            }
            FOR_UNROLLED (int lane = 0; lane < lanes; lane++) {
                const int16_t *query = (const int16_t *)(queries + lane * dim) + column;
                FOR_UNROLLED (int set = 0; set < SETS; set++) {
                    integers sum = multiply_pairs((integers)parts[set][0], splat_shorts(query));
                    FOR_UNROLLED (size_t i = 1; i < CHUNK_PARTS; i++)
                        sum = add_pairs(sum, (integers)parts[set][i],
                                        splat_shorts(query + i * QUAD_SHORTS));
                    dots[set][lane] = fused(to_floats((ints)sum), scales[set], dots[set][lane]);
                }
            }
        }
        FOR_UNROLLED (int set = 0; set < SETS; set++, scores += VECTOR)
            store(scores, fold_floats(dots[set]) * splat_quad(steps));
    }
}

/* ---- PV: rows r and r + QUADS go through each multiply as a pair ---- */

typedef struct paired_weights {
    _Alignas(vec) int32_t pairs[KVS_PAGE / 2][KVS_QUAD];
    float steps[KVS_QUAD];
} paired_weights;

/* Takes the scales of one chunk of each row into the weights, and rounds those. */
KVS_INLINE void round_weights(const kvs_rows *rows, size_t byte, const float *weights,
                              paired_weights *out) {
    const int vectors = kvs_round_up(rows->count, KVS_STRIP) / QUADS;
    vec scaled[KVS_PAGE / QUADS], peak = splat(least_peak), poison = splat(0);
    for (int i = 0; i < vectors; i++) {
        scaled[i] = load(weights + i * VECTOR) * row_scales(rows->at + i * QUADS, byte);
        peak = larger(magnitude(scaled[i]), peak);
        poison += scaled[i];
    }
    FOR_UNROLLED (int distance = 1; distance < QUADS; distance *= 2) {
        peak = larger(peak, swap_quads(peak, distance));
        poison += swap_quads(poison, distance);
    }
    store_quad(out->steps, fused(poison, splat(0), peak * splat(1 / largest_short)));
    const vec factor = splat(largest_short) / peak;
    for (int i = 0; i < vectors; i += 2) {
        const integers both = pair_up(scaled[i] * factor, scaled[i + 1] * factor);
        memcpy(out->pairs[i / 2 * QUADS], &both, sizeof both);
    }
}

/* PV for `spans` vectors of codes, each two vectors of columns, from `part` of a chunk on. */
KVS_INLINE void pv_spans(kvs_type type, int lanes, int spans, size_t part, int column,
                         const kvs_rows *rows, const paired_weights *weights, const float *rescale,
                         float *sums) {
    const size_t inside = (size_t)(column / KVS_CHUNK) * kvs_chunk_bytes(type);
    const size_t byte = rows->offset + inside, bytes = spans * kvs_chunk_bytes(type);
    integers added[KVS_QUAD][PV_VECTORS / 2][2] = {0};
    for (int first = 0; first < rows->count; first += 2 * QUADS) {
        for (int i = 0; i < QUADS; i++) {
            if (part == 0)
                prefetch_piece(rows, inside * rows->count + (first + 2 * i) * bytes, first + 2 * i,
                               2, inside, bytes);
            FOR_UNROLLED (int span = 0; span < spans; span++) {
                const size_t at = byte + span * kvs_chunk_bytes(type);
                integers pairs[2];
                interleave(load_codes(type, rows->at[first + i] + at, part),
                           load_codes(type, rows->at[first + i + QUADS] + at, part), pairs);
                FOR_UNROLLED (int lane = 0; lane < lanes; lane++) {
                    const integers weight = splat_pair(weights[span].pairs[first / 2 + i][lane]);
                    added[lane][span][0] = add_pairs(added[lane][span][0], pairs[0], weight);
                    added[lane][span][1] = add_pairs(added[lane][span][1], pairs[1], weight);
                }
            }
        }
    }
    FOR_UNROLLED (int lane = 0; lane < lanes; lane++) {
        float *sum = sums + (size_t)lane * rows->dim + column;
        FOR_UNROLLED (int i = 0; i < 2 * spans; i++, sum += VECTOR) {
            const vec ordered = to_floats((ints)in_column_order(added[lane][i / 2], i % 2));
            store(sum, fused(load(sum), splat(rescale[lane]),
                             ordered * splat(weights[i / 2].steps[lane])));
        }
    }
}

KVS_INLINE void pv_codes(kvs_type type, int lanes, const kvs_rows *given, const float *weights,
                         const float *rescale, float *sums) {
    const kvs_rows rows = *given;
    paired_weights rounded[2];
    size_t byte = rows.offset;
    for (int column = 0; column < rows.dim; byte += kvs_chunk_bytes(type)) {
        round_weights(&rows, byte, weights, &rounded[0]);
        if (PV_VECTORS * VECTOR == 2 * KVS_CHUNK && column + 2 * KVS_CHUNK <= rows.dim) {
            round_weights(&rows, byte += kvs_chunk_bytes(type), weights, &rounded[1]);
            pv_spans(type, lanes, PV_VECTORS / 2, 0, column, &rows, rounded, rescale, sums);
            column += 2 * KVS_CHUNK;
            continue;
        }
        FOR_UNROLLED (size_t part = 0; part < CHUNK_VECTORS / 2; part++, column += 2 * VECTOR)
            pv_spans(type, lanes, 1, part, column, &rows, rounded, rescale, sums);
    }
}
