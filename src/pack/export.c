/* Some tokens' pages as bytes: a header, each token's home among these pages, and the pages. The
 * bytes may lie at any address. */
#include <string.h>

#include "pack/pack.h"

typedef struct header {
    uintptr_t layer; /* its address */
    int32_t tokens, pages;
} header;

/* Its entries follow it. */
typedef struct page_header {
    int32_t shift, intact;
} page_header;

static size_t page_offset(const kvs_packed *layer, const header *head, int page) {
    return sizeof *head + head->tokens * sizeof(kvs_home) +
           page * (sizeof(page_header) + kvs_page_bytes(layer));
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
        const int page = kvs_page_of_home(home);
        if (!pages.rows[page]) pages.numbers[page] = head.pages++;
        pages.rows[page] |= UINT64_C(1) << home % KVS_PAGE;
    }
    const size_t needed = page_offset(layer, &head, head.pages);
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
    for (int i = 0; i < pages.count; i++) {
        const kvs_packed_page *page = &layer->pages[i];
        if (!pages.rows[i]) continue;
        const page_header own = {page->shift, page->intact && pages.rows[i] == page->held};
        uint8_t *at = memcpy(bytes + page_offset(layer, &head, pages.numbers[i]), &own, sizeof own);
        memcpy(at + sizeof own, page->entries, kvs_page_bytes(layer));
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

static void place_pages(kvs_packed *layer, const uint8_t *bytes, const header *head,
                        const kvs_page_scratch *pages) {
    for (int i = 0; i < head->pages; i++) {
        const uint8_t *at = bytes + page_offset(layer, head, i);
        page_header own;
        memcpy(&own, at, sizeof own);
        while (layer->pages[layer->lowest_free].held) layer->lowest_free++;
        kvs_packed_page *page = &layer->pages[pages->numbers[i] = layer->lowest_free];
        *page = (kvs_packed_page){page->entries, .held = pages->rows[i], .first_token = INT32_MIN,
                                  .shift = own.shift, .intact = own.intact};
        memcpy(page->entries, at + sizeof own, kvs_page_bytes(layer));
        layer->pages_held++;
        layer->tokens_held += kvs_count_bits(page->held);
    }
}

kvs_status kvs_packed_import(kvs_context *context, kvs_packed *layer, const int32_t *tokens,
                             int count, const uint8_t *bytes, size_t size) {
    header head = {0};
    if (size >= sizeof head) memcpy(&head, bytes, sizeof head);
    KVS_REQUIRE(head.pages >= 0 && head.pages <= (layer->rows.heads ? count : 0) &&
                    head.tokens == count && size == page_offset(layer, &head, head.pages) &&
                    head.layer == (uintptr_t)layer,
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

    for (int i = 0; i < count; i++) kvs_packed_move(layer, tokens[i], KVS_EXACT);
    place_pages(layer, bytes, &head, &pages);
    for (int i = 0; i < count; i++) {
        kvs_home home = home_in(bytes, i);
        kvs_packed_move(layer, tokens[i], KVS_EXACT); /* if it is listed twice */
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
