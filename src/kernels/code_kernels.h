/* The kernels that weigh rows by skim's codes, over the vector operations of the including tier.
 * The logits come from those of packed pages. */

/* Schraudolph's exp: a float's bits are nearly linear in its log. It errs upwards only. */
static const float bits_per_nat = 0x1p23F * 1.44269504F, bits_of_one = 127 * 0x1p23F;

KVS_INLINE vec weight_from_bits(vec bits) {
    /* `smaller` gives its second argument for a NaN. */
    bits = smaller(bits, splat(bits_of_one + KVS_MOST_WEIGHT * 0x1p23F));
    bits = larger(bits, splat(bits_of_one + KVS_LEAST_WEIGHT * 0x1p23F));
    return (vec) __builtin_convertvector(bits, ints);
}

/* Writes one lane's weights, and returns their sum. A plain page has no cap and all its rows. */
KVS_INLINE vec weigh_page(bool plain, const kvs_scan *scan, int page, int lane, const float *logits,
                          float *weights) {
    const vec shift = splat(bits_of_one - bits_per_nat * scan->references[lane]);
    const int rows = plain ? KVS_PAGE : scan->shape->rows;
    vec sum = splat(0);
    for (int row = 0; row < rows; row += VECTOR) {
        vec logit = load(logits + row);
        if (!plain && scan->softcap > 0) logit = capped(logit, scan->softcap);
        vec weight = weight_from_bits(fused(logit, splat(bits_per_nat), shift));
        if (!plain) weight = keep_where(weight, (unsigned)(scan->rows[page] >> row));
        store(weights + row, weight);
        sum += weight;
    }
    return sum;
}

/* How far each lane's logits may lie below the true ones. */
KVS_INLINE vec find_slack(int lanes, const kvs_code_shape *shape, const kvs_page_lanes *page) {
    const kvs_code_errors *errors = kvs_errors_of(shape, page->entry.front);
    const size_t dim = shape->dim;
    vec squares[KVS_QUAD] = {0};
    for (size_t i = 0; i < dim / VECTOR; i++) {
        const vec step = load_stored(KVS_F16, page->entry.front, dim / VECTOR + i);
        FOR_UNROLLED (size_t lane = 0; lane < (size_t)lanes; lane++) {
            const vec folded = load(page->queries + lane * dim + i * VECTOR) * step;
            squares[lane] = fused(folded, folded, squares[lane]);
        }
    }
    return fused(square_root(across_quads(fold_floats(squares))), splat(errors->residual),
                 splat_quad(page->peaks) * splat(errors->code_sum / 2 / INT8_MAX));
}

/* Codes are taken from 0, not from their middle, as the certified errors are. */
KVS_INLINE void scan_pages(int lanes, const kvs_scan *scan, const kvs_weights *weights,
                           float *mass) {
    const kvs_code_shape shape = *scan->shape;
    _Alignas(vec) int8_t factors[KVS_QUAD * KVS_MAX_WIDTH];
    product terms = {.factors = factors};
    kvs_page_lanes own = {.queries = scan->queries};
    vec total = splat(0);
    for (int page = 0; page < weights->pages; page++) {
        const uint8_t *entry = scan->entries[page], *codes = entry + shape.codes_at;
        own.entry.front = (uint8_t *)entry;
        own.next = scan->entries[page + KVS_SCAN_AHEAD];
        own.end = own.next + shape.bytes;
        fold_queries(lanes, &own, shape.dim, 0);
        const vec slack = shape.certified ? find_slack(lanes, &shape, &own) : splat(0);
        round_factors(false, lanes, &own, own.queries, entry + shape.codes_at / 2, shape.dim, 0,
                      factors);
        set_terms(&own, splat(0), 0, 1, splat_quad(own.offsets) + slack, &terms);
        if (shape.rows == KVS_PAGE) {
            multipliers[KVS_CODE_BITS][lanes > 2].keys(codes, shape.dim, &own.next, &terms, false,
                                                       *own.scores);
        } else {
            multiply_keys(KVS_CODE_BITS, lanes, STRIP_VECTORS, shape.rows, codes, shape.dim,
                          &own.next, &terms, false, *own.scores);
        }
        const bool plain = scan->rows[page] == UINT64_MAX && scan->softcap == 0;
        vec sums[KVS_QUAD] = {0};
        FOR_UNROLLED (int lane = 0; lane < lanes; lane++) {
            if (lane == weights->lanes) break;
            float *out = weights->at + lane * weights->lane_stride + (size_t)page * shape.rows;
            sums[lane] = plain ? weigh_page(true, scan, page, lane, own.scores[lane], out)
                               : weigh_page(false, scan, page, lane, own.scores[lane], out);
        }
        while (own.next < own.end) fetch_lines(&own.next, 1);
        total += fold_floats(sums) * (shape.certified ? exp_negative(-slack) : splat(1));
    }
    store_quad(mass, across_quads(total));
}

static void scan_codes(const kvs_scan *scan, const kvs_weights *weights, float *mass) {
    assert(weights->page_rows == scan->shape->rows);
    IN_PAIRS(weights->lanes, scan_pages, scan, weights, mass);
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

static float unmark_heavy(const float *weights, int pages, int page_rows, float limit,
                          uint64_t *rows) {
    vec sums[KVS_QUAD] = {0};
    for (int page = 0; page < pages; page++) {
        uint64_t light = 0;
        vec sum = splat(0);
        for (int row = 0; row < page_rows; row += VECTOR, weights += VECTOR) {
            light |= (uint64_t)differs(larger(load(weights), splat(limit)), load(weights)) << row;
            sum += (vec)((ints)load(weights) & (load(weights) < splat(limit)));
        }
        rows[page] &= light;
        *sums += sum;
    }
    return across_quads(fold_floats(sums))[0];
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
