/* A pack's memory: its pages, and the home of each token. */
#include "pack/pack.h"

#include <string.h>

#include "common/system.h"

kvs_status kvs_pack_open(kvs_context *context, const kvs_settings *settings, int layers,
                         kvs_pack **pack) {
    const size_t bytes = sizeof(kvs_pack) + layers * sizeof(kvs_packed);
    kvs_pack *made = kvs_allocate(context, &context->allocator, bytes);
    if (!made) return KVS_ERR_MEMORY;
    *made = (kvs_pack){*settings, context->allocator, layers};
    for (int i = 0; i < layers; i++) made->layers[i] = (kvs_packed){.pack = made};
    *pack = made;
    return KVS_OK;
}

void kvs_pack_free(kvs_pack *pack) {
    if (!pack) return;
    for (kvs_packed *layer = pack->layers; layer < pack->layers + pack->layer_count; layer++) {
        kvs_unmap(layer->homes, layer->tokens * sizeof *layer->homes);
        for (int i = 0; i < layer->segment_count; i++)
            kvs_unmap(layer->segments[i], layer->rows.heads * layer->head_bytes);
        kvs_release(&pack->allocator, layer->pages);
        kvs_release(&pack->allocator, layer->squares);
        kvs_release(&pack->allocator, layer->notes);
    }
    kvs_release(&pack->allocator, pack);
}

static size_t record_bytes(const kvs_packed *layer, size_t pages) {
    return pages * (sizeof *layer->pages + layer->rows.heads * sizeof *layer->places);
}

