/* One layer's rows in memory, a run for each head, in pages that can go back to the system. */
#ifndef KVS_ROWS_H
#define KVS_ROWS_H

#include "cache/stream.h"
#include "cache/view.h"

/* Each part is [heads][capacity] items, and each head's run starts on a page. */
typedef enum kvs_part {
    KVS_PART_KEYS,
    KVS_PART_VALUES, /* empty for MLA rows */
    KVS_PART_POSITIONS,
    KVS_PART_SCORES,
    KVS_PARTS
} kvs_part;

typedef struct kvs_resident {
    kvs_view view; /* block_tokens is the capacity; heads is 0 before the first rows */
    size_t item_bytes[KVS_PARTS];
    uint8_t *parts[KVS_PARTS]; /* of one mapping, which the first starts */
    int32_t lengths[KVS_MAX_KV_HEADS];
} kvs_resident;

static inline void *kvs_resident_at(const kvs_resident *rows, kvs_part part, int head, int row) {
    return rows->parts[part] +
           ((size_t)head * rows->view.block_tokens + row) * rows->item_bytes[part];
}

/* How many of `count` rising tokens come before `token`. */
int kvs_tokens_before(const int32_t *tokens, int count, int token);

int kvs_resident_longest(const kvs_resident *rows);
size_t kvs_resident_bytes(const kvs_resident *rows);
/* Makes room for `length` rows in each head. The first call takes the shape from the source. */
kvs_status kvs_resident_reserve(kvs_context *context, kvs_resident *rows, const kvs_view *source,
                                int length);
/* The heads' lengths, and then each head's parts. Rows that are read get this shape, and room for
 * at least `least`. */
kvs_status kvs_resident_transfer(kvs_stream *io, kvs_resident *rows, const kvs_view *shape,
                                 int least);
void kvs_resident_free(kvs_resident *rows);

/* `count` of the `slot_count` slots are not padding, and there is room for them. */
void kvs_resident_append(const kvs_context *context, kvs_resident *rows, const kvs_view *source,
                         const int64_t *slots, size_t slot_count, int count, int first_position);
/* Keeps the rows whose sort_keys[heads][stride] are KVS_KEPT. */
void kvs_resident_compact(const kvs_context *context, kvs_resident *rows, const uint32_t *sort_keys,
                          size_t stride);
/* Drops the rows of the tokens that `goes` names. */
void kvs_resident_drop_tokens(const kvs_context *context, kvs_resident *rows,
                              bool (*goes)(const void *user, int token), const void *user);
/* Moves each row to its token's number, and leaves the rows between for the caller to write. There
 * is room for `tokens`. */
void kvs_resident_spread(kvs_resident *rows, int tokens);
void kvs_resident_truncate(kvs_resident *rows, int tokens);

#endif
