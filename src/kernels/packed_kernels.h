/* Attention on packed pages, over the vector operations of the including tier.
 *
 * The codes stay integers. Each page's steps are folded into the queries, and each row's scale into
 * its weight, and both are rounded to signed bytes to meet the codes in a byte dot product. */

enum {
    PAGE_VECTORS = KVS_PAGE / VECTOR,
    /* Enough sums in flight to hide the latency of a dot product. */
    PASS_VECTORS = STRIP_VECTORS > 2 ? STRIP_VECTORS : 2,
    BLOCK_WORDS = KVS_BLOCK_DEPTH / KVS_CODE_WORD
};

/* Four depths of a vector of outputs, from one block of a plane, moved up to bit `up`. */
KVS_INLINE words load_plane(int bits, int up, const uint8_t *block, int word) {
    const int place = word * bits, down = place % 8 - up;
    const words line = (words)load((const float *)(block + (size_t)(place / 8) * KVS_CODE_LINE));
    return (down < 0 ? line << -down : line >> down) & (uint16_t)(((1 << bits) - 1) * 0x0101 << up);
}

/* From a plane's block to the same one of the pass's vector number `i`. */
KVS_INLINE size_t vector_offset(int bits, size_t blocks, size_t i) {
    return i / STRIP_VECTORS * blocks * bits * KVS_CODE_LINE + i % STRIP_VECTORS * sizeof(vec);
}

/* How many words a tier without a byte dot product can add up before it widens the sums. */
KVS_INLINE int words_in_16_bits(int bits) { return BLOCK_WORDS >> kvs_max(bits - 4, 0); }

KVS_INLINE void multiply_pass(int bits, int lanes, size_t blocks, const uint8_t *high,
                              const uint8_t *low, ptrdiff_t ahead, const int8_t *factors,
                              ints totals[KVS_QUAD][PASS_VECTORS]) {
    const int high_bits = kvs_high_bits(bits), low_bits = bits - high_bits;
    integers sums[KVS_QUAD][PASS_VECTORS] = {0};
    for (size_t block = 0; block < blocks; block++) {
        FOR_UNROLLED (int word = 0; word < BLOCK_WORDS; word++) {
            words codes[PASS_VECTORS];
            FOR_UNROLLED (size_t i = 0; i < PASS_VECTORS; i++) {
                const uint8_t *own_high = high + vector_offset(high_bits, blocks, i);
                const uint8_t *own_low = low + vector_offset(low_bits, blocks, i);
                codes[i] = load_plane(high_bits, low_bits, own_high, word);
                if (low_bits) codes[i] |= load_plane(low_bits, 0, own_low, word);
                if (i % STRIP_VECTORS || word >= bits) continue;
                kvs_prefetch(word < high_bits
                                 ? own_high + ahead + (size_t)word * KVS_CODE_LINE
                                 : own_low + ahead + (size_t)(word - high_bits) * KVS_CODE_LINE);
            }
            FOR_UNROLLED (size_t lane = 0; lane < (size_t)lanes; lane++) {
                int32_t factor;
                memcpy(&factor, factors + lane * KVS_BLOCK_DEPTH + word * sizeof factor,
                       sizeof factor);
                FOR_UNROLLED (int i = 0; i < PASS_VECTORS; i++) {
                    sums[lane][i] = add_byte_products(sums[lane][i], (integers)codes[i],
                                                      (integers)((ints){0} + factor));
                    if (WIDE_BYTE_SUMS || (word + 1) % words_in_16_bits(bits)) continue;
                    totals[lane][i] += (ints)finish_byte_products(sums[lane][i]);
                    sums[lane][i] = (integers)(ints){0};
                }
            }
        }
        high += (size_t)high_bits * KVS_CODE_LINE;
        low += (size_t)low_bits * KVS_CODE_LINE;
        factors += (size_t)KVS_QUAD * KVS_BLOCK_DEPTH;
    }
    FOR_UNROLLED (int lane = 0; WIDE_BYTE_SUMS && lane < lanes; lane++) {
        FOR_UNROLLED (int i = 0; i < PASS_VECTORS; i++) totals[lane][i] = (ints)sums[lane][i];
    }
}

