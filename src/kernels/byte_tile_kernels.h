/* Integer prefill on byte tiles, over the vector operations of the including tier. */

enum {
    TILE_VECTORS = KVS_TILE_ROWS / VECTOR,
    CHUNK_WORDS = KVS_CHUNK / KVS_CODE_WORD,
    /* Vectors that a GEMM's pass takes with four lanes: as many sums as the registers hold. */
    TILE_PASS = PV_VECTORS
};

/* A tier with 16-bit sums adds up a whole chunk before it widens them. Each sum takes half of the
 * chunk's channels, so by Cauchy-Schwarz it fits if those halves of a key and a query are no longer
 * than this. Rounding adds at most 2 to each. Most rows are within it at their full scale. */
static const float longest_key_half = 126, longest_query_half = 253;

/* ---- Rounding ---- */

/* Byte i of each word is the nearest integer to numbers[i], plus `zero`. */
KVS_INLINE vec round_to_words(const vec numbers[KVS_CODE_WORD], int zero) {
    unsigned_ints word = {0};
    FOR_UNROLLED (int i = 0; i < KVS_CODE_WORD; i++)
        word |= ((unsigned_ints)(numbers[i] + splat(0x1.8p23F + (float)zero)) & UINT8_MAX) << 8 * i;
    return (vec)word;
}

static void average_keys(const float *keys, const kvs_byte_tile *tile) {
    const size_t dim = tile->key_dim;
    for (size_t first = 0; first < dim; first += KVS_QUAD) {
        vec sums[KVS_QUAD] = {0};
        for (size_t page = 0; page < KVS_TILE_PAGES; page++) {
            FOR_UNROLLED (size_t i = 0; i < KVS_QUAD; i++) {
                FOR_UNROLLED (size_t row = 0; row < KVS_PAGE; row += VECTOR)
                    sums[i] += load(keys + (page * dim + first + i) * KVS_PAGE + row);
            }
        }
        store_quad(tile->key_mean + first,
                   across_quads(fold_floats(sums)) * splat(1.0F / KVS_TILE_ROWS));
    }
}

/* Centres and balances a vector of rows, and returns their units. */
KVS_INLINE vec centre_keys(float *keys, const float *balance, const kvs_byte_tile *tile) {
    vec peaks[KVS_CODE_WORD] = {0}, longest = splat(0);
    for (size_t first = 0; first < (size_t)tile->key_dim; first += KVS_CHUNK) {
        vec squares[2] = {0};
        for (size_t word = first; word < first + KVS_CHUNK; word += KVS_CODE_WORD) {
            FOR_UNROLLED (size_t i = 0; i < KVS_CODE_WORD; i++) {
                float *at = keys + (word + i) * KVS_PAGE;
                const vec key =
                    (load(at) - splat(tile->key_mean[word + i])) * splat(balance[word + i]);
                store(at, key);
                peaks[i] = larger(magnitude(key), peaks[i]);
                squares[i / 2] = fused(key, key, squares[i / 2]);
            }
        }
        longest = larger(larger(squares[0], squares[1]), longest);
    }
    const vec peak = larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3]));
    const vec unit = larger(peak * splat(1.0F / KVS_MOST_TILE_CODE), splat(least_peak));
    return WIDE_BYTE_SUMS ? unit : larger(square_root(longest) * splat(1 / longest_key_half), unit);
}

static void round_keys(float *keys, const float *balance, const kvs_byte_tile *tile) {
    const size_t dim = tile->key_dim;
    average_keys(keys, tile);
    for (size_t row = 0; row < KVS_TILE_ROWS; row += VECTOR) {
        float *own = keys + row / KVS_PAGE * dim * KVS_PAGE + row % KVS_PAGE;
        const vec unit = centre_keys(own, balance, tile), inverse = splat(1) / unit;
        store(tile->key_units + row, unit);
        for (size_t first = 0; first < dim; first += KVS_CODE_WORD) {
            vec numbers[KVS_CODE_WORD];
            FOR_UNROLLED (size_t i = 0; i < KVS_CODE_WORD; i++)
                numbers[i] = load(own + (first + i) * KVS_PAGE) * inverse;
            store((float *)(tile->keys + first * KVS_TILE_ROWS) + row,
                  round_to_words(numbers, KVS_KEY_ZERO));
        }
    }
}

