/* Attention on packed pages, over the vector operations of the including tier.
 *
 * The codes stay integers. Each page's steps are folded into the queries, and each row's scale into
 * its weight, and both are rounded to signed bytes to meet the codes in a byte dot product. */

enum {
    STRIP_VECTORS = KVS_CODE_STRIP / VECTOR,
    RUN_VECTORS = KVS_RUN / VECTOR,
    /* The vectors of a pass: for keys as many sums as the registers hold, and for values no more
     * than a chunk of channels. */
    PASS_VECTORS = PV_VECTORS,
    VALUE_VECTORS = PASS_VECTORS < (int)CHUNK_VECTORS ? (int)PASS_VECTORS : (int)CHUNK_VECTORS,
    /* A block is the words that fill a line of a plane of one bit. */
    BLOCK_WORDS = KVS_CHUNK / KVS_CODE_WORD,
    RUN_WORDS = KVS_RUN / KVS_CODE_WORD,
    /* Wider codes could saturate a byte product, and would outdo the rounded queries. */
    MOST_PRODUCT_BITS = 6
};

/* A vector of words from one block of a plane, moved up to bit `up`. */
KVS_INLINE words load_plane(int bits, int up, const uint8_t *block, int word) {
    const int place = word * bits, down = place % 8 - up;
    const words line = (words)load((const float *)(block + (size_t)(place / 8) * KVS_CODE_LINE));
    return (down < 0 ? line << -down : line >> down) & (uint16_t)(kvs_each_byte(bits) << up);
}

/* A core has few misses in flight, and drops the prefetches that find no room. So each stage takes
 * a share of a later entry's front, at the pace of its own work. */
KVS_INLINE void fetch_lines(const uint8_t **ahead, size_t lines) {
    FOR_UNROLLED (size_t i = 0; i < lines; i++, *ahead += KVS_CACHE_LINE) kvs_prefetch(*ahead);
}

/* A matrix of one or two planes, at some block. */
typedef struct planes {
    const uint8_t *high, *low;
} planes;

KVS_INLINE planes planes_at(int bits, planes from, size_t blocks, size_t bytes) {
    const int high_bits = kvs_plane_bits(bits);
    return (planes){from.high + blocks * high_bits * KVS_CODE_LINE + bytes,
                    from.low + blocks * (bits - high_bits) * KVS_CODE_LINE + bytes};
}

KVS_INLINE words load_planes(int bits, planes block, int word) {
    const int high_bits = kvs_plane_bits(bits), low_bits = bits - high_bits;
    const words high = load_plane(high_bits, low_bits, block.high, word);
    return low_bits ? high | load_plane(low_bits, 0, block.low, word) : high;
}

KVS_INLINE integers splat_word(const void *at) {
    int32_t word;
    memcpy(&word, at, sizeof word);
    return (integers)((ints){0} + word);
}

/* The sums of a pass. A tier without a byte dot product moves its own to the totals now and then.
 */
typedef struct pass_sums {
    integers recent[KVS_QUAD][PASS_VECTORS];
    ints totals[KVS_QUAD][PASS_VECTORS];
} pass_sums;

/* Factors are words, [depth / KVS_CODE_WORD][KVS_QUAD]. */
enum { FACTOR_WORD = KVS_QUAD * KVS_CODE_WORD };

/* How many words a 16-bit sum holds. */
KVS_INLINE int narrow_words(int bits) { return BLOCK_WORDS >> kvs_max(bits - 4, 0); }

KVS_INLINE void add_word(int lanes, int vectors, bool widens, const words *codes,
                         const int8_t *factors, pass_sums *sums) {
    FOR_UNROLLED (size_t lane = 0; lane < (size_t)lanes; lane++) {
        const integers factor = splat_word(factors + lane * KVS_CODE_WORD);
        FOR_UNROLLED (int i = 0; i < vectors; i++) {
            integers *recent = &sums->recent[lane][i];
            *recent = add_byte_products(*recent, (integers)codes[i], factor);
            if (!widens || WIDE_BYTE_SUMS) continue;
            sums->totals[lane][i] += (ints)finish_byte_products(*recent);
            *recent = (integers)(ints){0};
        }
    }
}

