/* Both grids have a code at each end of their range. Rows that were decoded therefore give the
 * same grid again, and the same codes. */
#include "pack/codec.h"

#include "kernels/half.h"

static const float largest_half = 65504, least_step = 0x1p-24F;
/* Adding this rounds to a whole number, which it leaves in the low bits. */
static const float rounder = 0x1.8p23F;

static size_t plane_bytes(const kvs_matrix *codes, int bits) {
    return (size_t)codes->depth * codes->outputs * bits / 8;
}

kvs_codec kvs_codec_of(const kvs_view *view, int key_bits, int value_bits, bool has_mean) {
    kvs_packed_shape shape = {
        .keys = {key_bits, (int)kvs_padded(view->key_width), .outputs = KVS_PAGE},
        .values = {value_bits, KVS_PAGE, .outputs = (int)kvs_padded(view->value_width)},
        .latent = kvs_value_is_in_key(view)};
    shape.steps_at = kvs_row_bytes(KVS_F16, shape.keys.depth);
    shape.keys.high_at = 2 * shape.steps_at;
    shape.mean_at = shape.keys.high_at + plane_bytes(&shape.keys, KVS_LEAST_KEY_BITS);
    shape.keys.low_at = shape.mean_at + has_mean * kvs_row_bytes(KVS_F16, shape.values.outputs);
    shape.scales_at = shape.keys.low_at + plane_bytes(&shape.keys, key_bits - KVS_LEAST_KEY_BITS);
    shape.values.high_at = shape.scales_at + kvs_row_bytes(KVS_BF16, KVS_PAGE);
    shape.values.low_at =
        shape.values.high_at + plane_bytes(&shape.values, kvs_high_bits(value_bits));
    shape.bytes = shape.latent ? shape.scales_at
                               : shape.values.high_at + plane_bytes(&shape.values, value_bits);
    return (kvs_codec){shape, view->key_width, view->value_width, view->key_type};
}

size_t kvs_codec_floats(const kvs_codec *codec) {
    return (size_t)2 * KVS_PAGE * kvs_max(codec->shape.keys.depth, codec->shape.values.outputs);
}

KVS_INLINE void turn_block(float *numbers, int count) {
    _Pragma("GCC unroll 5") for (int half = 1; half < count; half *= 2) {
        _Pragma("GCC unroll 16") for (int pair = 0; pair < count / 2; pair++) {
            const int i = pair + pair / half * half;
            const float first = numbers[i], second = numbers[i + half];
            numbers[i] = first + second;
            numbers[i + half] = first - second;
        }
    }
    const float scale = 1 / sqrtf((float)count);
    for (int i = 0; i < count; i++) numbers[i] *= scale;
}

/* The Hadamard transform, which undoes itself. */
static void turn_blocks(float *value, int width) {
    for (; width >= KVS_CHUNK; width -= KVS_CHUNK, value += KVS_CHUNK) turn_block(value, KVS_CHUNK);
    /* Padding would take a share of each number, and lose it. */
    for (int count = KVS_CHUNK / 2; count; count /= 2) {
        if (!(width & count)) continue;
        turn_block(value, count);
        value += count;
    }
}

/* Without these arbitrary signs, what all channels share would end up in one. */
static void flip_signs(float *value, int width) {
    static const float signs[KVS_CHUNK] = {1,  -1, -1, 1,  -1, 1,  1,  1,  -1, -1, 1,
                                           -1, 1,  1,  -1, 1,  -1, -1, -1, 1,  1,  -1,
                                           -1, -1, 1,  -1, 1,  1,  1,  1,  -1, -1};
    for (; width > 0; width -= KVS_CHUNK, value += KVS_CHUNK) {
#pragma omp simd
        for (int i = 0; i < kvs_min(width, KVS_CHUNK); i++) value[i] *= signs[i];
    }
}

void kvs_turn_back(float *value, int width) {
    turn_blocks(value, width);
    flip_signs(value, width);
}

/* The bits of magnitudes order as they do, with NaN highest. */
static float peak_of(const float *numbers, int count) {
    int32_t peak = 0;
#pragma omp simd reduction(max : peak)
    for (int i = 0; i < count; i++) {
        const int32_t bits = (int32_t)(kvs_float_bits(numbers[i]) & INT32_MAX);
        peak = bits > peak ? bits : peak;
    }
    return kvs_float_from_bits(peak);
}

