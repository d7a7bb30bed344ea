/* The kernels that weigh rows by their codes, over the vector operations of the including tier. */

enum { STRIP_VECTORS = KVS_CODE_STRIP / VECTOR };

KVS_INLINE vec across_quads(vec x) {
    FOR_UNROLLED (int distance = 1; distance < QUADS; distance *= 2) x += swap_quads(x, distance);
    return x;
}

/* A page's logit is offset + unit * (rounded query . codes). */
typedef struct page_terms {
    float units[KVS_QUAD], offsets[KVS_QUAD], slacks[KVS_QUAD];
} page_terms;

/* Takes the page's scales into the queries, and rounds those to [chunks][KVS_QUAD][KVS_CHUNK]
 * bytes. */
KVS_INLINE void round_queries(bool certified, int lanes, const kvs_scan *scan, const uint8_t *entry,
                              page_terms *terms, int8_t *rounded) {
    const size_t dim = scan->shape->dim;
    const uint8_t *scales = entry + kvs_row_bytes(KVS_F16, (int)dim);
    vec offsets[KVS_QUAD] = {0}, peaks[KVS_QUAD] = {0}, squares[KVS_QUAD] = {0};
    for (size_t column = 0; column < dim; column += VECTOR) {
        const vec zero = load_stored(KVS_F16, entry, column / VECTOR);
        const vec scale = load_stored(KVS_F16, scales, column / VECTOR);
        FOR_UNROLLED (int lane = 0; lane < lanes; lane++) {
            const vec query = load(scan->queries + lane * dim + column), scaled = query * scale;
            offsets[lane] = fused(query, zero, offsets[lane]);
            peaks[lane] = larger(magnitude(scaled), peaks[lane]);
            squares[lane] = fused(scaled, scaled, squares[lane]);
        }
    }
    vec peak = larger(fold_largest(peaks), splat(least_peak)), slack = splat(0);
    FOR_UNROLLED (int distance = 1; distance < QUADS; distance *= 2)
        peak = larger(peak, swap_quads(peak, distance));
    const vec unit = peak * splat(1.0F / INT8_MAX);
    if (certified) {
        const kvs_code_errors *errors = kvs_errors_of(scan->shape, entry);
        slack = fused(square_root(across_quads(fold_floats(squares))), splat(errors->residual),
                      unit * splat(errors->code_sum / 2));
    }
    float factors[KVS_QUAD];
    store_quad(factors, splat(INT8_MAX) / peak);
    store_quad(terms->units, unit);
    store_quad(terms->slacks, slack);
    store_quad(terms->offsets, across_quads(fold_floats(offsets)) + slack);
    for (size_t column = 0; column < dim; column += KVS_CHUNK) {
        FOR_UNROLLED (int lane = 0; lane < lanes; lane++) {
            vec scaled[CHUNK_VECTORS];
            FOR_UNROLLED (size_t i = 0; i < CHUNK_VECTORS; i++)
                scaled[i] = load(scan->queries + lane * dim + column + i * VECTOR) *
                            load_stored(KVS_F16, scales, column / VECTOR + i) *
                            splat(factors[lane]);
            store_bytes(rounded + column * KVS_QUAD + (size_t)lane * KVS_CHUNK, scaled);
        }
    }
}

/* A chunk cannot overflow the 16-bit sums of a tier without a byte dot product. */
KVS_INLINE void multiply_chunk(int lanes, const uint8_t *codes, const int8_t *rounded,
                               integers sums[KVS_QUAD][STRIP_VECTORS]) {
    FOR_UNROLLED (size_t word = 0; word < KVS_CHUNK / KVS_CODE_WORD; word++) {
        const float *line = (const float *)(codes + word / 2 * KVS_CODE_LINE);
        words own[STRIP_VECTORS];
        FOR_UNROLLED (size_t i = 0; i < STRIP_VECTORS; i++)
            own[i] = (words)load(line + i * VECTOR) >> (int)word % 2 * KVS_CODE_BITS & 0x0F0F;
        FOR_UNROLLED (int lane = 0; lane < lanes; lane++) {
            int32_t query;
            memcpy(&query, rounded + (size_t)lane * KVS_CHUNK + word * KVS_CODE_WORD, sizeof query);
            FOR_UNROLLED (int i = 0; i < STRIP_VECTORS; i++)
                sums[lane][i] = add_byte_products(sums[lane][i], (integers)own[i],
                                                  (integers)((ints){0} + query));
        }
    }
}

