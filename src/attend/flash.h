/* The inner loop of all attention, as in FlashAttention: QK, online softmax and PV over the tiles
 * of one work list, on one thread.
 *
 * A KV head's lanes are its query heads of each query in turn. They are cut into panels, and every
 * panel uses a tile while it is in the nearest cache, so each row leaves memory once. */
#ifndef KVS_FLASH_H
#define KVS_FLASH_H

#include "attend/lists.h"

/* Each thread's scratch, for the largest of a call's runs. It does not grow with the length. */
typedef struct kvs_flash_room {
    const kvs_call *call;
    int queries, lanes;
    uint8_t *memory;
    size_t worker_bytes;
} kvs_flash_room;

void kvs_flash_make_room(const kvs_queries *run, kvs_flash_room *room);
void kvs_flash_take(kvs_arena *arena, kvs_flash_room *room);

void kvs_flash_attend(const kvs_flash_room *room, int worker, kvs_list *list);

typedef struct kvs_mass_sums {
    const float *lse;
    size_t positions;
    float *mass, *squares; /* [sequences][heads][positions]; squares may be NULL */
    bool peaks;            /* mass gets the highest weight, in place of the sum */
} kvs_mass_sums;

/* Adds up the softmax weights of the rows in a list of the view's pages, packed ones included. */
void kvs_flash_mass(const kvs_flash_room *room, int worker, const kvs_list *list,
                    const kvs_mass_sums *sums);

#endif