static void round_values(const float *values, const kvs_byte_tile *tile) {
    const size_t dim = tile->value_dim;
    for (size_t column = 0; column < dim; column += VECTOR, values += VECTOR) {
        vec sum = splat(0), low = load(values), high = low, numbers[KVS_CODE_WORD];
        for (size_t row = 0; row < KVS_TILE_ROWS; row += KVS_CODE_WORD) {
            FOR_UNROLLED (size_t i = 0; i < KVS_CODE_WORD; i++)
                numbers[i] = load(values + (row + i) * dim);
            sum += numbers[0] + numbers[1] + (numbers[2] + numbers[3]);
            low = smaller(smaller(smaller(numbers[0], numbers[1]), smaller(numbers[2], numbers[3])),
                          low);
            high = larger(larger(larger(numbers[0], numbers[1]), larger(numbers[2], numbers[3])),
                          high);
        }
        const vec mean = sum * splat(1.0F / KVS_TILE_ROWS), peak = larger(high - mean, mean - low);
        const vec unit = larger(peak * splat(1.0F / KVS_MOST_TILE_CODE), splat(least_peak));
        const vec inverse = splat(1) / unit;
        store(tile->value_mean + column, mean);
        store(tile->value_units + column, unit);
        for (size_t row = 0; row < KVS_TILE_ROWS; row += KVS_CODE_WORD) {
            FOR_UNROLLED (size_t i = 0; i < KVS_CODE_WORD; i++)
                numbers[i] = (load(values + (row + i) * dim) - mean) * inverse;
            store((float *)(tile->values + row * dim) + column, round_to_words(numbers, 0));
        }
    }
}

static void round_tile(float *keys, const float *values, const float *balance,
                       const kvs_byte_tile *tile) {
    assert(tile->key_dim % KVS_CHUNK == 0 && tile->value_dim % KVS_CHUNK == 0);
    round_keys(keys, balance, tile);
    round_values(values, tile);
}

/* One chunk of a query, over the balance. */
KVS_INLINE void load_query(const float *query, const float *balance, vec factor,
                           vec numbers[CHUNK_VECTORS]) {
    FOR_UNROLLED (size_t i = 0; i < CHUNK_VECTORS; i++)
        numbers[i] = load(query + i * VECTOR) / load(balance + i * VECTOR) * factor;
}

/* The sums of the numbers that stand first or second in their words, and of the others. */
KVS_INLINE void sum_halves(vec numbers, float halves[2]) {
    float sums[KVS_CODE_WORD];
    store_quad(sums, across_quads(numbers));
    halves[0] = sums[0] + sums[1];
    halves[1] = sums[2] + sums[3];
}

KVS_INLINE float unit_of_query(const float *query, const float *balance, size_t dim) {
    vec peaks[KVS_QUAD] = {splat(least_peak)}, numbers[CHUNK_VECTORS];
    float longest = 0, halves[2];
    for (size_t first = 0; first < dim; first += KVS_CHUNK) {
        vec squares = splat(0);
        load_query(query + first, balance + first, splat(1), numbers);
        FOR_UNROLLED (size_t i = 0; i < CHUNK_VECTORS; i++) {
            peaks[0] = larger(magnitude(numbers[i]), peaks[0]);
            squares = fused(numbers[i], numbers[i], squares);
        }
        if (WIDE_BYTE_SUMS) continue;
        sum_halves(squares, halves);
        longest = fmaxf(longest, fmaxf(halves[0], halves[1]));
    }
    return fmaxf(largest_of_lanes(peaks)[0] / INT8_MAX, sqrtf(longest) / longest_query_half);
}

static void round_lanes(const kvs_byte_lanes *lanes, const float *balance, int key_dim) {
    const size_t dim = key_dim, chunks = dim / KVS_CHUNK;
    for (size_t lane = 0; lane < (size_t)lanes->count; lane++) {
        const float *query = lanes->queries + lane * dim;
        const size_t first = lane / KVS_QUAD * chunks * KVS_QUAD + lane % KVS_QUAD;
        lanes->units[lane] = unit_of_query(query, balance, dim);
        lanes->starts[first] = 0;
        for (size_t chunk = 0; chunk < chunks; chunk++) {
            vec numbers[CHUNK_VECTORS];
            int8_t *codes = lanes->codes + (first + chunk * KVS_QUAD) * KVS_CHUNK;
            load_query(query + chunk * KVS_CHUNK, balance + chunk * KVS_CHUNK,
                       splat(1 / lanes->units[lane]), numbers);
            store_bytes(codes, numbers);
            int halves[2] = {0};
            for (int i = 0; i < KVS_CHUNK; i += KVS_CODE_WORD) {
                halves[0] -= (codes[i] + codes[i + 1]) * KVS_KEY_ZERO;
                halves[1] -= (codes[i + 2] + codes[i + 3]) * KVS_KEY_ZERO;
            }
            if (WIDE_BYTE_SUMS) {
                lanes->starts[first] += halves[0] + halves[1];
            } else {
                const uint16_t wrapped[2] = {(uint16_t)halves[0], (uint16_t)halves[1]};
                memcpy(&lanes->starts[first + chunk * KVS_QUAD], wrapped, sizeof wrapped);
            }
        }
    }
}

