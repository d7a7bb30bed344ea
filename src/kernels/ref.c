/* The kernels in plain C: what each one means, and the tier for CPUs with no other. */
#include <float.h>

#include "kernels/half.h"
#include "kernels/kernels.h"

static float number_at(const uint8_t *row, kvs_type type, int column) {
    const uint8_t *chunk = row + (size_t)(column / KVS_CHUNK) * kvs_chunk_bytes(type);
    const size_t i = (size_t)column % KVS_CHUNK;
    float value;
    switch (type) {
    case KVS_F32: memcpy(&value, chunk + i * sizeof value, sizeof value); return value;
    case KVS_F16: return kvs_from_half(kvs_load_u16(chunk + 2 * i));
    case KVS_BF16: return kvs_from_bfloat(kvs_load_u16(chunk + 2 * i));
    case KVS_F8_E4M3:
        return kvs_from_half(KVS_F8_TO_HALVES((uint16_t)(int8_t)chunk[i])) * KVS_F8_FACTOR;
    case KVS_Q8_0: return kvs_from_half(kvs_load_u16(chunk)) * (float)(int8_t)chunk[2 + i];
    case KVS_Q4_0: /* its first 16 numbers are the low nibbles */
        value = (float)(i < 16 ? chunk[2 + i] & 15 : chunk[2 + i - 16] >> 4);
        return kvs_from_half(kvs_load_u16(chunk)) * (value - 8);
    }
    return NAN;
}

static float element(const kvs_rows *rows, int row, int column) {
    return number_at(rows->at[row] + rows->offset, rows->type, column);
}

static void qk(const kvs_rows *rows, const float *queries, int lanes, float *scores) {
    const size_t stride = kvs_padded(rows->dim);
    for (int row = 0; row < kvs_round_up(rows->count, KVS_STRIP); row++) {
        double dots[KVS_QUAD] = {0}; /* one f32 sum would round more than a vector's lanes do */
        for (int column = 0; column < rows->dim; column++) {
            const double key = element(rows, row, column);
            for (int lane = 0; lane < lanes; lane++)
                dots[lane] += key * queries[lane * stride + column];
        }
        for (int lane = 0; lane < KVS_QUAD; lane++)
            scores[(size_t)row * KVS_QUAD + lane] = (float)dots[lane];
    }
}

static void pv(const kvs_rows *rows, const float *weights, const float *rescale, int lanes,
               float *sums) {
    const size_t stride = kvs_padded(rows->dim);
    for (int column = 0; column < rows->dim; column++) {
        float added[KVS_QUAD] = {0};
        for (int row = 0; row < rows->count; row++) {
            const float value = element(rows, row, column);
            for (int lane = 0; lane < lanes; lane++)
                added[lane] += value * weights[row * KVS_QUAD + lane];
        }
        for (int lane = 0; lane < lanes; lane++) {
            float *sum = &sums[lane * stride + column];
            *sum = *sum * rescale[lane] + added[lane];
        }
    }
}

static void dequantise(const kvs_rows *rows, float *out) {
    for (int row = 0; row < kvs_round_up(rows->count, KVS_STRIP); row++) {
        for (int column = 0; column < (int)kvs_padded(rows->dim); column++)
            *out++ = column < rows->dim ? element(rows, row, column) : 0;
    }
}

static void gemm(const float *a, size_t a_row, size_t a_step, const float *b, int depth, int lanes,
                 const float *rescale, float *c) {
    for (int i = 0; i < KVS_STRIP; i++) {
        for (int lane = 0; lane < lanes; lane++, c++) {
            float sum = 0;
            for (int k = 0; k < depth; k++) sum += a[i * a_row + k * a_step] * b[k * lanes + lane];
            *c = rescale ? *c * rescale[lane] + sum : sum;
        }
    }
}

static void softmax(float *scores, int rows, int lanes, float *max, float *sum, float *rescale) {
    for (int lane = 0; lane < lanes; lane++) {
        float top = max[lane];
        for (int row = 0; row < rows; row++) top = fmaxf(top, scores[row * lanes + lane]);
        const float shift = top == -INFINITY ? 0 : top;
        float added = 0;
        for (int row = 0; row < rows; row++) {
            float *entry = &scores[row * lanes + lane];
            *entry = expf(*entry - shift);
            added += *entry;
        }
        rescale[lane] = expf(max[lane] - shift);
        sum[lane] = sum[lane] * rescale[lane] + added;
        max[lane] = top;
    }
}

