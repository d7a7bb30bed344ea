/* Integer prefill. A chunk's far rows are rounded to byte tiles once, and all of its runs then
 * attend those. A run's first page and its near rows are left to flash.h.
 *
 * QK covers every row: a sound bound from a page's ranges drops next to no page, and a first scan
 * of fewer bits is no faster, since a CPU's narrowest product is of bytes. PV skips four rows that
 * are light for four queries of one head, as larger groups can skip less. Light is a share of
 * `skip` over the rows, since under a fixed threshold many light rows add up. */
#ifndef KVS_ATTEND_INTEGER_H
#define KVS_ATTEND_INTEGER_H

#include "attend/flash.h"

/* Up to this many rows, attention is too small a part of a prompt's time to be worth rounding. */
enum { KVS_MOST_EXACT_ROWS = 1024 };

bool kvs_suits_integers(const kvs_call *call, int sequence);

/* The whole pages that a chunk may round, oldest first. Two make a tile. */
typedef struct kvs_far_pages {
    kvs_item *packed, *exact; /* tiles are numbered through both, in this order */
    int packed_tiles, exact_tiles;
} kvs_far_pages;

/* Takes the exact ones from the pages that the chunk's queries see, and the packed ones out of its
 * strays. `room` has a place for each page. */
kvs_far_pages kvs_find_far_pages(const kvs_call *call, const kvs_queries *chunk, kvs_pages *strays,
                                 kvs_item *room);

/* The tiles of a few KV heads, and each thread's scratch. */
typedef struct kvs_tile_room {
    const kvs_flash_room *flash;
    int heads, tiles; /* in each head */
    uint8_t *memory, *workers;
    float *balances; /* [heads][padded key dim] */
    size_t worker_bytes;
} kvs_tile_room;

/* For any heads and tiles that come to no more than `tiles` in all. */
void kvs_tile_room_take(kvs_arena *arena, size_t tiles, kvs_tile_room *room);

/* A head has the place head % room->heads. Its balance comes before its tiles. */
void kvs_find_balance(const kvs_tile_room *room, int worker, const kvs_far_pages *far, int head);
void kvs_round_tile(const kvs_tile_room *room, int worker, const kvs_far_pages *far, int head,
                    int number);

/* Takes the pages of the run's tiles out of its pinned ones. */
void kvs_unpin_tiles(const kvs_call *call, const kvs_far_pages *far, const kvs_queries *run,
                     kvs_pages *pinned);
/* Adds those tiles to the partials of the run's list. Apart from weights that round to 0, the
 * rows that it skips hold at most `skip` of any query head's mass. */
void kvs_attend_tiles(const kvs_tile_room *room, int worker, const kvs_far_pages *far, float skip,
                      kvs_list *list);

#endif