/* Finds each row's peak, and returns the rows whose numbers an f16 can hold. */
static uint64_t find_peaks(const kvs_kernels *kernels, const kvs_rows *rows, float *scratch,
                           float peaks[KVS_PAGE]) {
    const size_t dim = kvs_padded(rows->dim);
    uint64_t fitting = 0;
    kernels->of_type[rows->type].dequantise(rows, scratch);
    for (int row = 0; row < KVS_PAGE; row++) {
        peaks[row] = peak_of(scratch + row * dim, (int)dim);
        fitting |= (uint64_t)(peaks[row] <= largest_half / 2) << row;
    }
    return fitting;
}

uint64_t kvs_codable(const kvs_kernels *kernels, const kvs_codec *codec, const kvs_page_rows *rows,
                     float *scratch) {
    /* Real keys peak within 3 times their page's median. One far past it would widen the steps of
     * all the others. Keys that are tiny throughout fall below an f16's steps. */
    const float most_over_median = 8, least_median = 0x1p-12F;
    float peaks[KVS_PAGE];
    uint64_t fitting = rows->wanted;
    if (!codec->shape.latent) fitting &= find_peaks(kernels, &rows->values, scratch, peaks);
    fitting &= find_peaks(kernels, &rows->keys, scratch, peaks);
    uint32_t sorted[KVS_PAGE];
    int count = 0;
    for (uint64_t left = fitting; left; left &= left - 1) {
        const uint32_t peak = kvs_float_bits(peaks[__builtin_ctzll(left)]);
        int at = count++;
        for (; at && sorted[at - 1] > peak; at--) sorted[at] = sorted[at - 1];
        sorted[at] = peak;
    }
    const float median = count ? kvs_float_from_bits(sorted[(count - 1) / 2]) : 0;
    if (median > 0 && median < least_median) return 0;
    for (int row = 0; row < KVS_PAGE; row++)
        fitting &= ~((uint64_t)(peaks[row] > most_over_median * median) << row);
    return fitting;
}

static uint32_t each_byte(int bits) { return ((1U << bits) - 1) * 0x01010101U; }

/* Writes numbers[depth][outputs] as codes on each depth's grid. */
static void place_codes(const kvs_matrix *codes, const float *numbers, const float *lows,
                        const float *steps, uint8_t *entry) {
    const int high_bits = kvs_high_bits(codes->bits), low_bits = codes->bits - high_bits;
    const size_t outputs = codes->outputs;
    const float top = 2 * kvs_middle_code(codes->bits);
    for (int first = 0; first < codes->depth; first += KVS_CODE_WORD) {
        uint32_t words[KVS_MOST_PACKED_WIDTH];
        memset(words, 0, outputs * sizeof *words);
        for (int depth = first; depth < first + KVS_CODE_WORD; depth++) {
            const float low = lows[depth], inverse = steps[depth] ? 1 / steps[depth] : 0;
            const float *own = numbers + depth * outputs;
            const int up = 8 * (depth - first);
#pragma omp simd
            for (size_t i = 0; i < outputs; i++) {
                const int nearest = (int)(kvs_float_bits((own[i] - low) * inverse + rounder) -
                                          kvs_float_bits(rounder));
                words[i] |= (uint32_t)kvs_min(kvs_max(nearest, 0), (int)top) << up;
            }
        }
        for (int plane = 0; plane < (low_bits ? 2 : 1); plane++) {
            const int bits = plane ? low_bits : high_bits, down = plane ? 0 : low_bits;
            for (int output = 0, up; output < codes->outputs; output += KVS_CODE_STRIP) {
                uint32_t *line = (uint32_t *)(entry + (plane ? codes->low_at : codes->high_at) +
                                              kvs_plane_place(codes, bits, first, output, &up));
#pragma omp simd
                for (int i = 0; i < KVS_CODE_STRIP; i++)
                    line[i] |= (words[output + i] >> down & each_byte(bits)) << up;
            }
        }
    }
}

static float as_half(float number) { return kvs_from_half(kvs_to_half(number)); }

