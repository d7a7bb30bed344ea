#include "recall/encode.h"

#include "kernels/half.h"

kvs_code_shape kvs_code_shape_of(const kvs_view *view, bool certified) {
    kvs_code_shape shape = {.certified = certified,
                            .rows =
                                kvs_round_up(kvs_min(view->block_tokens, KVS_TILE), KVS_CODE_STRIP),
                            .width = (int)kvs_padded(view->key_width)};
    shape.codes_at = kvs_row_bytes(KVS_F16, 2 * shape.width);
    shape.rest_at = shape.codes_at + (size_t)shape.rows * shape.width / 2;
    shape.bytes =
        shape.rest_at +
        (certified ? KVS_CACHE_LINE : kvs_row_bytes(KVS_F16, (int)kvs_padded(view->value_width)));
    return shape;
}

typedef struct encoder {
    const kvs_kernels *kernels;
    const kvs_code_shape *shape;
    uint8_t *entry;
    int rows, column;
    float numbers[KVS_TILE][KVS_CHUNK]; /* of the chunk at `column` */
    float base[KVS_CHUNK], step[KVS_CHUNK];
    float residuals[KVS_TILE], code_sums[KVS_TILE];
    double squared_length;
    float not_finite; /* 0, or else NaN */
} encoder;

static void load_chunk(encoder *job, const kvs_rows *rows) {
    kvs_rows chunk = *rows;
    chunk.offset += kvs_row_bytes(rows->type, job->column);
    chunk.width = kvs_min(KVS_CHUNK, rows->width - job->column);
    job->kernels->widen(&chunk, job->numbers[0]);
}

/* Stores the chunk's numbers in the f16 array at byte `at`, and leaves them as stored. */
static void store_chunk(encoder *job, size_t at, float *numbers) {
    uint16_t *halves = (uint16_t *)(job->entry + at) + job->column;
    job->kernels->narrow(numbers, KVS_CHUNK, halves);
    for (int i = 0; i < KVS_CHUNK; i++) {
        numbers[i] = kvs_from_half(halves[i]);
        job->not_finite += numbers[i] * 0;
    }
}

/* Each channel's range is cut into equal bins, and a code stands for its bin's middle. */
static void fit_levels(encoder *job, int channels) {
    const float levels = KVS_MOST_CODE + 1;
    float low[KVS_CHUNK], high[KVS_CHUNK], not_finite[KVS_CHUNK] = {0};
    memcpy(low, job->numbers[0], sizeof low);
    memcpy(high, low, sizeof high);
    for (int row = 0; row < job->rows; row++) {
#pragma omp simd
        for (int i = 0; i < KVS_CHUNK; i++) {
            const float key = job->numbers[row][i];
            low[i] = key < low[i] ? key : low[i];
            high[i] = key > high[i] ? key : high[i];
            not_finite[i] += key * 0;
        }
    }
    for (int i = 0; i < KVS_CHUNK; i++) {
        const float step = (high[i] - low[i]) / levels, reach = fmaxf(-low[i], high[i]);
        /* A smaller step would be lost in the rounding of the base. */
        job->step[i] = i < channels ? fmaxf(step, fmaxf(reach * 0x1p-10F, 0x1p-14F)) : 0;
        job->base[i] = low[i] + step / 2 + not_finite[i];
    }
    store_chunk(job, 0, job->base);
    store_chunk(job, job->shape->codes_at / 2, job->step);
    for (int i = 0; i < channels; i++) {
        const double reach = fabsf(job->base[i]) + (levels + 1) * job->step[i];
        job->squared_length += reach * reach;
    }
}

static void write_codes(encoder *job) {
    const float most = KVS_MOST_CODE;
    float inverse[KVS_CHUNK];
    for (int i = 0; i < KVS_CHUNK; i++) inverse[i] = job->step[i] ? 1 / job->step[i] : 0;
    for (int row = 0; row < job->rows; row++) {
        uint8_t codes[KVS_CHUNK];
        float residual = 0, code_sum = 0;
#pragma omp simd reduction(+ : residual, code_sum)
        for (int i = 0; i < KVS_CHUNK; i++) {
            const float exact = (job->numbers[row][i] - job->base[i]) * inverse[i];
            const float above = exact > 0 ? exact : 0, within = above < most ? above : most;
            const int code = (int)(within + 0.5F); // NOLINT(bugprone-incorrect-roundings)
            codes[i] = (uint8_t)code;
            residual += (exact - (float)code) * (exact - (float)code);
            code_sum += (float)code;
        }
        job->residuals[row] += residual;
        job->code_sums[row] += code_sum;
        int shift;
        uint8_t *line = job->entry + kvs_code_place(job->shape, row, job->column, &shift);
        for (int first = 0; first < KVS_CHUNK; first += 2 * KVS_CODE_WORD, line += KVS_CODE_LINE) {
            uint32_t words[2];
            memcpy(words, codes + first, sizeof words);
            words[0] |= words[1] << KVS_CODE_BITS;
            memcpy(line, words, KVS_CODE_WORD);
        }
    }
}

static void write_mean(encoder *job) {
    float mean[KVS_CHUNK] = {0};
    const float share = 1 / (float)job->rows;
    for (int row = 0; row < job->rows; row++) {
#pragma omp simd
        for (int i = 0; i < KVS_CHUNK; i++) mean[i] += share * job->numbers[row][i];
    }
    store_chunk(job, job->shape->rest_at, mean);
}

static void write_errors(const encoder *job) {
    /* More than f32 can lose in a residual, a sum of KVS_MAX_WIDTH squares, or a query's unit. */
    const float rounding = 1 + 0x1p-10F, residual_rounding = 0x1p-10F;
    kvs_code_errors errors = {.length = (float)sqrt(job->squared_length)};
    for (int row = 0; row < job->rows; row++) {
        errors.residual = fmaxf(errors.residual, job->residuals[row]);
        errors.code_sum = fmaxf(errors.code_sum, job->code_sums[row]);
    }
    errors.residual = sqrtf(errors.residual) * rounding + residual_rounding;
    errors.code_sum *= rounding;
    memcpy(job->entry + job->shape->rest_at, &errors, sizeof errors);
}

bool kvs_encode_page(const kvs_kernels *kernels, const kvs_code_shape *shape, const kvs_rows *keys,
                     const kvs_rows *values, uint8_t *entry) {
    encoder job = {.kernels = kernels, .shape = shape, .entry = entry, .rows = keys->count};
    memset(entry, 0, shape->bytes);
    for (job.column = 0; job.column < keys->width; job.column += KVS_CHUNK) {
        load_chunk(&job, keys);
        fit_levels(&job, kvs_min(KVS_CHUNK, keys->width - job.column));
        write_codes(&job);
    }
    for (job.column = 0; !shape->certified && job.column < values->width; job.column += KVS_CHUNK) {
        load_chunk(&job, values);
        write_mean(&job);
    }
    if (shape->certified) write_errors(&job);
    return job.not_finite == 0;
}
