/* Codes a page's keys, for skim's index and for packed pages. Every tier compiles these loops to
 * its own vectors. */

typedef struct chunk_coder {
    _Alignas(KVS_CACHE_LINE) float numbers[KVS_PAGE][KVS_CHUNK];
    float zero[KVS_CHUNK], scale[KVS_CHUNK];
    bool finite; /* all that has been stored */
    int rows;
} chunk_coder;

static void load_chunk(const kvs_rows *rows, int column, chunk_coder *chunk) {
    kvs_rows part = *rows;
    part.offset += kvs_row_bytes(rows->type, column);
    part.dim = kvs_min(KVS_CHUNK, rows->dim - column);
    of_type[rows->type].dequantise(&part, chunk->numbers[0]);
}

static void store_chunk(const float *numbers, uint8_t *array, int column, chunk_coder *chunk) {
    uint16_t *halves = (uint16_t *)array + column;
    to_f16(numbers, KVS_CHUNK, halves);
    for (int i = 0; i < KVS_CHUNK; i++)
        chunk->finite &= (halves[i] & KVS_HALF_INFINITY) != KVS_HALF_INFINITY;
}

/* Each channel's range is cut into equal bins, and a code stands for its bin's middle. */
static void fit_bins(int channels, chunk_coder *chunk) {
    float low[KVS_CHUNK], high[KVS_CHUNK], not_finite[KVS_CHUNK] = {0};
    memcpy(low, chunk->numbers[0], sizeof low);
    memcpy(high, low, sizeof high);
    for (int row = 0; row < chunk->rows; row++) {
#pragma omp simd
        for (int i = 0; i < KVS_CHUNK; i++) {
            const float key = chunk->numbers[row][i];
            low[i] = key < low[i] ? key : low[i];
            high[i] = key > high[i] ? key : high[i];
            not_finite[i] += key * 0;
        }
    }
#pragma omp simd
    for (int i = 0; i < KVS_CHUNK; i++) {
        const float bin = (high[i] - low[i]) / (KVS_MOST_CODE + 1);
        /* A smaller scale would be lost in the rounding of the zero point. */
        float least = (-low[i] > high[i] ? -low[i] : high[i]) * 0x1p-10F;
        least = least > 0x1p-14F ? least : 0x1p-14F;
        chunk->scale[i] = bin > least ? bin : least;
        chunk->zero[i] = low[i] + bin / 2 + not_finite[i];
    }
    memset(chunk->scale + channels, 0, (KVS_CHUNK - channels) * sizeof *chunk->scale);
}

/* Leaves each number's distance from its code in its place. The clamp is on integers, since one on
 * floats may trap, which keeps a compiler from vectorising it. */
static void round_chunk(chunk_coder *chunk, int bits, uint8_t *codes) {
    /* Adding this leaves the nearest integer in a float's low bits. */
    const float rounder = 0x1.8p23F;
    float inverse[KVS_CHUNK];
    int32_t whole[KVS_PAGE * KVS_CHUNK];
    for (int i = 0; i < KVS_CHUNK; i++) inverse[i] = chunk->scale[i] ? 1 / chunk->scale[i] : 0;
    for (int row = 0; row < chunk->rows; row++) {
#pragma omp simd
        for (int i = 0; i < KVS_CHUNK; i++) {
            const float exact = (chunk->numbers[row][i] - chunk->zero[i]) * inverse[i];
            const int nearest = (int)(kvs_float_bits(exact + rounder) - kvs_float_bits(rounder));
            const int code = kvs_min(kvs_max(nearest, 0), (1 << bits) - 1);
            whole[row * KVS_CHUNK + i] = code;
            chunk->numbers[row][i] = exact - (float)code;
        }
    }
#pragma omp simd
    for (int i = 0; i < chunk->rows * KVS_CHUNK; i++) codes[i] = (uint8_t)whole[i];
}

static void place_chunk(const kvs_matrix *keys, const uint8_t *codes, int column, uint8_t *entry) {
    for (int row = 0; row < keys->outputs; row += KVS_CODE_STRIP) {
        for (int depth = 0; depth < KVS_CHUNK; depth += KVS_CODE_WORD) {
            uint32_t strip[KVS_CODE_STRIP];
            for (size_t i = 0; i < KVS_CODE_STRIP; i++)
                memcpy(&strip[i], codes + (row + i) * KVS_CHUNK + depth, sizeof *strip);
            kvs_place_words(keys, strip, column + depth, row, entry + kvs_grid_bytes(keys));
        }
    }
}

