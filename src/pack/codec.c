/* Every grid has a code at an end of its range. Rows that were decoded therefore give the same grid
 * again, and the same codes. On real keys it also errs less than equal bins or powers of two do. */
#include "pack/codec.h"

#include <float.h>

static const float largest_half = 65504, least_step = 0x1p-24F;
/* Adding this rounds to a whole number, which it leaves in the low bits. */
static const float rounder = 0x1.8p23F;

/* An entry gets the fewest bits that keep a logit's expected error within this many nats. */
static const float most_logit_error = 0.22F;
/* For keys whose queries are not known, and the least for MLA's, which are values too. */
enum { SAFE_KEY_BITS = 6 };

kvs_codec kvs_codec_of(const kvs_view *view, int key_bits, int value_bits) {
    const bool latent = kvs_value_is_in_key(view);
    kvs_codec codec = {.least_bits = key_bits ? key_bits
                                     : latent ? SAFE_KEY_BITS
                                              : KVS_LEAST_KEY_BITS,
                       .most_bits = key_bits ? key_bits : KVS_EXACT_KEYS,
                       .key_width = view->key_width,
                       .value_width = view->value_width,
                       .exact_type = view->key_type,
                       .latent = latent};
    if (view->key_type > KVS_BF16) codec.exact_type = KVS_F16;
    for (int bits = KVS_LEAST_KEY_BITS; bits <= KVS_EXACT_KEYS; bits++) {
        kvs_packed_shape *shape = &codec.shapes[bits];
        shape->keys = (kvs_matrix){bits, (int)kvs_padded(view->key_width), KVS_PAGE};
        shape->values = (kvs_matrix){value_bits, KVS_RUN, (int)kvs_padded(view->value_width)};
        shape->front_bytes = shape->mean_at =
            bits == KVS_EXACT_KEYS
                ? KVS_PAGE * kvs_row_bytes(codec.exact_type, shape->keys.depth)
                : kvs_grid_bytes(&shape->keys) + kvs_plane_bytes(&shape->keys, bits);
        if (latent) continue;
        shape->scales_at = shape->mean_at + kvs_row_bytes(KVS_BF16, shape->values.outputs);
        shape->front_bytes = shape->scales_at + kvs_row_bytes(KVS_BF16, KVS_PAGE);
        shape->run_bytes = kvs_plane_bytes(&shape->values, value_bits);
    }
    return codec;
}

size_t kvs_codec_floats(const kvs_codec *codec) {
    return 2 * kvs_padded(kvs_max(codec->key_width, codec->value_width)) * KVS_PAGE;
}

/* ---- The values' rotation ---- */

/* Without these arbitrary signs, what all channels share would end up in one. */
static const float signs[KVS_CHUNK] = {1,  -1, -1, 1, -1, 1,  1,  1,  -1, -1, 1, -1, 1, 1, -1, 1,
                                       -1, -1, -1, 1, 1,  -1, -1, -1, 1,  -1, 1, 1,  1, 1, -1, -1};

/* The Hadamard transform undoes itself, so only the signs change sides on the way back. */
KVS_INLINE void rotate_chunk(bool back, float *numbers) {
    typedef float quad
        __attribute__((vector_size(KVS_QUAD * sizeof(float)), aligned(sizeof(float))));
    enum { QUADS = KVS_CHUNK / KVS_QUAD };
    quad x[QUADS], *own = (quad *)numbers;
    _Pragma("GCC unroll 8") for (int i = 0; i < QUADS; i++) {
        const quad a = back ? own[i] : own[i] * ((const quad *)signs)[i];
        const quad b = (quad){a[1], a[0], a[3], a[2]} + a * (quad){1, -1, 1, -1};
        x[i] = (quad){b[2], b[3], b[0], b[1]} + b * (quad){1, 1, -1, -1};
    }
    _Pragma("GCC unroll 3") for (int half = 1; half < QUADS; half *= 2) {
        _Pragma("GCC unroll 4") for (int pair = 0; pair < QUADS / 2; pair++) {
            const int i = pair + (pair & -half);
            const quad first = x[i], second = x[i + half];
            x[i] = first + second;
            x[i + half] = first - second;
        }
    }
    const float scale = 1 / sqrtf(KVS_CHUNK);
    _Pragma("GCC unroll 8") for (int i = 0; i < QUADS; i++) own[i] =
        back ? x[i] * scale * ((const quad *)signs)[i] : x[i] * scale;
}

