#include "attend/tiles.h"

#include <string.h>

void kvs_cursor_open(kvs_cursor *cursor, const kvs_call *call, const kvs_list *list) {
    const kvs_pages *pages = list->pages;
    *cursor = (kvs_cursor){.call = call,
                           .list = list,
                           .masks = pages->masks ? kvs_masks(pages, list->split, 0) : NULL,
                           .capacity = kvs_split_capacity(pages),
                           .head = list->queries.first_head - 1,
                           .heads.count = list->queries.heads};
    for (int i = 0; i < list->queries.heads; i++)
        cursor->heads.numbers[i] = (uint8_t)(list->queries.first_head + i);
}

/* Which heads read which of the item's rows at this point of the cursor's way. */
static uint64_t apply_masks(kvs_cursor *cursor, const uint64_t *masks, uint64_t rows) {
    const kvs_queries *run = &cursor->list->queries;
    kvs_heads *heads = &cursor->heads;
    if (cursor->head >= run->first_head) {
        const uint64_t own = masks[cursor->head * cursor->capacity];
        heads->count = 1;
        heads->numbers[0] = (uint8_t)cursor->head;
        return own == rows ? 0 : own;
    }
    heads->count = 0;
    for (int head = run->first_head; head < run->first_head + run->heads; head++) {
        heads->numbers[heads->count] = (uint8_t)head;
        heads->count += masks[head * cursor->capacity] == rows;
    }
    return heads->count ? rows : 0;
}

static bool has_pending(kvs_cursor *cursor) {
    const kvs_list *list = cursor->list;
    const int last_head = list->queries.first_head + list->queries.heads - 1;
    while (!cursor->pending.rows) {
        if (cursor->next < list->count) {
            const int i = cursor->next++;
            cursor->pending = kvs_item_of(cursor->call, list, i);
            if (cursor->masks)
                cursor->pending.rows = apply_masks(cursor, cursor->masks + i, cursor->pending.rows);
        } else if (cursor->masks && cursor->head < last_head) {
            cursor->head++;
            cursor->next = 0;
        } else {
            return false;
        }
    }
    return true;
}

/* Moves rows from the item to the tile until one of them runs out. */
static void take_rows(const kvs_view *view, kvs_item *item, int limit, kvs_tile *tile) {
    const kvs_place place = kvs_place_of(view, item->slot);
    const size_t key_stride = view->key_token_stride, value_stride = view->value_token_stride;
    const int first = __builtin_ctzll(item->rows), position = item->position;
    const uint64_t from_first = item->rows >> first;
    const uint8_t **keys = tile->at[KVS_KEYS] + tile->rows,
                  **values = tile->at[KVS_VALUES] + tile->rows;
    int *positions = tile->positions + tile->rows, count = 0;
    limit -= tile->rows;
    if (from_first & (from_first + 1)) {
        uint64_t left = item->rows;
        for (; left && count < limit; left &= left - 1, count++) {
            const int row = __builtin_ctzll(left);
            const size_t token = place.slot_map ? place.slot_map[row] : row;
            positions[count] = position + row;
            keys[count] = place.keys + token * key_stride;
            values[count] = place.values + token * value_stride;
        }
        item->rows = left;
    } else { /* consecutive rows, the usual case, in loops that vectorise */
        count = kvs_min(limit, KVS_PAGE - __builtin_clzll(from_first));
        const int32_t *map = place.slot_map ? place.slot_map + first : NULL;
        int scattered = 0;
        for (int i = 0; map && i < count; i++) scattered |= map[i] - map[0] - i;
        const size_t token = map ? *map : first;
        for (int i = 0; i < count; i++) positions[i] = position + first + i;
        for (int i = 0; i < count; i++)
            keys[i] = place.keys + (scattered ? (size_t)map[i] : token + i) * key_stride;
        for (int i = 0; i < count; i++)
            values[i] = place.values + (scattered ? (size_t)map[i] : token + i) * value_stride;
        item->rows &= ~kvs_low_bits(first + count);
    }
    tile->rows += count;
    tile->plain &= item->plain;
}

