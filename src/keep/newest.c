/* pack's keeper: a store's first and newest rows stay exact, and those between go to its pack. */
#include "keep/keeper.h"

static int first_unpacked(const kvs_layer *layer) {
    return kvs_max(kvs_next_page_start(kvs_packed_of(layer), layer->packed), KVS_PAGE);
}

/* A sliding window frees its rows anyway. Before a layer's first batch, it may yet have one. */
static int pages_due(const kvs_layer *layer) {
    const int aged = layer->tokens - (int)layer->sequence->settings->window - first_unpacked(layer);
    return layer->attended && !layer->sliding_window ? kvs_max(aged, 0) / KVS_PAGE : 0;
}

static bool is_packed(const void *packed, int token) {
    return kvs_home_of(packed, token) >= KVS_FIRST_HOME;
}

kvs_status kvs_pack_aged(kvs_context *context, kvs_layer *layer) {
    const int first = first_unpacked(layer), end = first + pages_due(layer) * KVS_PAGE;
    kvs_resident *rows = &layer->rows;
    if (first == end) return KVS_OK;
    const kvs_source source = {&rows->view, .lengths = rows->lengths, .tokens = layer->tokens};
    const kvs_status status = kvs_packed_fill(context, kvs_packed_of(layer), &source, first, end);
    if (status) return status;
    kvs_resident_drop_tokens(context, rows, is_packed, kvs_packed_of(layer));
    layer->packed = end;
    return KVS_OK;
}

kvs_status kvs_unpack_layer(kvs_context *context, kvs_layer *layer) {
    kvs_resident *rows = &layer->rows;
    kvs_packed *packed = kvs_packed_of(layer);
    const kvs_status status = kvs_resident_reserve(context, rows, &rows->view, layer->tokens);
    if (status) return status;
    const kvs_view *view = &rows->view;
    kvs_resident_spread(rows, layer->tokens);
    kvs_packed_read(context, packed, KVS_KEYS, 0, layer->packed, rows->parts[KVS_PART_KEYS],
                    view->key_token_stride, view->key_head_stride);
    kvs_packed_read(context, packed, KVS_VALUES, 0, layer->packed, rows->parts[KVS_PART_VALUES],
                    view->value_token_stride, view->value_head_stride);
    kvs_packed_move(packed, 0, layer->packed, KVS_EXACT);
    layer->packed = 0;
    layer->unpacked = true;
    return KVS_OK;
}

static bool is_due(const kvs_keeper *keeper, const kvs_layer *layer) {
    return pages_due(layer) || kvs_keep_all.is_due(keeper, layer);
}

static kvs_status evict(kvs_context *context, const kvs_keeper *keeper, kvs_layer *layer,
                        const kvs_ranking *ranking) {
    return layer->sliding_window ? kvs_keep_all.evict(context, keeper, layer, ranking)
                                 : kvs_pack_aged(context, layer);
}

static int whole_tokens(const kvs_settings *settings) {
    return 2 * KVS_PAGE + (int)settings->window - 1;
}

const kvs_keeper kvs_keep_newest = {.whole_tokens = whole_tokens, .is_due = is_due, .evict = evict};
