#include "cache/view.h"

#include <math.h>

kvs_status kvs_check_view(kvs_context *context, const kvs_view *view) {
    KVS_REQUIRE(view->keys && view->values, "view->keys or view->values is NULL");
    KVS_REQUIRE_RANGE((int)view->key_type, 0, KVS_TYPES - 1);
    KVS_REQUIRE_RANGE((int)view->value_type, 0, KVS_TYPES - 1);
    KVS_REQUIRE_RANGE(view->key_width, 1, KVS_MAX_WIDTH);
    KVS_REQUIRE_RANGE(view->value_width, 1, KVS_MAX_WIDTH);
    KVS_REQUIRE_RANGE(view->heads, 1, KVS_MAX_KV_HEADS);
    KVS_REQUIRE_RANGE(view->block_tokens, 1, KVS_MAX_LENGTH);
    KVS_REQUIRE_RANGE(view->blocks, 1, KVS_MAX_LENGTH / view->block_tokens);
    KVS_REQUIRE(!(kvs_is_quantised(view->key_type) && view->key_width % KVS_CHUNK) &&
                    !(kvs_is_quantised(view->value_type) && view->value_width % KVS_CHUNK),
                "the width of quantised rows must be a multiple of %d", KVS_CHUNK);
    return KVS_OK;
}

kvs_rows kvs_rows_of_slots(const kvs_view *view, kvs_side side, int head, int first, int count,
                           const uint8_t *at[KVS_PAGE]) {
    assert(count > 0 && count <= KVS_PAGE &&
           first % view->block_tokens + count <= view->block_tokens);
    const kvs_place place = kvs_place_of(view, first);
    for (int i = 0; i < kvs_round_up(count, KVS_STRIP); i++)
        at[i] = kvs_row_at(view, place, side, kvs_min(i, count - 1));
    const bool keys = side == KVS_KEYS;
    return (kvs_rows){.at = at,
                      .offset = head * (keys ? view->key_head_stride : view->value_head_stride),
                      .count = count,
                      .dim = keys ? view->key_width : view->value_width,
                      .type = keys ? view->key_type : view->value_type};
}

void kvs_dequantise_slots(const kvs_kernels *kernels, const kvs_view *view, int head, int first,
                          int count, int column, float *out) {
    const uint8_t *at[KVS_PAGE];
    kvs_rows keys = kvs_rows_of_slots(view, KVS_KEYS, head, first, count, at);
    keys.offset += kvs_row_bytes(keys.type, column);
    keys.dim -= column;
    kernels->of_type[keys.type].dequantise(&keys, out);
}

kvs_status kvs_read_rotation(kvs_context *context, const kvs_view *view, const kvs_rotation *given,
                             kvs_rotation *rotation) {
    kvs_rotation own;
    const kvs_status status = kvs_copy_sized(context, "rotation", given, &own, sizeof own);
    if (status) return status;
    *rotation = own.pairs ? own : (kvs_rotation){0};
    if (!own.pairs) return KVS_OK;
    KVS_REQUIRE(own.frequencies, "rotation->frequencies is NULL");
    /* An MLA row's value must stay as it is. */
    KVS_REQUIRE_RANGE(own.first_channel, kvs_value_is_in_key(view) ? view->value_width : 0,
                      view->key_width - 2);
    KVS_REQUIRE_RANGE(own.pairs, 1, (view->key_width - own.first_channel) / 2);
    for (int i = 0; i < own.pairs; i++)
        KVS_REQUIRE(isfinite(own.frequencies[i]), "frequency %d is not finite", i);
    return KVS_OK;
}

void kvs_set_rotor(const kvs_rotation *rotation, int64_t shift, kvs_rotor *rotor) {
    for (int i = 0; i < rotation->pairs; i++) {
        rotor->cosines[i] = (float)cos((double)shift * rotation->frequencies[i]);
        rotor->sines[i] = (float)sin((double)shift * rotation->frequencies[i]);
    }
    rotor->shift = shift;
}

void kvs_apply_rotor(const kvs_rotation *rotation, const kvs_rotor *rotor, float gain,
                     float *vector) {
    const size_t stride = rotation->interleaved ? 2 : 1;
    float *first = vector + rotation->first_channel;
    float *second = first + (rotation->interleaved ? 1 : rotation->pairs);
#pragma omp simd
    for (size_t i = 0; i < (size_t)rotation->pairs; i++) {
        const float x = gain * first[i * stride], y = gain * second[i * stride];
        first[i * stride] = x * rotor->cosines[i] - y * rotor->sines[i];
        second[i * stride] = x * rotor->sines[i] + y * rotor->cosines[i];
    }
}