/* Whether the numbers are the grid's, but for their rounding to the host's type. */
static bool lies_on_grid(const float *numbers, float low, float step, float peak, kvs_type type) {
    const float slack = peak * (type == KVS_BF16 ? 0x1p-7F : 0x1p-9F), inverse = 1 / step;
    int off = 0;
#pragma omp simd reduction(+ : off)
    for (int row = 0; row < KVS_PAGE; row++) {
        const float code = (numbers[row] - low) * inverse + rounder - rounder;
        off += fabsf(low + code * step - numbers[row]) > slack;
    }
    return !off;
}

/* Multiples of a power of two. Such grids nest, so rows can move among them any number of times
 * and stay within one step of where they were. */
static void fit_nested_grid(float least, float most, float top, float *low, float *step) {
    const float exact_low = fmaxf(-least, most) * 0x1p-10F;
    *step = ldexpf(1, ilogbf(fmaxf(fmaxf((most - least) / (top + 1), exact_low), least_step)));
    while (rintf(most / *step) - rintf(least / *step) > top) *step *= 2;
    *low = rintf(least / *step) * *step;
}

static void encode_keys(const kvs_codec *codec, const float *rows, bool again, float *channels,
                        uint8_t *entry) {
    const kvs_matrix *codes = &codec->shape.keys;
    const size_t dim = codes->depth;
    const float top = 2 * kvs_middle_code(codes->bits);
    float lows[KVS_MOST_PACKED_WIDTH], steps[KVS_MOST_PACKED_WIDTH], highs[KVS_MOST_PACKED_WIDTH];
    memcpy(lows, rows, dim * sizeof *lows);
    memcpy(highs, rows, dim * sizeof *highs);
    for (size_t row = 0; row < KVS_PAGE; row++, rows += dim) {
#pragma omp simd
        for (size_t i = 0; i < dim; i++) {
            lows[i] = rows[i] < lows[i] ? rows[i] : lows[i];
            highs[i] = rows[i] > highs[i] ? rows[i] : highs[i];
        }
        for (size_t i = 0; i < dim; i++) channels[i * KVS_PAGE + row] = rows[i];
    }
    for (size_t i = 0; i < dim; i++) {
        const float least = lows[i], most = highs[i];
        lows[i] = as_half(least);
        steps[i] = as_half(fmaxf(most - lows[i], 0) / top);
        if (again && steps[i] &&
            !lies_on_grid(channels + i * KVS_PAGE, lows[i], steps[i], fmaxf(-least, most),
                          codec->key_type))
            fit_nested_grid(least, most, top, &lows[i], &steps[i]);
        ((uint16_t *)entry)[i] = kvs_to_half(lows[i]);
        ((uint16_t *)(entry + codec->shape.steps_at))[i] = kvs_to_half(steps[i]);
    }
    place_codes(codes, channels, lows, steps, entry);
}

static void encode_values(const kvs_codec *codec, float *rows, uint8_t *entry) {
    const kvs_matrix *codes = &codec->shape.values;
    const float middle = kvs_middle_code(codes->bits);
    float lows[KVS_PAGE], steps[KVS_PAGE];
    for (size_t row = 0; row < KVS_PAGE; row++) {
        float *value = rows + row * codes->outputs;
        flip_signs(value, codec->value_width);
        turn_blocks(value, codec->value_width);
        const uint16_t scale = kvs_to_bfloat(peak_of(value, codes->outputs) / middle);
        ((uint16_t *)(entry + codec->shape.scales_at))[row] = scale;
        steps[row] = kvs_from_bfloat(scale);
        lows[row] = -middle * steps[row];
    }
    place_codes(codes, rows, lows, steps, entry);
}

static void encode_mean(const kvs_kernels *kernels, const kvs_codec *codec, const float *rows,
                        size_t dim, uint64_t wanted, uint8_t *entry) {
    if (codec->shape.mean_at == codec->shape.keys.low_at) return;
    float mean[KVS_MOST_PACKED_WIDTH];
    const float share = 1 / (float)kvs_count_bits(wanted);
    memset(mean, 0, dim * sizeof *mean);
    for (; wanted; wanted &= wanted - 1) {
        const float *value = rows + __builtin_ctzll(wanted) * dim;
#pragma omp simd
        for (size_t i = 0; i < dim; i++) mean[i] += share * value[i];
    }
    kernels->to_f16(mean, codec->value_width, (uint16_t *)(entry + codec->shape.mean_at));
}

