/* pack, on top of a cache that llama.cpp owns. Exact rows stay in its cells. Aged ones go to the
 * buffer's kvs_pack, and the system takes back the memory under their cells, which then read as
 * zeros. So whatever else would read those cells must come through here. */
#include <pthread.h>
#include <string.h>

#include "common/system.h"
#include "plugin.h"

/* ggml copies from a host buffer by its address, and does not say whose that is. */
static cache_buffer *packing_buffers;
static pthread_mutex_t buffers_lock = PTHREAD_MUTEX_INITIALIZER;

static kvs_pack_info describe(const cache_tensor *keys) {
    kvs_pack_info info = {.size = sizeof info};
    if (keys->buffer->pack && keys->index)
        kvs_pack_describe(keys->buffer->context, keys->buffer->pack, keys->number, &info);
    return info;
}

/* NULL for values that attention has not seen yet. */
static cache_tensor *keys_of(cache_tensor *cache) { return cache->index ? cache : cache->keys; }

static bool is_packed(const cache_tensor *keys, int slot) {
    return kvs_pack_holds(keys->buffer->pack, keys->number, slot);
}

bool packing_holds(cache_tensor *cache, int slot) {
    return keys_of(cache) && is_packed(keys_of(cache), slot);
}

void packing_count_bytes(cache_buffer *buffer) {
    buffer->packed = (packed_bytes){0};
    for (int i = 0; i < buffer->layer_count; i++) {
        const cache_tensor *keys = buffer->layers[i];
        const kvs_pack_info info = describe(keys);
        buffer->packed.resident += info.bytes_resident;
        buffer->packed.archived += info.bytes_archived;
        buffer->packed.of_cells +=
            info.tokens * (keys->cell_bytes + (keys->values ? keys->values->cell_bytes : 0));
    }
    buffer_count_bytes(buffer);
}

void packing_forget(cache_tensor *cache, int64_t first, int64_t count, bool copied) {
    cache_buffer *buffer = cache->buffer;
    /* llama.cpp writes a cell's key first, and its value before any attention. */
    if (!buffer->pack || !cache->index) return;
    if (kvs_pack_forget(buffer->context, buffer->pack, cache->number, (int)first, (int)count,
                        copied))
        refuse("%s", kvs_context_error(buffer->context));
}

void packing_undo(cache_tensor *cache) {
    cache_tensor *keys = keys_of(cache);
    if (!keys || !describe(keys).tokens) return;
    const int slots = keys->cells * keys->streams;
    kvs_pack_read(keys->buffer->context, keys->buffer->pack, keys->number, 0, slots,
                  (void *)keys->data, keys->values ? (void *)keys->values->data : NULL);
    packing_forget(keys, 0, slots, true);
    packing_count_bytes(keys->buffer);
}

void packing_close(cache_buffer *buffer) {
    if (!buffer->pack) return;
    pthread_mutex_lock(&buffers_lock);
    cache_buffer **link = &packing_buffers;
    while (*link != buffer) link = &(*link)->next_packing;
    *link = buffer->next_packing;
    pthread_mutex_unlock(&buffers_lock);
    kvs_pack_free(buffer->pack);
    buffer->pack = NULL;
    for (int i = 0; i < buffer->layer_count; i++) buffer->layers[i]->view.pack = NULL;
    buffer->packed = (packed_bytes){0};
}

void packing_follow_policy(cache_buffer *buffer) {
    if (buffer->pack && buffer->pack_version != settings_version()) {
        for (int i = 0; i < buffer->layer_count; i++) packing_undo(buffer->layers[i]);
        packing_close(buffer);
    }
    if (buffer->pack || !settings_info()->packs || !buffer->layer_count) return;
    if (kvs_pack_create(buffer->context, settings_policy(), buffer->layer_count, &buffer->pack))
        refuse("%s", kvs_context_error(buffer->context));
    buffer->pack_version = settings_version();
    /* A huge page goes back only as a whole. */
    kvs_expect(buffer->memory, buffer->bytes, KVS_ACCESS_SMALL_PAGES);
    pthread_mutex_lock(&buffers_lock);
    buffer->next_packing = packing_buffers;
    packing_buffers = buffer;
    pthread_mutex_unlock(&buffers_lock);
}