/* ---- QK and the softmax ---- */

/* Each stage runs for a whole batch of lanes before the next, so that no lane's chain of dependent
 * steps stalls the core. A lane's logits are its scores * its unit + its offset. */
typedef struct lane_batch {
    _Alignas(vec) uint8_t weights[KVS_LANE_BATCH][KVS_TILE_ROWS];
    float offsets[KVS_LANE_BATCH], tops[KVS_LANE_BATCH], slopes[KVS_LANE_BATCH];
    float highest[KVS_LANE_BATCH]; /* logit */
    float masses[KVS_LANE_BATCH], keeps[KVS_LANE_BATCH], weight_units[KVS_LANE_BATCH];
    int32_t raises[KVS_LANE_BATCH];
} lane_batch;

typedef vec quad_scores[KVS_QUAD][TILE_VECTORS];

KVS_INLINE void qk_pass(const kvs_byte_tile *tile, size_t first_row, const int8_t *codes,
                        const int32_t *starts, ints dots[KVS_QUAD][TILE_PASS]) {
    const uint8_t *keys = tile->keys + first_row * KVS_CODE_WORD;
    integers sums[KVS_QUAD][TILE_PASS];
    FOR_UNROLLED (int lane = 0; lane < KVS_QUAD; lane++) {
        FOR_UNROLLED (int i = 0; i < TILE_PASS; i++) {
            sums[lane][i] = splat_word(starts + lane);
            dots[lane][i] = (ints){0};
        }
    }
    const int8_t *end = codes + (size_t)tile->key_dim * KVS_QUAD;
    do {
        FOR_UNROLLED (int lane = 0; !WIDE_BYTE_SUMS && lane < KVS_QUAD; lane++) {
            FOR_UNROLLED (int i = 0; i < TILE_PASS; i++) sums[lane][i] = splat_word(starts + lane);
        }
        FOR_UNROLLED (size_t word = 0; word < CHUNK_WORDS; word++) {
            integers own[TILE_PASS];
            FOR_UNROLLED (size_t i = 0; i < TILE_PASS; i++)
                own[i] = (integers)load((const float *)keys + word * KVS_TILE_ROWS + i * VECTOR);
            FOR_UNROLLED (size_t lane = 0; lane < KVS_QUAD; lane++) {
                const integers query = splat_word(codes + lane * KVS_CHUNK + word * KVS_CODE_WORD);
                FOR_UNROLLED (int i = 0; i < TILE_PASS; i++)
                    sums[lane][i] = add_byte_products(sums[lane][i], own[i], query);
            }
        }
        FOR_UNROLLED (int lane = 0; lane < KVS_QUAD; lane++) {
            FOR_UNROLLED (int i = 0; i < TILE_PASS; i++)
                dots[lane][i] = (ints)finish_byte_products(sums[lane][i]) +
                                (WIDE_BYTE_SUMS ? (ints){0} : dots[lane][i]);
        }
        keys += (size_t)KVS_CHUNK * KVS_TILE_ROWS;
        starts += KVS_QUAD;
    } while ((codes += (size_t)KVS_QUAD * KVS_CHUNK) < end);
}

/* The scores become the logits themselves. */
static void cap_quad(const float *units, float cap, quad_scores scores, lane_batch *batch,
                     size_t first) {
    for (size_t lane = 0; lane < KVS_QUAD; lane++) {
        const vec unit = splat(units[lane]), offset = splat(batch->offsets[first + lane]);
        for (int i = 0; i < TILE_VECTORS; i++)
            scores[lane][i] = capped(fused(scores[lane][i], unit, offset), cap);
    }
    const vec top = capped(splat_quad(batch->highest + first), cap);
    store_quad(batch->highest + first, top);
    store_quad(batch->tops + first, top);
    store_quad(batch->slopes + first, splat(bits_per_nat));
}

