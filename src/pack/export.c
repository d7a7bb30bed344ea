/* Some tokens' packed rows as one record: a header, the rotation's frequencies, each token's place
 * among the record's pages, and those pages. */
#include <string.h>

#include "common/record.h"
#include "common/system.h"
#include "pack/pack.h"

/* All zero if there are no pages. */
typedef struct page_format {
    int32_t heads, key_width, value_width, key_type, value_type, latent;
    int32_t key_bits, value_bits; /* the policy's */
} page_format;

typedef struct header {
    int32_t layer, tokens, pages;
    int32_t first_channel, pairs, interleaved; /* of the shifts' rotation */
    page_format format;
} header;

/* Its entries' forms follow it, and then each entry's front and values. */
typedef struct page_header {
    kvs_frame frame;
    int32_t intact;
} page_header;

static page_format format_of(const kvs_settings *settings, const kvs_view *rows) {
    return (page_format){rows->heads,
                         rows->key_width,
                         rows->value_width,
                         rows->key_type,
                         rows->value_type,
                         kvs_value_is_in_key(rows),
                         (int32_t)settings->key_bits,
                         (int32_t)settings->value_bits};
}

static void put_record(kvs_writer *out, const kvs_packed *layer, const header *head,
                       const int32_t *tokens, const kvs_page_scratch *pages) {
    const size_t start = kvs_begin_record(out);
    kvs_put(out, head, sizeof *head);
    kvs_put(out, layer->rotation.frequencies, head->pairs * sizeof(float));
    for (int i = 0; i < head->tokens; i++) {
        kvs_home home = kvs_home_of(layer, tokens[i]);
        if (home >= KVS_FIRST_HOME)
            home = kvs_home_at(pages->numbers[kvs_page_of_home(home)], (int)(home % KVS_PAGE));
        kvs_put(out, &home, sizeof home);
    }
    for (int i = 0; i < pages->count; i++) {
        const kvs_packed_page *page = &layer->pages[i];
        if (!pages->rows[i]) continue;
        const page_header own = {page->frame, page->intact && pages->rows[i] == page->held};
        kvs_put(out, &own, sizeof own);
        for (int j = 0; j < layer->rows.heads; j++)
            kvs_put(out, &kvs_place_in(layer, i, j)->form, sizeof(kvs_form));
        for (int j = 0; j < layer->rows.heads; j++) {
            const kvs_entry entry = kvs_entry_of(layer, i, j);
            kvs_put(out, entry.front, entry.shape->front_bytes);
            kvs_put(out, entry.values, kvs_value_bytes(&layer->codec));
        }
    }
    kvs_end_record(out, start, KVS_RECORD_PAGES);
}

kvs_status kvs_packed_export(kvs_context *context, const kvs_packed *layer, const int32_t *tokens,
                             int count, uint8_t *bytes, size_t *size) {
    kvs_page_scratch pages = {.count = layer->page_count};
    const kvs_status status = kvs_take_page_scratch(context, &pages);
    if (status) return status;
    memset(pages.rows, 0, pages.count * sizeof *pages.rows);
    for (int i = 0; i < count; i++) {
        const kvs_home home = kvs_home_of(layer, tokens[i]);
        if (home >= KVS_FIRST_HOME)
            pages.rows[kvs_page_of_home(home)] |= UINT64_C(1) << home % KVS_PAGE;
    }
    header head = {(int32_t)(layer - layer->pack->layers), .tokens = count};
    for (int i = 0; i < pages.count; i++) {
        if (pages.rows[i]) pages.numbers[i] = head.pages++;
    }
    if (head.pages) {
        head.format = format_of(&layer->pack->settings, &layer->rows);
        head.first_channel = layer->rotation.first_channel;
        head.pairs = layer->rotation.pairs;
        head.interleaved = layer->rotation.interleaved;
    }
    kvs_writer counter = {0}, out = {NULL, *size, 0};
    put_record(&counter, layer, &head, tokens, &pages);
    KVS_REQUIRE(!bytes || *size >= counter.used, "the export takes %zu bytes, and has room for %zu",
                counter.used, *size);
    *size = counter.used;
    out.bytes = bytes;
    if (bytes) put_record(&out, layer, &head, tokens, &pages);
    return KVS_OK;
}