/* dots[lane][KVS_PAGE / VECTOR], from the strip's first row on. */
KVS_INLINE void multiply_strip(int lanes, size_t dim, const uint8_t *codes, const int8_t *rounded,
                               ints *dots) {
    for (size_t column = 0; column < dim; column += KVS_CHUNK) {
        integers sums[KVS_QUAD][STRIP_VECTORS] = {0};
        multiply_chunk(lanes, codes + column / 2 * KVS_CODE_STRIP, rounded + column * KVS_QUAD,
                       sums);
        FOR_UNROLLED (int lane = 0; lane < lanes; lane++) {
            FOR_UNROLLED (int i = 0; i < STRIP_VECTORS; i++) {
                ints *dot = &dots[lane * KVS_PAGE / VECTOR + i];
                *dot = (ints)finish_byte_products(sums[lane][i]) + (column ? *dot : (ints){0});
            }
        }
    }
}

/* Schraudolph's exp: a float's bits are nearly linear in its log. It errs upwards only. */
static const float bits_per_nat = 0x1p23F * 1.44269504F, bits_of_one = 127 * 0x1p23F;

KVS_INLINE vec weight_from_bits(vec bits) {
    /* `smaller` gives its second argument for a NaN. */
    bits = smaller(bits, splat(bits_of_one + KVS_MOST_WEIGHT * 0x1p23F));
    bits = larger(bits, splat(bits_of_one + KVS_LEAST_WEIGHT * 0x1p23F));
    return (vec) __builtin_convertvector(bits, ints);
}

/* Writes one lane's weights, and returns their sum. A plain page has no cap and all its rows. */
KVS_INLINE vec weigh_page(bool plain, const kvs_scan *scan, int page, const page_terms *terms,
                          int lane, const ints *dots, float *weights) {
    const vec unit = splat(terms->units[lane]), offset = splat(terms->offsets[lane]);
    const vec shift = splat(bits_of_one - bits_per_nat * scan->references[lane]);
    const int rows = plain ? KVS_PAGE : scan->shape->rows;
    vec sum = splat(0);
    for (int row = 0; row < rows; row += VECTOR) {
        vec logit = fused(to_floats(dots[row / VECTOR]), unit, offset);
        if (!plain && scan->softcap > 0) logit = capped(logit, scan->softcap);
        vec weight = weight_from_bits(fused(logit, splat(bits_per_nat), shift));
        if (!plain) weight = keep_where(weight, (unsigned)(scan->rows[page] >> row));
        store(weights + row, weight);
        sum += weight;
    }
    return sum;
}

KVS_INLINE void scan_pages(bool certified, int lanes, const kvs_scan *scan,
                           const kvs_weights *weights, float *mass) {
    const kvs_code_shape shape = *scan->shape;
    const size_t strip_bytes = (size_t)shape.dim / 2 * KVS_CODE_STRIP;
    const size_t ahead_bytes =
        kvs_round_up((int)shape.bytes / (shape.rows / KVS_CODE_STRIP), KVS_CACHE_LINE);
    vec total = splat(0);
    for (int page = 0; page < weights->pages; page++) {
        _Alignas(vec) int8_t rounded[KVS_QUAD * KVS_MAX_WIDTH];
        ints dots[KVS_QUAD * KVS_PAGE / VECTOR];
        page_terms terms;
        round_queries(certified, lanes, scan, scan->entries[page], &terms, rounded);
        for (int strip = 0; strip < shape.rows / KVS_CODE_STRIP; strip++) {
            kvs_prefetch_bytes(scan->entries[page + KVS_SCAN_AHEAD] + strip * ahead_bytes,
                               ahead_bytes);
            multiply_strip(lanes, shape.dim,
                           scan->entries[page] + shape.codes_at + strip * strip_bytes, rounded,
                           dots + (size_t)strip * STRIP_VECTORS);
        }
        const bool plain = scan->rows[page] == UINT64_MAX && scan->softcap == 0;
        vec sums[KVS_QUAD] = {0};
        FOR_UNROLLED (int lane = 0; lane < lanes; lane++) {
            const ints *own = dots + lane * KVS_PAGE / VECTOR;
            float *out = weights->at + lane * weights->lane_stride + (size_t)page * shape.rows;
            sums[lane] = plain ? weigh_page(true, scan, page, &terms, lane, own, out)
                               : weigh_page(false, scan, page, &terms, lane, own, out);
        }
        total +=
            fold_floats(sums) * (certified ? exp_negative(-splat_quad(terms.slacks)) : splat(1));
    }
    store_quad(mass, across_quads(total));
}

