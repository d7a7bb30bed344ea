/* Attention on packed pages: every key is scored, and the values of the heavy runs are read. */
#ifndef KVS_ATTEND_PACKED_H
#define KVS_ATTEND_PACKED_H

#include "attend/lanes.h"

/* Returns whether it leaves a result. */
bool kvs_attend_packed_list(kvs_flash *flash, kvs_list *list, int32_t *rows_read);
/* As kvs_qk_panel. */
int kvs_qk_packed_panel(kvs_flash *flash, const kvs_tile *tile, const kvs_lanes *part);

#endif
