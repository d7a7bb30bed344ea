#include "cache/format.h"

static size_t statistic_bytes(const kvs_view *view) {
    return kvs_row_bytes(KVS_F16, 2 * view->key_width);
}

static bool encode_moments(const kvs_kernels *kernels, const kvs_view *view, const kvs_rows *keys,
                           const kvs_rows *values, uint8_t *entry) {
    (void)values;
    return kernels->of_type[view->key_type].summarize(keys, KVS_MOMENTS, (uint16_t *)entry);
}

static bool encode_bounds(const kvs_kernels *kernels, const kvs_view *view, const kvs_rows *keys,
                          const kvs_rows *values, uint8_t *entry) {
    (void)values;
    return kernels->of_type[view->key_type].summarize(keys, KVS_BOUNDS, (uint16_t *)entry);
}

kvs_code_shape kvs_code_shape_of(const kvs_view *view, bool certified) {
    const int rows = kvs_round_up(kvs_min(view->block_tokens, KVS_PAGE), KVS_CODE_STRIP);
    kvs_code_shape shape = {certified, rows, .dim = (int)kvs_padded(view->key_width)};
    shape.codes_at = kvs_row_bytes(KVS_F16, 2 * shape.dim);
    shape.rest_at = shape.codes_at + (size_t)shape.rows * shape.dim / 2;
    shape.bytes =
        shape.rest_at +
        (certified ? KVS_CACHE_LINE : kvs_row_bytes(KVS_F16, (int)kvs_padded(view->value_width)));
    return shape;
}

static size_t code_bytes(const kvs_view *view) { return kvs_code_shape_of(view, false).bytes; }
static size_t certified_bytes(const kvs_view *view) { return kvs_code_shape_of(view, true).bytes; }

static bool encode_codes(const kvs_kernels *kernels, const kvs_view *view, const kvs_rows *keys,
                         const kvs_rows *values, uint8_t *entry) {
    const kvs_code_shape shape = kvs_code_shape_of(view, !values);
    return kernels->encode_codes(&shape, keys, values, entry);
}

const kvs_format kvs_format_moments = {statistic_bytes, encode_moments, false};
const kvs_format kvs_format_bounds = {statistic_bytes, encode_bounds, false};
const kvs_format kvs_format_codes = {code_bytes, encode_codes, true};
const kvs_format kvs_format_certified_codes = {certified_bytes, encode_codes, false};
