/* Which rows a query sees, and with what bias: from the mask, or else from positions. */
#include <stdlib.h>

#include "attend/call.h"
#include "kernels/half.h"

int kvs_pages(const kvs_call *call, int length) {
    const int tokens = call->view.block_tokens;
    return length / tokens * kvs_divide_up(tokens, KVS_TILE) +
           kvs_divide_up(length % tokens, KVS_TILE);
}

static const uint8_t *mask_entry(const kvs_batch *batch, int query, int position) {
    return (const uint8_t *)batch->mask + query * batch->mask_stride +
           kvs_row_bytes(batch->mask_type, position);
}

static void see_by_mask(const kvs_call *call, const kvs_block *block, int rows, kvs_span *span) {
    const kvs_batch *batch = &call->batch;
    const uint8_t *entries = mask_entry(batch, block->first_query, span->position);
    const size_t page_bytes = kvs_row_bytes(batch->mask_type, KVS_TILE);
    uint64_t seen_by_all = UINT64_MAX;
    bool biased = false;
    for (int i = 0; i < block->queries; i++, entries += batch->mask_stride) {
        /* Each query's entries are a stream of their own: too many for the hardware to follow. */
        kvs_prefetch(entries + page_bytes);
        kvs_prefetch(entries + page_bytes + KVS_CACHE_LINE);
        const uint64_t seen = call->kernels->scan_mask(entries, batch->mask_type, rows, &biased);
        span->visible |= seen;
        seen_by_all &= seen;
    }
    span->plain = !biased && seen_by_all == span->visible;
}

int kvs_tokens_before(const int32_t *tokens, int count, int token) {
    int low = 0;
    while (low < count) {
        const int middle = low + (count - low) / 2;
        if (tokens[middle] < token) {
            low = middle + 1;
        } else {
            count = middle;
        }
    }
    return low;
}

/* The position of the oldest row in the sliding window of the block's query number `query`. */
static int window_start(const kvs_call *call, const kvs_block *block, int query) {
    const int own = block->first_position + query, window = call->batch.sliding_window;
    if (!window || own < 0) return 0;
    if (!call->head_tokens) return kvs_max(own - window + 1, 0);
    const int32_t *tokens = call->head_tokens + (size_t)block->first_head * call->view.block_tokens;
    return kvs_tokens_before(tokens, own, tokens[own] - window + 1);
}

static void see_by_position(const kvs_call *call, const kvs_block *block, int rows,
                            kvs_span *span) {
    const kvs_batch *batch = &call->batch;
    const int first_sees = batch->bidirectional ? rows : block->first_position + 1 - span->position;
    const int last_sees = kvs_min(rows, first_sees + block->queries - 1);
    span->visible = kvs_low_bits(kvs_max(last_sees, 0));
    span->plain = first_sees >= last_sees && !batch->alibi_slopes;
    if (!batch->sliding_window || !span->visible) return;
    const int first_misses = kvs_max(window_start(call, block, 0) - span->position, 0);
    span->visible &= ~kvs_low_bits(first_misses);
    span->plain &= window_start(call, block, block->queries - 1) - span->position <= first_misses;
}

kvs_span kvs_span_of_page(const kvs_call *call, const kvs_block *block, int page) {
    const kvs_batch *batch = &call->batch;
    const int tokens = call->view.block_tokens, block_pages = kvs_divide_up(tokens, KVS_TILE);
    const int entry = page / block_pages;
    kvs_span span = {.token = page % block_pages * KVS_TILE, .block = block->sequence};
    span.position = entry * tokens + span.token;
    if (batch->block_table)
        span.block = batch->block_table[(size_t)block->sequence * batch->table_width + entry];
    const int rows = kvs_min(kvs_min(KVS_TILE, tokens - span.token), block->length - span.position);
    if (batch->mask) {
        see_by_mask(call, block, rows, &span);
    } else {
        see_by_position(call, block, rows, &span);
    }
    return span;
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

bool kvs_query_bias(const kvs_call *call, const kvs_block *block, int query, const int *positions,
                    int count, float *bias) {
    const kvs_batch *batch = &call->batch;
    if (batch->mask) {
        const uint8_t *entries = mask_entry(batch, block->first_query + query, 0);
        for (int i = 0; i < count; i++)
            bias[i] = mask_value(entries, batch->mask_type, positions[i]);
    } else {
        const int start = window_start(call, block, query);
        for (int i = 0; i < count; i++) {
            const int distance = block->first_position + query - positions[i];
            bias[i] = batch->alibi_slopes ? -(float)abs(distance) : 0;
            if ((distance < 0 && !batch->bidirectional) || positions[i] < start)
                bias[i] = -INFINITY;
        }
    }
    bool sees_any = false;
    for (int i = 0; i < count; i++) sees_any |= bias[i] != -INFINITY;
    return sees_any;
}
