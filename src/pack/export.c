/* Some tokens' pages as bytes: a header, each token's home among these pages, and the pages. The
 * bytes may lie at any address. */
#include <string.h>

#include "pack/pack.h"

typedef struct header {
    uintptr_t layer; /* its address */
    int32_t tokens, pages;
} header;

/* Its entries' forms follow it, and then each entry's front and values. */
typedef struct page_header {
    int32_t shift, intact;
} page_header;

static size_t pages_offset(const header *head) {
    return sizeof *head + head->tokens * sizeof(kvs_home);
}

static size_t entry_bytes(const kvs_codec *codec, int key_bits) {
    return sizeof(kvs_form) + codec->shapes[key_bits].front_bytes + kvs_value_bytes(codec);
}

static uint8_t *put(uint8_t *at, const void *from, size_t bytes) {
    return (uint8_t *)memcpy(at, from, bytes) + bytes;
}

static const uint8_t *get(const uint8_t *at, void *to, size_t bytes) {
    memcpy(to, at, bytes);
    return at + bytes;
}

kvs_status kvs_packed_export(kvs_context *context, const kvs_packed *layer, const int32_t *tokens,
                             int count, uint8_t *bytes, size_t *size) {
    kvs_page_scratch pages = {.count = layer->page_count};
    const kvs_status status = kvs_take_page_scratch(context, &pages);
    if (status) return status;
    header head = {(uintptr_t)layer, count, 0};
    memset(pages.rows, 0, pages.count * sizeof *pages.rows);
    for (int i = 0; i < count; i++) {
        const kvs_home home = kvs_home_of(layer, tokens[i]);
        if (home < KVS_FIRST_HOME) continue;
        pages.rows[kvs_page_of_home(home)] |= UINT64_C(1) << home % KVS_PAGE;
    }
    size_t needed = pages_offset(&head);
    for (int i = 0; i < pages.count; i++) {
        if (!pages.rows[i]) continue;
        pages.numbers[i] = head.pages++;
        needed += sizeof(page_header);
        for (int j = 0; j < layer->rows.heads; j++)
            needed += entry_bytes(&layer->codec, kvs_place_in(layer, i, j)->form.key_bits);
    }
    KVS_REQUIRE(!bytes || *size >= needed, "the export takes %zu bytes, and has room for %zu",
                needed, *size);
    *size = needed;
    if (!bytes) return KVS_OK;

    memcpy(bytes, &head, sizeof head);
    for (int i = 0; i < count; i++) {
        kvs_home home = kvs_home_of(layer, tokens[i]);
        if (home >= KVS_FIRST_HOME)
            home = kvs_home_at(pages.numbers[kvs_page_of_home(home)], (int)(home % KVS_PAGE));
        memcpy(bytes + sizeof head + i * sizeof home, &home, sizeof home);
    }
    uint8_t *at = bytes + pages_offset(&head);
    for (int i = 0; i < pages.count; i++) {
        const kvs_packed_page *page = &layer->pages[i];
        if (!pages.rows[i]) continue;
        const page_header own = {page->shift, page->intact && pages.rows[i] == page->held};
        at = put(at, &own, sizeof own);
        for (int j = 0; j < layer->rows.heads; j++)
            at = put(at, &kvs_place_in(layer, i, j)->form, sizeof(kvs_form));
        for (int j = 0; j < layer->rows.heads; j++) {
            const kvs_entry entry = kvs_entry_of(layer, i, j);
            at = put(at, entry.front, entry.shape->front_bytes);
            at = put(at, entry.values, kvs_value_bytes(&layer->codec));
        }
    }
    return KVS_OK;
}

static kvs_home home_in(const uint8_t *bytes, int i) {
    kvs_home home;
    memcpy(&home, bytes + sizeof(header) + i * sizeof home, sizeof home);
    return home;
}