void kvs_encode(const kvs_kernels *kernels, const kvs_codec *codec, const kvs_page_rows *rows,
                bool again, float *scratch, uint8_t *entry) {
    const kvs_packed_shape *shape = &codec->shape;
    assert(rows->keys.count == KVS_PAGE && rows->wanted);
    memset(entry, 0, shape->bytes);
    kernels->of_type[rows->keys.type].dequantise(&rows->keys, scratch);
    encode_keys(codec, scratch, again, scratch + kvs_codec_floats(codec) / 2, entry);
    if (!shape->latent) kernels->of_type[rows->values.type].dequantise(&rows->values, scratch);
    encode_mean(kernels, codec, scratch, shape->latent ? shape->keys.depth : shape->values.outputs,
                rows->wanted, entry);
    if (!shape->latent) encode_values(codec, scratch, entry);
}

void kvs_decode_grid(const kvs_codec *codec, const uint8_t *entry, float *grid) {
    for (int i = 0; i < 2 * codec->shape.keys.depth; i++)
        grid[i] = kvs_from_half(((const uint16_t *)entry)[i]);
}

void kvs_decode_value_grid(const kvs_codec *codec, const uint8_t *entry, float *grid) {
    const uint16_t *scales = (const uint16_t *)(entry + codec->shape.scales_at);
    const float middle = kvs_middle_code(codec->shape.values.bits);
    for (int row = 0; row < KVS_PAGE; row++) {
        grid[KVS_PAGE + row] = kvs_from_bfloat(scales[row]);
        grid[row] = -middle * grid[KVS_PAGE + row];
    }
}

/* The words of `count` outputs of one strip, with a whole code in each byte. */
KVS_INLINE void load_words(const kvs_matrix *codes, const uint8_t *entry, int depth, int output,
                           int count, uint32_t *words) {
    const int high_bits = kvs_high_bits(codes->bits), low_bits = codes->bits - high_bits;
    int high_shift, low_shift;
    const size_t high_at = kvs_plane_place(codes, high_bits, depth, output, &high_shift);
    const size_t low_at = kvs_plane_place(codes, low_bits, depth, output, &low_shift);
    const uint32_t *high = (const uint32_t *)(entry + codes->high_at + high_at);
    const uint32_t *low = low_bits ? (const uint32_t *)(entry + codes->low_at + low_at) : high;
    for (int i = 0; i < count; i++)
        words[i] = (high[i] >> high_shift & each_byte(high_bits)) << low_bits |
                   (low[i] >> low_shift & each_byte(low_bits));
}

void kvs_decode_key(const kvs_codec *codec, const uint8_t *entry, const float *grid, int row,
                    float *key) {
    const kvs_matrix *codes = &codec->shape.keys;
    uint32_t words[KVS_MOST_PACKED_WIDTH / KVS_CODE_WORD];
    for (int i = 0; i < codes->depth; i += KVS_CODE_WORD)
        load_words(codes, entry, i, row, 1, &words[i / KVS_CODE_WORD]);
    for (int i = 0; i < codes->depth; i++)
        key[i] = grid[i] + grid[codes->depth + i] * (float)((const uint8_t *)words)[i];
}

void kvs_decode_value(const kvs_codec *codec, const uint8_t *entry, int row, float *value) {
    const kvs_matrix *codes = &codec->shape.values;
    const float scale = kvs_from_bfloat(((const uint16_t *)(entry + codec->shape.scales_at))[row]);
    const float middle = kvs_middle_code(codes->bits);
    const int within = row % KVS_CODE_WORD;
    for (int first = 0; first < codes->outputs; first += KVS_CODE_STRIP) {
        uint32_t words[KVS_CODE_STRIP];
        load_words(codes, entry, row - within, first, KVS_CODE_STRIP, words);
        for (int i = 0; i < KVS_CODE_STRIP; i++)
            value[first + i] = scale * ((float)(int)(words[i] >> 8 * within & UINT8_MAX) - middle);
    }
    kvs_turn_back(value, codec->value_width);
}

void kvs_load_row(const uint8_t *row, kvs_type type, int width, float *numbers) {
    if (type == KVS_F32) memcpy(numbers, row, width * sizeof *numbers);
    for (size_t i = 0; type != KVS_F32 && i < (size_t)width; i++) {
        const uint16_t bits = kvs_load_u16(row + i * sizeof bits);
        numbers[i] = type == KVS_F16 ? kvs_from_half(bits) : kvs_from_bfloat(bits);
    }
}