/* For the lanes from `lane`, which have the batch's places from `first`. */
__attribute__((noinline)) static void score_quad(const kvs_byte_tile *tile,
                                                 const kvs_byte_lanes *lanes, size_t lane,
                                                 quad_scores scores, lane_batch *batch,
                                                 size_t first) {
    const size_t dim = tile->key_dim;
    const float *queries = lanes->queries + lane * dim, *key_units = tile->key_units;
    vec offsets[KVS_QUAD] = {0}, tops[KVS_QUAD];
    for (size_t column = 0; column < dim; column += KVS_CHUNK) {
        FOR_UNROLLED (size_t at = column; at < column + KVS_CHUNK; at += VECTOR) {
            FOR_UNROLLED (size_t i = 0; i < KVS_QUAD; i++)
                offsets[i] =
                    fused(load(queries + i * dim + at), load(tile->key_mean + at), offsets[i]);
        }
    }
    const vec offset = across_quads(fold_floats(offsets));
    FOR_UNROLLED (int i = 0; i < KVS_QUAD; i++) tops[i] = splat(-INFINITY);
    for (size_t vector = 0; vector < TILE_VECTORS; vector += TILE_PASS) {
        ints dots[KVS_QUAD][TILE_PASS];
        qk_pass(tile, vector * VECTOR, lanes->codes + lane * dim,
                lanes->starts + lane * dim / KVS_CHUNK, dots);
        FOR_UNROLLED (size_t j = 0; j < TILE_PASS; j++) {
            const vec unit = load(key_units + (vector + j) * VECTOR);
            FOR_UNROLLED (int i = 0; i < KVS_QUAD; i++) {
                const vec score = to_floats(dots[i][j]) * unit;
                scores[i][vector + j] = score;
                tops[i] = larger(score, tops[i]);
            }
        }
    }
    const vec top = largest_of_lanes(tops), unit = splat_quad(lanes->units + lane);
    store_quad(batch->offsets + first, offset);
    store_quad(batch->tops + first, top);
    store_quad(batch->slopes + first, unit * splat(bits_per_nat));
    store_quad(batch->highest + first, fused(top, unit, offset));
}

/* A tile's highest logit gets this weight. Schraudolph's exp is then as far above the true one as
 * it is on average, so the errors of the other weights, of up to 4%, cancel. */
static const float top_weight = 112;

/* Writes the weights in bytes, and each lane's sum of them before rounding. */
__attribute__((noinline)) static void weigh_quad(quad_scores scores, lane_batch *batch,
                                                 size_t first) {
    const vec least = splat(bits_of_one + KVS_LEAST_WEIGHT * 0x1p23F);
    vec sums[KVS_QUAD] = {0};
    FOR_UNROLLED (size_t lane = 0; lane < KVS_QUAD; lane++) {
        const vec slope = splat(batch->slopes[first + lane]);
        const vec shift = fused(splat(batch->tops[first + lane]), -slope,
                                splat((float)kvs_float_bits(top_weight)));
        FOR_UNROLLED (size_t vector = 0; vector < TILE_VECTORS; vector += KVS_CODE_WORD) {
            vec weights[KVS_CODE_WORD];
            FOR_UNROLLED (size_t i = 0; i < KVS_CODE_WORD; i++)
                weights[i] = (vec) __builtin_convertvector(
                    larger(fused(scores[lane][vector + i], slope, shift), least), ints);
            const vec added = weights[0] + weights[1] + (weights[2] + weights[3]);
            sums[lane] = added + (vector ? sums[lane] : splat(-0.0F));
            store((float *)(batch->weights[first + lane] + vector * VECTOR),
                  (vec)pack_bytes(weights[0], weights[1], weights[2], weights[3]));
        }
    }
    store_quad(batch->masses + first, across_quads(fold_floats(sums)));
}