/* Sums over a page's chunks. */
typedef struct code_errors {
    float residuals[KVS_PAGE], code_sums[KVS_PAGE];
    double squared_length;
} code_errors;

static void add_errors(const chunk_coder *chunk, const uint8_t *codes, code_errors *sums) {
    for (int row = 0; row < chunk->rows; row++, codes += KVS_CHUNK) {
        float residual = 0, code_sum = 0;
#pragma omp simd reduction(+ : residual, code_sum)
        for (int i = 0; i < KVS_CHUNK; i++) {
            residual += chunk->numbers[row][i] * chunk->numbers[row][i];
            code_sum += (float)codes[i];
        }
        sums->residuals[row] += residual;
        sums->code_sums[row] += code_sum;
    }
    for (int i = 0; i < KVS_CHUNK; i++) {
        const double reach = fabsf(chunk->zero[i]) + (KVS_MOST_CODE + 2) * chunk->scale[i];
        sums->squared_length += reach * reach;
    }
}

static void store_errors(const code_errors *sums, uint8_t *at) {
    /* More than f32 can lose in a residual, a sum of KVS_MAX_WIDTH squares, or a query's unit. */
    const float rounding = 1 + 0x1p-10F, residual_rounding = 0x1p-10F;
    kvs_code_errors errors = {.length = (float)sqrt(sums->squared_length)};
    for (int row = 0; row < KVS_PAGE; row++) {
        errors.residual = fmaxf(errors.residual, sums->residuals[row]);
        errors.code_sum = fmaxf(errors.code_sum, sums->code_sums[row]);
    }
    errors.residual = sqrtf(errors.residual) * rounding + residual_rounding;
    errors.code_sum *= rounding;
    memcpy(at, &errors, sizeof errors);
}

/* On the grid that the entry starts with. `errors` may be NULL. */
static void code_keys(const kvs_matrix *matrix, const kvs_rows *keys, uint8_t *entry,
                      code_errors *errors) {
    chunk_coder chunk;
    uint8_t codes[KVS_PAGE * KVS_CHUNK] = {0};
    chunk.rows = keys->count;
    for (int column = 0; column < keys->dim; column += KVS_CHUNK) {
        load_chunk(keys, column, &chunk);
        for (int i = 0; i < KVS_CHUNK; i++) {
            chunk.zero[i] = kvs_from_half(((const uint16_t *)entry)[column + i]);
            chunk.scale[i] = kvs_from_half(((const uint16_t *)entry)[matrix->depth + column + i]);
        }
        round_chunk(&chunk, matrix->bits, codes);
        place_chunk(matrix, codes, column, entry);
        if (errors) add_errors(&chunk, codes, errors);
    }
}

static void encode_keys(const kvs_matrix *matrix, const kvs_rows *keys, uint8_t *entry) {
    code_keys(matrix, keys, entry, NULL);
}

static void store_mean(uint8_t *array, int column, chunk_coder *chunk) {
    float mean[KVS_CHUNK] = {0};
    const float share = 1 / (float)chunk->rows;
    for (int row = 0; row < chunk->rows; row++) {
#pragma omp simd
        for (int i = 0; i < KVS_CHUNK; i++) mean[i] += share * chunk->numbers[row][i];
    }
    store_chunk(mean, array, column, chunk);
}

static bool encode_codes(const kvs_code_shape *shape, const kvs_rows *keys, const kvs_rows *values,
                         uint8_t *entry) {
    assert(keys->count <= shape->rows && keys->dim <= shape->dim);
    chunk_coder chunk;
    code_errors errors = {0};
    const kvs_matrix matrix = kvs_keys_of(shape);
    chunk.rows = keys->count;
    chunk.finite = true;
    memset(entry, 0, shape->bytes);
    for (int column = 0; column < keys->dim; column += KVS_CHUNK) {
        load_chunk(keys, column, &chunk);
        fit_bins(kvs_min(KVS_CHUNK, keys->dim - column), &chunk);
        store_chunk(chunk.zero, entry, column, &chunk);
        store_chunk(chunk.scale, entry + shape->codes_at / 2, column, &chunk);
    }
    code_keys(&matrix, keys, entry, shape->certified ? &errors : NULL);
    if (shape->certified) store_errors(&errors, entry + shape->rest_at);
    for (int column = 0; !shape->certified && column < values->dim; column += KVS_CHUNK) {
        load_chunk(values, column, &chunk);
        store_mean(entry + shape->rest_at, column, &chunk);
    }
    return chunk.finite;
}
