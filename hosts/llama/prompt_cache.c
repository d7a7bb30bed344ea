/* Saved state in which packed rows stay packed, for llama-server's prompt cache. It lasts only as
 * long as the context, and is never written to a file.
 *
 * llama.cpp writes and reads its own format, in memory that costs nothing until it is touched. The
 * places of packed cells are left as holes there. The saved bytes are a header, the holes, each
 * layer's export, and all that lies between the holes. */
#include <stdlib.h>
#include <string.h>

#include "common/system.h"
#include "plugin.h"

static const uint64_t magic = 0x6B76736B696D7063;

typedef struct header {
    uint64_t magic, policy_version;
    size_t full_bytes, holes, layers;
} header;

typedef struct hole {
    size_t start, end;
} hole;

/* The cells' positions follow it, and then the export. */
typedef struct layer_header {
    const cache_tensor *keys; /* only compared */
    size_t cells, export_bytes;
} layer_header;

typedef struct moved_layer {
    cache_tensor *keys;
    int32_t *slots;
    size_t cells;
} moved_layer;

/* One save or restore. */
typedef struct transfer {
    uint8_t *full;
    size_t full_bytes;
    hole *holes;
    size_t hole_count, next_hole;
    moved_layer *layers;
    size_t layer_count;
} transfer;

static _Thread_local transfer *running;

/* Lists the cells if they are keys, and returns the first. -1 if they are no part of a transfer. */
static int note_cells(cache_tensor *cache, const uint8_t *cells, const uint8_t *copy,
                      size_t bytes) {
    transfer *own = running;
    if (!own || !cache || !cache->buffer->pack || (size_t)(copy - own->full) >= own->full_bytes ||
        (cells - cache->data) % cache->cell_bytes || bytes % cache->cell_bytes)
        return -1;
    const int first = (int)((cells - cache->data) / cache->cell_bytes);
    if (!cache->index) return first;
    size_t number = 0;
    while (number < own->layer_count && own->layers[number].keys != cache) number++;
    if (number == own->layer_count) {
        own->layers = reallocate(own->layers, ++own->layer_count, sizeof *own->layers);
        own->layers[number] = (moved_layer){.keys = cache};
    }
    moved_layer *layer = &own->layers[number];
    const int count = (int)(bytes / cache->cell_bytes);
    layer->slots = reallocate(layer->slots, layer->cells + count + 1, sizeof *layer->slots);
    for (int i = 0; i < count; i++) layer->slots[layer->cells++] = first + i;
    return first;
}

bool prompt_cache_get(cache_tensor *cache, const uint8_t *cells, uint8_t *to, size_t bytes) {
    transfer *own = running;
    int slot = note_cells(cache, cells, to, bytes);
    if (slot < 0) return false;
    for (size_t done = 0; done < bytes; done += cache->cell_bytes, slot++) {
        const size_t start = to + done - own->full;
        if (!packing_holds(cache, slot)) {
            memcpy(to + done, cells + done, cache->cell_bytes);
        } else if (own->hole_count && own->holes[own->hole_count - 1].end == start) {
            own->holes[own->hole_count - 1].end += cache->cell_bytes;
        } else {
            own->holes = reallocate(own->holes, ++own->hole_count, sizeof *own->holes);
            own->holes[own->hole_count - 1] = (hole){start, start + cache->cell_bytes};
        }
    }
    return true;
}

/* llama.cpp reads its state from front to back, as it wrote it. */
bool prompt_cache_set(cache_tensor *cache, uint8_t *cells, const uint8_t *from, size_t bytes) {
    transfer *own = running;
    if (note_cells(cache, cells, from, bytes) < 0) return false;
    for (size_t done = 0; done < bytes; done += cache->cell_bytes) {
        const size_t start = from + done - own->full;
        while (own->next_hole < own->hole_count && own->holes[own->next_hole].end <= start)
            own->next_hole++;
        if (own->next_hole == own->hole_count || start < own->holes[own->next_hole].start)
            memcpy(cells + done, from + done, cache->cell_bytes);
    }
    return true;
}

static bool run_host(transfer *own, const host_state *llama) {
    running = own;
    const bool moved = llama->move(llama, own->full, own->full_bytes) == own->full_bytes;
    running = NULL;
    return moved;
}

static void close_transfer(transfer *own) {
    for (size_t i = 0; i < own->layer_count; i++) free(own->layers[i].slots);
    free(own->layers);
    free(own->holes);
    kvs_unmap(own->full, own->full_bytes);
}

/* Where a save has got to. With no bytes, or past their room, it only counts. */
typedef struct writer {
    uint8_t *bytes;
    size_t room, used;
} writer;

static uint8_t *advance(writer *out, size_t count) {
    out->used += count;
    return out->bytes && out->used <= out->room ? out->bytes + out->used - count : NULL;
}