/* The online softmax's step, for a vector of lanes. */
KVS_INLINE void update_lanes(const kvs_byte_lanes *lanes, size_t lane, lane_batch *batch,
                             size_t first) {
    const vec top = load(batch->highest + first), old_max = load(lanes->max + lane);
    const vec max = larger(top, old_max), keep = exp_negative(old_max - max);
    const vec unit = exp_negative(top - max) * splat(1 / top_weight);
    const vec mass = load(batch->masses + first) * unit;
    const vec sum = fused(load(lanes->sum + lane), keep, mass);
    store(lanes->max + lane, max);
    store(lanes->sum + lane, sum);
    store(batch->keeps + first, keep);
    store(batch->weight_units + first, unit);
    store(batch->masses + first, mass);

    /* A weight that was rounded to 0 is light, unless nothing is to be skipped. */
    const vec limit = larger(splat(lanes->light_share) / larger(unit, splat(least_peak)) * sum,
                             splat(lanes->light_share ? 1 : 0));
    const ints raise = 128 - __builtin_convertvector(smaller(limit, splat(128)), ints);
    store((float *)batch->raises + first, (vec)((words)(raise | raise << 16) * 0x0101));
}

/* Returns a bit for each word of rows that is not light for the whole quad. Adding its lane's raise
 * to a weight sets the high bit unless it is light. */
KVS_INLINE uint32_t find_heavy(const lane_batch *batch, size_t first) {
    typedef uint8_t bytes __attribute__((vector_size(sizeof(vec))));
    uint32_t heavy = 0;
    FOR_UNROLLED (size_t word = 0; word < KVS_TILE_WORDS; word += VECTOR) {
        bytes any = {0};
        FOR_UNROLLED (size_t i = 0; i < KVS_QUAD; i++)
            any |= (bytes)load((const float *)batch->weights[first + i] + word) +
                   (bytes)splat_word(batch->raises + first + i);
        heavy |= differs(to_floats((ints)(any & 0x80)), splat(0)) << word;
    }
    /* Where words go in pairs, an odd count takes in the first light one. */
    return WIDE_BYTE_SUMS ? heavy : heavy | (heavy + __builtin_parity(heavy));
}

/* ---- PV ---- */

/* Adds one lane's dots, for the vector of channels at `column`, to its sums. */
KVS_INLINE void add_dots(const kvs_byte_tile *tile, const lane_batch *batch, size_t lane,
                         size_t column, ints dots, float *sums) {
    const vec centred = to_floats(dots) * load(tile->value_units + column);
    const vec kept = load(sums + column) * splat(batch->keeps[lane]);
    store(sums + column,
          fused(centred, splat(batch->weight_units[lane]),
                fused(load(tile->value_mean + column), splat(batch->masses[lane]), kept)));
}

/* With 32-bit sums, those of a few vectors of channels stay in registers through all the words. */
KVS_INLINE void pv_wide_pass(size_t vectors, const kvs_byte_tile *tile, const lane_batch *batch,
                             size_t first, uint32_t heavy, size_t column, float *sums) {
    const size_t dim = tile->value_dim;
    const float *values = (const float *)tile->values + column;
    integers added[KVS_QUAD][TILE_PASS] = {0};
    for (; heavy; heavy &= heavy - 1) {
        const size_t word = (unsigned)__builtin_ctz(heavy);
        const uint8_t *weights = batch->weights[first] + word * KVS_CODE_WORD;
        integers own[TILE_PASS];
        FOR_UNROLLED (size_t i = 0; i < vectors; i++)
            own[i] = (integers)load(values + word * dim + i * VECTOR);
        FOR_UNROLLED (size_t lane = 0; lane < KVS_QUAD; lane++) {
            const integers weight = splat_word(weights + lane * KVS_TILE_ROWS);
            FOR_UNROLLED (size_t i = 0; i < vectors; i++)
                added[lane][i] = add_byte_products(added[lane][i], weight, own[i]);
        }
    }
    FOR_UNROLLED (size_t lane = 0; lane < KVS_QUAD; lane++) {
        FOR_UNROLLED (size_t i = 0; i < vectors; i++)
            add_dots(tile, batch, first + lane, column + i * VECTOR, (ints)added[lane][i],
                     sums + lane * dim);
    }
}

enum { NARROW_VECTORS = 8 * CHUNK_VECTORS };