/* A record up to its pages. The pointers are into its bytes, and may be unaligned. */
typedef struct parsed {
    header head;
    const uint8_t *frequencies, *homes;
    kvs_reader pages;
} parsed;

static bool parse(kvs_reader all, parsed *found) {
    const header *head = &found->head;
    kvs_reader in = kvs_open_record(&all, KVS_RECORD_PAGES);
    kvs_take(&in, &found->head, sizeof *head);
    if (head->pages < 0 || head->pages > head->tokens ||
        (unsigned)head->pairs > KVS_MOST_PACKED_WIDTH / 2)
        return false;
    found->frequencies = kvs_take(&in, NULL, head->pairs * sizeof(float));
    found->homes = kvs_take(&in, NULL, head->tokens * sizeof(kvs_home));
    found->pages = in;
    return in.bytes && (head->pages || !in.left) && kvs_is_all_read(all);
}

static kvs_home home_in(const parsed *record, int i) {
    kvs_home home;
    memcpy(&home, record->homes + i * sizeof home, sizeof home);
    return home;
}

/* Whether each page gets rows, and no row two tokens. */
static bool lists_its_pages(const parsed *record, uint64_t *rows) {
    const header *head = &record->head;
    memset(rows, 0, head->pages * sizeof *rows);
    for (int i = 0; i < head->tokens; i++) {
        const kvs_home home = home_in(record, i);
        const int page = kvs_page_of_home(home);
        if (home <= KVS_UNCODABLE) continue;
        if (page < 0 || page >= head->pages || rows[page] >> home % KVS_PAGE & 1) return false;
        rows[page] |= UINT64_C(1) << home % KVS_PAGE;
    }
    for (int page = 0; page < head->pages; page++) {
        if (!rows[page]) return false;
    }
    return true;
}

/* Whether the pages have sound forms, and end where the record does. */
static bool holds_its_pages(const parsed *record, const kvs_codec *codec) {
    kvs_reader in = record->pages;
    for (int page = 0; page < record->head.pages; page++) {
        size_t bytes = 0;
        kvs_take(&in, NULL, sizeof(page_header));
        for (int head = 0; head < record->head.format.heads; head++) {
            kvs_form form;
            if (!kvs_take(&in, &form, sizeof form) || form.key_bits < codec->least_bits ||
                form.key_bits > codec->most_bits || (form.nested | form.centred) > 1)
                return false;
            bytes += codec->shapes[form.key_bits].front_bytes + kvs_value_bytes(codec);
        }
        kvs_take(&in, NULL, bytes);
    }
    return kvs_is_all_read(in);
}

/* Makes room for the record's pages. A layer that has had no rows takes their shape. */
static kvs_status reserve_pages(kvs_context *context, kvs_packed *layer, const parsed *record) {
    static const uint8_t nowhere[2]; /* a view shows MLA rows by its pointers */
    const header *head = &record->head;
    const page_format *given = &head->format;
    const kvs_view rows = {.keys = nowhere,
                           .values = nowhere + !given->latent,
                           .key_type = (kvs_type)given->key_type,
                           .value_type = (kvs_type)given->value_type,
                           .key_width = given->key_width,
                           .value_width = given->value_width,
                           .blocks = 1,
                           .block_tokens = 1,
                           .heads = given->heads};
    kvs_status status = kvs_check_view(context, &rows);
    if (!status) status = kvs_packed_check(context, layer, &rows);
    if (status) return status;
    const page_format own =
        format_of(&layer->pack->settings, layer->rows.heads ? &layer->rows : &rows);
    KVS_REQUIRE(memcmp(given, &own, sizeof own) == 0, "the export was packed with other settings");
    const kvs_codec codec = kvs_codec_of(&rows, own.key_bits, own.value_bits);
    KVS_REQUIRE(holds_its_pages(record, &codec), "the export is damaged");

    float frequencies[KVS_MOST_PACKED_WIDTH / 2];
    memcpy(frequencies, record->frequencies, head->pairs * sizeof *frequencies);
    const kvs_rotation rotation = {sizeof rotation, frequencies, head->first_channel, head->pairs,
                                   head->interleaved};
    if (head->pairs) status = kvs_packed_take_rotation(context, layer, &rows, &rotation);
    return status ? status : kvs_packed_reserve_pages(context, layer, &rows, head->pages);
}