/* A tile of many heads gets fewer rows, so that it and the next sit easily in the L2 cache. */
static int tile_limit(const kvs_view *view, int heads) {
    enum { MOST_KEY_BYTES = 72 << 10, LEAST_ROWS = 16 };
    const size_t token_bytes = heads * kvs_row_bytes(view->key_type, view->key_width);
    int rows = KVS_PAGE;
    while (rows > LEAST_ROWS && rows * token_bytes > MOST_KEY_BYTES) rows /= 2;
    return rows;
}

static bool same_heads(const kvs_heads *a, const kvs_heads *b) {
    return a->count == b->count && a->numbers[0] == b->numbers[0] &&
           (a->count == 1 || !memcmp(a->numbers, b->numbers, a->count));
}

/* Packs items together, so that scattered rows still fill their tiles. */
bool kvs_next_tile(kvs_cursor *cursor, kvs_tile *tile) {
    const kvs_view *view = cursor->list->pages->view;
    if (!has_pending(cursor)) return false;
    tile->heads.count = cursor->heads.count;
    memcpy(tile->heads.numbers, cursor->heads.numbers, cursor->heads.count);
    tile->rows = 0;
    tile->plain = true;
    tile->streamed = false;
    const int limit = tile_limit(view, tile->heads.count);
    do {
        take_rows(view, &cursor->pending, limit, tile);
    } while (tile->rows < limit && has_pending(cursor) && same_heads(&tile->heads, &cursor->heads));
    for (int i = tile->rows; i < KVS_PAGE; i++) {
        tile->at[KVS_KEYS][i] = tile->at[KVS_KEYS][i - 1];
        tile->at[KVS_VALUES][i] = tile->at[KVS_VALUES][i - 1];
    }
    return true;
}

/* A row that does not count stands where one that does. */
void kvs_place_packed_rows(kvs_tile *tile) {
    const kvs_item item = tile->item;
    for (int row = 0; row < KVS_PAGE; row++)
        tile->positions[row] =
            item.position + (item.rows >> row & 1 ? row : __builtin_ctzll(item.rows));
}

bool kvs_next_packed_tile(kvs_cursor *cursor, kvs_tile *tile) {
    enum { RECORDS_AHEAD = 12 };
    const kvs_list *list = cursor->list;
    const kvs_packed *layer = cursor->call->packed;
    const kvs_item *items = list->pages->items;
    const int last_head = list->queries.first_head + list->queries.heads - 1;
    uint64_t seen;
    do {
        if (cursor->next == list->count || cursor->head < list->queries.first_head) {
            if (cursor->head == last_head || !list->count) return false;
            cursor->head++;
            cursor->next = 0;
        }
        tile->item = items[kvs_page_of(list, cursor->next)];
        seen = tile->item.rows;
        if (cursor->masks)
            tile->item.rows = cursor->masks[cursor->head * cursor->capacity + cursor->next];
        cursor->next++;
    } while (!tile->item.rows);
    const int head = cursor->head, number = tile->item.slot;
    const kvs_packed_page *page = &layer->pages[number];
    tile->rows = KVS_PAGE;
    tile->plain = tile->item.plain;
    tile->heads.count = 1;
    tile->heads.numbers[0] = (uint8_t)head;
    tile->entry = kvs_entry_of(layer, number, head);
    const kvs_form form = kvs_place_in(layer, number, head)->form;
    /* An MLA entry's mean is found from the codes at all its places. */
    tile->has_mean = tile->plain && page->intact && seen == page->held &&
                     (layer->codec.latent ? seen == UINT64_MAX && form.key_bits != KVS_EXACT_KEYS
                                          : form.centred);
    if (!tile->plain) kvs_place_packed_rows(tile);

    /* Each address waits for these records, which another thread may have written. */
    kvs_prefetch(items + kvs_page_of(list, kvs_min(cursor->next + RECORDS_AHEAD, list->count - 1)));
    const int later = kvs_min(number + RECORDS_AHEAD, layer->page_count - 1);
    kvs_prefetch(&layer->pages[later]);
    kvs_prefetch(kvs_place_in(layer, later, head));
    const int ahead = cursor->next - 1 + KVS_ENTRIES_FETCHED;
    const bool wraps = ahead >= list->count; /* to the next head */
    tile->ahead =
        kvs_entry_of(layer, items[kvs_page_of(list, wraps ? ahead % list->count : ahead)].slot,
                     kvs_min(head + wraps, last_head));
    return true;
}

