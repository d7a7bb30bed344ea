/* The inner loop of all attention, as in FlashAttention: QK, online softmax and PV over the tiles
 * of one work list. */
#ifndef KVS_FLASH_H
#define KVS_FLASH_H

#include "attend/lanes.h"

void kvs_flash_attend(const kvs_flash_room *room, int worker, kvs_list *list);

/* Puts a tile's rows in the form that this side's GEMM reads. */
void kvs_convert(kvs_flash *flash, const kvs_rows *rows, kvs_side side);
/* Leaves the panel's logits in flash->scores, and returns their rows, padding included. */
int kvs_qk_panel(kvs_flash *flash, const kvs_tile *tile, const kvs_rows *keys,
                 const kvs_lanes *part);

#endif
