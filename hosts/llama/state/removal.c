#include "state/removal.h"

#include "common/system.h"
#include "modes/events.h"
#include "settings/settings.h"
#include "state/transfer.h"
#include "util/util.h"

static bool list_cells(const host_state *whole, transfer *own) {
    const size_t bytes = whole->move(whole, NULL, 0);
    *own = (transfer){kvs_map_memory(bytes, KVS_ACCESS_SMALL_PAGES), bytes, .rows_end = bytes,
                      .saves = true};
    return transfers.run(own, whole);
}

static void free_unlisted(const hole *before, const transfer *after) {
    cache_tensor *keys = before->cache;
    const size_t slots = (size_t)keys->cells * keys->streams;
    bool *listed = allocate_zeros(slots, sizeof *listed);
    for (const hole *at = after->holes; at < after->holes + after->hole_count; at++) {
        for (int i = 0; at->cache == keys && i < at->cells; i++) listed[at->slots[i]] = true;
    }
    int count = 0;
    for (int i = 0; i < before->cells; i++) {
        if (!listed[before->slots[i]]) before->slots[count++] = before->slots[i];
    }
    free(listed);
    mode_of(keys->buffer)->free_cells(keys, before->slots, count);
}

void removal_run(const host_state *whole, void (*remove)(void *user), void *user) {
    transfer before = {0}, after = {0};
    bool known = mode_of_policy()->free_cells && list_cells(whole, &before);
    remove(user);
    known = known && list_cells(whole, &after);
    for (size_t i = 0; known && i < before.hole_count; i++) {
        const hole *at = &before.holes[i];
        if (!at->packed || !at->cache->index) continue;
        /* llama.cpp copies one stream to another only with its next batch. */
        if (at->cache->streams == 1 || at->cache->buffer->copies_made == controls.copies_asked)
            free_unlisted(at, &after);
    }
    transfers.close(&before);
    transfers.close(&after);
}
