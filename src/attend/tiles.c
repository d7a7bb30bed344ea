#include "attend/tiles.h"

/* Moves rows from the span to the tile until one of them runs out. */
static void take_rows(const kvs_view *view, kvs_span *span, int limit, kvs_tile *tile) {
    const size_t key_stride = view->key_token_stride, value_stride = view->value_token_stride;
    const uint8_t *keys = (const uint8_t *)view->keys + span->block * view->key_block_stride +
                          span->token * key_stride;
    const uint8_t *values = (const uint8_t *)view->values + span->block * view->value_block_stride +
                            span->token * value_stride;
    const int position = span->position;
    uint64_t visible = span->visible;
    int rows = tile->rows;
    for (; visible && rows < limit; visible &= visible - 1, rows++) {
        const int i = __builtin_ctzll(visible);
        tile->positions[rows] = position + i;
        tile->at[KVS_KEYS][rows] = keys + i * key_stride;
        tile->at[KVS_VALUES][rows] = values + i * value_stride;
    }
    span->visible = visible;
    tile->rows = rows;
    tile->plain &= span->plain;
}

/* A tile of many heads gets fewer rows, so that it and the next sit easily in the L2 cache. */
static int tile_limit(const kvs_view *view, const kvs_block *block) {
    enum { MOST_KEY_BYTES = 72 << 10, LEAST_ROWS = 16 };
    const size_t token_bytes = block->heads * kvs_row_bytes(view->key_type, view->key_width);
    int rows = KVS_TILE;
    while (rows > LEAST_ROWS && rows * token_bytes > MOST_KEY_BYTES) rows /= 2;
    return rows;
}

/* Packs spans together, so that rows scattered among another sequence's still fill their tiles. */
static void fill_for_every_head(const kvs_call *call, const kvs_block *block,
                                kvs_tile_source *source, kvs_tile *tile) {
    for (; tile->heads < block->heads; tile->heads++)
        tile->head_list[tile->heads] = (uint8_t)(block->first_head + tile->heads);
    const int limit = tile_limit(&call->view, block);
    while (tile->rows < limit) {
        if (source->pending.visible) {
            take_rows(&call->view, &source->pending, limit, tile);
        } else if (source->next == source->end) {
            break;
        } else {
            const int i = source->next++;
            source->pending = source->spans ? source->spans[i] : kvs_span_of_page(call, block, i);
        }
    }
}

static void fill_for_chosen_heads(const kvs_call *call, const kvs_block *block,
                                  kvs_tile_source *source, kvs_tile *tile) {
    for (; !tile->heads && source->next < source->end; source->next++) {
        for (int head = block->first_head; head < block->first_head + block->heads; head++) {
            if (source->chosen[head * source->chosen_stride + source->next])
                tile->head_list[tile->heads++] = (uint8_t)head;
        }
        kvs_span span = source->spans[source->next];
        if (tile->heads) take_rows(&call->view, &span, KVS_TILE, tile);
    }
}

bool kvs_next_tile(const kvs_call *call, const kvs_block *block, kvs_tile_source *source,
                   kvs_tile *tile) {
    tile->rows = tile->heads = 0;
    tile->plain = true;
    tile->streamed = false;
    if (source->chosen) {
        fill_for_chosen_heads(call, block, source, tile);
    } else {
        fill_for_every_head(call, block, source, tile);
    }
    if (!tile->rows) return false;
    for (int i = tile->rows; i < KVS_TILE; i++) {
        tile->at[KVS_KEYS][i] = tile->at[KVS_KEYS][i - 1];
        tile->at[KVS_VALUES][i] = tile->at[KVS_VALUES][i - 1];
    }
    return true;
}

static size_t row_bytes(const kvs_view *view, kvs_side side) {
    return side == KVS_KEYS ? kvs_row_bytes(view->key_type, view->key_width)
                            : kvs_row_bytes(view->value_type, view->value_width);
}

/* Whether the tile's rows, for `heads` heads, are one run of bytes. */
static bool is_run(const kvs_view *view, const kvs_tile *tile, kvs_side side, int heads) {
    const size_t stride = side == KVS_KEYS ? view->key_token_stride : view->value_token_stride;
    return stride == heads * row_bytes(view, side) &&
           tile->at[side][tile->rows - 1] == tile->at[side][0] + (tile->rows - 1) * stride;
}

static bool is_streamable(const kvs_view *view, const kvs_tile *tile) {
    return tile->heads > 1 && tile->heads == view->heads &&
           is_run(view, tile, KVS_KEYS, tile->heads) && is_run(view, tile, KVS_VALUES, tile->heads);
}

/* Where a token's heads lie side by side, one head's rows are scattered, but a whole tile is not.
 */
void kvs_tile_plan_prefetch(const kvs_view *view, const kvs_tile *tile, kvs_tile *next) {
    if (!is_streamable(view, tile) || !is_streamable(view, next)) return;
    for (kvs_side side = KVS_KEYS; !tile->streamed && side <= KVS_VALUES; side++)
        kvs_prefetch_bytes(tile->at[side][0], row_bytes(view, side) * tile->rows * tile->heads);
    next->streamed = next != tile;
}

kvs_rows kvs_tile_rows(const kvs_view *view, const kvs_tile *tile, const kvs_tile *next, int number,
                       kvs_side side) {
    const bool keys = side == KVS_KEYS, last = number + 1 == tile->heads;
    const size_t head_stride = keys ? view->key_head_stride : view->value_head_stride;
    const kvs_tile *ahead = last ? next : tile;
    kvs_rows rows = {.at = tile->at[side],
                     .offset = tile->head_list[number] * head_stride,
                     .count = tile->rows,
                     .width = keys ? view->key_width : view->value_width,
                     .type = keys ? view->key_type : view->value_type,
                     .ahead = ahead->at[side],
                     .ahead_offset = ahead->head_list[last ? 0 : number + 1] * head_stride};
    if (next->streamed) {
        rows.stream = next->at[side][0] + row_bytes(view, side) * number * tile->rows;
    } else if (is_run(view, ahead, side, 1)) {
        rows.stream = rows.ahead[0] + rows.ahead_offset;
    }
    return rows;
}
