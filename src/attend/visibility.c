/* Which rows a query sees, and with what bias: from the mask, or else from positions. */
#include <stdlib.h>

#include "attend/call.h"
#include "cache/resident.h"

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

static uint64_t see_by_mask(const kvs_call *call, const kvs_queries *run, int position, int rows,
                            bool *plain) {
    const kvs_batch *batch = &call->batch;
    const uint8_t *entries = mask_entry(batch, run->first, position);
    const size_t page_bytes = kvs_row_bytes(batch->mask_type, KVS_PAGE);
    uint64_t seen_by_any = 0, seen_by_all = UINT64_MAX;
    bool biased = false;
    for (int i = 0; i < run->count; i++, entries += batch->mask_stride) {
        /* Each query's entries are a stream of their own: too many for the hardware to follow. */
        kvs_prefetch(entries + page_bytes);
        kvs_prefetch(entries + page_bytes + KVS_CACHE_LINE);
        const uint64_t seen = call->kernels->scan_mask(entries, batch->mask_type, rows, &biased);
        seen_by_any |= seen;
        seen_by_all &= seen;
    }
    *plain = !biased && seen_by_all == seen_by_any;
    return seen_by_any;
}

int kvs_window_start(const kvs_call *call, const kvs_queries *run, int query) {
    const int own = run->first_position + query, window = call->batch.sliding_window;
    if (!window || own < 0) return 0;
    if (!call->head_tokens) return kvs_max(own - window + 1, 0);
    const int32_t *tokens = call->head_tokens + (size_t)run->first_head * call->view.block_tokens;
    return kvs_tokens_before(tokens, own, tokens[own] - window + 1);
}

KVS_INLINE uint64_t see_by_position(const kvs_call *call, const kvs_queries *run, int position,
                                    int rows, bool *plain) {
    const kvs_batch *batch = &call->batch;
    const int first_sees = batch->bidirectional ? rows : run->first_position + 1 - position;
    const int last_sees = kvs_min(rows, first_sees + run->count - 1);
    *plain = first_sees >= last_sees && !batch->alibi_slopes;
    if (!batch->sliding_window || last_sees <= 0) return kvs_low_bits(kvs_max(last_sees, 0));
    const int first_misses = kvs_max(kvs_window_start(call, run, 0) - position, 0);
    *plain &= kvs_window_start(call, run, run->count - 1) - position <= first_misses;
    return kvs_low_bits(last_sees) & ~kvs_low_bits(first_misses);
}

/* The page that starts at this token of the sequence's block number `entry`. */
static kvs_item item_at(const kvs_call *call, const kvs_queries *run, int entry, int token) {
    const kvs_batch *batch = &call->batch;
    const int tokens = call->view.block_tokens, position = entry * tokens + token;
    const int block = kvs_block_of(batch, run->sequence, entry);
    const int count = kvs_min(kvs_min(KVS_PAGE, tokens - token), run->length - position);
    bool plain;
    const uint64_t rows = batch->mask ? see_by_mask(call, run, position, count, &plain)
                                      : see_by_position(call, run, position, count, &plain);
    return (kvs_item){rows, position, block * tokens + token, plain};
}

kvs_item kvs_item_seen(const kvs_call *call, const kvs_queries *run, int page) {
    const int block_pages = kvs_divide_up(call->view.block_tokens, KVS_PAGE);
    return item_at(call, run, page / block_pages, page % block_pages * KVS_PAGE);
}

kvs_item kvs_item_of_page(const kvs_call *call, const kvs_queries *run, int page) {
    kvs_item item = kvs_item_seen(call, run, page);
    if (call->packed && call->view.pack)
        item.rows &= ~kvs_list_packed(call->packed, &call->view, item, NULL);
    return item;
}

int kvs_list_items(const kvs_call *call, const kvs_queries *run, kvs_item *restrict items,
                   int *rows) {
    const kvs_batch *batch = &call->batch;
    const int tokens = call->view.block_tokens, length = run->length;
    /* This runs before the fork, so the pages that are plainly whole must cost little. */
    const int whole_from = kvs_window_start(call, run, run->count - 1);
    const int whole_end = batch->mask || batch->alibi_slopes ? 0 : run->first_position + 1;
    int count = 0, seen = 0;
    for (int entry = 0, start = 0; start < length; entry++, start += tokens) {
        const int slot = kvs_block_of(batch, run->sequence, entry) * tokens;
        for (int token = 0; token < kvs_min(tokens, length - start); token += KVS_PAGE) {
            if (start + token >= whole_from &&
                token + KVS_PAGE <= kvs_min(tokens, whole_end - start)) {
                items[count++] = (kvs_item){UINT64_MAX, start + token, slot + token, true};
                seen += KVS_PAGE;
                continue;
            }
            items[count] = item_at(call, run, entry, token);
            seen += kvs_count_bits(items[count].rows);
            count += items[count].rows != 0;
        }
    }
    *rows = seen;
    return count;
}

bool kvs_query_bias(const kvs_call *call, const kvs_queries *run, int query, const int *positions,
                    int count, float *bias) {
    const kvs_batch *batch = &call->batch;
    if (batch->mask) {
        const uint8_t *entries = mask_entry(batch, run->first + query, 0);
        for (int i = 0; i < count; i++)
            bias[i] = kvs_number_at(entries, batch->mask_type, positions[i]);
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