/* out[lane][outputs] = out * keep + offset + unit * (factors . codes) */
typedef struct product {
    const int8_t *factors; /* [depth / KVS_BLOCK_DEPTH][KVS_QUAD][KVS_BLOCK_DEPTH] */
    const float *keeps;    /* NULL overwrites */
    float units[KVS_QUAD], offsets[KVS_QUAD];
} product;

KVS_INLINE void multiply_matrix(int bits, int lanes, const kvs_page_lanes *page,
                                const kvs_matrix *codes, const product *terms, float *out) {
    const size_t blocks = codes->depth / KVS_BLOCK_DEPTH, outputs = codes->outputs;
    const uint8_t *high = page->entry + codes->high_at, *low = page->entry + codes->low_at;
    const ptrdiff_t ahead = (intptr_t)page->ahead - (intptr_t)page->entry;
    const float *keeps = terms->keeps;
    for (size_t first = 0; first < outputs; first += (size_t)PASS_VECTORS * VECTOR) {
        ints totals[KVS_QUAD][PASS_VECTORS] = {0};
        multiply_pass(bits, lanes, blocks, high, low, ahead, terms->factors, totals);
        high += vector_offset(kvs_high_bits(bits), blocks, PASS_VECTORS);
        low += vector_offset(bits - kvs_high_bits(bits), blocks, PASS_VECTORS);
        FOR_UNROLLED (size_t lane = 0; lane < (size_t)lanes; lane++) {
            FOR_UNROLLED (size_t i = 0; i < PASS_VECTORS; i++) {
                float *at = out + lane * outputs + first + i * VECTOR;
                const vec added = fused(to_floats(totals[lane][i]), splat(terms->units[lane]),
                                        splat(terms->offsets[lane]));
                store(at, keeps ? fused(load(at), splat(keeps[lane]), added) : added);
            }
        }
    }
}

typedef void multiplier(const kvs_page_lanes *page, const kvs_matrix *codes, const product *terms,
                        float *out);

#define FOR_BITS(X) X(2) X(3) X(4) X(5) X(6)
#define DEFINE_MULTIPLIER(BITS, LANES)                                                             \
    static void multiply_##BITS##_##LANES(const kvs_page_lanes *page, const kvs_matrix *codes,     \
                                          const product *terms, float *out) {                      \
        multiply_matrix(BITS, LANES, page, codes, terms, out);                                     \
    }
#define DEFINE_MULTIPLIERS(BITS) DEFINE_MULTIPLIER(BITS, 2) DEFINE_MULTIPLIER(BITS, 4)
FOR_BITS(DEFINE_MULTIPLIERS)
#define MULTIPLIERS(BITS) [BITS] = {multiply_##BITS##_2, multiply_##BITS##_4},
/* By bits, and by whether there are over two lanes. */
static multiplier *const multipliers[KVS_MOST_PACKED_BITS + 1][2] = {FOR_BITS(MULTIPLIERS)};

KVS_INLINE vec largest_across_quads(vec x) {
    FOR_UNROLLED (int distance = 1; distance < QUADS; distance *= 2)
        x = larger(x, swap_quads(x, distance));
    return x;
}

/* Rounds numbers[lane][depth] to the factors, with each lane's peak at the largest byte. Codes are
 * then taken from their middle, which keeps the rounding errors from adding up on one side. */