static void softcap(float *scores, size_t count, float cap) {
    for (size_t i = 0; i < count; i++) scores[i] = cap * tanhf(scores[i] / cap);
}

static unsigned exceeds(const float *dots, int lanes, const float *factors, const float *slopes,
                        const float *limits) {
    unsigned rows = 0;
    for (int row = 0; row < KVS_STRIP; row++) {
        for (int lane = 0; lane < lanes; lane++) {
            if (!(dots[row * lanes + lane] + factors[row] * slopes[lane] <= limits[lane]))
                rows |= 1U << row;
        }
    }
    return rows;
}

static void to_f16(const float *numbers, int count, uint16_t *halves) {
    for (int i = 0; i < count; i++) halves[i] = kvs_to_half(numbers[i]);
}

static uint64_t scan_mask(const uint8_t *entries, kvs_type type, int count, bool *biased) {
    uint64_t visible = 0;
    for (int i = 0; i < count; i++) {
        const float entry = number_at(entries, type, i);
        if (entry == -INFINITY) continue;
        visible |= UINT64_C(1) << i;
        if (entry != 0) *biased = true;
    }
    return visible;
}

static bool summarize(const kvs_rows *rows, kvs_statistic kind, uint16_t *summary) {
    bool finite = true;
    for (int column = 0; column < rows->dim; column++) {
        float sum = 0, squares = 0, high = -INFINITY, low = INFINITY;
        for (int row = 0; row < rows->count; row++) {
            const float key = element(rows, row, column);
            sum += key;
            high = fmaxf(high, key);
            low = fminf(low, key);
        }
        const float mean = sum / (float)rows->count;
        for (int row = 0; row < rows->count; row++) {
            const float deviation = element(rows, row, column) - mean;
            squares += deviation * deviation;
        }
        const bool moments = kind == KVS_MOMENTS;
        const uint16_t first = kvs_to_half(moments ? mean : high);
        const uint16_t second = kvs_to_half(moments ? squares / (float)rows->count : low);
        summary[column] = first;
        summary[rows->dim + column] = second;
        finite &= isfinite(sum) && isfinite(kvs_from_half(first) + kvs_from_half(second));
    }
    return finite;
}

static float rough_exp(float x) {
    const float held = fmaxf(fminf(x * 1.44269504F, KVS_MOST_WEIGHT), KVS_LEAST_WEIGHT);
    return ldexpf(1 + (held - floorf(held)), (int)floorf(held));
}

static float weight_of(const kvs_scan *scan, int lane, float logit) {
    if (scan->softcap > 0) logit = scan->softcap * tanhf(logit / scan->softcap);
    return rough_exp(logit - scan->references[lane]);
}

static void score_codes(const kvs_matrix *keys, const uint8_t *entry, const float *query,
                        float *logits) {
    for (int row = 0; row < keys->outputs; row++) {
        double logit = 0;
        for (int i = 0; i < keys->depth; i++)
            logit += query[i] * (number_at(entry, KVS_F16, i) +
                                 (double)number_at(entry, KVS_F16, keys->depth + i) *
                                     kvs_code_at(keys, entry + kvs_grid_bytes(keys), i, row));
        logits[row] = (float)logit;
    }
}

/* Returns the mass. */
static float scan_page(const kvs_scan *scan, int page, int lane, float *weights) {
    const kvs_code_shape *shape = scan->shape;
    const kvs_matrix keys = kvs_keys_of(shape);
    const uint8_t *entry = scan->entries[page];
    const float *query = scan->queries + (size_t)lane * shape->dim;
    float squares = 0, slack = 0, mass = 0;
    for (int i = 0; i < shape->dim; i++)
        squares += powf(query[i] * number_at(entry, KVS_F16, shape->dim + i), 2);
    if (shape->certified) slack = sqrtf(squares) * kvs_errors_of(shape, entry)->residual;
    score_codes(&keys, entry, query, weights);
    for (int row = 0; row < shape->rows; row++) {
        weights[row] =
            scan->rows[page] >> row & 1 ? weight_of(scan, lane, weights[row] + slack) : 0;
        mass += weights[row];
    }
    return mass * expf(-slack);
}