void packing_note_reader(const ggml_tensor *tensor) {
    cache_tensor *cache = cache_of(tensor);
    if (!cache || cache->has_other_reader) return;
    cache->has_other_reader = true;
    packing_undo(cache);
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

void packing_join(cache_tensor *keys, cache_tensor *values, kvs_view *view) {
    static atomic_flag said = ATOMIC_FLAG_INIT;
    packing_follow_policy(keys->buffer);
    if (!keys->buffer->pack) return;
    const bool latent = values == keys && view->values == view->keys;
    if (fills_cells(keys, view->keys, view->key_head_stride, view->key_token_stride,
                    view->key_width, view->heads) &&
        (latent || (fills_cells(values, view->values, view->value_head_stride,
                                view->value_token_stride, view->value_width, view->heads) &&
                    !values->index && (!values->keys || values->keys == keys) &&
                    (!keys->values || keys->values == values)))) {
        if (!latent) keys->values = values, values->keys = keys;
        view->pack = keys->buffer->pack;
        view->pack_layer = keys->number;
        return;
    }
    if (!atomic_flag_test_and_set(&said))
        say("pack leaves some layers as they are, since this model reads their cache in other ways "
            "than plain attention");
    keys->has_other_reader = true;
    packing_undo(keys);
    if (values) packing_undo(values);
}

/* These slots are packed. Their neighbours may be all that kept a page at either end. */
static void release_cells(const cache_tensor *keys, int first, int end) {
    const cache_tensor *values = keys->values ? keys->values : keys;
    const size_t least =
        keys->cell_bytes < values->cell_bytes ? keys->cell_bytes : values->cell_bytes;
    const int reach = (int)(kvs_whole_pages(1) / least) + 1;
    for (int i = 0; i < reach; i++) {
        first -= is_packed(keys, first - 1);
        end += is_packed(keys, end);
    }
    for (const cache_tensor *cache = keys; cache; cache = cache->values)
        kvs_drop_within((uint8_t *)cache->data + first * cache->cell_bytes,
                        (end - first) * cache->cell_bytes);
}

bool packing_release(const cache_tensor *keys, const int32_t *slots, int count) {
    bool any = false;
    for (int first = 0, end = 1; first < count; first = end++) {
        if (!is_packed(keys, slots[first])) continue;
        while (end < count && slots[end] == slots[end - 1] + 1 && is_packed(keys, slots[end]))
            end++;
        release_cells(keys, slots[first], slots[end - 1] + 1);
        any = true;
    }
    return any;
}

static kvs_status age(kvs_context *context, cache_tensor *keys, const sequence *own, int tokens,
                      const kvs_batch *batch, bool *packed_any) {
    kvs_view view = keys->view;
    view.slot_map = own->slots;
    view.blocks = 1;
    view.block_tokens = own->tokens;
    int32_t first;
    const kvs_status status = kvs_pack_age_for(context, &view, batch, NULL, tokens, &first);
    if (!status) *packed_any |= packing_release(keys, own->slots + first, tokens - first);
    return status;
}

kvs_status packing_age(kvs_context *context, cache_tensor *keys, const ggml_tensor *queries,
                       kvs_batch batch, bool attended) {
    cache_buffer *buffer = keys->buffer;
    if (!keys->view.pack) return KVS_OK;
    /* Later layers may attend these rows too, with queries of their own. */
    if (keys->attended_graph != keys->graph) keys->attentions = 0;
    keys->attended_graph = keys->graph;
    keys->attentions += attended;
    if (keys->attentions > keys->most_attentions) keys->most_attentions = keys->attentions;
    if (keys->attentions != (attended ? keys->most_attentions : 0)) return KVS_OK;

    const run *end = buffer->plan.runs + buffer->plan.run_count;
    for (const run *own = buffer->plan.runs; own < end; own++) buffer->slides |= own->window != 0;
    kvs_status status = KVS_OK;
    bool packed_any = false;
    for (const run *own = buffer->plan.runs; !status && !buffer->slides && own < end; own++) {
        batch.queries = query_at(queries, own->first_query);
        batch.query_counts = &own->queries;
        batch.sequences = 1;
        if (own->sequence && (attended || own->went_back))
            status = age(context, keys, own->sequence,
                         own->first_token + (attended ? own->queries : 0), &batch, &packed_any);
    }
    controls.stats->late_evictions += attended && packed_any;
    if (packed_any || (attended && keys->number == buffer->layer_count - 1))
        packing_count_bytes(buffer);
    return status;
}

/* ---- Saved state and copies ---- */

cache_tensor *packing_owner(const void *data) {
    cache_tensor *found = NULL;
    pthread_mutex_lock(&buffers_lock);
    for (const cache_buffer *buffer = packing_buffers; buffer; buffer = buffer->next_packing) {
        for (cache_tensor *cache = buffer->caches; cache; cache = cache->next) {
            if ((uintptr_t)data - (uintptr_t)cache->data <
                cache->cell_bytes * cache->cells * cache->streams)
                found = cache;
        }
    }
    pthread_mutex_unlock(&buffers_lock);
    return found;
}

void packing_copy(cache_tensor *cache, const uint8_t *from, uint8_t *to, size_t bytes) {
    const cache_tensor *keys = cache ? keys_of(cache) : NULL;
    if (keys && ((from - cache->data) % cache->cell_bytes || bytes % cache->cell_bytes))
        packing_undo(cache);
    if (!keys || !describe(keys).tokens) {
        memcpy(to, from, bytes);
        return;
    }
    const size_t cell_bytes = cache->cell_bytes;
    const int first = (int)((from - cache->data) / cell_bytes), count = (int)(bytes / cell_bytes);
    for (int i = 0; i < count; i++) {
        if (!is_packed(keys, first + i))
            memcpy(to + i * cell_bytes, from + i * cell_bytes, cell_bytes);
    }
    kvs_pack_read(keys->buffer->context, keys->buffer->pack, keys->number, first, count,
                  cache == keys ? to : NULL, cache == keys ? NULL : to);
}
