/* pack and auto, on top of a cache that llama.cpp owns. Exact rows stay in its cells. Aged ones go
 * to the buffer's kvs_pack, and the system takes back the memory under their cells, which then read
 * as zeros. */
#include "modes/packed.h"

#include <string.h>

#include "common/system.h"
#include "kvskim_pack.h"
#include "modes/plain.h"
#include "modes/shift.h"
#include "settings/settings.h"
#include "util/util.h"

/* These two take either of a layer's tensors. */
static kvs_pack_info describe(const cache_tensor *cache) {
    kvs_pack_info info = {.size = sizeof info};
    if (cache->keys)
        kvs_pack_describe(cache->buffer->context, cache->buffer->pack, cache->keys->number, &info);
    return info;
}

static bool is_packed(const cache_tensor *cache, int slot) {
    return cache->keys && kvs_pack_holds(cache->buffer->pack, cache->keys->number, slot);
}

/* Whether its cell takes no memory. */
static bool is_released(const cache_tensor *keys, int slot) {
    return is_packed(keys, slot) ||
           (keys->freed && slot >= 0 && slot < keys->cells * keys->streams && keys->freed[slot]);
}

static void open_mode(cache_buffer *buffer) {
    if (kvs_pack_create(buffer->context, settings_policy(), buffer->layer_count, &buffer->pack))
        refuse("%s", kvs_context_error(buffer->context));
    /* A huge page goes back only as a whole. */
    kvs_expect(buffer->memory, buffer->bytes, KVS_ACCESS_SMALL_PAGES);
}

static void close_mode(cache_buffer *buffer) {
    kvs_pack_free(buffer->pack);
    buffer->pack = NULL;
    for (int i = 0; i < buffer->layer_count; i++) {
        cache_tensor *keys = buffer->layers[i];
        free(keys->freed);
        keys->freed = NULL;
        keys->freed_count = 0;
        keys->view.pack = NULL;
    }
}

static void count_bytes(cache_buffer *buffer) {
    buffer->of_mode = (struct mode_bytes){0};
    for (const cache_tensor *cache = buffer->caches; cache; cache = cache->next) {
        const kvs_pack_info info = describe(cache);
        buffer->of_mode.released +=
            (info.tokens + (cache->keys ? cache->keys->freed_count : 0)) * cache->cell_bytes;
        if (cache->index) buffer->of_mode.resident += info.bytes_resident;
    }
}

/* ---- The cells ---- */

static bool before_write(cache_tensor *cache, slot_range slots, bool restored) {
    cache_buffer *buffer = cache->buffer;
    for (int i = slots.first; cache->freed_count && i < slots.first + slots.count; i++) {
        cache->freed_count -= cache->freed[i];
        cache->freed[i] = false;
    }
    /* llama.cpp writes a cell's key first, and its value before any attention. */
    if (cache->index && kvs_pack_forget(buffer->context, buffer->pack, cache->number, slots.first,
                                        slots.count, restored))
        refuse("%s", kvs_context_error(buffer->context));
    return true;
}

static void expose(cache_tensor *cache) {
    cache_tensor *keys = cache->keys;
    if (!describe(cache).tokens) return;
    const slot_range all = {0, keys->cells * keys->streams};
    kvs_pack_read(keys->buffer->context, keys->buffer->pack, keys->number, 0, all.count, keys->data,
                  keys->values ? keys->values->data : NULL);
    before_write(keys, all, true);
}

static void read_rows(cache_tensor *cache, slot_range slots, uint8_t *to) {
    const size_t size = cache->cell_bytes;
    for (int i = 0; i < slots.count; i++) {
        if (!is_packed(cache, slots.first + i))
            memcpy(to + i * size, cache->data + (slots.first + i) * size, size);
    }
    if (cache->keys)
        kvs_pack_read(cache->buffer->context, cache->buffer->pack, cache->keys->number, slots.first,
                      slots.count, cache->index ? to : NULL, cache->index ? NULL : to);
}

/* These slots are packed or freed. Their neighbours may be all that kept a page at either end. */
static void release_cells(const cache_tensor *keys, int first, int end) {
    const cache_tensor *values = keys->values ? keys->values : keys;
    const size_t least =
        keys->cell_bytes < values->cell_bytes ? keys->cell_bytes : values->cell_bytes;
    const int reach = (int)(kvs_whole_pages(1) / least) + 1;
    for (int i = 0; i < reach; i++) {
        first -= is_released(keys, first - 1);
        end += is_released(keys, end);
    }
    for (const cache_tensor *cache = keys; cache; cache = cache->values)
        kvs_drop_within(cache->data + first * cache->cell_bytes, (end - first) * cache->cell_bytes);
}

