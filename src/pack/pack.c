/* A pack's memory: its pages, and the home of each token. */
#include "pack/pack.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "common/system.h"

enum { FIRST_SEGMENT_BYTES = 16 << 20 };

kvs_status kvs_pack_open(kvs_context *context, const kvs_settings *settings, const char *folder,
                         int layers, kvs_pack **pack) {
    const size_t bytes = sizeof(kvs_pack) + layers * sizeof(kvs_packed);
    kvs_pack *made = kvs_allocate(context, &context->allocator, bytes);
    if (!made) return KVS_ERR_MEMORY;
    *made = (kvs_pack){*settings, context->allocator, *folder ? kvs_private_file(folder) : -1,
                       .layer_count = layers};
    for (int i = 0; i < layers; i++) made->layers[i] = (kvs_packed){.pack = made};
    if (*folder && made->file < 0) {
        kvs_fail(context, KVS_ERR_FILE, "cannot write in the archive folder '%.200s': %s", folder,
                 strerror(errno));
        kvs_pack_free(made);
        return KVS_ERR_FILE;
    }
    *pack = made;
    return KVS_OK;
}

void kvs_pack_free(kvs_pack *pack) {
    if (!pack) return;
    for (kvs_packed *layer = pack->layers; layer < pack->layers + pack->layer_count; layer++) {
        kvs_unmap(layer->homes, layer->tokens * sizeof *layer->homes);
        kvs_release(&pack->allocator, layer->pages);
        kvs_release(&pack->allocator, layer->caches);
        kvs_release(&pack->allocator, (void *)layer->rotation.frequencies);
    }
    for (int i = 0; i < pack->segment_count; i++)
        kvs_unmap(pack->segments[i].memory, pack->segments[i].bytes);
    if (pack->file >= 0) close(pack->file);
    kvs_release(&pack->allocator, pack);
}

static size_t filed_page_bytes(const kvs_packed *layer) {
    return layer->pack->file < 0 ? 0
                                 : kvs_head_row_bytes(&layer->rows) * layer->rows.heads * KVS_PAGE;
}

size_t kvs_packed_bytes(const kvs_packed *layer) {
    return layer->pages_held * (kvs_page_bytes(layer) + KVS_PAGE * sizeof(kvs_home)) +
           layer->page_room * sizeof(kvs_packed_page) +
           (layer->caches ? filed_page_bytes(layer) + layer->rows.heads * sizeof(kvs_row_cache)
                          : 0);
}

size_t kvs_packed_filed_bytes(const kvs_packed *layer) {
    return layer->pages_held * filed_page_bytes(layer);
}

kvs_codec kvs_codec_for(const kvs_settings *settings, const kvs_view *rows) {
    return kvs_codec_of(rows, (int)settings->key_bits, (int)settings->value_bits,
                        kvs_skips_pages(settings));
}

kvs_status kvs_packed_check(kvs_context *context, const kvs_packed *layer, const kvs_view *rows) {
    const int widest = kvs_max(rows->key_width, rows->value_width);
    KVS_REFUSE_IF(widest > KVS_MOST_PACKED_WIDTH,
                  "packed rows are at most %d wide, and these are %d wide", KVS_MOST_PACKED_WIDTH,
                  widest);
    /* Behind a keeper they are never decoded, and may save little. */
    KVS_REFUSE_IF(!layer->pack->settings.skims &&
                      (rows->key_type > KVS_BF16 || rows->value_type > KVS_BF16),
                  "pack takes f32, f16 or bf16 rows, and these are quantised already");
    KVS_REQUIRE(kvs_rows_join(&layer->rows, rows),
                "these rows differ in heads, width or type from the layer's packed ones");
    return KVS_OK;
}

kvs_status kvs_packed_reserve_tokens(kvs_context *context, kvs_packed *layer, int tokens) {
    if (tokens <= layer->tokens) return KVS_OK;
    const size_t room = kvs_whole_pages(tokens > KVS_MAX_LENGTH / 2 ? tokens : 2 * tokens);
    kvs_home *homes = kvs_map_memory(room * sizeof *homes, KVS_ACCESS_SMALL_PAGES);
    if (!homes)
        return kvs_fail(context, KVS_ERR_MEMORY, "could not map %zu bytes", room * sizeof *homes);
    for (int i = 0; i < layer->tokens; i++) {
        if (layer->homes[i]) homes[i] = layer->homes[i]; /* or it would take memory */
    }
    kvs_unmap(layer->homes, layer->tokens * sizeof *homes);
    layer->homes = homes;
    layer->tokens = (int)room;
    return KVS_OK;
}

static uint8_t *take_bytes(kvs_pack *pack, size_t bytes) {
    struct kvs_segment *last = &pack->segments[kvs_max(pack->segment_count - 1, 0)];
    if (last->used + bytes > last->bytes) {
        size_t size = last->bytes ? 2 * last->bytes : FIRST_SEGMENT_BYTES;
        while (size < bytes) size *= 2;
        uint8_t *memory = pack->segment_count < KVS_MOST_SEGMENTS
                              ? kvs_map_memory(size, KVS_ACCESS_SMALL_PAGES)
                              : NULL;
        if (!memory) return NULL;
        /* The rest of a huge page is wasted, which only a large pack can afford. */
        if (pack->segment_count) kvs_expect(memory, size, KVS_ACCESS_HUGE_PAGES);
        last = &pack->segments[pack->segment_count++];
        *last = (struct kvs_segment){memory, size, 0};
    }
    last->used += bytes;
    return last->memory + last->used - bytes;
}