/* A lane's product is offset + unit * (factors . codes). */
typedef struct product {
    int8_t *factors;
    float units[KVS_QUAD], offsets[KVS_QUAD];
} product;

/* Unless `start` is 0, the 16-bit sums started from it and have not been widened. */
KVS_INLINE vec product_of(const product *terms, const pass_sums *sums, int start, size_t lane,
                          size_t i) {
    const ints sum = WIDE_BYTE_SUMS || start
                         ? (ints)finish_byte_products(sums->recent[lane][i]) - 2 * start
                         : sums->totals[lane][i];
    return fused(to_floats(sum), splat(terms->units[lane]), splat(terms->offsets[lane]));
}

KVS_INLINE vec across_quads(vec x) {
    FOR_UNROLLED (int distance = 1; distance < QUADS; distance *= 2) x += swap_quads(x, distance);
    return x;
}

KVS_INLINE vec larger_neighbours(vec a, vec b) { return larger(evens(a, b), odds(a, b)); }

KVS_INLINE vec largest_of_lanes(const vec x[KVS_QUAD]) {
    vec top = larger_neighbours(larger_neighbours(x[0], x[1]), larger_neighbours(x[2], x[3]));
    FOR_UNROLLED (int distance = 1; distance < QUADS; distance *= 2)
        top = larger(top, swap_quads(top, distance));
    return top;
}

KVS_INLINE void set_peaks(kvs_page_lanes *page, const vec peaks[KVS_QUAD]) {
    const vec peak = larger(largest_of_lanes(peaks), splat(least_peak));
    store_quad(page->peaks, peak);
    store_quad(page->inverses, splat(INT8_MAX) / peak);
}

/* What the first rounding misses is at most half of its unit, and this brings it to a byte. */
static const float second_rounding = 2 * INT8_MAX;

/* Rounds numbers[lane][depth], times steps[depth] in f16 unless that is NULL, to the factors. Each
 * lane's peak is the largest byte. With `missed` it rounds what those bytes miss instead. Returns
 * each lane's sum over the runs of depths that have a bit in `runs`. */
KVS_INLINE vec round_factors(bool missed, int lanes, kvs_page_lanes *page, const float *numbers,
                             const uint8_t *steps, size_t depth, unsigned runs, int8_t *factors) {
    const vec rounder = splat(0x1.8p23F);
    vec inverses[KVS_QUAD];
    integers whole[KVS_QUAD] = {0};
    ints totals = {0};
    FOR_UNROLLED (int lane = 0; lane < lanes; lane++) inverses[lane] = splat(page->inverses[lane]);
    for (size_t first = 0; first < depth / VECTOR; first += CHUNK_VECTORS) {
        if (steps) fetch_lines(&page->next, 3);
        integers sums = {0};
        FOR_UNROLLED (size_t i = 0; i < CHUNK_VECTORS; i++) {
            const size_t at = first + i;
            const vec step = steps ? load_stored(KVS_F16, steps, at) : splat(1);
            FOR_UNROLLED (size_t lane = 0; lane < (size_t)lanes; lane++) {
                const vec number = load(numbers + lane * depth + at * VECTOR) * step;
                vec own = fused(number, inverses[lane], rounder);
                if (missed)
                    own = fused(fused(number, inverses[lane], rounder - own),
                                splat(second_rounding), rounder);
                whole[lane] = (integers)((unsigned_ints)own - (unsigned_ints)rounder);
            }
            const integers bytes = pack_quads(whole);
            store((float *)factors + at * VECTOR, (vec)bytes);
            const int counts = steps || runs >> at / RUN_VECTORS & 1;
            sums = add_byte_products(sums, (integers)((ints){0} + counts * 0x01010101), bytes);
        }
        totals += (ints)finish_byte_products(sums);
    }
    return across_quads(to_floats(totals));
}

/* Codes of `bits` are taken from their middle, which keeps the factors' rounding errors from adding
 * up on one side. */