/* Gives back the memory of those of these cells that are packed or freed, and returns whether any
 * is. */
static bool release(const cache_tensor *keys, const int32_t *slots, int count) {
    bool any = false;
    for (int first = 0, end = 1; first < count; first = end++) {
        if (!is_released(keys, slots[first])) continue;
        while (end < count && slots[end] == slots[end - 1] + 1 && is_released(keys, slots[end]))
            end++;
        release_cells(keys, slots[first], slots[end - 1] + 1);
        any = true;
    }
    return any;
}

static void free_cells(cache_tensor *keys, const int32_t *slots, int count) {
    if (!keys->freed) keys->freed = calloc((size_t)keys->cells * keys->streams, sizeof(bool));
    if (!keys->freed) return;
    for (int first = 0, end = 1; first < count; first = end++) {
        while (end < count && slots[end] == slots[end - 1] + 1) end++;
        before_write(keys, (slot_range){slots[first], end - first}, false);
    }
    for (int i = 0; i < count; i++) keys->freed[slots[i]] = true;
    keys->freed_count += count;
    release(keys, slots, count);
}

/* ---- Saved state: for keys, the pack's export; then a record of their positions, for keys too,
 * and of the rows that are not packed ---- */

static bool save(cache_tensor *cache, const int32_t *slots, int count, kvs_writer *out) {
    const cache_buffer *buffer = cache->buffer;
    size_t bytes = 0;
    for (int pass = 0; cache->index && pass < 2; pass++) { /* the first finds the size */
        if (kvs_pack_export(buffer->context, buffer->pack, cache->number, slots, count,
                            pass ? kvs_put(out, NULL, bytes) : NULL, &bytes))
            return false;
    }
    const size_t start = kvs_begin_record(out);
    for (int i = 0; i < count; i++) {
        if (cache->index)
            kvs_put(out, &buffer->tracker.table.cells[slots[i]].position, sizeof(int32_t));
        if (!is_packed(cache, slots[i]))
            kvs_put(out, cache->data + slots[i] * cache->cell_bytes, cache->cell_bytes);
    }
    kvs_end_record(out, start, KVS_RECORD_LLAMA_CELLS);
    return true;
}

static bool restore(cache_tensor *cache, const int32_t *slots, int count, kvs_reader *in) {
    cache_buffer *buffer = cache->buffer;
    if (cache->index) {
        const kvs_reader pages = kvs_take_record(in);
        if (kvs_pack_import(buffer->context, buffer->pack, cache->number, slots, count, pages.bytes,
                            pages.left))
            return false;
        release(cache, slots, count);
    }
    kvs_reader cells = kvs_open_record(in, KVS_RECORD_LLAMA_CELLS);
    for (int i = 0, position; i < count; i++) {
        if (cache->index && kvs_take(&cells, &position, sizeof position))
            cells_note_placed(&buffer->tracker.table, slots[i], position % KVS_MAX_LENGTH);
        if (!is_packed(cache, slots[i]))
            kvs_take(&cells, cache->data + slots[i] * cache->cell_bytes, cache->cell_bytes);
    }
    return kvs_is_all_read(cells);
}

/* ---- Attention ---- */

/* Whether a cell is just the view's heads, side by side. */
static bool fills_cells(const cache_tensor *cache, const void *rows, size_t head_stride,
                        size_t token_stride, int width, int heads) {
    const size_t row_bytes = width * sizeof(uint16_t);
    return cache && !cache->has_other_reader && rows == cache->data &&
           (heads == 1 || head_stride == row_bytes) && token_stride == heads * row_bytes &&
           token_stride == cache->cell_bytes;
}

static void before_attention(cache_tensor *keys, cache_tensor *values) {
    static atomic_flag said = ATOMIC_FLAG_INIT;
    kvs_view *view = &keys->view;
    const bool latent = values == keys && view->values == view->keys;
    if (kvs_pack_suits(settings_policy(), view) &&
        fills_cells(keys, view->keys, view->key_head_stride, view->key_token_stride,
                    view->key_width, view->heads) &&
        (latent || (fills_cells(values, view->values, view->value_head_stride,
                                view->value_token_stride, view->value_width, view->heads) &&
                    !values->index && (!values->keys || values->keys == keys) &&
                    (!keys->values || keys->values == values)))) {
        keys->keys = values->keys = keys;
        if (!latent) keys->values = values;
        /* Once a sliding window has left the packed rows behind, auto can skim the others. */
        if (settings_info()->packs || !keys->buffer->slides || describe(keys).tokens)
            view->pack = keys->buffer->pack;
        view->pack_layer = keys->number;
        return;
    }
    if (!atomic_flag_test_and_set(&said))
        say("some layers are not packed, since this model reads their cache in other ways "
            "than plain attention");
    keys->has_other_reader = true;
    expose(keys);
    if (values) expose(values);
}