/* Padding would take a share of each number and lose it, so the last blocks are smaller. */
KVS_INLINE void rotate(bool back, float *value, int width) {
    for (; width >= KVS_CHUNK; width -= KVS_CHUNK, value += KVS_CHUNK) rotate_chunk(back, value);
    for (int i = 0; !back && i < width; i++) value[i] *= signs[i];
    for (int half = 1; 2 * half <= width; half *= 2) {
        for (int i = 0; i < (width & -2 * half); i++) {
            if (i & half) continue;
            const float first = value[i], second = value[i + half];
            value[i] = (first + second) * sqrtf(0.5F);
            value[i + half] = (first - second) * sqrtf(0.5F);
        }
    }
    for (int i = 0; back && i < width; i++) value[i] *= signs[i];
}

void kvs_rotate_back(float *value, int width) { rotate(true, value, width); }

/* ---- Rows that cannot be coded ---- */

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

static float median_of(const float peaks[KVS_PAGE], uint64_t rows) {
    float sorted[KVS_PAGE] = {0};
    int count = 0;
    for (; rows; rows &= rows - 1) {
        const float peak = peaks[__builtin_ctzll(rows)];
        int at = count++;
        for (; at && sorted[at - 1] > peak; at--) sorted[at] = sorted[at - 1];
        sorted[at] = peak;
    }
    return sorted[(count - 1) / 2];
}

uint64_t kvs_codable(const kvs_kernels *kernels, const kvs_codec *codec, const kvs_page_rows *rows,
                     float *scratch) {
    /* Real keys peak within 3 times their page's median. One far past it would widen the steps of
     * all the others, as a value would by moving their mean. Keys that are tiny throughout fall
     * below an f16's steps. */
    const float most_over_median[] = {[KVS_KEYS] = 8, [KVS_VALUES] = 32}, least_median = 0x1p-12F;
    uint64_t fitting = rows->wanted;
    for (int side = codec->latent ? KVS_KEYS : KVS_VALUES; side >= (int)KVS_KEYS; side--) {
        float peaks[KVS_PAGE];
        fitting &= find_peaks(kernels, side ? &rows->values : &rows->keys, scratch, peaks);
        float least = INFINITY;
        for (int row = 0; row < KVS_PAGE; row++) least = peaks[row] < least ? peaks[row] : least;
        if (least >= least_median && peak_of(peaks, KVS_PAGE) <= most_over_median[side] * least)
            continue; /* as nearly always, whatever the median is */
        const float median = median_of(peaks, fitting);
        if (side == KVS_KEYS && median > 0 && median < least_median) return 0;
        for (int row = 0; row < KVS_PAGE; row++)
            fitting &= ~((uint64_t)(peaks[row] > most_over_median[side] * median) << row);
    }
    return fitting;
}

/* ---- Keys ---- */

typedef struct key_grid {
    int width;
    uint16_t bounds[2 * KVS_MOST_PACKED_WIDTH]; /* as KVS_BOUNDS */
    float lows[KVS_MOST_PACKED_WIDTH], steps[KVS_MOST_PACKED_WIDTH];
} key_grid;

static void find_bounds(const kvs_kernels *kernels, const kvs_rows *keys, key_grid *grid) {
    grid->width = keys->dim;
    kernels->of_type[keys->type].summarize(keys, KVS_BOUNDS, grid->bounds);
}

/* A nested grid is the multiples of a power of two. Rows can move among such grids any number of
 * times, and stay within one step of where they were. */
static void fit_grid(kvs_form form, key_grid *grid) {
    const float top = 2 * kvs_middle_code(form.key_bits);
    for (int i = 0; i < grid->width; i++) {
        const float most = kvs_from_half(grid->bounds[i]);
        float least = kvs_from_half(grid->bounds[grid->width + i]);
        float step = kvs_from_half(kvs_to_half((most - least) / top));
        if (form.nested && most > least) {
            const float finest = fmaxf(fmaxf(-least, most) * 0x1p-10F, least_step);
            step = ldexpf(1, ilogbf(fmaxf((most - least) / (top + 1), finest)));
            while (rintf(most / step) - rintf(least / step) > top) step *= 2;
            least = rintf(least / step) * step;
        }
        grid->lows[i] = least;
        grid->steps[i] = step;
    }
}

/* Whether keys[KVS_PAGE][padded width] are the grid's, but for their rounding to the host's type.
 */