/* Whether each page gets rows, and no row two tokens. */
static bool lists_its_pages(const uint8_t *bytes, const header *head, uint64_t *rows) {
    memset(rows, 0, head->pages * sizeof *rows);
    for (int i = 0; i < head->tokens; i++) {
        const kvs_home home = home_in(bytes, i);
        const int page = kvs_page_of_home(home);
        if (home < KVS_FIRST_HOME) continue;
        if (page >= head->pages || rows[page] >> home % KVS_PAGE & 1) return false;
        rows[page] |= UINT64_C(1) << home % KVS_PAGE;
    }
    for (int page = 0; page < head->pages; page++) {
        if (!rows[page]) return false;
    }
    return true;
}

/* Whether the pages have sound forms, and end where the bytes do. */
static bool holds_its_pages(const kvs_packed *layer, const uint8_t *bytes, const header *head,
                            size_t size) {
    const kvs_codec *codec = &layer->codec;
    size_t end = pages_offset(head);
    for (int page = 0; page < head->pages; page++) {
        size_t at = end += sizeof(page_header);
        for (int i = 0; i < layer->rows.heads; i++, at += sizeof(kvs_form)) {
            if (at + sizeof(kvs_form) > size) return false;
            const int bits = bytes[at + offsetof(kvs_form, key_bits)];
            if (bits < codec->least_bits || bits > codec->most_bits ||
                (bytes[at + offsetof(kvs_form, nested)] | bytes[at + offsetof(kvs_form, centred)]) >
                    1)
                return false;
            end += entry_bytes(codec, bits);
        }
    }
    return end == size;
}

static void place_pages(kvs_packed *layer, const uint8_t *bytes, const header *head,
                        const kvs_page_scratch *pages) {
    const uint8_t *at = bytes + pages_offset(head);
    for (int i = 0; i < head->pages; i++) {
        page_header own;
        kvs_form forms[KVS_MAX_KV_HEADS];
        at = get(get(at, &own, sizeof own), forms, layer->rows.heads * sizeof *forms);
        pages->numbers[i] = kvs_packed_add_page(
            layer, (kvs_packed_page){pages->rows[i], INT32_MIN, own.shift, own.intact}, forms);
        for (int j = 0; j < layer->rows.heads; j++) {
            const kvs_entry entry = kvs_entry_of(layer, pages->numbers[i], j);
            at = get(at, entry.front, entry.shape->front_bytes);
            at = get(at, entry.values, kvs_value_bytes(&layer->codec));
        }
    }
}

kvs_status kvs_packed_import(kvs_context *context, kvs_packed *layer, const int32_t *tokens,
                             int count, const uint8_t *bytes, size_t size) {
    header head = {0};
    if (size >= sizeof head) memcpy(&head, bytes, sizeof head);
    KVS_REQUIRE(head.pages >= 0 && head.pages <= (layer->rows.heads ? count : 0) &&
                    head.tokens == count && head.layer == (uintptr_t)layer &&
                    holds_its_pages(layer, bytes, &head, size),
                "these bytes are no export of %d tokens from this layer of this pack", count);
    kvs_page_scratch pages = {.count = head.pages};
    int end = 0;
    for (int i = 0; i < count; i++) end = kvs_max(end, tokens[i] + 1);
    kvs_status status = kvs_take_page_scratch(context, &pages);
    KVS_REQUIRE(status || lists_its_pages(bytes, &head, pages.rows), "the export is damaged");
    if (!status) status = kvs_packed_reserve_tokens(context, layer, end);
    if (!status && head.pages)
        status = kvs_packed_reserve_pages(context, layer, &layer->rows, head.pages);
    if (status) return status;

    for (int i = 0; i < count; i++) kvs_packed_move(layer, tokens[i], 1, KVS_EXACT);
    place_pages(layer, bytes, &head, &pages);
    for (int i = 0; i < count; i++) {
        kvs_home home = home_in(bytes, i);
        kvs_packed_move(layer, tokens[i], 1, KVS_EXACT); /* if it is listed twice */
        if (home >= KVS_FIRST_HOME) {
            const int number = pages.numbers[kvs_page_of_home(home)], row = (int)(home % KVS_PAGE);
            int32_t *first = &layer->pages[number].first_token;
            *first = *first == INT32_MIN || *first == tokens[i] - row ? tokens[i] - row : -1;
            home = kvs_home_at(number, row);
        }
        layer->homes[tokens[i]] = home;
    }
    return KVS_OK;
}
