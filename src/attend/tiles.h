/* Turns spans into tiles: the addresses of up to KVS_TILE visible rows. */
#ifndef KVS_TILES_H
#define KVS_TILES_H

#include "attend/call.h"

typedef enum kvs_side { KVS_KEYS, KVS_VALUES } kvs_side;

typedef struct kvs_tile {
    int rows, heads;
    bool plain;
    bool streamed; /* prefetched whole, in address order, while the tile before it ran */
    int positions[KVS_TILE];
    const uint8_t *at[2][KVS_TILE];      /* by side, for head 0; the last row fills the rest */
    uint8_t head_list[KVS_MAX_KV_HEADS]; /* the KV heads that read this tile */
} kvs_tile;

/* Entries `next` up to `end` of a list of spans, or of the sequence's pages if spans is NULL. */
typedef struct kvs_tile_source {
    int next, end;
    const kvs_span *spans;
    /* Head h reads span i if chosen[h * chosen_stride + i]. NULL: every head reads every span. */
    const uint8_t *chosen;
    size_t chosen_stride;
    kvs_span pending; /* rows that did not fit the last tile; starts empty */
} kvs_tile_source;

/* Returns false when no rows are left. */
bool kvs_next_tile(const kvs_call *call, const kvs_block *block, kvs_tile_source *source,
                   kvs_tile *tile);

/* Decides how `next` is prefetched while `tile` runs. After the last tile, next is tile. */
void kvs_tile_plan_prefetch(const kvs_view *view, const kvs_tile *tile, kvs_tile *next);
/* One side of the tile's head_list[number], with what to prefetch while reading it. */
kvs_rows kvs_tile_rows(const kvs_view *view, const kvs_tile *tile, const kvs_tile *next, int number,
                       kvs_side side);

#endif