static bool lies_on_grid(const float *keys, const key_grid *grid, int bits, kvs_type type) {
    int off = 0;
    for (int i = 0; !off && i < grid->width; i++) {
        const float low = grid->lows[i], step = grid->steps[i], inverse = step ? 1 / step : 0;
        const float peak = fmaxf(-low, low + 2 * kvs_middle_code(bits) * step);
        const float slack = peak * (type == KVS_BF16 ? 0x1p-7F : 0x1p-9F);
#pragma omp simd reduction(+ : off)
        for (size_t row = 0; row < KVS_PAGE; row++) {
            const float key = keys[row * kvs_padded(grid->width) + i];
            off += fabsf(low + ((key - low) * inverse + rounder - rounder) * step - key) > slack;
        }
    }
    return !off;
}

kvs_form kvs_choose_form(const kvs_kernels *kernels, const kvs_codec *codec,
                         const kvs_page_rows *rows, const float *squares, float *scratch) {
    const int most_coded = kvs_min(codec->most_bits, KVS_MOST_KEY_BITS);
    kvs_form form = {.key_bits = codec->least_bits};
    key_grid grid;
    find_bounds(kernels, &rows->keys, &grid);
    if (rows->again) { /* more bits than they had would bring nothing back */
        kernels->of_type[rows->keys.type].dequantise(&rows->keys, scratch);
        for (; form.key_bits <= most_coded; form.key_bits++) {
            fit_grid(form, &grid);
            if (lies_on_grid(scratch, &grid, form.key_bits, rows->keys.type)) return form;
        }
        form = (kvs_form){codec->least_bits, .nested = true};
    }
    if (rows->waits && codec->most_bits == KVS_EXACT_KEYS)
        return (kvs_form){KVS_EXACT_KEYS, .nested = true};
    for (; form.key_bits < codec->most_bits && (squares || form.key_bits < SAFE_KEY_BITS);
         form.key_bits++) {
        if (!squares) continue;
        float variance = 0;
        fit_grid(form, &grid);
        for (int i = 0; i < grid.width; i++) variance += squares[i] * grid.steps[i] * grid.steps[i];
        if (variance / 12 <= most_logit_error * most_logit_error) break;
    }
    form.nested &= form.key_bits != KVS_EXACT_KEYS;
    return form;
}

void kvs_store_row(const kvs_kernels *kernels, const float *numbers, kvs_type type, int width,
                   uint8_t *to) {
    uint16_t halves[KVS_MOST_PACKED_WIDTH];
    if (type == KVS_F16) kernels->to_f16(numbers, width, halves);
    for (int i = 0; type == KVS_BF16 && i < width; i++) halves[i] = kvs_to_bfloat(numbers[i]);
    memcpy(to, type == KVS_F32 ? (const void *)numbers : halves, kvs_row_bytes(type, width));
}

static uint8_t *exact_key(const kvs_codec *codec, kvs_entry entry, int row) {
    return entry.front + row * kvs_row_bytes(codec->exact_type, entry.shape->keys.depth);
}

static void encode_keys(const kvs_kernels *kernels, const kvs_codec *codec, const kvs_rows *keys,
                        kvs_form form, float *scratch, kvs_entry entry) {
    const kvs_matrix *codes = &entry.shape->keys;
    if (form.key_bits != KVS_EXACT_KEYS) {
        key_grid grid;
        find_bounds(kernels, keys, &grid);
        fit_grid(form, &grid);
        kernels->to_f16(grid.lows, grid.width, (uint16_t *)entry.front);
        kernels->to_f16(grid.steps, grid.width, (uint16_t *)entry.front + codes->depth);
        kernels->encode_keys(codes, keys, entry.front);
        return;
    }
    kernels->of_type[keys->type].dequantise(keys, scratch);
    for (int row = 0; row < KVS_PAGE; row++, scratch += codes->depth)
        kvs_store_row(kernels, scratch, codec->exact_type, keys->dim, exact_key(codec, entry, row));
}

/* ---- Values ---- */

/* A rotated row is about mean + scale * codes, with codes that are taken from their middle. */
typedef struct value_fit {
    int bits, width;
    size_t stride;
    uint64_t wanted;
    const float *rows;
    float *codes;
    float mean[KVS_MOST_PACKED_WIDTH], scales[KVS_PAGE];
} value_fit;

static float as_bfloat(float number) { return kvs_from_bfloat(kvs_to_bfloat(number)); }

/* Of the rows, or of what their codes leave of them. */
static void fit_mean(value_fit *fit, bool coded) {
    float *mean = memset(fit->mean, 0, fit->stride * sizeof *mean);
    for (uint64_t left = fit->wanted; left; left &= left - 1) {
        const size_t row = __builtin_ctzll(left);
        const float *value = fit->rows + row * fit->stride, scale = coded ? fit->scales[row] : 0;
        const float *codes = coded ? fit->codes + row * fit->stride : value;
#pragma omp simd
        for (int i = 0; i < fit->width; i++) mean[i] += value[i] - scale * codes[i];
    }
    const float share = 1 / (float)kvs_count_bits(fit->wanted);
    for (int i = 0; i < fit->width; i++) mean[i] = as_bfloat(mean[i] * share);
}