KVS_INLINE void set_terms(const kvs_page_lanes *page, vec totals, int bits, float scale,
                          vec offsets, product *terms) {
    const vec unit = splat_quad(page->peaks) * splat(scale / INT8_MAX);
    store_quad(terms->units, unit);
    store_quad(terms->offsets, fused(totals, unit * splat(-kvs_middle_code(bits)), offsets));
}

/* ---- QK ---- */

/* Sets logits[lane][KVS_PAGE] to the product with a matrix of keys, or adds that to them. Of the
 * lines that it reads, it leaves two bits' worth for the other stages to prefetch. */
KVS_INLINE void multiply_keys(int bits, int lanes, size_t vectors, size_t rows,
                              const uint8_t *codes, size_t depth, const uint8_t **ahead,
                              const product *terms, bool adds, float *logits) {
    const size_t blocks = depth / KVS_CHUNK;
    const uint8_t *next = *ahead;
    const planes all = {codes, codes + depth * rows * kvs_plane_bits(bits) / 8};
    for (size_t row = 0; row < rows; row += vectors * VECTOR) {
        pass_sums sums = {0};
        for (size_t block = 0; block < blocks; block++) {
            FOR_UNROLLED (int word = 0; word < BLOCK_WORDS; word++) {
                words own[PASS_VECTORS];
                FOR_UNROLLED (size_t i = 0; i < vectors; i++) {
                    const size_t strip = row / KVS_CODE_STRIP + i / STRIP_VECTORS;
                    own[i] = load_planes(bits,
                                         planes_at(bits, all, strip * blocks + block,
                                                   i % STRIP_VECTORS * sizeof(vec)),
                                         word);
                }
                const int lines = (bits - 2) * (int)vectors / STRIP_VECTORS; /* in a block */
                fetch_lines(&next, (word + 1) * lines / BLOCK_WORDS - word * lines / BLOCK_WORDS);
                add_word(lanes, (int)vectors, (word + 1) % narrow_words(bits) == 0, own,
                         terms->factors + (block * BLOCK_WORDS + word) * FACTOR_WORD, &sums);
            }
        }
        FOR_UNROLLED (size_t lane = 0; lane < (size_t)lanes; lane++) {
            FOR_UNROLLED (size_t i = 0; i < vectors; i++) {
                float *at = logits + lane * KVS_PAGE + row + i * VECTOR;
                store(at, product_of(terms, &sums, 0, lane, i) + (adds ? load(at) : splat(-0.0F)));
            }
        }
    }
    *ahead = next;
}

/* ---- PV ---- */