KVS_INLINE void round_factors(int lanes, const float *numbers, size_t depth,
                              const vec peaks[KVS_QUAD], int bits, vec scale, vec offsets,
                              product *terms) {
    const vec peak = larger(largest_across_quads(fold_largest(peaks)), splat(least_peak));
    const vec rounder = splat(0x1.8p23F), unit = peak * scale * splat(1.0F / INT8_MAX);
    float inverses[KVS_QUAD];
    vec totals[KVS_QUAD] = {0};
    store_quad(inverses, splat(INT8_MAX) / peak);
    for (size_t first = 0; first < depth; first += KVS_CHUNK) {
        FOR_UNROLLED (size_t lane = 0; lane < (size_t)lanes; lane++) {
            vec whole[CHUNK_VECTORS];
            FOR_UNROLLED (size_t i = 0; i < CHUNK_VECTORS; i++) {
                const vec number = load(numbers + lane * depth + first + i * VECTOR);
                whole[i] = fused(number, splat(inverses[lane]), rounder) - rounder;
                totals[lane] += whole[i];
            }
            store_bytes((int8_t *)terms->factors + first * KVS_QUAD + lane * KVS_CHUNK, whole);
        }
    }
    store_quad(terms->units, unit);
    store_quad(terms->offsets, fused(across_quads(fold_floats(totals)),
                                     unit * splat(-kvs_middle_code(bits)), offsets));
}

KVS_INLINE void qk_lanes(int lanes, const kvs_page_lanes *page, const float *queries, int bits,
                         float *logits) {
    const kvs_matrix *keys = &page->shape->keys;
    const size_t dim = keys->depth;
    const uint8_t *steps = page->entry + page->shape->steps_at;
    _Alignas(vec) float folded[KVS_QUAD * KVS_MOST_PACKED_WIDTH];
    _Alignas(vec) int8_t factors[KVS_QUAD * KVS_MOST_PACKED_WIDTH];
    vec offsets[KVS_QUAD] = {0}, peaks[KVS_QUAD] = {0};
    kvs_prefetch_bytes(page->ahead, keys->high_at);
    for (size_t i = 0; i < dim / VECTOR; i++) {
        const vec step = load_stored(KVS_F16, steps, i);
        const vec middle =
            fused(step, splat(kvs_middle_code(keys->bits)), load_stored(KVS_F16, page->entry, i));
        FOR_UNROLLED (size_t lane = 0; lane < (size_t)lanes; lane++) {
            const vec query = load(queries + lane * dim + i * VECTOR);
            store(folded + lane * dim + i * VECTOR, query * step);
            offsets[lane] = fused(query, middle, offsets[lane]);
            peaks[lane] = larger(magnitude(query * step), peaks[lane]);
        }
    }
    product terms = {.factors = factors};
    round_factors(lanes, folded, dim, peaks, bits, splat((float)(1 << (keys->bits - bits))),
                  across_quads(fold_floats(offsets)), &terms);
    multipliers[bits][lanes > 2](page, keys, &terms, logits);
}

static void qk_packed(const kvs_page_lanes *page, const float *queries, bool coarse,
                      float *logits) {
    assert(page->lanes > 0 && page->lanes <= KVS_QUAD);
    const int bits = coarse ? KVS_LEAST_KEY_BITS : page->shape->keys.bits;
    if (page->lanes > 2) {
        qk_lanes(4, page, queries, bits, logits);
    } else {
        qk_lanes(2, page, queries, bits, logits);
    }
}

static void hide_rows(float *logits, int lanes, uint64_t rows) {
    for (int lane = 0; lane < lanes; lane++) {
        FOR_UNROLLED (int row = 0; row < KVS_PAGE; row += VECTOR, logits += VECTOR)
            store(logits, keep_where(load(logits), (unsigned)(rows >> row)) +
                              keep_where(splat(-INFINITY), (unsigned)(~rows >> row)));
    }
}

static void weigh_logits(const float *logits, int lanes, const float *references, float *masses) {
    vec sums[KVS_QUAD] = {0};
    FOR_UNROLLED (size_t lane = 0; lane < KVS_QUAD; lane++) {
        if (lane >= (size_t)lanes) break;
        const vec shift = splat(bits_of_one - bits_per_nat * references[lane]);
        FOR_UNROLLED (size_t row = 0; row < KVS_PAGE; row += VECTOR)
            sums[lane] += weight_from_bits(
                fused(load(logits + lane * KVS_PAGE + row), splat(bits_per_nat), shift));
    }
    store_quad(masses, across_quads(fold_floats(sums)));
}