static float *page_weights(const kvs_weights *weights, int lane, int page) {
    return weights->at + lane * weights->lane_stride + (size_t)page * weights->page_rows;
}

static void scan_codes(const kvs_scan *scan, const kvs_weights *weights, float *mass) {
    memset(mass, 0, KVS_QUAD * sizeof *mass);
    for (int lane = 0; lane < weights->lanes; lane++) {
        for (int page = 0; page < weights->pages; page++)
            mass[lane] += scan_page(scan, page, lane, page_weights(weights, lane, page));
    }
}

static void mix(const kvs_weights *weights, const float *factors, bool adds, float *shares) {
    for (size_t i = 0; i < (size_t)weights->pages * weights->page_rows; i++) {
        if (!adds) shares[i] = 0;
        for (int lane = 0; lane < weights->lanes; lane++)
            shares[i] += factors[lane] * page_weights(weights, lane, 0)[i];
    }
}

static float sum_below(const float *weights, size_t count, float limit) {
    double sum = 0;
    for (size_t i = 0; i < count; i++) sum += weights[i] < limit ? weights[i] : 0;
    return (float)sum;
}

static void unmark_heavy(const float *weights, int pages, int page_rows, float limit,
                         uint64_t *rows) {
    for (int page = 0; page < pages; page++, weights += page_rows) {
        for (int row = 0; row < page_rows; row++)
            rows[page] &= ~((uint64_t)(weights[row] >= limit) << row);
    }
}

static void sum_marked(const kvs_weights *weights, const uint64_t *rows, float *sums) {
    memset(sums, 0, (size_t)weights->pages * KVS_QUAD * sizeof *sums);
    for (int page = 0; page < weights->pages; page++, sums += KVS_QUAD) {
        for (int lane = 0; lane < weights->lanes; lane++) {
            for (int row = 0; row < weights->page_rows; row++)
                sums[lane] += rows[page] >> row & 1 ? page_weights(weights, lane, page)[row] : 0;
        }
    }
}

/* ---- Packed pages. Queries and weights are not rounded here. ---- */

static void fold_packed(kvs_page_lanes *page) { (void)page; }

static void qk_packed(kvs_page_lanes *page) {
    const kvs_matrix *keys = &page->entry.shape->keys;
    for (size_t lane = 0; lane < (size_t)page->lanes; lane++)
        score_codes(keys, page->entry.front, page->queries + lane * keys->depth,
                    page->scores[lane]);
}

static bool weigh_packed(kvs_page_lanes *page, const float *max, const float *limits) {
    const uint8_t *scales = page->entry.front + page->entry.shape->scales_at;
    for (int i = 0; i < page->lanes * KVS_PAGE; i++) {
        if (page->scores[i / KVS_PAGE][i % KVS_PAGE] - max[i / KVS_PAGE] > KVS_HEADROOM)
            return false;
    }
    page->runs = 0;
    memset(page->masses, 0, sizeof page->masses);
    for (int lane = 0; lane < page->lanes; lane++) {
        for (int run = 0; run < KVS_RUNS; run++) {
            float mass = 0;
            for (int row = run * KVS_RUN; row < (run + 1) * KVS_RUN; row++) {
                const float weight = expf(page->scores[lane][row] - max[lane]);
                page->scores[lane][row] = weight * number_at(scales, KVS_BF16, row);
                mass += weight;
            }
            page->runs |= (unsigned)(mass > limits[lane]) << run;
            page->masses[lane] += mass;
        }
    }
    return true;
}

