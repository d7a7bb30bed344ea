/* The first record lists a transfer's holes, and has all that lies between them. Then the mode's
 * records follow, for each hole. */
#include "state/prompt_cache.h"

#include <string.h>

#include "common/system.h"
#include "modes/events.h"
#include "state/transfer.h"

static bool write_state(transfer *own, const host_state *llama, kvs_writer *out) {
    if (!transfers.run(own, llama) || !own->hole_count) return false;
    const size_t start = kvs_begin_record(out);
    kvs_put(out, &own->full_bytes, sizeof own->full_bytes);
    kvs_put(out, &own->hole_count, sizeof own->hole_count);
    uint64_t done = 0;
    for (const hole *at = own->holes; at < own->holes + own->hole_count; done = at++->end) {
        kvs_put(out, (uint64_t[]){at->start, at->end}, sizeof(uint64_t[2]));
        kvs_put(out, own->full + done, at->start - done);
    }
    kvs_put(out, own->full + done, own->full_bytes - done);
    kvs_end_record(out, start, KVS_RECORD_LLAMA_STATE);
    for (const hole *at = own->holes; at < own->holes + own->hole_count; at++) {
        if (!transfers.save_rows(at, at->slots, at->cells, out)) return false;
    }
    return true;
}

size_t prompt_cache_save(const host_state *llama, size_t full_bytes, uint8_t *to, size_t room) {
    transfer own = {.full_bytes = full_bytes, .saves = true};
    if (mode_of_policy()->save) own.full = kvs_map_memory(full_bytes, KVS_ACCESS_SMALL_PAGES);
    kvs_writer out = {to, room, 0};
    const bool packed = write_state(&own, llama, &out);
    transfers.close(&own);
    if (!packed) return to ? llama->move(llama, to, room) : full_bytes;
    if (!to || out.used <= room) return out.used;
    memset(to, 0, room); /* llama-server may not look at the result */
    return 0;
}

/* Fills in the holes' places, and what lies between them. */
static bool read_frame(transfer *own, kvs_reader in) {
    uint64_t holes = 0, done = 0, ends[2];
    kvs_take(&in, &own->full_bytes, sizeof own->full_bytes);
    if (kvs_take(&in, &holes, sizeof holes))
        own->full = kvs_map_memory(own->full_bytes, KVS_ACCESS_SMALL_PAGES);
    for (; own->full && own->hole_count < holes; done = ends[1]) {
        if (!kvs_take(&in, ends, sizeof ends) || ends[0] < done || ends[1] <= ends[0] ||
            ends[1] > own->full_bytes)
            return false;
        kvs_take(&in, own->full + done, ends[0] - done);
        transfer_add_hole(own, (hole){ends[0], .end = ends[1]});
    }
    return own->full && kvs_take(&in, own->full + done, own->full_bytes - done) && !in.left;
}

size_t prompt_cache_restore(const host_state *llama, const uint8_t *from, size_t bytes) {
    kvs_reader in = {from, bytes};
    if (!kvs_is_record(in)) return llama->move(llama, (uint8_t *)from, bytes);
    transfer own = {0};
    bool whole = read_frame(&own, kvs_open_record(&in, KVS_RECORD_LLAMA_STATE)) &&
                 transfers.run(&own, llama);
    for (const hole *at = own.holes; whole && at < own.holes + own.hole_count; at++)
        whole = at->packed && transfers.restore_rows(at, at->slots, at->cells, &in);
    transfers.close(&own);
    return whole && kvs_is_all_read(in) ? bytes : 0;
}