/* Takes the memory of neighbouring pages at once, which is much faster than a fault at a time. */
static void populate_pages(const kvs_packed *layer, const kvs_page_scratch *pages) {
    for (int first = 0, end = 1; first < pages->count; first = end++) {
        while (end < pages->count && pages->numbers[end] == pages->numbers[end - 1] + 1 &&
               pages->numbers[end] % KVS_SEGMENT_PAGES)
            end++;
        for (int head = 0; head < layer->rows.heads; head++) {
            const kvs_entry from = kvs_entry_of(layer, pages->numbers[first], head);
            const kvs_entry to = kvs_entry_of(layer, pages->numbers[end - 1], head);
            kvs_populate(from.front, to.front - from.front);
            kvs_populate(from.values, to.values - from.values);
        }
    }
}

static void place_pages(kvs_packed *layer, kvs_reader in, const kvs_page_scratch *pages) {
    const size_t form_bytes = layer->rows.heads * sizeof(kvs_form);
    kvs_reader entries = in;
    for (int i = 0; i < pages->count; i++) {
        page_header own;
        kvs_take(&in, &own, sizeof own);
        kvs_form forms[KVS_MAX_KV_HEADS];
        kvs_take(&in, forms, form_bytes);
        const size_t before = layer->entry_bytes;
        pages->numbers[i] = kvs_packed_add_page(
            layer, (kvs_packed_page){pages->rows[i], INT32_MIN, own.frame, own.intact}, forms);
        kvs_take(&in, NULL, layer->entry_bytes - before);
    }
    populate_pages(layer, pages);
    for (int i = 0; i < pages->count; i++) {
        kvs_take(&entries, NULL, sizeof(page_header) + form_bytes);
        for (int j = 0; j < layer->rows.heads; j++) {
            const kvs_entry entry = kvs_entry_of(layer, pages->numbers[i], j);
            kvs_take(&entries, entry.front, entry.shape->front_bytes);
            kvs_take(&entries, entry.values, kvs_value_bytes(&layer->codec));
        }
    }
}

kvs_status kvs_packed_import(kvs_context *context, kvs_packed *layer, const int32_t *tokens,
                             int count, const uint8_t *bytes, size_t size) {
    parsed record = {0};
    KVS_REQUIRE(parse((kvs_reader){bytes, size}, &record),
                "the export is damaged, or from another version of kvskim");
    KVS_REQUIRE(record.head.tokens == count && record.head.layer == layer - layer->pack->layers,
                "the export is of %d tokens in layer %d", record.head.tokens, record.head.layer);
    kvs_page_scratch pages = {.count = record.head.pages};
    int end = 0;
    for (int i = 0; i < count; i++) end = kvs_max(end, tokens[i] + 1);
    kvs_status status = kvs_take_page_scratch(context, &pages);
    KVS_REQUIRE(status || lists_its_pages(&record, pages.rows), "the export is damaged");
    if (!status) status = kvs_packed_reserve_tokens(context, layer, end);
    if (!status && pages.count) status = reserve_pages(context, layer, &record);
    if (status) return status;

    for (int i = 0; i < count; i++) kvs_packed_move(layer, tokens[i], 1, KVS_EXACT);
    place_pages(layer, record.pages, &pages);
    for (int i = 0; i < count; i++) {
        kvs_home home = home_in(&record, i);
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
