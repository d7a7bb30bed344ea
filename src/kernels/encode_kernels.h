/* Codes a page's keys, for skim's index and for packed pages, over the vector operations of the
 * including tier. */

typedef struct chunk_coder {
    _Alignas(KVS_CACHE_LINE) float numbers[KVS_PAGE][KVS_CHUNK];
    float zero[KVS_CHUNK], scale[KVS_CHUNK];
    int rows;
} chunk_coder;

static void load_chunk(const kvs_rows *rows, int column, chunk_coder *chunk) {
    kvs_rows part = *rows;
    part.offset += kvs_row_bytes(rows->type, column);
    part.dim = kvs_min(KVS_CHUNK, rows->dim - column);
    of_type[rows->type].dequantise(&part, chunk->numbers[0]);
    chunk->rows = rows->count;
}

/* For the vector of channels at `column`. Each one's range is cut into equal bins, and a code
 * stands for its bin's middle. Returns whether the grid fits f16. */
static bool fit_bins(const chunk_coder *chunk, int column, int dim, uint16_t *zeros,
                     uint16_t *scales) {
    vec low = splat(INFINITY), high = -low, not_finite = splat(0);
    for (int row = 0; row < chunk->rows; row++) {
        const vec key = load(chunk->numbers[row] + column % KVS_CHUNK);
        low = smaller(key, low);
        high = larger(key, high);
        not_finite += key * splat(0);
    }
    const vec bin = (high - low) / splat(KVS_MOST_CODE + 1);
    /* A smaller scale would be lost in the rounding of the zero point. */
    const vec least = larger(larger(-low, high) * splat(0x1p-10F), splat(0x1p-14F));
    const int count = kvs_min(VECTOR, dim - column);
    return store_summary(zeros + column, low + bin / splat(2) + not_finite, count) &&
           store_summary(scales + column, larger(bin, least), count);
}

/* On the grid at `zeros`. Leaves each number's distance from its code in its place. */
static void round_chunk(chunk_coder *chunk, const kvs_matrix *keys, const uint8_t *zeros,
                        uint8_t *codes) {
    const vec rounder = splat(0x1.8p23F), top = splat(2 * kvs_middle_code(keys->bits));
    vec inverses[CHUNK_VECTORS], whole[CHUNK_VECTORS];
    for (size_t i = 0; i < CHUNK_VECTORS; i++) {
        const vec scale = load_stored(KVS_F16, zeros + kvs_grid_bytes(keys) / 2, i);
        store(chunk->zero + i * VECTOR, load_stored(KVS_F16, zeros, i));
        store(chunk->scale + i * VECTOR, scale);
        inverses[i] = zero_where_below(splat(1) / scale, scale, least_peak);
    }
    for (int row = 0; row < chunk->rows; row++, codes += KVS_CHUNK) {
        FOR_UNROLLED (size_t i = 0; i < CHUNK_VECTORS; i++) {
            float *at = chunk->numbers[row] + i * VECTOR;
            const vec exact = (load(at) - load(chunk->zero + i * VECTOR)) * inverses[i];
            const vec code = smaller(larger(exact + rounder - rounder, splat(0)), top);
            store(at, exact - code);
            whole[i] = code - zero_where_below(splat(256), code, 128); /* as a signed byte */
        }
        store_bytes((int8_t *)codes, whole);
    }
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
    for (int column = 0; column < keys->dim; column += KVS_CHUNK) {
        load_chunk(keys, column, &chunk);
        round_chunk(&chunk, matrix, entry + kvs_row_bytes(KVS_F16, column), codes);
        place_chunk(matrix, codes, column, entry);
        if (errors) add_errors(&chunk, codes, errors);
    }
}

static void encode_keys(const kvs_matrix *matrix, const kvs_rows *keys, uint8_t *entry) {
    code_keys(matrix, keys, entry, NULL);
}

static bool encode_codes(const kvs_code_shape *shape, const kvs_rows *keys, const kvs_rows *values,
                         uint8_t *entry) {
    assert(keys->count <= shape->rows && keys->dim <= shape->dim);
    chunk_coder chunk;
    code_errors errors = {0};
    const kvs_matrix matrix = kvs_keys_of(shape);
    uint16_t *grid = memset(entry, 0, shape->bytes), *means = grid + shape->rest_at / sizeof *grid;
    for (int column = 0; column < keys->dim; column += VECTOR) {
        if (column % KVS_CHUNK == 0) load_chunk(keys, column, &chunk);
        if (!fit_bins(&chunk, column, keys->dim, grid, grid + shape->dim)) return false;
    }
    code_keys(&matrix, keys, entry, shape->certified ? &errors : NULL);
    if (shape->certified) store_errors(&errors, entry + shape->rest_at);
    for (int column = 0; !shape->certified && column < values->dim; column += VECTOR) {
        vec mean = splat(0);
        if (column % KVS_CHUNK == 0) load_chunk(values, column, &chunk);
        for (int row = 0; row < chunk.rows; row++)
            mean += splat(1 / (float)chunk.rows) * load(chunk.numbers[row] + column % KVS_CHUNK);
        if (!store_summary(means + column, mean, VECTOR)) return false;
    }
    return true;
}