/* 16 bits hold the products of two words. Then their weights take the registers, not the sums. */
KVS_INLINE void pv_narrow_pass(size_t vectors, const kvs_byte_tile *tile, const lane_batch *batch,
                               size_t first, uint32_t heavy, size_t column, float *sums) {
    const size_t dim = tile->value_dim;
    ints added[NARROW_VECTORS][KVS_QUAD];
    for (size_t i = 0; i < vectors; i++) {
        FOR_UNROLLED (int lane = 0; lane < KVS_QUAD; lane++) added[i][lane] = (ints){0};
        __asm__(""); /* or this becomes a call of memset */
    }
    while (heavy) {
        const float *rows[2];
        integers weights[2][KVS_QUAD];
        FOR_UNROLLED (int j = 0; j < 2; j++, heavy &= heavy - 1) {
            const size_t word = (unsigned)__builtin_ctz(heavy);
            rows[j] = (const float *)tile->values + word * dim + column;
            FOR_UNROLLED (size_t lane = 0; lane < KVS_QUAD; lane++)
                weights[j][lane] = splat_word(batch->weights[first + lane] + word * KVS_CODE_WORD);
        }
        _Pragma("GCC unroll 2") for (size_t i = 0; i < vectors; i++) {
            const integers own[] = {(integers)load(rows[0] + i * VECTOR),
                                    (integers)load(rows[1] + i * VECTOR)};
            FOR_UNROLLED (int lane = 0; lane < KVS_QUAD; lane++) {
                integers sum = {0};
                FOR_UNROLLED (int j = 0; j < 2; j++)
                    sum = add_byte_products(sum, weights[j][lane], own[j]);
                added[i][lane] += (ints)finish_byte_products(sum);
            }
        }
    }
    for (size_t i = 0; i < vectors; i++) {
        FOR_UNROLLED (size_t lane = 0; lane < KVS_QUAD; lane++)
            add_dots(tile, batch, first + lane, column + i * VECTOR, added[i][lane],
                     sums + lane * dim);
    }
}

__attribute__((noinline)) static void pv_quad(const kvs_byte_tile *given,
                                              const lane_batch *restrict batch, size_t first,
                                              uint32_t heavy, float *restrict sums) {
    const kvs_byte_tile tile = *given;
    for (int left = tile.value_dim / VECTOR; left > 0;
         left -= WIDE_BYTE_SUMS ? TILE_PASS : NARROW_VECTORS) {
        const size_t column = tile.value_dim - left * VECTOR;
        if (!WIDE_BYTE_SUMS) {
            pv_narrow_pass(kvs_min(left, NARROW_VECTORS), &tile, batch, first, heavy, column, sums);
        } else if (TILE_PASS <= (int)CHUNK_VECTORS || left >= TILE_PASS) {
            pv_wide_pass(TILE_PASS, &tile, batch, first, heavy, column, sums);
        } else {
            pv_wide_pass(TILE_PASS / 2, &tile, batch, first, heavy, column, sums);
        }
    }
}

static int attend_byte_tile(const kvs_byte_tile *tile, const kvs_byte_lanes *lanes,
                            const uint8_t *ahead) {
    assert(lanes->count > 0 && lanes->count % KVS_QUAD == 0);
    const size_t lane_bytes = kvs_byte_tile_bytes(tile->key_dim, tile->value_dim) / lanes->count;
    lane_batch batch;
    quad_scores scores[2];
    uint32_t heavy[KVS_LANE_BATCH / KVS_QUAD];
    int light = 0;
    memset(batch.highest, 0, sizeof batch.highest); /* for a short batch's spare lanes */
    memset(batch.masses, 0, sizeof batch.masses);
    for (size_t lane = 0; lane < (size_t)lanes->count; lane += KVS_LANE_BATCH) {
        const size_t count = kvs_min(KVS_LANE_BATCH, lanes->count - (int)lane);
        /* A quad is weighed one turn after it is scored. */
        for (size_t i = 0, turn = 0; i <= count; i += KVS_QUAD, turn ^= 1) {
            if (i < count) {
                kvs_prefetch_bytes(ahead + lane_bytes * (lane + i), lane_bytes * KVS_QUAD);
                score_quad(tile, lanes, lane + i, scores[turn], &batch, i);
                if (lanes->softcap > 0)
                    cap_quad(lanes->units + lane + i, lanes->softcap, scores[turn], &batch, i);
            }
            if (i) weigh_quad(scores[!turn], &batch, i - KVS_QUAD);
        }
        for (size_t i = 0; i < count; i += VECTOR) update_lanes(lanes, lane + i, &batch, i);
        for (size_t i = 0; i < count; i += KVS_QUAD) heavy[i / KVS_QUAD] = find_heavy(&batch, i);
        for (size_t i = 0; i < count; i += KVS_QUAD) {
            pv_quad(tile, &batch, i, heavy[i / KVS_QUAD],
                    lanes->sums + (lane + i) * tile->value_dim);
            light += __builtin_popcount(~heavy[i / KVS_QUAD]);
        }
    }
    return light * KVS_CODE_WORD * KVS_QUAD;
}
