/* Turns a work list into tiles: the addresses of up to KVS_PAGE rows, and the heads that read them.
 */
#ifndef KVS_TILES_H
#define KVS_TILES_H

#include "attend/lists.h"

enum { KVS_ENTRIES_FETCHED = 3 }; /* from a packed tile to the entry that it prefetches */

typedef struct kvs_heads {
    int count;
    uint8_t numbers[KVS_MAX_KV_HEADS];
} kvs_heads;

typedef struct kvs_tile {
    int rows;
    bool plain;
    bool streamed; /* prefetched whole, in address order, while the tile before it ran */
    int positions[KVS_PAGE];
    const uint8_t *at[2][KVS_PAGE]; /* by side, for head 0; the last row fills the rest */
    kvs_heads heads;

    /* Or else it is one head's entry of a packed page. It has all KVS_PAGE rows, and no `at`. */
    kvs_item item; /* the rows that count */
    kvs_entry entry, ahead;
    bool has_mean; /* that can stand for those rows */
} kvs_tile;

/* First come the items that heads read whole, each once for all of those heads, since their rows
 * often lie side by side. Then each head in turn gathers its other rows. */
typedef struct kvs_cursor {
    const kvs_call *call;
    const kvs_list *list;
    const uint64_t *masks;
    size_t capacity;
    int next;
    int head;         /* the one that gathers, or below the list's first */
    kvs_item pending; /* rows that are not yet in a tile */
    kvs_heads heads;  /* that read them */
} kvs_cursor;

void kvs_cursor_open(kvs_cursor *cursor, const kvs_call *call, const kvs_list *list);
/* Returns false when no rows are left. */
bool kvs_next_tile(kvs_cursor *cursor, kvs_tile *tile);

/* The same for packed pages, whose heads go one after another. It sets only a biased tile's
 * positions. */
bool kvs_next_packed_tile(kvs_cursor *cursor, kvs_tile *tile);
void kvs_place_packed_rows(kvs_tile *tile);

/* Decides how `next` is prefetched while `tile` runs. After the last tile, next is tile. */
void kvs_tile_plan_prefetch(const kvs_view *view, const kvs_tile *tile, kvs_tile *next);
/* One side of the tile's heads.numbers[i], with what to prefetch while reading it. */
kvs_rows kvs_tile_rows(const kvs_view *view, const kvs_tile *tile, const kvs_tile *next, int i,
                       kvs_side side);

#endif
