/* One layer's rows, packed by head, in pages that can go back to the system. */
#ifndef KVS_ROWS_H
#define KVS_ROWS_H

#include "core/context.h"

/* Each part is [heads][capacity] items, and each head's run starts on a page. */
typedef enum kvs_part {
    KVS_PART_KEYS,
    KVS_PART_VALUES, /* empty for MLA rows */
    KVS_PART_POSITIONS,
    KVS_PART_SCORES,
    KVS_PARTS
} kvs_part;

typedef struct kvs_packed {
    kvs_view view; /* block_tokens is the capacity; heads is 0 before the first rows */
    size_t item_bytes[KVS_PARTS];
    uint8_t *parts[KVS_PARTS]; /* of one mapping, which the first starts */
    int32_t lengths[KVS_MAX_KV_HEADS];
} kvs_packed;

static inline void *kvs_packed_at(const kvs_packed *rows, kvs_part part, int head, int row) {
    return rows->parts[part] +
           ((size_t)head * rows->view.block_tokens + row) * rows->item_bytes[part];
}

int kvs_packed_longest(const kvs_packed *rows);
size_t kvs_packed_resident(const kvs_packed *rows);
/* Whether the view's rows can join these. */
bool kvs_packed_takes(const kvs_packed *rows, const kvs_view *source);
/* Makes room for `length` rows in each head. The first call takes the shape from the source. */
kvs_status kvs_packed_reserve(kvs_context *context, kvs_packed *rows, const kvs_view *source,
                              int length);
kvs_status kvs_packed_copy(kvs_context *context, const kvs_packed *rows, kvs_packed *copy);
void kvs_packed_free(kvs_packed *rows);

/* `count` of the `slot_count` slots are not padding, and there is room for them. */
void kvs_packed_append(const kvs_context *context, kvs_packed *rows, const kvs_view *source,
                       const int64_t *slots, size_t slot_count, int count, int first_position);
/* Keeps the rows whose ranks[heads][stride] are KVS_KEPT. */
void kvs_packed_compact(const kvs_context *context, kvs_packed *rows, const uint32_t *ranks,
                        size_t stride);
void kvs_packed_truncate(kvs_packed *rows, int tokens);
void kvs_packed_drop_before(const kvs_context *context, kvs_packed *rows, int token);

#endif
