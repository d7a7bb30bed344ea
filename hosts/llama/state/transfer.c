#include "state/transfer.h"

#include "common/system.h"
#include "modes/events.h"
#include "util/util.h"

static _Thread_local transfer *running;

hole *transfer_add_hole(transfer *own, hole added) {
    own->holes = reallocate(own->holes, ++own->hole_count, sizeof *own->holes);
    hole *at = own->holes + own->hole_count - 1;
    for (; own->saves && at > own->holes && at[-1].start > added.start; at--) *at = at[-1];
    *at = added;
    return at;
}

static hole *find_hole(const transfer *own, const ggml_tensor *tensor, uint64_t start) {
    for (size_t i = own->hole_count; i-- > 0;) {
        hole *at = &own->holes[i];
        if (own->saves ? at->tensor == tensor : at->start <= start && start < at->end) return at;
    }
    return NULL;
}

static bool takes(const ggml_tensor *tensor, size_t offset, const void *state, size_t bytes) {
    transfer *own = running;
    if (!own) return false;
    const uint64_t start = (uintptr_t)state - (uintptr_t)own->full;
    if (start >= own->full_bytes) return false;
    if (own->rows_end && start >= own->rows_end) return own->saves;
    cache_tensor *cache = cache_of(tensor);
    const bool packed = cache && cache->keys && mode_of(cache->buffer)->save;
    hole *at = find_hole(own, tensor, start);
    if (!at && own->saves && (packed || own->rows_end))
        at = transfer_add_hole(own, (hole){.start = start});
    if (!at) return false;

    const size_t size = cache ? cache->cell_bytes : tensor->nb[1];
    if (cache) offset += (uint8_t *)tensor->data - cache->data; /* it is a view of one stream */
    const slot_range slots = {(int)(offset / size), (int)(bytes / size)};
    /* llama.cpp takes a tensor's cells in the order of their places in the state. */
    own->failed |= offset % size || bytes % size || (at->tensor && at->tensor != tensor) ||
                   start != at->start + at->cells * size;
    if (own->failed) return true;
    at->tensor = (ggml_tensor *)tensor;
    at->cache = cache;
    at->cell_bytes = size;
    at->packed = packed;
    at->slots = reallocate(at->slots, at->cells + slots.count, sizeof *at->slots);
    for (int i = 0; i < slots.count; i++) at->slots[at->cells++] = slots.first + i;
    if (own->saves) at->end = start + bytes;
    if (!own->saves && cache) events_before_restore(cache, slots);
    return true;
}

static bool run_host(transfer *own, const host_state *llama) {
    running = own;
    bool whole = own->full && llama->move(llama, own->full, own->full_bytes) == own->full_bytes;
    running = NULL;
    for (size_t i = 0; i < own->hole_count; i++) {
        const hole *at = &own->holes[i];
        whole &= at->end - at->start == at->cells * at->cell_bytes;
    }
    return whole && !own->failed;
}

/* Plain rows, in runs of neighbouring slots. */
static void copy_rows(const hole *at, const int32_t *slots, int count, uint8_t *rows, bool saves) {
    for (int first = 0, end = 1; first < count; first = end++) {
        while (end < count && slots[end] == slots[end - 1] + 1) end++;
        uint8_t *own = rows + first * at->cell_bytes;
        size_t offset = slots[first] * at->cell_bytes;
        if (at->cache) offset -= (uint8_t *)at->tensor->data - at->cache->data;
        if (saves) {
            ggml_backend_tensor_get(at->tensor, own, offset, (end - first) * at->cell_bytes);
        } else {
            ggml_backend_tensor_set(at->tensor, own, offset, (end - first) * at->cell_bytes);
        }
    }
}

static bool save_rows(const hole *at, const int32_t *slots, int count, kvs_writer *out) {
    if (at->packed) return at->cache->buffer->mode->save(at->cache, slots, count, out);
    uint8_t *rows = kvs_put(out, NULL, count * at->cell_bytes);
    if (rows) copy_rows(at, slots, count, rows, true);
    return true;
}

static bool restore_rows(const hole *at, const int32_t *slots, int count, kvs_reader *in) {
    if (at->packed) return at->cache->buffer->mode->restore(at->cache, slots, count, in);
    const uint8_t *rows = kvs_take(in, NULL, count * at->cell_bytes);
    if (rows) copy_rows(at, slots, count, (uint8_t *)rows, false);
    return rows;
}

static void note_in_order(const hole *at) {
    for (int i = 0; at->cache && at->cache->index && i < at->cells; i++)
        cells_note_placed(&at->cache->buffer->tracker.table, at->slots[i], i);
}

static void close_transfer(transfer *own) {
    for (size_t i = 0; i < own->hole_count; i++) free(own->holes[i].slots);
    free(own->holes);
    kvs_unmap(own->full, own->full_bytes);
    events_count_bytes();
}

const transfer_calls transfers = {run_host,     takes,         save_rows,
                                  restore_rows, note_in_order, close_transfer};
