/* The kernels of weights.h, over the vector operations of the including tier. */
#include "kernels/weight_unpackers.h"

enum {
    WEIGHT_ROWS = WEIGHT_VECTORS * VECTOR,
    MOST_INPUT_CODE = 127,
    STEP_CHUNKS = KVS_STEP / KVS_CHUNK
};

#define FOR_TILE                                                                                   \
    FOR_UNROLLED (int use = 0; use < TILE_USES; use++)                                             \
        FOR_UNROLLED (int i = 0; i < WEIGHT_VECTORS; i++)

KVS_INLINE int zero_of(kvs_weight_format format) {
    return format.bits == 8 ? BYTE_ZERO : format.zero;
}

/* ---- Inputs ---- */

/* Each chunk's largest magnitude. Returns whether all are finite. */
KVS_INLINE bool find_peaks(const float *input, float peaks[STEP_CHUNKS]) {
    vec zeros = splat(0);
    FOR_UNROLLED (size_t first = 0; first < STEP_CHUNKS; first += KVS_QUAD) {
        vec most[KVS_QUAD];
        FOR_UNROLLED (size_t chunk = 0; chunk < KVS_QUAD; chunk++) {
            vec sum = splat(0);
            most[chunk] = splat(least_peak);
            FOR_UNROLLED (size_t i = 0; i < KVS_CHUNK; i += VECTOR) {
                const vec x = load(input + (first + chunk) * KVS_CHUNK + i);
                most[chunk] = larger(magnitude(x), most[chunk]);
                sum = fused(x, splat(0), sum);
            }
            zeros += sum;
        }
        store_quad(peaks + first, largest_of_lanes(most));
    }
    return !differs(zeros, splat(0));
}

KVS_INLINE bool round_step(kvs_weight_format format, const float *input, kvs_input_step *to) {
    const vec rounder = splat(0x1.8p23F);
    float peaks[STEP_CHUNKS];
    if (!find_peaks(input, peaks)) return false;
    FOR_UNROLLED (int i = 1; i < format.block / KVS_CHUNK; i++)
        peaks[0] = peaks[i] > peaks[0] ? peaks[i] : peaks[0];
    vec sums[KVS_STEP / 16] = {0};
    FOR_UNROLLED (int channel = 0; channel < KVS_STEP; channel += KVS_CHUNK) {
        const float peak = peaks[channel / format.block];
        to->scales[channel / format.block] = peak / MOST_INPUT_CODE;
        vec codes[CHUNK_VECTORS];
        FOR_UNROLLED (int i = 0; i < CHUNK_VECTORS; i++) {
            const int at = channel + i * VECTOR;
            codes[i] = fused(load(input + at), splat(MOST_INPUT_CODE / peak), rounder) - rounder;
            sums[at / format.group] += codes[i];
        }
        store_bytes(to->codes + channel, codes);
    }
    const int groups = KVS_STEP / format.group;
    FOR_UNROLLED (int group = 0; group < groups; group += KVS_QUAD) {
        const vec sum = across_quads(fold_floats(sums + group));
        const ints start = __builtin_convertvector(sum, ints) * -zero_of(format);
        store_quad(to->sums + group, format.minimums ? sum : (vec)start);
    }
    return true;
}

KVS_INLINE bool round_input(kvs_weight_format format, const float *input, int width,
                            kvs_input_step *steps, size_t step_stride) {
    float padded[KVS_STEP];
    for (int first = 0; first < width; first += KVS_STEP, steps += step_stride) {
        const float *from = input + first;
        if (width - first < KVS_STEP)
            from = memcpy(memset(padded, 0, sizeof padded), from, (width - first) * sizeof *from);
        if (!round_step(format, from, steps)) return false;
    }
    return true;
}

/* ---- Products ---- */

KVS_INLINE void multiply_word(kvs_weight_format format, const panel *weights, int word,
                              const kvs_input_step *const inputs[TILE_USES],
                              integers sums[TILE_USES][WEIGHT_VECTORS]) {
    integers factors[TILE_USES];
    FOR_UNROLLED (int use = 0; use < TILE_USES; use++)
        factors[use] = splat_word(inputs[use]->codes + word * KVS_CODE_WORD);
    FOR_UNROLLED (int i = 0; i < WEIGHT_VECTORS; i++) {
        const integers codes = in_register((integers)weights->codes[word][i]);
        FOR_UNROLLED (int use = 0; use < TILE_USES; use++) {
            if (moves_signs(format)) {
                const integers factor =
                    times_signs(factors[use], (integers)weights->signs[word][i]);
                const integers pairs = add_byte_products(splat_pair(0), codes, factor);
                sums[use][i] = add_pairs(sums[use][i], pairs, splat_pair(0x10001));
            } else {
                sums[use][i] = add_byte_products(sums[use][i], codes, factors[use]);
            }
        }
    }
}