static void pv_packed(kvs_page_lanes *page, float *sums) {
    const kvs_packed_shape *shape = page->entry.shape;
    const kvs_matrix *values = &shape->values;
    for (int lane = 0; lane < page->lanes; lane++) {
        for (int i = 0; i < values->outputs; i++, sums++) {
            *sums +=
                page->masses[lane] * number_at(page->entry.front + shape->mean_at, KVS_BF16, i);
            for (int row = 0; row < KVS_PAGE; row++) {
                if (!(page->runs >> row / KVS_RUN & 1)) continue;
                const uint8_t *run = page->entry.values + row / KVS_RUN * shape->run_bytes;
                *sums += page->scores[lane][row] * (kvs_code_at(values, run, row % KVS_RUN, i) -
                                                    kvs_middle_code(values->bits));
            }
        }
    }
}

static void unpack(const kvs_matrix *codes, const uint8_t *planes, const float *lows,
                   const float *steps, const float *means, float *out) {
    for (int depth = 0; depth < codes->depth; depth++) {
        for (int i = 0; i < codes->outputs; i++)
            *out++ = lows[depth] + steps[depth] * kvs_code_at(codes, planes, depth, i) + means[i];
    }
}

/* ---- Byte tiles. Weights are not rounded here, and exp is exact. ---- */

/* A row that is not finite gets any codes, since its tile's mean is not finite either. */
static int to_code(float number) { return (int)rintf(fmaxf(fminf(number, INT8_MAX), -INT8_MAX)); }

static size_t word_place(size_t depth, size_t output, size_t outputs) {
    return (depth / KVS_CODE_WORD * outputs + output) * KVS_CODE_WORD + depth % KVS_CODE_WORD;
}

static void round_tile(float *keys, const float *values, const float *balance,
                       const kvs_byte_tile *tile) {
    const size_t dim = tile->key_dim, width = tile->value_dim;
    for (size_t row = 0; row < KVS_TILE_ROWS; row++) tile->key_units[row] = FLT_MIN;
    for (size_t i = 0; i < dim; i++) {
        float *at[KVS_TILE_ROWS], sum = 0;
        for (size_t row = 0; row < KVS_TILE_ROWS; row++) {
            at[row] = keys + (row / KVS_PAGE * dim + i) * KVS_PAGE + row % KVS_PAGE;
            sum += *at[row];
        }
        tile->key_mean[i] = sum / KVS_TILE_ROWS;
        for (size_t row = 0; row < KVS_TILE_ROWS; row++) {
            *at[row] = (*at[row] - tile->key_mean[i]) * balance[i];
            tile->key_units[row] =
                fmaxf(tile->key_units[row], fabsf(*at[row]) / KVS_MOST_TILE_CODE);
        }
    }
    for (size_t at = 0; at < dim * KVS_TILE_ROWS; at++) {
        const size_t row = at / KVS_PAGE / dim * KVS_PAGE + at % KVS_PAGE;
        tile->keys[word_place(at / KVS_PAGE % dim, row, KVS_TILE_ROWS)] =
            (uint8_t)(KVS_KEY_ZERO + to_code(keys[at] / tile->key_units[row]));
    }
    for (size_t i = 0; i < width; i++) {
        float mean = 0, unit = FLT_MIN;
        for (size_t row = 0; row < KVS_TILE_ROWS; row++)
            mean += values[row * width + i] / KVS_TILE_ROWS;
        for (size_t row = 0; row < KVS_TILE_ROWS; row++)
            unit = fmaxf(unit, fabsf(values[row * width + i] - mean) / KVS_MOST_TILE_CODE);
        for (size_t row = 0; row < KVS_TILE_ROWS; row++)
            tile->values[word_place(row, i, width)] =
                (int8_t)to_code((values[row * width + i] - mean) / unit);
        tile->value_mean[i] = mean;
        tile->value_units[i] = unit;
    }
}

/* This tier keeps each lane's codes together, and needs no starts. */
static void round_lanes(const kvs_byte_lanes *lanes, const float *balance, int key_dim) {
    for (size_t lane = 0; lane < (size_t)lanes->count; lane++) {
        const float *query = lanes->queries + lane * key_dim;
        float unit = FLT_MIN;
        for (int i = 0; i < key_dim; i++)
            unit = fmaxf(unit, fabsf(query[i] / balance[i]) / INT8_MAX);
        for (int i = 0; i < key_dim; i++)
            lanes->codes[lane * key_dim + i] = (int8_t)to_code(query[i] / balance[i] / unit);
        lanes->units[lane] = unit;
    }
}