static void put(writer *out, const void *bytes, size_t count) {
    uint8_t *at = advance(out, count);
    if (at && count) memcpy(at, bytes, count);
}

static bool put_layer(writer *out, const moved_layer *layer) {
    const cache_buffer *buffer = layer->keys->buffer;
    layer_header head = {layer->keys, layer->cells, 0};
    if (kvs_pack_export(buffer->context, buffer->pack, layer->keys->number, layer->slots,
                        (int)layer->cells, NULL, &head.export_bytes))
        return false;
    put(out, &head, sizeof head);
    for (size_t i = 0; i < layer->cells; i++)
        put(out, &buffer->tracker.table.cells[layer->slots[i]].position, sizeof(int32_t));
    return !kvs_pack_export(buffer->context, buffer->pack, layer->keys->number, layer->slots,
                            (int)layer->cells, advance(out, head.export_bytes), &head.export_bytes);
}

/* What comes before hole number `i`, or after the last. */
static hole between_holes(const transfer *own, size_t i) {
    return (hole){i ? own->holes[i - 1].end : 0,
                  i < own->hole_count ? own->holes[i].start : own->full_bytes};
}

size_t prompt_cache_save(const host_state *llama, size_t full_bytes, uint8_t *to, size_t room) {
    /* An archive has the exact rows, which an export would lose. */
    if (!settings_info()->packs || settings_info()->archive)
        return to ? llama->move(llama, to, room) : full_bytes;
    transfer own = {kvs_map_memory(full_bytes, KVS_ACCESS_SMALL_PAGES), .full_bytes = full_bytes};
    writer out = {.room = room};
    out.bytes = to;
    bool saved = own.full && run_host(&own, llama);
    const header head = {magic, settings_version(), full_bytes, own.hole_count, own.layer_count};
    put(&out, &head, sizeof head);
    put(&out, own.holes, own.hole_count * sizeof *own.holes);
    for (size_t i = 0; saved && i < own.layer_count; i++) saved = put_layer(&out, &own.layers[i]);
    for (size_t i = 0; saved && i <= own.hole_count; i++) {
        const hole part = between_holes(&own, i);
        saved = part.start <= part.end;
        if (saved) put(&out, own.full + part.start, part.end - part.start);
    }
    close_transfer(&own);
    if (saved && (!to || out.used <= room)) return out.used;
    if (to) memset(to, 0, room); /* llama-server does not look at the result */
    return 0;
}

static const uint8_t *take(const uint8_t *from, void *to, size_t count) {
    memcpy(to, from, count);
    return from + count;
}

/* Returns what follows it. With no `layer`, it only skips. */
static const uint8_t *take_layer(const uint8_t *from, const moved_layer *layer) {
    layer_header head;
    const uint8_t *positions = take(from, &head, sizeof head);
    const uint8_t *export = positions + head.cells * sizeof(int32_t);
    if (!layer) return export + head.export_bytes;
    cache_buffer *buffer = layer->keys->buffer;
    if (head.keys != layer->keys ||
        kvs_pack_import(buffer->context, buffer->pack, layer->keys->number, layer->slots,
                        (int)layer->cells, export, head.export_bytes))
        return NULL;
    for (size_t i = 0; i < layer->cells; i++) {
        int32_t position;
        positions = take(positions, &position, sizeof position);
        cells_note_placed(&buffer->tracker.table, layer->slots[i], position);
    }
    packing_release(layer->keys, layer->slots, (int)layer->cells);
    packing_count_bytes(buffer);
    return export + head.export_bytes;
}

size_t prompt_cache_restore(const host_state *llama, const uint8_t *from, size_t bytes) {
    header head = {0};
    if (bytes >= sizeof head) take(from, &head, sizeof head);
    if (head.magic != magic) return llama->move(llama, (uint8_t *)from, bytes);
    transfer own = {kvs_map_memory(head.full_bytes, KVS_ACCESS_SMALL_PAGES), head.full_bytes,
                    reallocate(NULL, head.holes + 1, sizeof(hole)), .hole_count = head.holes};
    const uint8_t *layers = take(from + sizeof head, own.holes, head.holes * sizeof(hole));
    const uint8_t *rest = layers;
    for (size_t i = 0; i < head.layers; i++) rest = take_layer(rest, NULL);
    for (size_t i = 0; own.full && i <= own.hole_count; i++) {
        const hole part = between_holes(&own, i);
        rest = take(rest, own.full + part.start, part.end - part.start);
    }
    const bool restored = own.full && head.policy_version == settings_version() &&
                          run_host(&own, llama) && own.layer_count == head.layers;
    for (size_t i = 0; restored && layers && i < head.layers; i++)
        layers = take_layer(layers, &own.layers[i]);
    close_transfer(&own);
    return restored && layers ? bytes : 0;
}