/* One group's dot products of codes, less those with the zero. Sums of 16 bits are finished after
 * as many words as cannot overflow them. */
KVS_INLINE void multiply_group(kvs_weight_format format, const panel *weights, int group,
                               const kvs_input_step *const inputs[TILE_USES],
                               integers dots[TILE_USES][WEIGHT_VECTORS]) {
    const bool narrow = !WIDE_BYTE_SUMS && !moves_signs(format);
    const int count = format.group / KVS_CODE_WORD,
              run = narrow ? kvs_min(count, 128 >> format.bits) : count;
    FOR_TILE dots[use][i] =
        zero_of(format) ? splat_word(&inputs[use]->starts[group]) : splat_pair(0);
    FOR_UNROLLED (int done = 0; done < count; done += run) {
        integers sums[TILE_USES][WEIGHT_VECTORS] = {0};
        FOR_UNROLLED (int word = 0; word < run; word++)
            multiply_word(format, weights, group * count + done + word, inputs,
                          narrow ? sums : dots);
        FOR_TILE if (narrow) dots[use][i] =
            (integers)((ints)dots[use][i] + (ints)finish_byte_products(sums[use][i]));
    }
}

/* TILE_USES uses of one step of a panel. */
typedef struct use_tile {
    const kvs_input_step *inputs[TILE_USES], *later[TILE_USES]; /* to prefetch */
    const float *from;
    float *to[TILE_USES];
} use_tile;

/* Into the L1 cache, a share with each group: later inputs, and this tile's partial sums. */
KVS_INLINE void prefetch_share(const use_tile *tile, size_t group, size_t groups) {
    const size_t input_bytes = kvs_round_up(sizeof(kvs_input_step), KVS_CACHE_LINE) / groups;
    const size_t partials = TILE_USES * WEIGHT_ROWS / groups;
    FOR_UNROLLED (int use = 0; use < TILE_USES; use++)
        __builtin_prefetch((const uint8_t *)tile->later[use] + group * input_bytes);
    FOR_UNROLLED (size_t i = 0; i < partials; i += KVS_CACHE_LINE / sizeof(float))
        __builtin_prefetch(tile->from + group * partials + i);
}

/* to = from + the step's products. Long blocks scale their inputs once, at the end. */
KVS_INLINE void multiply_tile(kvs_weight_format format, const panel *weights, int channels,
                              const use_tile *tile) {
    const bool one_scale = format.block == KVS_STEP;
    const kvs_input_step *const *inputs = tile->inputs;
    vec sums[TILE_USES][WEIGHT_VECTORS];
    FOR_TILE sums[use][i] = splat(0);
    for (int group = 0; group < (one_scale ? KVS_STEP : channels) / format.group; group++) {
        prefetch_share(tile, group, KVS_STEP / format.group);
        integers dots[TILE_USES][WEIGHT_VECTORS];
        multiply_group(format, weights, group, inputs, dots);
        FOR_TILE {
            vec scale = weights->scales[group][i];
            if (!one_scale) scale *= splat(inputs[use]->scales[group]);
            sums[use][i] = fused(to_floats((ints)dots[use][i]), scale, sums[use][i]);
            if (format.minimums)
                sums[use][i] = fused(weights->minimums[group][i], splat(inputs[use]->sums[group]),
                                     sums[use][i]);
        }
    }
    FOR_TILE {
        const vec before = load(tile->from + use * WEIGHT_ROWS + i * VECTOR);
        sums[use][i] = fused(sums[use][i], splat(one_scale ? inputs[use]->scales[0] : 1), before);
    }
    FOR_TILE store(tile->to[use] + i * VECTOR, sums[use][i]);
}

typedef void tile_kernel(const panel *weights, int channels, const use_tile *tile);

/* Past the matrix's end come copies of its last row. */
static void list_rows(const kvs_panel_task *task, int first, const uint8_t *rows[WEIGHT_ROWS]) {
    const kvs_product *whole = task->product;
    for (int i = 0; i < WEIGHT_ROWS; i++) {
        const int row = kvs_min(first + i, whole->rows - 1);
        rows[i] =
            task->matrix + (whole->interleaved ? row & -KVS_INTERLEAVE : row) * whole->row_stride;
    }
}

/* Takes the task's uses past one step of its panel. Meanwhile it prefetches `row_bytes` from `at`
 * of each of `rows`. */
