/* The public call that writes a host's new rows for it. */
#include <string.h>

#include "cache/index.h"

static kvs_status open_view(kvs_context *context, const char *name, const kvs_view *given,
                            kvs_view *view) {
    const kvs_status status = kvs_copy_sized(context, name, given, view, sizeof *view);
    if (status) return status;
    KVS_REFUSE_IF(view->slot_map || view->pack, "kvs_index_write takes no slot_map or pack");
    return kvs_check_view(context, view);
}

static void copy_token(const kvs_view *rows, int token, const kvs_view *view, int slot) {
    const kvs_place from = kvs_place_of(rows, token), to = kvs_place_of(view, slot);
    const size_t key_bytes = kvs_row_bytes(view->key_type, view->key_width);
    const size_t value_bytes = kvs_head_row_bytes(view) - key_bytes;
    for (int head = 0; head < view->heads; head++) {
        memmove((void *)(to.keys + head * view->key_head_stride),
                from.keys + head * rows->key_head_stride, key_bytes);
        memmove((void *)(to.values + head * view->value_head_stride),
                from.values + head * rows->value_head_stride, value_bytes);
    }
}

kvs_status kvs_index_write(kvs_context *context, kvs_index *index, const kvs_view *view,
                           const kvs_view *rows, const int64_t *slots, size_t count) {
    if (!context) return KVS_ERR_ARGUMENT;
    kvs_view cache, source;
    kvs_status status = open_view(context, "view", view, &cache);
    if (!status) status = open_view(context, "rows", rows, &source);
    if (status) return status;
    KVS_REQUIRE(index && index->blocks == cache.blocks && index->block_tokens == cache.block_tokens,
                "the index is NULL, or covers other blocks than the view");
    KVS_REQUIRE(kvs_rows_join(&cache, &source),
                "the rows differ in heads, width or type from the view's");
    KVS_REQUIRE(count <= (size_t)source.block_tokens, "there are %zu slots for %d tokens", count,
                source.block_tokens);
    status = kvs_index_update(context, index, slots, count);
    for (size_t i = 0; !status && i < count; i++) {
        if (slots[i] >= 0) copy_token(&source, (int)i, &cache, (int)slots[i]);
    }
    return status;
}