static kvs_status open_caches(kvs_context *context, kvs_packed *layer) {
    const size_t heads = layer->rows.heads, bytes = filed_page_bytes(layer);
    if (layer->caches || !bytes) return KVS_OK;
    layer->caches =
        kvs_allocate(context, &layer->pack->allocator, heads * sizeof *layer->caches + bytes);
    if (!layer->caches) return KVS_ERR_MEMORY;
    for (size_t head = 0; head < heads; head++)
        layer->caches[head] =
            (kvs_row_cache){.rows = (uint8_t *)(layer->caches + heads) + head * (bytes / heads)};
    return KVS_OK;
}

static kvs_status add_pages(kvs_context *context, kvs_packed *layer, int count) {
    kvs_pack *pack = layer->pack;
    if (count > layer->page_room) {
        const int room = count + count / 2;
        kvs_packed_page *pages = kvs_allocate(context, &pack->allocator, room * sizeof *pages);
        if (!pages) return KVS_ERR_MEMORY;
        for (int i = 0; i < layer->page_count; i++) pages[i] = layer->pages[i];
        kvs_release(&pack->allocator, layer->pages);
        layer->pages = pages;
        layer->page_room = room;
    }
    for (; layer->page_count < count; pack->filed += filed_page_bytes(layer)) {
        uint8_t *entries = take_bytes(pack, kvs_page_bytes(layer));
        if (!entries) return kvs_fail(context, KVS_ERR_MEMORY, "could not map memory for pages");
        layer->pages[layer->page_count++] = (kvs_packed_page){entries, .filed_at = pack->filed};
    }
    return open_caches(context, layer);
}

kvs_status kvs_packed_reserve_pages(kvs_context *context, kvs_packed *layer, const kvs_view *rows,
                                    int pages) {
    if (!layer->rows.heads) {
        layer->rows = *rows;
        layer->codec = kvs_codec_for(&layer->pack->settings, rows);
    }
    return add_pages(context, layer, layer->pages_held + pages);
}

static void take_page_arrays(kvs_arena *arena, void *argument) {
    kvs_page_scratch *own = argument;
    KVS_TAKE(arena, own->numbers, own->count + 1);
    KVS_TAKE(arena, own->rows, own->count + 1);
}

kvs_status kvs_take_page_scratch(kvs_context *context, kvs_page_scratch *pages) {
    return kvs_arena_lay_out(context, &context->pack_scratch, take_page_arrays, pages);
}

static void free_page(kvs_packed *layer, int number) {
    layer->pages_held--;
    layer->lowest_free = kvs_min(layer->lowest_free, number);
    for (int i = 0; layer->caches && i < layer->rows.heads * KVS_PAGE; i++) {
        kvs_home *cached = &layer->caches[i / KVS_PAGE].homes[i % KVS_PAGE];
        if (kvs_page_of_home(*cached) == number) *cached = KVS_EXACT;
    }
    /* Free neighbours may share the system's pages at either end. */
    const kvs_packed_page *page = &layer->pages[number];
    const size_t bytes = kvs_page_bytes(layer);
    const bool before = number && !page[-1].held && page[-1].entries + bytes == page->entries;
    const bool after =
        number + 1 < layer->page_count && !page[1].held && page[1].entries == page->entries + bytes;
    kvs_drop_within(page->entries - before * bytes, (1 + before + after) * bytes);
}

void kvs_packed_move(kvs_packed *layer, int token, kvs_home home) {
    const kvs_home old = kvs_home_of(layer, token);
    if (old == home) return;
    layer->homes[token] = home;
    if (old < KVS_FIRST_HOME) return;
    kvs_packed_page *page = &layer->pages[kvs_page_of_home(old)];
    page->held &= ~(UINT64_C(1) << old % KVS_PAGE);
    page->intact = false;
    layer->tokens_held--;
    if (!page->held) free_page(layer, kvs_page_of_home(old));
}

kvs_status kvs_packed_copy(kvs_context *context, const kvs_packed *layer, kvs_packed *copy) {
    if (!layer->rows.heads) return KVS_OK;
    copy->rows = layer->rows;
    copy->codec = layer->codec;
    int tokens = layer->tokens;
    while (tokens && !layer->homes[tokens - 1]) tokens--;
    kvs_status status = kvs_packed_reserve_tokens(context, copy, tokens);
    if (!status) status = add_pages(context, copy, layer->page_count);
    if (status) return status;
    for (int i = 0; i < tokens; i++) copy->homes[i] = layer->homes[i];
    bool filed = true;
    for (int i = 0; filed && i < layer->page_count; i++) {
        const kvs_packed_page *page = &layer->pages[i];
        if (!page->held) continue;
        copy->pages[i].held = page->held;
        copy->pages[i].intact = page->intact;
        copy->pages[i].first_token = page->first_token;
        memcpy(copy->pages[i].entries, page->entries, kvs_page_bytes(layer));
        filed = layer->pack->file < 0 || kvs_packed_copy_filed(layer, copy, i);
    }
    copy->pages_held = layer->pages_held;
    copy->tokens_held = layer->tokens_held;
    if (layer->pack->file < 0) return KVS_OK;
    if (!filed || !kvs_pack_sync(copy->pack))
        return kvs_fail(context, KVS_ERR_FILE, "cannot copy the archive: %s", strerror(errno));
    kvs_pack_release(layer->pack);
    return KVS_OK;
}
