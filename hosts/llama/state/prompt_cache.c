/* llama.cpp writes and reads its own format, in memory that costs nothing until it is touched.
 * Where the rows of a packed layer's tensor would lie, there is a hole. The first record lists the
 * holes, and has all that lies between them. Then the mode's records follow, for each hole. */
#include "state/prompt_cache.h"

#include <string.h>

#include "common/system.h"
#include "modes/events.h"
#include "settings/settings.h"
#include "util/util.h"

typedef struct hole {
    uint64_t start, end;
    cache_tensor *cache;
    int32_t *slots;
    int cells;
} hole;

/* One save or restore. */
typedef struct transfer {
    uint8_t *full;
    uint64_t full_bytes, hole_count;
    hole *holes; /* in order */
    bool saves, failed;
} transfer;

static _Thread_local transfer *running;

static hole *add_hole(transfer *own, hole added) {
    own->holes = reallocate(own->holes, ++own->hole_count, sizeof *own->holes);
    hole *at = own->holes + own->hole_count - 1;
    for (; own->saves && at > own->holes && at[-1].start > added.start; at--) *at = at[-1];
    *at = added;
    return at;
}

bool prompt_cache_takes(const uint8_t *cells, const uint8_t *state, size_t bytes) {
    transfer *own = running;
    cache_tensor *cache = own ? cache_at(cells) : NULL;
    slot_range slots;
    if (!cache || !cache->keys || !mode_of(cache->buffer)->save) return false;
    const uint64_t start = (uintptr_t)state - (uintptr_t)own->full;
    hole *at = NULL;
    for (hole *each = own->holes; each < own->holes + own->hole_count; each++) {
        if (own->saves ? each->cache == cache : each->start <= start && start < each->end)
            at = each;
    }
    if (!at && !own->saves) return false;
    if (!at) at = add_hole(own, (hole){start, .cache = cache});
    /* llama.cpp takes a tensor's cells in the order of their places in the state. */
    own->failed |= !cache_slots(cache, cells, bytes, &slots) || (at->cache && at->cache != cache) ||
                   start != at->start + at->cells * cache->cell_bytes || start >= own->full_bytes;
    at->cache = cache;
    at->slots = reallocate(at->slots, at->cells + slots.count, sizeof *at->slots);
    for (int i = 0; i < slots.count; i++) at->slots[at->cells++] = slots.first + i;
    if (own->saves) at->end = start + bytes;
    if (!own->saves) events_before_restore(cache, slots);
    return true;
}

static bool run_host(transfer *own, const host_state *llama) {
    running = own;
    const bool moved = llama->move(llama, own->full, own->full_bytes) == own->full_bytes;
    running = NULL;
    return moved && !own->failed;
}

static void close_transfer(transfer *own) {
    for (size_t i = 0; i < own->hole_count; i++) free(own->holes[i].slots);
    free(own->holes);
    kvs_unmap(own->full, own->full_bytes);
    events_count_bytes();
}

static bool write_state(transfer *own, const host_state *llama, kvs_writer *out) {
    if (!own->full || !run_host(own, llama) || !own->hole_count) return false;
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
        if (!at->cache->buffer->mode->save(at->cache, at->slots, at->cells, out)) return false;
    }
    return true;
}

size_t prompt_cache_save(const host_state *llama, size_t full_bytes, uint8_t *to, size_t room) {
    transfer own = {.full_bytes = full_bytes, .saves = true};
    if (mode_of_policy()->save) own.full = kvs_map_memory(full_bytes, KVS_ACCESS_SMALL_PAGES);
    kvs_writer out = {to, room, 0};
    const bool packed = write_state(&own, llama, &out);
    close_transfer(&own);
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
        add_hole(own, (hole){ends[0], .end = ends[1]});
    }
    return own->full && kvs_take(&in, own->full + done, own->full_bytes - done) && !in.left;
}

size_t prompt_cache_restore(const host_state *llama, const uint8_t *from, size_t bytes) {
    kvs_reader in = {from, bytes};
    if (!kvs_is_record(in)) return llama->move(llama, (uint8_t *)from, bytes);
    transfer own = {0};
    bool whole =
        read_frame(&own, kvs_open_record(&in, KVS_RECORD_LLAMA_STATE)) && run_host(&own, llama);
    for (const hole *at = own.holes; whole && at < own.holes + own.hole_count; at++) {
        whole = at->cache && at->end - at->start == at->cells * at->cache->cell_bytes &&
                at->cache->buffer->mode->restore(at->cache, at->slots, at->cells, &in);
    }
    close_transfer(&own);
    return whole && kvs_is_all_read(in) ? bytes : 0;
}