static size_t row_bytes(const kvs_view *view, kvs_side side) {
    return side == KVS_KEYS ? kvs_row_bytes(view->key_type, view->key_width)
                            : kvs_row_bytes(view->value_type, view->value_width);
}

/* Whether the tile is one run, of this many bytes for each token. */
static bool is_run(const kvs_view *view, const kvs_tile *tile, kvs_side side, size_t bytes) {
    const size_t stride = side == KVS_KEYS ? view->key_token_stride : view->value_token_stride;
    return stride == bytes &&
           tile->at[side][tile->rows - 1] == tile->at[side][0] + (tile->rows - 1) * stride;
}

static bool is_streamable(const kvs_view *view, const kvs_tile *tile) {
    return tile->heads.count > 1 && tile->heads.count == view->heads &&
           is_run(view, tile, KVS_KEYS, view->heads * row_bytes(view, KVS_KEYS)) &&
           is_run(view, tile, KVS_VALUES, view->heads * row_bytes(view, KVS_VALUES));
}

/* As in vLLM, where each value follows its key. */
static bool is_interleaved_run(const kvs_view *view, const kvs_tile *tile) {
    const size_t key_bytes = row_bytes(view, KVS_KEYS);
    return tile->at[KVS_VALUES][0] == tile->at[KVS_KEYS][0] + key_bytes &&
           view->key_head_stride == view->value_head_stride &&
           is_run(view, tile, KVS_KEYS, key_bytes + row_bytes(view, KVS_VALUES));
}

/* Where a token's heads lie side by side, one head's rows are scattered, but a whole tile is not.
 */
void kvs_tile_plan_prefetch(const kvs_view *view, const kvs_tile *tile, kvs_tile *next) {
    if (!is_streamable(view, tile) || !is_streamable(view, next)) return;
    for (kvs_side side = KVS_KEYS; !tile->streamed && side <= KVS_VALUES; side++)
        kvs_prefetch_bytes(tile->at[side][0],
                           row_bytes(view, side) * tile->rows * tile->heads.count);
    next->streamed = next != tile;
}

kvs_rows kvs_tile_rows(const kvs_view *view, const kvs_tile *tile, const kvs_tile *next, int i,
                       kvs_side side) {
    const bool keys = side == KVS_KEYS, last = i + 1 == tile->heads.count;
    const size_t head_stride = keys ? view->key_head_stride : view->value_head_stride;
    const kvs_tile *ahead = last ? next : tile;
    kvs_rows rows = {.at = tile->at[side],
                     .offset = tile->heads.numbers[i] * head_stride,
                     .count = tile->rows,
                     .dim = keys ? view->key_width : view->value_width,
                     .type = keys ? view->key_type : view->value_type,
                     .ahead = ahead->at[side],
                     .ahead_offset = ahead->heads.numbers[last ? 0 : i + 1] * head_stride};
    if (next->streamed) {
        rows.stream = next->at[side][0] + row_bytes(view, side) * i * tile->rows;
    } else if (is_run(view, ahead, side, row_bytes(view, side))) {
        rows.stream = rows.ahead[0] + rows.ahead_offset;
    } else if (is_interleaved_run(view, ahead)) {
        rows.stream = ahead->at[KVS_KEYS][0] + rows.ahead_offset +
                      (keys ? 0 : row_bytes(view, KVS_KEYS) * ahead->rows);
    }
    return rows;
}