static kvs_status attend(sequence_call call) {
    if (!call.view->pack)
        return settings_info()->packs ? attend_all_cells(call, KVS_FALLBACK_NO_INDEX)
                                      : plain_mode.attend(call);
    return call.run ? attend_cells(call, settings_policy())
                    : attend_all_cells(call, KVS_FALLBACK_NO_PAGES);
}

static kvs_view view_of_tokens(const cache_tensor *keys, const int32_t *slots, int count) {
    kvs_view view = keys->view;
    view.slot_map = slots;
    view.blocks = 1;
    view.block_tokens = count;
    view.pack = keys->buffer->pack;
    return view;
}

kvs_status pack_sequence(kvs_context *context, const cache_tensor *keys, const sequence *own,
                         int tokens, const kvs_batch *queries, bool *any) {
    if (!keys->view.pack || keys->buffer->slides) return KVS_OK;
    const kvs_view view = view_of_tokens(keys, own->slots, own->tokens);
    int32_t first;
    const kvs_status status = kvs_pack_age_for(context, &view, queries, NULL, tokens, &first);
    if (!status) *any |= release(keys, own->slots + first, tokens - first);
    return status;
}

/* Before attention it packs what a restore has brought, or an earlier chunk has left. Afterwards it
 * waits for the last of the layers that share these rows. */
static kvs_status age(const sequence_call *call, bool attended) {
    cache_tensor *keys = call->cache;
    const run *own = call->run;
    keys->ages = true;
    keys->buffer->slides |= own->window != 0;
    const bool due = attended ? keys->attentions == keys->most_attentions
                              : keys->attentions == 1 && (own->went_back || own->prefill);
    const int tokens = own->first_token + (attended ? own->queries : 0);
    bool any = false;
    const kvs_status status =
        due ? pack_sequence(call->context, keys, own->sequence, tokens, &call->batch, &any)
            : KVS_OK;
    if (any && attended && !own->sequence->store) controls.stats->has_packed = true;
    return status;
}

/* ---- llama.cpp's saved state: the keys of every layer, and then the values ---- */

/* The layer that is whole once this tensor has as many cells. MLA's has no values to tell that. */
static cache_tensor *completed_by(const cache_tensor *cache) {
    if (cache->keys != cache) return cache->keys;
    cache_tensor *before = cache->number ? cache->buffer->layers[cache->number - 1] : NULL;
    return before && before->keys && !before->values ? before : NULL;
}

/* Packs each layer as soon as it is whole. If that fails, its next batch does. */
static void after_restore(cache_tensor *cache, slot_range slots) {
    cache_buffer *buffer = cache->buffer;
    struct restoring *own = &buffer->restoring;
    if (own->cache != cache) own->cache = cache, own->count = 0;
    if (!cache->keys || !cache->keys->ages || buffer->slides) return;
    if (own->count + slots.count > own->room)
        own->slots =
            reallocate(own->slots, own->room = 2 * (own->count + slots.count), sizeof *own->slots);
    for (int i = 0; i < slots.count; i++) own->slots[own->count++] = slots.first + i;
    if (cache == cache->keys) cache->cells_restored = own->count;
    cache_tensor *keys = completed_by(cache);
    if (!keys || own->count != keys->cells_restored) return;
    keys->cells_restored = 0;
    kvs_view view = view_of_tokens(keys, own->slots, own->count);
    view.pack_layer = keys->number;
    int32_t first;
    cells_sort(&buffer->tracker.table, own->slots, own->count);
    /* llama.cpp clears a cache before it restores all of it, and only then may a stream get several
     * sequences. */
    const bool mixed = own->follows_clear && keys->streams == 1 && !controls.sequence_restores;
    if (!keys->has_other_reader && !cache->has_other_reader &&
        kvs_pack_restored(buffer->context, &view, NULL, own->count, mixed, &first) == KVS_OK)
        release(keys, own->slots + first, own->count - first);
}

const cache_mode packed_mode = {.open = open_mode,
                                .close = close_mode,
                                .count_bytes = count_bytes,
                                .expose = expose,
                                .read = read_rows,
                                .before_write = before_write,
                                .after_restore = after_restore,
                                .free_cells = free_cells,
                                .shift = shift_packed,
                                .save = save,
                                .restore = restore,
                                .before_attention = before_attention,
                                .attend = attend,
                                .age = age};