/* Sets a row's codes and scale, and returns its mean squared error in steps. The scale makes the
 * coded row's product with the true one the true one's squared length, so that sums do not shrink.
 */
static float fit_row(value_fit *fit, size_t row, bool clips) {
    /* The steps with the least error for Gaussian numbers, in their deviations. */
    static const float best_steps[] = {[2] = 0.996F, 0.586F, 0.335F, 0.188F, 0.104F};
    const int width = fit->width, top = (1 << fit->bits) - 1;
    const float *value = fit->rows + row * fit->stride, middle = kvs_middle_code(fit->bits);
    float *codes = fit->codes + row * fit->stride, squares = 0, product = 0, code_squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int i = 0; i < width; i++) {
        codes[i] = value[i] - fit->mean[i];
        squares += codes[i] * codes[i];
    }
    float step = peak_of(codes, width) / middle;
    if (clips) step = fminf(step, best_steps[fit->bits] * sqrtf(squares / (float)width));
    const float inverse = step >= FLT_MIN ? 1 / step : 0;
#pragma omp simd reduction(+ : product, code_squares)
    for (int i = 0; i < width; i++) {
        const float centred = codes[i];
        const int nearest =
            (int)(kvs_float_bits(centred * inverse + middle + rounder) - kvs_float_bits(rounder));
        codes[i] = (float)kvs_min(kvs_max(nearest, 0), top) - middle;
        product += codes[i] * centred;
        code_squares += codes[i] * codes[i];
    }
    fit->scales[row] = inverse && product > 0 ? as_bfloat(squares / product) : 0;
    return fit->scales[row] ? (code_squares - product / squares * product) / (float)width : 0;
}

/* Returns the worst row's error. */
static float fit_rows(value_fit *fit, bool clips) {
    float worst = 0;
    for (size_t row = 0; row < KVS_PAGE; row++) worst = fmaxf(worst, fit_row(fit, row, clips));
    return worst;
}

/* Returns whether the rows are centred. Decoded rows have a mean that is slightly off their page's,
 * and a few rounds find that page again. Among other neighbours they are coded each by itself,
 * which then adds no more error wherever they go. */
static bool fit_values(value_fit *fit, bool again) {
    enum { ROUNDS = 4 };
    const float same_codes = 1.0F / 12 / 16; /* a sixteenth of a rounding's error */
    float error = 0;
    for (int round = 0; round < (again ? ROUNDS : 1); round++) {
        fit_mean(fit, round);
        error = fit_rows(fit, !again);
    }
    if (!again || error <= same_codes) return true;
    memset(fit->mean, 0, fit->stride * sizeof *fit->mean);
    fit_rows(fit, false);
    return false;
}

static void place_values(const value_fit *fit, kvs_entry entry) {
    const kvs_packed_shape *shape = entry.shape;
    const float middle = kvs_middle_code(fit->bits);
    for (int i = 0; i < fit->width; i++)
        ((uint16_t *)(entry.front + shape->mean_at))[i] = kvs_to_bfloat(fit->mean[i]);
    for (int row = 0; row < KVS_PAGE; row++)
        ((uint16_t *)(entry.front + shape->scales_at))[row] = kvs_to_bfloat(fit->scales[row]);
    for (int row = 0; row < KVS_PAGE; row += KVS_CODE_WORD) {
        for (int first = 0; first < fit->width; first += KVS_CODE_STRIP) {
            uint32_t words[KVS_CODE_STRIP] = {0};
            for (int byte = 0; byte < KVS_CODE_WORD; byte++) {
                const float *codes = fit->codes + (row + byte) * fit->stride + first;
#pragma omp simd
                for (int i = 0; i < kvs_min(KVS_CODE_STRIP, fit->width - first); i++)
                    words[i] |= (uint32_t)(int)(codes[i] + middle) << 8 * byte;
            }
            kvs_place_words(&shape->values, words, row % KVS_RUN, first,
                            entry.values + row / KVS_RUN * shape->run_bytes);
        }
    }
}

