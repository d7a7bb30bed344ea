/* Finds the pages of packed rows. It runs before a call's fork, so the usual page must cost little.
 */
#include "pack/pack.h"

/* Bit i goes to bit i + places. */
static uint64_t move_bits(uint64_t bits, int places) {
    return places < 0 ? bits >> -places : bits << places;
}

/* Plain rows need no positions, so those of one page can always share an item. */
KVS_INLINE void add_item(kvs_packed_items *to, kvs_item item) {
    const kvs_item last = to->last;
    to->rows += kvs_count_bits(item.rows);
    if (last.rows && last.slot == item.slot && last.plain == item.plain &&
        ((item.plain && !to->positioned) || last.position == item.position) &&
        !(last.rows & item.rows)) {
        to->last.rows |= item.rows;
    } else {
        to->last = item;
        to->count++;
    }
    if (to->count <= to->room) to->items[to->count - 1] = to->last;
}

static bool is_consecutive(const int32_t *map, uint64_t rows) {
    const int first = __builtin_ctzll(rows), end = KVS_PAGE - __builtin_clzll(rows);
    int scattered = 0;
    for (int i = first; i < end; i++) scattered |= map[i] - i - (map[first] - first);
    return !scattered;
}

/* The next page is the likeliest, and its record is nearer than the token's home. */
static kvs_home find_home(const kvs_packed *layer, int token, const kvs_packed_items *to) {
    enum { AHEAD = 16 };
    const int next = to ? to->last.slot + 1 : 0;
    if (next + AHEAD < layer->page_count) kvs_prefetch(&layer->pages[next + AHEAD]);
    return next < layer->page_count && layer->pages[next].held & 1 &&
                   layer->pages[next].first_token == token
               ? kvs_home_at(next, 0)
               : kvs_home_of(layer, token);
}

uint64_t kvs_list_packed(const kvs_packed *layer, const kvs_view *view, kvs_item item,
                         kvs_packed_items *to) {
    const int32_t *map = view->slot_map ? view->slot_map + item.slot : NULL;
    const bool consecutive = !map || !item.rows || is_consecutive(map, item.rows);
    uint64_t packed = 0;
    if (consecutive && item.rows == UINT64_MAX) { /* usually one page, or all exact */
        const int token = map ? *map : (int)item.slot;
        const kvs_home home = find_home(layer, token, to);
        const int number = kvs_page_of_home(home);
        if (home >= KVS_FIRST_HOME && layer->pages[number].first_token == token &&
            layer->pages[number].held == UINT64_MAX) {
            item.slot = number;
            if (to) add_item(to, item);
            return UINT64_MAX;
        }
        kvs_home any = 0;
        for (int i = token; i < kvs_min(token + KVS_PAGE, layer->tokens); i++)
            any |= layer->homes[i];
        if (any < KVS_FIRST_HOME) return 0;
    }
    for (uint64_t left = item.rows, taken; left; left &= ~taken) {
        const int first = __builtin_ctzll(left);
        const kvs_home home = find_home(layer, map ? map[first] : item.slot + first, to);
        taken = UINT64_C(1) << first;
        if (home < KVS_FIRST_HOME) continue;
        const int number = kvs_page_of_home(home), offset = (int)(home % KVS_PAGE) - first;
        if (consecutive && layer->pages[number].first_token >= 0) {
            taken = left & move_bits(layer->pages[number].held, -offset);
        } else {
            for (uint64_t rows = left & kvs_low_bits(KVS_PAGE - offset); rows; rows &= rows - 1) {
                const int i = __builtin_ctzll(rows);
                taken |= (uint64_t)(kvs_home_of(layer, map ? map[i] : item.slot + i) ==
                                    home + (i - first))
                         << i;
            }
        }
        packed |= taken;
        if (to)
            add_item(to, (kvs_item){move_bits(taken, offset), item.position - offset, number,
                                    item.plain});
    }
    return packed;
}

void kvs_list_packed_tokens(const kvs_packed *layer, int first, int plain, int end,
                            kvs_packed_items *to) {
    for (int token = first; token < end; token++) {
        const kvs_home home = find_home(layer, token, to);
        if (home < KVS_FIRST_HOME) continue;
        const kvs_packed_page *page = &layer->pages[kvs_page_of_home(home)];
        const uint64_t rows = page->held & ~kvs_low_bits(token - page->first_token) &
                              kvs_low_bits(end - page->first_token);
        add_item(to, (kvs_item){rows, page->first_token, kvs_page_of_home(home), token >= plain});
        token = page->first_token + KVS_PAGE - 1 - __builtin_clzll(rows);
    }
}