static void scan_codes(const kvs_scan *scan, const kvs_weights *weights, float *mass) {
    assert(weights->lanes > 0 && weights->lanes <= KVS_QUAD &&
           weights->page_rows == scan->shape->rows);
    if (scan->shape->certified) {
        WITH_LANES(true, weights->lanes, scan_pages, scan, weights, mass);
    } else {
        WITH_LANES(false, weights->lanes, scan_pages, scan, weights, mass);
    }
}

/* ---- Choosing by weight ---- */

KVS_INLINE void mix_lanes(bool adds, int lanes, const kvs_weights *given, const float *factors,
                          float *shares) {
    const kvs_weights weights = *given;
    vec factor[KVS_QUAD];
    FOR_UNROLLED (int lane = 0; lane < lanes; lane++) factor[lane] = splat(factors[lane]);
    for (size_t i = 0; i < (size_t)weights.pages * weights.page_rows; i += VECTOR) {
        vec share = adds ? load(shares + i) : splat(0);
        FOR_UNROLLED (int lane = 0; lane < lanes; lane++)
            share = fused(load(weights.at + lane * weights.lane_stride + i), factor[lane], share);
        store(shares + i, share);
    }
}

static void mix(const kvs_weights *weights, const float *factors, bool adds, float *shares) {
    WITH_LANES(adds, weights->lanes, mix_lanes, weights, factors, shares);
}

static float sum_below(const float *weights, size_t count, float limit) {
    assert(count % KVS_CODE_STRIP == 0);
    vec sums[KVS_QUAD] = {0};
    size_t done = 0;
    for (; done + (size_t)KVS_QUAD * VECTOR <= count; done += (size_t)KVS_QUAD * VECTOR) {
        FOR_UNROLLED (size_t i = 0; i < KVS_QUAD; i++) {
            const vec weight = load(weights + done + i * VECTOR);
            sums[i] += (vec)((ints)weight & (weight < splat(limit)));
        }
    }
    for (; done < count; done += VECTOR)
        sums[0] += (vec)((ints)load(weights + done) & (load(weights + done) < splat(limit)));
    const vec folded = across_quads(fold_floats(sums));
    return (folded[0] + folded[1]) + (folded[2] + folded[3]);
}

static void unmark_heavy(const float *weights, int pages, int page_rows, float limit,
                         uint64_t *rows) {
    for (int page = 0; page < pages; page++) {
        uint64_t light = 0;
        for (int row = 0; row < page_rows; row += VECTOR, weights += VECTOR)
            light |= (uint64_t)differs(larger(load(weights), splat(limit)), load(weights)) << row;
        rows[page] &= light;
    }
}

KVS_INLINE void sum_marked_lanes(const uint64_t *rows, int lanes, const kvs_weights *given,
                                 float *sums) {
    const kvs_weights weights = *given;
    const float *at = weights.at;
    for (int page = 0; page < weights.pages; page++, sums += KVS_QUAD) {
        vec own[KVS_QUAD] = {0};
        for (int row = 0; row < weights.page_rows; row += VECTOR, at += VECTOR) {
            const vec marked = keep_where(splat(1), (unsigned)(rows[page] >> row));
            FOR_UNROLLED (int lane = 0; lane < lanes; lane++)
                own[lane] = fused(load(at + lane * weights.lane_stride), marked, own[lane]);
        }
        store_quad(sums, across_quads(fold_floats(own)));
    }
}

static void sum_marked(const kvs_weights *weights, const uint64_t *rows, float *sums) {
    WITH_LANES(rows, weights->lanes, sum_marked_lanes, weights, sums);
}