/* A block of a run is two strips of channels. */
KVS_INLINE void multiply_values(int bits, int lanes, const kvs_page_lanes *page,
                                const product *terms, float *restrict out) {
    const kvs_packed_shape shape = *page->entry.shape;
    const size_t width = shape.values.outputs;
    const uint8_t *codes = page->entry.values, *means = page->entry.front + shape.mean_at;
    const planes all = {codes, codes + kvs_plane_bytes(&shape.values, kvs_plane_bits(bits))};
    const unsigned runs = page->runs;
    /* Weights are not negative, so from here a 16-bit sum holds a whole page of narrow codes. */
    const int16_t start = !WIDE_BYTE_SUMS && bits <= 4 ? INT16_MIN : 0;
    for (size_t block = 0; block < width / KVS_CHUNK; block++) {
        FOR_UNROLLED (size_t first = 0; first < CHUNK_VECTORS; first += VALUE_VECTORS) {
            pass_sums sums = {0};
            FOR_UNROLLED (int i = 0; i < KVS_QUAD * VALUE_VECTORS; i++)
                sums.recent[i % KVS_QUAD][i / KVS_QUAD] = (integers)((shorts){0} + start);
            for (unsigned left = runs; left; left &= left - 1) {
                const size_t run = (unsigned)__builtin_ctz(left);
                FOR_UNROLLED (int word = 0; word < RUN_WORDS; word++) {
                    words own[VALUE_VECTORS];
                    FOR_UNROLLED (size_t i = 0; i < VALUE_VECTORS; i++) {
                        const size_t at = run * shape.run_bytes + i % STRIP_VECTORS * sizeof(vec);
                        own[i] = load_planes(bits, planes_at(bits, all, block, at),
                                             (int)(first + i) / STRIP_VECTORS * RUN_WORDS + word);
                    }
                    const int line = (int)first / STRIP_VECTORS * RUN_WORDS + word;
                    FOR_UNROLLED (int i = 0; i < VALUE_VECTORS / STRIP_VECTORS; i++) {
                        if (line + i * RUN_WORDS < bits)
                            kvs_prefetch(page->ahead[run] +
                                         (block * bits + line + i * RUN_WORDS) * KVS_CODE_LINE);
                    }
                    const bool widens = (word + 1) % kvs_min(narrow_words(bits), RUN_WORDS) == 0;
                    add_word(lanes, VALUE_VECTORS, widens && !start, own,
                             terms->factors + (run * RUN_WORDS + word) * FACTOR_WORD, &sums);
                }
            }
            FOR_UNROLLED (size_t i = 0; i < VALUE_VECTORS; i++) {
                const size_t vector = block * CHUNK_VECTORS + first + i;
                const vec mean = load_stored(KVS_BF16, means, vector);
                FOR_UNROLLED (size_t lane = 0; lane < (size_t)lanes; lane++) {
                    float *at = out + lane * width + vector * VECTOR;
                    store(at, fused(mean, splat(page->masses[lane]), load(at)) +
                                  product_of(terms, &sums, start, lane, i));
                }
            }
        }
    }
}

typedef struct multiplier {
    void (*keys)(const uint8_t *codes, size_t depth, const uint8_t **ahead, const product *terms,
                 bool adds, float *logits);
    void (*values)(const kvs_page_lanes *page, const product *terms, float *out);
} multiplier;

#define FOR_BITS(X) X(2) X(3) X(4) X(5) X(6)
#define DEFINE_MULTIPLIER(BITS, LANES)                                                             \
    static void keys_##BITS##_##LANES(const uint8_t *codes, size_t depth, const uint8_t **ahead,   \
                                      const product *terms, bool adds, float *logits) {            \
        multiply_keys(BITS, LANES, PASS_VECTORS, KVS_PAGE, codes, depth, ahead, terms, adds,       \
                      logits);                                                                     \
    }                                                                                              \
    static void values_##BITS##_##LANES(const kvs_page_lanes *page, const product *terms,          \
                                        float *out) {                                              \
        multiply_values(BITS, LANES, page, terms, out);                                            \
    }
