/* The online softmax of one work list, on one thread.
 *
 * A KV head's lanes are its query heads of each query in turn. They are cut into panels, and every
 * panel uses a tile while it is in the nearest cache, so each row leaves memory once. */
#ifndef KVS_LANES_H
#define KVS_LANES_H

#include "attend/tiles.h"

enum { KVS_MOST_PANEL_LANES = KVS_PANEL_VECTORS * 16 };

/* Each thread's scratch, for the largest of a call's runs. It does not grow with the length. */
typedef struct kvs_flash_room {
    const kvs_call *call;
    int queries, lanes;
    uint8_t *memory;
    size_t worker_bytes;
} kvs_flash_room;

typedef struct kvs_flash {
    const kvs_call *call;
    kvs_queries run;
    int lanes, padded_lanes; /* for each KV head */
    int panel_lanes;         /* at most */
    bool as_gemm;            /* `dequantise` and `gemm`, rather than `qk` and `pv` */
    bool in_pairs[2];        /* by side: that GEMM is in integers */
    bool latent;             /* the keys, dequantised or packed, also give the values */

    /* For each KV head, panel after panel. A panel is [lane][padded dim], or its transpose when
     * as_gemm. */
    float *queries, *sums;
    float *max, *sum; /* [heads][padded_lanes] */

    float *scores;        /* [KVS_PAGE][lanes of a panel] */
    float *weights;       /* those in pairs, and their steps */
    float *keys, *values; /* the converted tile */
    float *bias;          /* [queries][KVS_PAGE] */
    bool *sees_tile;      /* [queries] */
    float *partial;       /* room for one */
    kvs_fetch ahead[2];   /* by side: what its GEMM prefetches, if the next rows are a stream */
    kvs_tile tiles[2];    /* the running one, and the one being prefetched */

    /* For a list of packed pages. It is never as_gemm. */
    const kvs_packed *packed;
    float *shifted; /* the queries, rotated to meet the keys of pages in this frame */
    kvs_frame frame;
    float *limits; /* as sum: the most that an unread run may weigh */
} kvs_flash;

/* A panel. */
typedef struct kvs_lanes {
    int head;         /* counted from the run's first */
    int first, lanes; /* of the head's lanes */
    int padded;       /* lanes with padding */
    float *queries, *sums, *max, *sum;
} kvs_lanes;

static inline kvs_lanes kvs_lanes_at(const kvs_flash *flash, int head, int first) {
    const kvs_view *view = &flash->call->view;
    const size_t lane = (size_t)head * flash->padded_lanes + first;
    return (kvs_lanes){.head = head,
                       .first = first,
                       .lanes = kvs_min(flash->panel_lanes, flash->lanes - first),
                       .padded = kvs_min(flash->panel_lanes, flash->padded_lanes - first),
                       .queries = flash->queries + lane * kvs_padded(view->key_width),
                       .sums = flash->sums + lane * kvs_padded(view->value_width),
                       .max = flash->max + lane,
                       .sum = flash->sum + lane};
}

static inline int kvs_query_of_lane(const kvs_flash *flash, const kvs_lanes *part, int lane) {
    return (part->first + lane) / flash->call->group;
}

static inline int kvs_query_head_of_lane(const kvs_flash *flash, const kvs_lanes *part, int lane) {
    const int group = flash->call->group;
    return (flash->run.first_head + part->head) * group + (part->first + lane) % group;
}

static inline bool kvs_lanes_see(const kvs_flash *flash, const kvs_tile *tile,
                                 const kvs_lanes *part) {
    if (tile->plain) return true;
    const int last = kvs_query_of_lane(flash, part, part->lanes - 1);
    for (int query = kvs_query_of_lane(flash, part, 0); query <= last; query++) {
        if (flash->sees_tile[query]) return true;
    }
    return false;
}

void kvs_flash_make_room(const kvs_queries *run, kvs_flash_room *room);
void kvs_flash_take(kvs_arena *arena, kvs_flash_room *room);
void kvs_flash_open(const kvs_flash_room *room, int worker, const kvs_list *list, kvs_flash *flash);
void kvs_flash_start(kvs_flash *flash, const kvs_queries *run);
/* Finds each query's bias on the tile's rows, for kvs_lanes_see and kvs_add_bias. */
void kvs_read_bias(kvs_flash *flash, const kvs_tile *tile);
void kvs_add_bias(const kvs_flash *flash, const kvs_tile *tile, const kvs_lanes *part,
                  float *scores, size_t lane_stride, size_t row_stride);
/* Adds its lanes to the list's partials, or if there are none writes their outputs. */
void kvs_finish_panel(const kvs_flash *flash, const kvs_lanes *part, const kvs_list *list);

/* from[rows][columns] to to[columns][rows]. Both are multiples of KVS_QUAD. */
void kvs_transpose(const float *from, size_t rows, size_t columns, float *to);

#endif