static void stream_uses(tile_kernel *multiply, const kvs_panel_task *task, const panel *weights,
                        int step, const uint8_t *const *rows, size_t at, size_t row_bytes) {
    static const float zeros[TILE_USES * WEIGHT_ROWS];
    const int count = task->use_count, channels = task->product->width - step * KVS_STEP;
    const int own_rows = kvs_min(task->product->rows - task->first_row, WEIGHT_ROWS);
    const int rows_per_tile = kvs_divide_up(WEIGHT_ROWS * TILE_USES, count);
    const size_t skew = task->product->interleaved ? row_bytes : 0,
                 offset = step * task->step_stride;
    const bool last = channels <= KVS_STEP;
    for (int first = 0, row = 0; first < count; first += TILE_USES) {
        for (const int end = kvs_min(row + rows_per_tile, WEIGHT_ROWS); row < end; row++)
            kvs_prefetch_bytes(rows[row] + at + row % KVS_INTERLEAVE * skew,
                               row_bytes + KVS_CACHE_LINE - 1);
        float *partials = task->partials + (size_t)first * WEIGHT_ROWS;
        use_tile tile = {.from = step ? partials : zeros};
        FOR_UNROLLED (int i = 0; i < TILE_USES; i++) {
            const kvs_use *use = &task->uses[kvs_min(first + i, count - 1)];
            tile.inputs[i] = use->input + offset;
            tile.later[i] =
                task->uses[kvs_min(first + i + 2 * TILE_USES, count - 1)].input + offset;
            tile.to[i] = last && own_rows == WEIGHT_ROWS ? use->output + task->first_row
                                                         : partials + i * WEIGHT_ROWS;
        }
        multiply(weights, kvs_min(channels, KVS_STEP), &tile);
    }
    for (int i = 0; last && own_rows < WEIGHT_ROWS && i < count; i++)
        memcpy(task->uses[i].output + task->first_row, task->partials + (size_t)i * WEIGHT_ROWS,
               own_rows * sizeof(float));
}

KVS_INLINE void multiply_panel(kvs_weight_type type, tile_kernel *tile,
                               const kvs_panel_task *task) {
    const kvs_weight_format format = kvs_weight_formats[type];
    const bool interleaved = format.interleaves && task->product->interleaved;
    const size_t row_bytes = KVS_STEP / format.block * format.bytes; /* in a step */
    const uint8_t *rows[WEIGHT_ROWS];
    panel weights;
    list_rows(task, task->first_row, rows);
    size_t at = 0;
    for (int step = 0, left = task->product->width; left > 0; step++, left -= KVS_STEP) {
        if (interleaved) {
            unpack_step(type, true, rows, at, kvs_min(left, KVS_STEP), &weights);
        } else {
            unpack_step(type, false, rows, at, kvs_min(left, KVS_STEP), &weights);
        }
        at = left > KVS_STEP ? at + row_bytes * (interleaved ? KVS_INTERLEAVE : 1) : 0;
        if (!at) list_rows(task, task->next_row, rows);
        stream_uses(tile, task, &weights, step, rows, at, row_bytes);
    }
}

/* ---- The table ---- */

#define FOR_WEIGHT_TYPES(X) X(Q8_0) X(Q4_0) X(MXFP4) X(Q4_K) X(Q5_K) X(Q6_K) X(IQ4_XS)

#define DEFINE_WEIGHT_KERNELS(TYPE)                                                                \
    static bool round_##TYPE(const float *input, int width, kvs_input_step *steps,                 \
                             size_t stride) {                                                      \
        return round_input(kvs_weight_formats[KVS_WEIGHTS_##TYPE], input, width, steps, stride);   \
    }                                                                                              \
    /* Apart, so that it has all the registers. */                                                 \
    __attribute__((noinline)) static void tile_##TYPE(const panel *weights, int channels,          \
                                                      const use_tile *tile) {                      \
        multiply_tile(kvs_weight_formats[KVS_WEIGHTS_##TYPE], weights, channels, tile);            \
    }                                                                                              \
    static void multiply_##TYPE(const kvs_panel_task *task) {                                      \
        multiply_panel(KVS_WEIGHTS_##TYPE, tile_##TYPE, task);                                     \
    }
FOR_WEIGHT_TYPES(DEFINE_WEIGHT_KERNELS)

#define WEIGHT_KERNELS(TYPE) [KVS_WEIGHTS_##TYPE] = {WEIGHT_ROWS, round_##TYPE, multiply_##TYPE},
static const kvs_weight_kernels weight_kernels[] = {FOR_WEIGHT_TYPES(WEIGHT_KERNELS)};
