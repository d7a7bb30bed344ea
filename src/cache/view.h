/* Where a view's rows lie. A page is up to KVS_PAGE consecutive slots of one block. */
#ifndef KVS_VIEW_H
#define KVS_VIEW_H

#include "base/context.h"
#include "kernels/kernels.h"

typedef enum kvs_side { KVS_KEYS, KVS_VALUES } kvs_side;

kvs_status kvs_check_view(kvs_context *context, const kvs_view *view);

/* As in an MLA cache. */
static inline bool kvs_value_is_in_key(const kvs_view *view) {
    return view->values == view->keys && view->value_type == view->key_type &&
           view->value_width <= view->key_width &&
           view->value_block_stride == view->key_block_stride &&
           view->value_token_stride == view->key_token_stride &&
           view->value_head_stride == view->key_head_stride;
}

/* Whether the rows of `source` can join those of `own`, which has no heads before its first. */
static inline bool kvs_rows_join(const kvs_view *own, const kvs_view *source) {
    return !own->heads ||
           (own->heads == source->heads && own->key_type == source->key_type &&
            own->value_type == source->value_type && own->key_width == source->key_width &&
            own->value_width == source->value_width &&
            (!kvs_value_is_in_key(own) || kvs_value_is_in_key(source)));
}

/* One head's key and value. */
static inline size_t kvs_head_row_bytes(const kvs_view *view) {
    return kvs_row_bytes(view->key_type, view->key_width) +
           (kvs_value_is_in_key(view) ? 0 : kvs_row_bytes(view->value_type, view->value_width));
}

/* The pages that cover a sequence's positions. */
static inline int kvs_page_count(const kvs_view *view, int length) {
    const int tokens = view->block_tokens;
    return length / tokens * kvs_divide_up(tokens, KVS_PAGE) +
           kvs_divide_up(length % tokens, KVS_PAGE);
}

/* Head 0's rows, from one slot to the end of its block. */
typedef struct kvs_place {
    const uint8_t *keys, *values;
    const int32_t *slot_map;
} kvs_place;

static inline kvs_place kvs_place_of(const kvs_view *view, int slot) {
    if (view->slot_map) return (kvs_place){view->keys, view->values, view->slot_map + slot};
    const size_t block = slot < view->block_tokens ? 0 : slot / view->block_tokens;
    const size_t token = slot - block * view->block_tokens;
    return (kvs_place){.keys = (const uint8_t *)view->keys + block * view->key_block_stride +
                               token * view->key_token_stride,
                       .values = (const uint8_t *)view->values + block * view->value_block_stride +
                                 token * view->value_token_stride};
}

static inline const uint8_t *kvs_row_at(const kvs_view *view, kvs_place place, kvs_side side,
                                        int row) {
    const size_t token = place.slot_map ? place.slot_map[row] : row;
    return side == KVS_KEYS ? place.keys + token * view->key_token_stride
                            : place.values + token * view->value_token_stride;
}

/* Copies a caller's rotation, and checks that it fits the view's keys. It may have no pairs. */
kvs_status kvs_read_rotation(kvs_context *context, const kvs_view *view, const kvs_rotation *given,
                             kvs_rotation *rotation);

/* A complex factor for each pair of channels, in rows of up to KVS_MOST_PACKED_WIDTH. */
typedef struct kvs_rotor {
    int64_t shift; /* that kvs_set_rotor last gave it */
    float cosines[KVS_MOST_PACKED_WIDTH / 2], sines[KVS_MOST_PACKED_WIDTH / 2];
} kvs_rotor;

void kvs_set_rotor(const kvs_rotation *rotation, int64_t shift, kvs_rotor *rotor);
void kvs_apply_rotor(const kvs_rotation *rotation, const kvs_rotor *rotor, float gain,
                     float *vector);

/* One head's rows at up to KVS_PAGE slots of a block. They point into `at`. */
kvs_rows kvs_rows_of_slots(const kvs_view *view, kvs_side side, int head, int first, int count,
                           const uint8_t *at[KVS_PAGE]);
/* Those keys from `column` on, as out[count, padded to KVS_STRIP][padded dim]. */
void kvs_dequantise_slots(const kvs_kernels *kernels, const kvs_view *view, int head, int first,
                          int count, int column, float *out);

#endif