void kvs_encode(const kvs_kernels *kernels, const kvs_codec *codec, const kvs_page_rows *rows,
                kvs_form *form, float *scratch, kvs_entry entry) {
    assert(rows->keys.count == KVS_PAGE && rows->wanted);
    memset(entry.front, 0, entry.shape->front_bytes);
    memset(entry.values, 0, kvs_value_bytes(codec));
    encode_keys(kernels, codec, &rows->keys, *form, scratch, entry);
    if (codec->latent) return;
    const kvs_matrix *codes = &entry.shape->values;
    value_fit fit = {codes->bits,    codec->value_width,
                     codes->outputs, rows->wanted,
                     scratch,        .codes = scratch + kvs_codec_floats(codec) / 2};
    kernels->of_type[rows->values.type].dequantise(&rows->values, scratch);
    for (size_t row = 0; row < KVS_PAGE; row++)
        rotate(false, scratch + row * fit.stride, fit.width);
    form->centred = fit_values(&fit, rows->again);
    place_values(&fit, entry);
}

/* ---- Decoding ---- */

kvs_rows kvs_exact_keys(const kvs_codec *codec, kvs_entry entry, const uint8_t *at[KVS_PAGE]) {
    for (int row = 0; row < KVS_PAGE; row++) at[row] = exact_key(codec, entry, row);
    return (kvs_rows){at, 0, KVS_PAGE, codec->key_width, codec->exact_type, .stream = entry.front};
}

void kvs_unpack_keys(const kvs_kernels *kernels, const kvs_codec *codec, kvs_entry entry,
                     float *keys) {
    const kvs_matrix *codes = &entry.shape->keys;
    const size_t dim = codes->depth;
    if (codes->bits == KVS_EXACT_KEYS) {
        for (size_t i = 0; i < dim * KVS_PAGE; i++)
            keys[i] =
                kvs_number_at(entry.front, codec->exact_type, i % KVS_PAGE * dim + i / KVS_PAGE);
        return;
    }
    static const float zeros[KVS_PAGE];
    float grid[2 * KVS_MOST_PACKED_WIDTH];
    for (size_t i = 0; i < 2 * dim; i++) grid[i] = kvs_number_at(entry.front, KVS_F16, i);
    kernels->unpack(codes, entry.front + kvs_grid_bytes(codes), grid, grid + dim, zeros, keys);
}

void kvs_unpack_values(const kvs_kernels *kernels, kvs_entry entry, float *values) {
    const kvs_packed_shape *shape = entry.shape;
    const size_t width = shape->values.outputs;
    float mean[KVS_MOST_PACKED_WIDTH], lows[KVS_PAGE], steps[KVS_PAGE];
    for (size_t i = 0; i < width; i++)
        mean[i] = kvs_number_at(entry.front + shape->mean_at, KVS_BF16, i);
    for (size_t row = 0; row < KVS_PAGE; row++) {
        steps[row] = kvs_number_at(entry.front + shape->scales_at, KVS_BF16, row);
        lows[row] = -kvs_middle_code(shape->values.bits) * steps[row];
    }
    for (size_t row = 0; row < KVS_PAGE; row += KVS_RUN)
        kernels->unpack(&shape->values, entry.values + row / KVS_RUN * shape->run_bytes, lows + row,
                        steps + row, mean, values + row * width);
}

void kvs_decode_key(const kvs_codec *codec, kvs_entry entry, int row, float *key) {
    const kvs_matrix *codes = &entry.shape->keys;
    if (codes->bits == KVS_EXACT_KEYS) {
        for (int i = 0; i < codec->key_width; i++)
            key[i] = kvs_number_at(exact_key(codec, entry, row), codec->exact_type, i);
        return;
    }
    for (int first = 0; first < codes->depth; first += KVS_CODE_WORD) {
        uint32_t word = kvs_word_at(codes, entry.front + kvs_grid_bytes(codes), first, row);
        for (int i = first; i < first + KVS_CODE_WORD; i++, word >>= 8)
            key[i] = kvs_number_at(entry.front, KVS_F16, i) +
                     kvs_number_at(entry.front, KVS_F16, codes->depth + i) * (float)(uint8_t)word;
    }
}

void kvs_decode_value(const kvs_codec *codec, kvs_entry entry, int row, float *value) {
    const kvs_packed_shape *shape = entry.shape;
    const uint8_t *run = entry.values + row / KVS_RUN * shape->run_bytes;
    const float scale = kvs_number_at(entry.front + shape->scales_at, KVS_BF16, row);
    const float middle = kvs_middle_code(shape->values.bits);
    for (int i = 0; i < codec->value_width; i++)
        value[i] = kvs_number_at(entry.front + shape->mean_at, KVS_BF16, i) +
                   scale * (kvs_code_at(&shape->values, run, row % KVS_RUN, i) - middle);
    kvs_rotate_back(value, codec->value_width);
}