size_t kvs_packed_bytes(const kvs_packed *layer) {
    return layer->entry_bytes + sizeof(kvs_home) * KVS_PAGE * layer->pages_held +
           record_bytes(layer, layer->page_room);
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

static kvs_status grow_records(kvs_context *context, kvs_packed *layer, int room) {
    const size_t bytes =
        record_bytes(layer, room) + kvs_divide_up(room, KVS_SEGMENT_PAGES) * sizeof(uint8_t *);
    kvs_packed_page *pages = kvs_allocate(context, &layer->pack->allocator, bytes);
    if (!pages) return KVS_ERR_MEMORY;
    const kvs_packed old = *layer;
    layer->pages = memset(pages, 0, bytes);
    layer->places = (kvs_entry_place *)(pages + room);
    layer->segments = (uint8_t **)kvs_place_in(layer, room, 0);
    layer->page_room = room;
    for (int i = 0; i < old.page_count; i++) pages[i] = old.pages[i];
    for (int i = 0; i < old.page_count * old.rows.heads; i++) layer->places[i] = old.places[i];
    for (int i = 0; i < old.segment_count; i++) layer->segments[i] = old.segments[i];
    kvs_release(&layer->pack->allocator, old.pages);
    return KVS_OK;
}

kvs_status kvs_packed_reserve_pages(kvs_context *context, kvs_packed *layer, const kvs_view *rows,
                                    int pages) {
    const kvs_settings *settings = &layer->pack->settings;
    const kvs_codec *codec = &layer->codec;
    if (!layer->rows.heads) {
        layer->rows = *rows;
        layer->codec = kvs_codec_of(rows, (int)settings->key_bits, (int)settings->value_bits);
        layer->front_stretch =
            kvs_whole_pages(KVS_SEGMENT_PAGES * codec->shapes[codec->most_bits].front_bytes);
        layer->head_bytes =
            layer->front_stretch + kvs_whole_pages(KVS_SEGMENT_PAGES * kvs_value_bytes(codec));
    }
    const int count = layer->page_count + pages; /* since no gap may fit them */
    if (count > layer->page_room && grow_records(context, layer, count + count / 2))
        return KVS_ERR_MEMORY;
    while (layer->segment_count < kvs_divide_up(count, KVS_SEGMENT_PAGES)) {
        uint8_t *memory =
            kvs_map_memory(layer->rows.heads * layer->head_bytes, KVS_ACCESS_SMALL_PAGES);
        if (!memory) return kvs_fail(context, KVS_ERR_MEMORY, "could not map memory for pages");
        layer->segments[layer->segment_count++] = memory;
    }
    return KVS_OK;
}

/* The free pages around a free one, within its segment. */
typedef struct gap {
    int first, end;
} gap;

static gap gap_around(const kvs_packed *layer, int page) {
    gap found = {page, page + 1};
    while (found.first % KVS_SEGMENT_PAGES && !layer->pages[found.first - 1].held) found.first--;
    while (found.end % KVS_SEGMENT_PAGES &&
           (found.end >= layer->page_count || !layer->pages[found.end].held))
        found.end++;
    return found;
}

static size_t front_bytes(const kvs_packed *layer, kvs_form form) {
    return layer->codec.shapes[form.key_bits].front_bytes;
}

/* Returns how many bytes it leaves in a head's stretch of fronts, from *start on. */
static size_t room_in(const kvs_packed *layer, gap own, int head, size_t *start) {
    *start = 0;
    if (own.first % KVS_SEGMENT_PAGES) {
        const kvs_entry_place *before = kvs_place_in(layer, own.first - 1, head);
        *start = before->front_at + front_bytes(layer, before->form);
    }
    return (own.end % KVS_SEGMENT_PAGES ? kvs_place_in(layer, own.end, head)->front_at
                                        : layer->front_stretch) -
           *start;
}

static size_t page_bytes(const kvs_packed *layer, int page) {
    size_t bytes = layer->rows.heads * kvs_value_bytes(&layer->codec);
    for (int head = 0; head < layer->rows.heads; head++)
        bytes += front_bytes(layer, kvs_place_in(layer, page, head)->form);
    return bytes;
}

bool kvs_page_is_provisional(const kvs_packed *layer, int page) {
    bool any = false;
    for (int head = 0; head < layer->rows.heads; head++)
        any |= kvs_is_provisional(kvs_place_in(layer, page, head)->form);
    return any;
}

int kvs_packed_add_page(kvs_packed *layer, kvs_packed_page page, const kvs_form *forms) {
    gap own = {.end = layer->lowest_free};
    for (bool fits = false; !fits;) {
        while (layer->pages[own.end].held) own.end++;
        own = gap_around(layer, own.end);
        fits = true;
        for (int head = 0; head < layer->rows.heads; head++) {
            size_t start;
            fits &= room_in(layer, own, head, &start) >= front_bytes(layer, forms[head]);
            *kvs_place_in(layer, own.first, head) = (kvs_entry_place){start, forms[head]};
        }
    }
    layer->pages[own.first] = page;
    layer->lowest_free = own.first + 1;
    layer->page_count = kvs_max(layer->page_count, own.first + 1);
    layer->pages_held++;
    layer->provisional_pages += kvs_page_is_provisional(layer, own.first);
    layer->tokens_held += kvs_count_bits(page.held);
    layer->entry_bytes += page_bytes(layer, own.first);
    return own.first;
}

static void take_page_arrays(kvs_arena *arena, void *argument) {
    kvs_page_scratch *own = argument;
    KVS_TAKE(arena, own->numbers, own->count + 1);
    KVS_TAKE(arena, own->rows, own->count + 1);
}

kvs_status kvs_take_page_scratch(kvs_context *context, kvs_page_scratch *pages) {
    return kvs_arena_lay_out(context, &context->pack_scratch, take_page_arrays, pages);
}

/* Gives the memory of the gaps among these pages back to the system. */
static void trim(kvs_packed *layer, int page, int last) {
    for (; page <= last; page++) {
        if (layer->pages[page].held) continue;
        const gap own = gap_around(layer, page);
        for (int head = 0; head < layer->rows.heads; head++) {
            uint8_t *fronts = layer->segments[page / KVS_SEGMENT_PAGES] + head * layer->head_bytes;
            size_t start;
            const size_t bytes = room_in(layer, own, head, &start);
            kvs_drop_within(fronts + start, bytes);
            const size_t each = kvs_value_bytes(&layer->codec);
            kvs_drop_within(fronts + layer->front_stretch + own.first % KVS_SEGMENT_PAGES * each,
                            (own.end - own.first) * each);
        }
        layer->lowest_free = kvs_min(layer->lowest_free, own.first);
        page = own.end - 1;
    }
    while (layer->page_count && !layer->pages[layer->page_count - 1].held) layer->page_count--;
    layer->lowest_free = kvs_min(layer->lowest_free, layer->page_count);
}

void kvs_packed_move(kvs_packed *layer, int first, int count, kvs_home home) {
    int lowest = layer->page_count, highest = -1; /* of the pages that it frees */
    for (int token = first; token < kvs_min(first + count, layer->tokens); token++) {
        const kvs_home old = layer->homes[token];
        if (old != home) layer->homes[token] = home;
        if (old < KVS_FIRST_HOME) continue;
        const int number = kvs_page_of_home(old);
        kvs_packed_page *page = &layer->pages[number];
        page->held &= ~(UINT64_C(1) << old % KVS_PAGE);
        page->intact = false;
        layer->tokens_held--;
        if (page->held) continue;
        layer->pages_held--;
        layer->provisional_pages -= kvs_page_is_provisional(layer, number);
        layer->entry_bytes -= page_bytes(layer, number);
        lowest = kvs_min(lowest, number);
        highest = kvs_max(highest, number);
    }
    trim(layer, lowest, highest);
}