KVS_INLINE void pv_lanes(int lanes, const kvs_page_lanes *page, float *logits, float *max,
                         float *sum, float *sums) {
    const kvs_packed_shape *shape = page->shape;
    vec tops[KVS_QUAD] = {0}, added[KVS_QUAD] = {0}, peaks[KVS_QUAD] = {0};
    kvs_prefetch_bytes(page->ahead + shape->scales_at, KVS_PAGE * sizeof(uint16_t));
    FOR_UNROLLED (size_t lane = 0; lane < (size_t)lanes; lane++) {
        tops[lane] = splat(-INFINITY);
        FOR_UNROLLED (size_t row = 0; row < KVS_PAGE; row += VECTOR)
            tops[lane] = larger(load(logits + lane * KVS_PAGE + row), tops[lane]);
    }
    const vec top = larger(largest_across_quads(fold_largest(tops)), splat_quad(max));
    const vec shift = zero_where_below(top, top, -0x1.fffffep127F);
    const vec keep = exp_negative(splat_quad(max) - shift);
    float shifts[KVS_QUAD], keeps[KVS_QUAD];
    store_quad(shifts, shift);
    store_quad(keeps, keep);
    store_quad(max, top);
    for (size_t i = 0; i < PAGE_VECTORS; i++) {
        const vec scale = load_stored(KVS_BF16, page->entry + shape->scales_at, i);
        FOR_UNROLLED (size_t lane = 0; lane < (size_t)lanes; lane++) {
            float *at = logits + lane * KVS_PAGE + i * VECTOR;
            const vec weight = exp_negative(load(at) - splat(shifts[lane]));
            added[lane] += weight;
            store(at, weight * scale);
            peaks[lane] = larger(weight * scale, peaks[lane]);
        }
    }
    store_quad(sum, fused(splat_quad(sum), keep, across_quads(fold_floats(added))));
    _Alignas(vec) int8_t factors[KVS_QUAD * KVS_PAGE];
    product terms = {.factors = factors, .keeps = keeps};
    round_factors(lanes, logits, KVS_PAGE, peaks, shape->values.bits, splat(1), splat(0), &terms);
    multipliers[shape->values.bits][lanes > 2](page, &shape->values, &terms, sums);
}

static void pv_packed(const kvs_page_lanes *page, float *logits, float *max, float *sum,
                      float *sums) {
    assert(page->lanes > 0 && page->lanes <= KVS_QUAD && !page->shape->latent);
    if (page->lanes > 2) {
        pv_lanes(4, page, logits, max, sum, sums);
    } else {
        pv_lanes(2, page, logits, max, sum, sums);
    }
}

KVS_INLINE ints load_word(const kvs_matrix *codes, int bits, const uint8_t *plane, int depth,
                          int output) {
    int shift;
    const uint8_t *at = plane + kvs_plane_place(codes, bits, depth, output, &shift);
    return (ints)load((const float *)at) >> shift & ((1 << bits) - 1) * 0x01010101;
}

static void unpack(const kvs_matrix *codes, const uint8_t *entry, const float *lows,
                   const float *steps, float *out) {
    const int high_bits = kvs_high_bits(codes->bits), low_bits = codes->bits - high_bits;
    const size_t outputs = codes->outputs;
    for (int depth = 0; depth < codes->depth; depth += KVS_CODE_WORD) {
        for (int output = 0; output < codes->outputs; output += VECTOR) {
            ints word = load_word(codes, high_bits, entry + codes->high_at, depth, output)
                        << low_bits;
            if (low_bits) word |= load_word(codes, low_bits, entry + codes->low_at, depth, output);
            FOR_UNROLLED (int i = 0; i < KVS_CODE_WORD; i++)
                store(out + (depth + i) * outputs + output,
                      fused(to_floats(word >> 8 * i & UINT8_MAX), splat(steps[depth + i]),
                            splat(lows[depth + i])));
        }
    }
}