static void score_tile(const kvs_byte_tile *tile, const kvs_byte_lanes *lanes, size_t lane,
                       float *logits) {
    const size_t dim = tile->key_dim;
    float offset = 0;
    for (size_t i = 0; i < dim; i++) offset += lanes->queries[lane * dim + i] * tile->key_mean[i];
    for (size_t row = 0; row < KVS_TILE_ROWS; row++) {
        int dot = 0;
        for (size_t i = 0; i < dim; i++)
            dot += lanes->codes[lane * dim + i] *
                   (tile->keys[word_place(i, row, KVS_TILE_ROWS)] - KVS_KEY_ZERO);
        logits[row] = offset + (float)dot * tile->key_units[row] * lanes->units[lane];
    }
    if (lanes->softcap > 0) softcap(logits, KVS_TILE_ROWS, lanes->softcap);
}

static int attend_byte_tile(const kvs_byte_tile *tile, const kvs_byte_lanes *lanes,
                            const uint8_t *ahead) {
    (void)ahead;
    const size_t width = tile->value_dim;
    int skipped = 0;
    for (size_t first = 0; first < (size_t)lanes->count; first += KVS_QUAD) {
        float weights[KVS_QUAD][KVS_TILE_ROWS], keeps[KVS_QUAD];
        bool heavy[KVS_TILE_WORDS] = {0};
        for (size_t lane = 0; lane < KVS_QUAD; lane++) {
            float *sum = lanes->sum + first + lane;
            score_tile(tile, lanes, first + lane, weights[lane]);
            softmax(weights[lane], KVS_TILE_ROWS, 1, lanes->max + first + lane, sum, keeps + lane);
            for (size_t row = 0; row < KVS_TILE_ROWS; row++)
                heavy[row / KVS_CODE_WORD] |= !(weights[lane][row] < lanes->light_share * *sum);
        }
        for (size_t at = 0; at < KVS_QUAD * width; at++) {
            const size_t lane = at / width, i = at % width;
            float mass = 0, added = 0, *sum = lanes->sums + first * width + at;
            for (size_t row = 0; row < KVS_TILE_ROWS; row++) {
                mass += weights[lane][row];
                if (heavy[row / KVS_CODE_WORD])
                    added += weights[lane][row] * (float)tile->values[word_place(row, i, width)];
            }
            *sum = *sum * keeps[lane] + mass * tile->value_mean[i] + added * tile->value_units[i];
        }
        for (int word = 0; word < KVS_TILE_WORDS; word++)
            skipped += !heavy[word] * KVS_CODE_WORD * KVS_QUAD;
    }
    return skipped;
}

#define ANY_TYPE                                                                                   \
    { NULL, qk, pv, dequantise, summarize }
static const kvs_row_kernels of_type[KVS_TYPES] = {ANY_TYPE, ANY_TYPE, ANY_TYPE,
                                                   ANY_TYPE, ANY_TYPE, ANY_TYPE};

#include "kernels/encode_kernels.h"

const kvs_kernels kvs_kernels_ref = {.name = "ref",
                                     .runs_here = kvs_any_cpu,
                                     .vector = 8,
                                     .of_type = of_type,
                                     .gemm = gemm,
                                     .softmax = softmax,
                                     .softcap = softcap,
                                     .exceeds = exceeds,
                                     .to_f16 = to_f16,
                                     .scan_mask = scan_mask,
                                     .encode_codes = encode_codes,
                                     .scan_codes = scan_codes,
                                     .mix = mix,
                                     .sum_below = sum_below,
                                     .unmark_heavy = unmark_heavy,
                                     .sum_marked = sum_marked,
                                     .qk_packed = qk_packed,
                                     .pv_packed = pv_packed,
                                     .fold_packed = fold_packed,
                                     .weigh_packed = weigh_packed,
                                     .encode_keys = encode_keys,
                                     .unpack = unpack,
                                     .round_tile = round_tile,
                                     .round_lanes = round_lanes,
                                     .attend_byte_tile = attend_byte_tile};
