/* What flash.h does for exact rows, on lists of packed pages. */
#ifndef KVS_ATTEND_PACKED_H
#define KVS_ATTEND_PACKED_H

#include "attend/flash.h"

/* Of a worker's part of the room, which either kind of list may use. */
size_t kvs_packed_worker_bytes(const kvs_flash_room *room);

/* Adds to the list's partials. */
void kvs_packed_attend(const kvs_flash_room *room, int worker, kvs_list *list);
/* kvs_flash_mass for the packed rows of a list of the view's pages. */
void kvs_packed_mass(const kvs_flash_room *room, int worker, const kvs_list *list, const float *lse,
                     size_t positions, float *mass, float *squares);

/* `qk_packed`, with the call's cap, and -INFINITY where `rows` has no bit. */
static inline void kvs_packed_logits(const kvs_call *call, const kvs_page_lanes *page,
                                     const float *queries, bool coarse, uint64_t rows,
                                     float *logits) {
    call->kernels->qk_packed(page, queries, coarse, logits);
    if (call->batch.softcap > 0)
        call->kernels->softcap(logits, (size_t)page->lanes * KVS_PAGE, call->batch.softcap);
    if (rows != UINT64_MAX) call->kernels->hide_rows(logits, page->lanes, rows);
}

#endif
