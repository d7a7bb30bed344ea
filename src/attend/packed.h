/* Attention on packed pages: every key is scored, and the values of the heavy runs are read. */
#ifndef KVS_ATTEND_PACKED_H
#define KVS_ATTEND_PACKED_H

#include "attend/lanes.h"

/* Attends the cursor's tiles, from the one in flash->tiles on. */
void kvs_attend_entries(kvs_flash *flash, kvs_cursor *cursor, kvs_list *list, int32_t *rows_read);
/* As kvs_qk_panel. */
int kvs_qk_packed_panel(kvs_flash *flash, const kvs_tile *tile, const kvs_lanes *part);

#endif