#define DEFINE_MULTIPLIERS(BITS) DEFINE_MULTIPLIER(BITS, 2) DEFINE_MULTIPLIER(BITS, 4)
FOR_BITS(DEFINE_MULTIPLIERS)
#define MULTIPLIERS(BITS)                                                                          \
    [BITS] = {{keys_##BITS##_2, values_##BITS##_2}, {keys_##BITS##_4, values_##BITS##_4}},
/* By bits, and by whether there are over two lanes. */
static const multiplier multipliers[MOST_PRODUCT_BITS + 1][2] = {FOR_BITS(MULTIPLIERS)};

#define IN_PAIRS(lanes, body, ...)                                                                 \
    (assert((lanes) > 0 && (lanes) <= KVS_QUAD),                                                   \
     (lanes) > 2 ? body(4, __VA_ARGS__) : body(2, __VA_ARGS__))

/* Sets the peaks of the queries times the steps, and the logits of a key whose codes are `code`. */
KVS_INLINE void fold_queries(int lanes, kvs_page_lanes *page, size_t dim, float code) {
    const uint8_t *grid = page->entry.front, *ahead = page->next;
    page->next += dim * 2 * sizeof(float);
    vec offsets[KVS_QUAD] = {0}, peaks[KVS_QUAD] = {0};
    for (size_t i = 0; i < dim / VECTOR; i++) {
        const vec step = load_stored(KVS_F16, grid, dim / VECTOR + i);
        const vec middle = fused(step, splat(code), load_stored(KVS_F16, grid, i));
        kvs_prefetch(ahead + i * 2 * sizeof(vec));
        kvs_prefetch(ahead + (i * 2 + 1) * sizeof(vec));
        FOR_UNROLLED (size_t lane = 0; lane < (size_t)lanes; lane++) {
            const vec query = load(page->queries + lane * dim + i * VECTOR);
            offsets[lane] = fused(query, middle, offsets[lane]);
            peaks[lane] = larger(magnitude(query * step), peaks[lane]);
        }
    }
    set_peaks(page, peaks);
    store_quad(page->offsets, across_quads(fold_floats(offsets)));
}

static void fold_packed(kvs_page_lanes *page) {
    const kvs_matrix *keys = &page->entry.shape->keys;
    IN_PAIRS(page->lanes, fold_queries, page, keys->depth, kvs_middle_code(keys->bits));
}

KVS_INLINE void qk_lanes(int lanes, kvs_page_lanes *page) {
    const kvs_matrix keys = page->entry.shape->keys;
    const size_t dim = keys.depth, codes_at = kvs_grid_bytes(&keys);
    const uint8_t *front = page->entry.front, *steps = front + codes_at / 2;
    _Alignas(vec) int8_t factors[KVS_QUAD * KVS_MOST_PACKED_WIDTH];
    product terms = {.factors = factors};
    vec totals = round_factors(false, lanes, page, page->queries, steps, dim, 0, factors);
    /* Wide codes are two matrices: the high four bits, and the rest. */
    const int high_bits = keys.bits > MOST_PRODUCT_BITS ? KVS_CODE_BITS : 0;
    const int bits = keys.bits - high_bits;
    const size_t at = codes_at + kvs_plane_bytes(&keys, high_bits);
    set_terms(page, totals, bits, 1, splat_quad(page->offsets), &terms);
    multipliers[bits][lanes > 2].keys(front + at, dim, &page->next, &terms, false, *page->scores);
    for (int turn = 0; high_bits && turn < 2; turn++) {
        if (turn) totals = round_factors(true, lanes, page, page->queries, steps, dim, 0, factors);
        set_terms(page, totals, high_bits, (float)(1 << bits) / (turn ? second_rounding : 1),
                  splat(0), &terms);
        multipliers[high_bits][lanes > 2].keys(front + codes_at, dim, &page->next, &terms, true,
                                               *page->scores);
    }
}

static void qk_packed(kvs_page_lanes *page) { IN_PAIRS(page->lanes, qk_lanes, page); }

KVS_INLINE bool weigh_lanes(int lanes, kvs_page_lanes *page, const float *max,
                            const float *limits) {
    const size_t scales_at = page->entry.shape->scales_at;
    const uint8_t *scales = page->entry.front + scales_at, *ahead = page->next;
    vec peaks[KVS_QUAD] = {0}, of_runs[KVS_RUNS], mass = splat(0), top = splat(KVS_HEADROOM);
    FOR_UNROLLED (size_t lane = 0; lane < (size_t)lanes; lane++) {
        vec highest = splat(-INFINITY);
        FOR_UNROLLED (size_t row = 0; row < KVS_PAGE; row += VECTOR)
            highest = larger(load(page->scores[lane] + row), highest);
        top = larger(highest - splat(max[lane]), top);
    }
    if (differs(top, splat(KVS_HEADROOM))) return false;
    enum { EXP_ROWS = KVS_QUAD * VECTOR };
    /* In a rolled loop of its own, or the registers spill. */
    _Pragma("GCC unroll 1") for (size_t at = 0; at < (size_t)lanes * KVS_PAGE; at += EXP_ROWS) {
        float *scores = (float *)page->scores + at;
        vec own[KVS_QUAD];
        if (ahead < page->end) fetch_lines(&ahead, VECTOR / lanes);
        FOR_UNROLLED (size_t i = 0; i < KVS_QUAD; i++)
            own[i] = load(scores + i * VECTOR) - splat(max[at / KVS_PAGE]);
        exp_of_each(KVS_QUAD, own);
        FOR_UNROLLED (size_t i = 0; i < KVS_QUAD; i++) store(scores + i * VECTOR, own[i]);
    }
    FOR_UNROLLED (size_t run = 0; run < KVS_RUNS; run++) {
        vec added[KVS_QUAD] = {0};
        FOR_UNROLLED (size_t i = 0; i < RUN_VECTORS; i++) {
            const vec scale =
                scales_at ? load_stored(KVS_BF16, scales, run * RUN_VECTORS + i) : splat(1);
            FOR_UNROLLED (size_t lane = 0; lane < (size_t)lanes; lane++) {
                float *at = page->scores[lane] + run * KVS_RUN + i * VECTOR;
                const vec weight = load(at);
                added[lane] = weight + (i ? added[lane] : splat(-0.0F));
                peaks[lane] = larger(weight * scale, peaks[lane]);
                store(at, weight * scale);
            }
        }
        of_runs[run] = fold_floats(added);
    }
    unsigned heavy = 0, runs = 0; /* a bit for each lane of each run */
    FOR_UNROLLED (int run = 0; run < KVS_RUNS; run += QUADS) {
        const vec masses = fold_quads(of_runs + run), limit = splat_quad(limits);
        heavy |= differs(larger(masses, limit), limit) << run * KVS_QUAD;
        mass += masses;
    }
    FOR_UNROLLED (int run = 0; run < KVS_RUNS; run++)
        runs |= (unsigned)((heavy >> run * KVS_QUAD & ((1U << page->lanes) - 1)) != 0) << run;
    page->runs = runs;
    while (ahead < page->end) fetch_lines(&ahead, 1);
    store_quad(page->masses, across_quads(mass));
    set_peaks(page, peaks);
    return true;
}

static bool weigh_packed(kvs_page_lanes *page, const float *max, const float *limits) {
    return IN_PAIRS(page->lanes, weigh_lanes, page, max, limits);
}

KVS_INLINE void pv_lanes(int lanes, kvs_page_lanes *page, float *sums) {
    if (!page->runs) { /* the mean is then a row like any other, as in skim */
        const uint8_t *mean = page->entry.front + page->entry.shape->mean_at;
        const kvs_rows row = {&mean, 0, 1, page->entry.shape->values.outputs, .stream = mean};
        pv_rows(KVS_BF16, lanes, &row, page->masses, (float[]){1, 1, 1, 1}, sums);
        return;
    }
    const int bits = page->entry.shape->values.bits;
    _Alignas(vec) int8_t factors[KVS_QUAD * KVS_PAGE];
    product terms = {.factors = factors};
    const vec totals =
        round_factors(false, lanes, page, *page->scores, NULL, KVS_PAGE, page->runs, factors);
    set_terms(page, totals, bits, 1, splat(0), &terms);
    multipliers[bits][lanes > 2].values(page, &terms, sums);
}

static void pv_packed(kvs_page_lanes *page, float *sums) {
    IN_PAIRS(page->lanes, pv_lanes, page, sums);
}

static void unpack(const kvs_matrix *given, const uint8_t *from, const float *lows,
                   const float *steps, const float *means, float *out) {
    const kvs_matrix codes = *given;
    for (size_t depth = 0; depth < (size_t)codes.depth; depth += KVS_CODE_WORD) {
        for (size_t output = 0; output < (size_t)codes.outputs; output += VECTOR) {
            unsigned_ints word = {0};
            for (int left = codes.bits, bits, shift; left; left -= bits) {
                const uint8_t *at = from + kvs_word_place(&codes, left, depth, output, &shift);
                bits = kvs_plane_bits(left);
                word = word << bits |
                       ((unsigned_ints)load((const float *)at) >> shift & kvs_each_byte(bits));
            }
            FOR_UNROLLED (size_t i = 0; i < KVS_CODE_WORD; i++)
                store(out + (depth + i) * codes.outputs + output,
                      fused(to_floats((ints)(word >> 8 * i & UINT8_MAX)), splat(steps[depth + i]),
                            splat(lows[depth + i]) + load(means + output)));
        }
    }
}
