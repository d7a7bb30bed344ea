/* Which rows a query sees, and with what bias: from the mask, or else from positions. */
#include <stdlib.h>

#include "attend/call.h"
#include "cache/resident.h"
#include "kernels/half.h"

kvs_queries kvs_queries_of(const kvs_call *call, int sequence, int end, int later, int count,
                           int first_head, int heads) {
    const int length =
        call->head_lengths ? call->head_lengths[first_head] : call->batch.lengths[sequence];
    return (kvs_queries){sequence,   length, end - later - count, count, length - later - count,
                         first_head, heads};
}

static const uint8_t *mask_entry(const kvs_batch *batch, int query, int position) {
    return (const uint8_t *)batch->mask + query * batch->mask_stride +
           kvs_row_bytes(batch->mask_type, position);
}

static void see_by_mask(const kvs_call *call, const kvs_queries *run, int rows, kvs_item *item) {
    const kvs_batch *batch = &call->batch;
    const uint8_t *entries = mask_entry(batch, run->first, item->position);
    const size_t page_bytes = kvs_row_bytes(batch->mask_type, KVS_PAGE);
    uint64_t seen_by_all = UINT64_MAX;
    bool biased = false;
    for (int i = 0; i < run->count; i++, entries += batch->mask_stride) {
        /* Each query's entries are a stream of their own: too many for the hardware to follow. */
        kvs_prefetch(entries + page_bytes);
        kvs_prefetch(entries + page_bytes + KVS_CACHE_LINE);
        const uint64_t seen = call->kernels->scan_mask(entries, batch->mask_type, rows, &biased);
        item->rows |= seen;
        seen_by_all &= seen;
    }
    item->plain = !biased && seen_by_all == item->rows;
}

int kvs_window_start(const kvs_call *call, const kvs_queries *run, int query) {
    const int own = run->first_position + query, window = call->batch.sliding_window;
    if (!window || own < 0) return 0;
    if (!call->head_tokens) return kvs_max(own - window + 1, 0);
    const int32_t *tokens = call->head_tokens + (size_t)run->first_head * call->view.block_tokens;
    return kvs_tokens_before(tokens, own, tokens[own] - window + 1);
}

static void see_by_position(const kvs_call *call, const kvs_queries *run, int rows,
                            kvs_item *item) {
    const kvs_batch *batch = &call->batch;
    const int first_sees = batch->bidirectional ? rows : run->first_position + 1 - item->position;
    const int last_sees = kvs_min(rows, first_sees + run->count - 1);
    item->rows = kvs_low_bits(kvs_max(last_sees, 0));
    item->plain = first_sees >= last_sees && !batch->alibi_slopes;
    if (!batch->sliding_window || !item->rows) return;
    const int first_misses = kvs_max(kvs_window_start(call, run, 0) - item->position, 0);
    item->rows &= ~kvs_low_bits(first_misses);
    item->plain =
        item->plain && kvs_window_start(call, run, run->count - 1) - item->position <= first_misses;
}

kvs_item kvs_item_of_page(const kvs_call *call, const kvs_queries *run, int page) {
    const kvs_batch *batch = &call->batch;
    const int tokens = call->view.block_tokens, block_pages = kvs_divide_up(tokens, KVS_PAGE);
    const int entry = page / block_pages, token = page % block_pages * KVS_PAGE;
    const int block = batch->block_table
                          ? batch->block_table[(size_t)run->sequence * batch->table_width + entry]
                          : run->sequence;
    kvs_item item = {.position = entry * tokens + token, .slot = block * tokens + token};
    const int rows = kvs_min(kvs_min(KVS_PAGE, tokens - token), run->length - item.position);
    (batch->mask ? see_by_mask : see_by_position)(call, run, rows, &item);
    return item;
}

static float mask_value(const uint8_t *entries, kvs_type type, size_t position) {
    if (type == KVS_F32) {
        float value;
        memcpy(&value, entries + position * sizeof value, sizeof value);
        return value;
    }
    const uint16_t bits = kvs_load_u16(entries + position * sizeof bits);
    return type == KVS_F16 ? kvs_from_half(bits) : kvs_float_from_bits((uint32_t)bits << 16);
}

bool kvs_query_bias(const kvs_call *call, const kvs_queries *run, int query, const int *positions,
                    int count, float *bias) {
    const kvs_batch *batch = &call->batch;
    if (batch->mask) {
        const uint8_t *entries = mask_entry(batch, run->first + query, 0);
        for (int i = 0; i < count; i++)
            bias[i] = mask_value(entries, batch->mask_type, positions[i]);
    } else {
        const int start = kvs_window_start(call, run, query);
        for (int i = 0; i < count; i++) {
            const int distance = run->first_position + query - positions[i];
            bias[i] = batch->alibi_slopes ? -(float)abs(distance) : 0;
            if ((distance < 0 && !batch->bidirectional) || positions[i] < start)
                bias[i] = -INFINITY;
        }
    }
    bool sees_any = false;
    for (int i = 0; i < count; i++) sees_any |= bias[i] != -INFINITY;
    return sees_any;
}
