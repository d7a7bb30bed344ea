/* The public calls on a host's pack. */
#include <math.h>
#include <string.h>

#include "api/policy.h"
#include "base/phases.h"
#include "pack/pack.h"

/* A page of fewer rows would take more memory than they do in f16. */
enum { LEAST_PAGE_ROWS = KVS_PAGE / 3 + 1 };

kvs_status kvs_pack_create(kvs_context *context, const kvs_policy *policy, int32_t layers,
                           kvs_pack **pack) {
    if (!context) return KVS_ERR_ARGUMENT;
    KVS_REQUIRE(pack, "pack is NULL");
    KVS_REQUIRE(policy && (policy->may_pack || policy->packs_evicted),
                "%.80s is not the policy pack or auto, and has no recall=skim",
                kvs_policy_text(policy));
    KVS_REQUIRE_RANGE(layers, 1, KVS_MAX_LAYERS);
    const kvs_policy packed = kvs_as_pack(policy);
    return kvs_pack_open(context, &packed.settings, layers, pack);
}

static kvs_status check_tokens(kvs_context *context, const kvs_pack *pack, int layer,
                               int first_token, int count) {
    if (!context) return KVS_ERR_ARGUMENT;
    KVS_REQUIRE(pack, "the pack is NULL");
    KVS_REQUIRE_RANGE(layer, 0, pack->layer_count - 1);
    KVS_REQUIRE_RANGE(first_token, 0, KVS_MAX_LENGTH);
    KVS_REQUIRE_RANGE(count, 0, KVS_MAX_LENGTH - first_token);
    return KVS_OK;
}

static kvs_status open_view(kvs_context *context, const kvs_view *given, int count,
                            kvs_view *view) {
    if (!context) return KVS_ERR_ARGUMENT;
    kvs_status status = kvs_copy_sized(context, "view", given, view, sizeof *view);
    if (!status) status = kvs_check_view(context, view);
    if (!status) status = check_tokens(context, view->pack, view->pack_layer, 0, count);
    return status ? status : kvs_packed_check(context, &view->pack->layers[view->pack_layer], view);
}

kvs_status kvs_pack_age(kvs_context *context, const kvs_view *view, const int64_t *slots,
                        int32_t count, int32_t *first) {
    return kvs_pack_age_for(context, view, NULL, slots, count, first);
}

static kvs_status open_batch(kvs_context *context, const kvs_view *view, const kvs_batch *given,
                             kvs_batch *batch) {
    const kvs_status status = kvs_copy_sized(context, "batch", given, batch, sizeof *batch);
    if (status) return status;
    KVS_REQUIRE(batch->sequences == 1, "batch->sequences is %d; a call packs one",
                batch->sequences);
    KVS_REQUIRE(!batch->query_counts || *batch->query_counts >= 0, "the sequence has %d queries",
                *batch->query_counts);
    return kvs_check_queries(context, view, batch);
}

static void write_back(const kvs_context *context, kvs_packed *layer, const kvs_view *view,
                       int slot, int token) {
    const kvs_place place = kvs_place_of(view, slot);
    kvs_packed_read(context, layer, KVS_KEYS, token, 1,
                    (uint8_t *)kvs_row_at(view, place, KVS_KEYS, 0), 0, view->key_head_stride);
    kvs_packed_read(context, layer, KVS_VALUES, token, 1,
                    (uint8_t *)kvs_row_at(view, place, KVS_VALUES, 0), 0, view->value_head_stride);
}

static bool lies_in_view(const kvs_source *source, int number) {
    const int64_t room = (int64_t)source->view->blocks * source->view->block_tokens;
    return (!source->slots || (source->slots[number] >= 0 && source->slots[number] < room)) &&
           (unsigned)kvs_source_token(source, number) < KVS_MAX_LENGTH;
}

static bool is_provisional(const kvs_packed *layer, const kvs_source *source, int number) {
    const int page = kvs_page_of_home(kvs_home_of(layer, kvs_source_token(source, number)));
    return page >= 0 && kvs_page_is_provisional(layer, page);
}

typedef struct reopening {
    const kvs_context *context;
    kvs_packed *layer;
    const kvs_source *source;
    int first;
} reopening;

static int slot_in(const kvs_source *source, int number) {
    return source->slots ? (int)source->slots[number] : number;
}

static void reopen_page(void *argument, int task, int worker) {
    (void)worker;
    const reopening *all = argument;
    for (int i = all->first + task * KVS_PAGE; i < all->first + (task + 1) * KVS_PAGE; i++) {
        if (is_provisional(all->layer, all->source, i))
            write_back(all->context, all->layer, all->source->view, slot_in(all->source, i),
                       kvs_source_token(all->source, i));
    }
}

/* Gives the host the provisional rows from `first` up to `end`, to be packed again. */
static void reopen(const kvs_context *context, kvs_packed *layer, const kvs_source *source,
                   int first, int end) {
    reopening all = {context, layer, source, first};
    const int pages = (end - first) / KVS_PAGE;
    for (int i = 0; layer->notes && i < pages; i++) reopen_page(&all, i, 0); /* they are shared */
    if (!layer->notes) kvs_run_tasks(context, pages, reopen_page, &all);
    for (int i = first; i < end; i++) {
        if (is_provisional(layer, source, i))
            kvs_packed_move(layer, kvs_source_token(source, i), 1, KVS_COPIED);
    }
}

static kvs_status age(kvs_context *context, const kvs_view *view, kvs_source source, int count,
                      int32_t *first) {
    kvs_view own;
    kvs_batch queries;
    kvs_status status = open_view(context, view, count, &own);
    if (!status && source.batch) status = open_batch(context, &own, source.batch, &queries);
    if (status) return status;
    kvs_packed *layer = &own.pack->layers[own.pack_layer];
    source.view = &own;
    if (source.batch) source.batch = &queries;
    const int64_t room = (int64_t)own.blocks * own.block_tokens;
    KVS_REQUIRE(source.slots || count <= room, "count is %d, and the view has %lld slots", count,
                (long long)room);
    /* Pages start at the same tokens whenever the sequence is packed. The first stays exact. */
    const int end = kvs_max(count - (int)own.pack->settings.window, 0) / KVS_PAGE * KVS_PAGE;
    const bool settles = layer->provisional_pages && source.batch &&
                         (!queries.query_counts || *queries.query_counts);
    int oldest = settles ? KVS_PAGE : end; /* of the pages whose keys now get their bits */
    while (oldest < end && lies_in_view(&source, oldest) && !is_provisional(layer, &source, oldest))
        oldest += KVS_PAGE;
    int start = end;
    for (uint64_t leftovers = 0; start > KVS_PAGE && !leftovers; start -= KVS_PAGE) {
        for (int i = start - KVS_PAGE - 1; i < start; i++)
            KVS_REQUIRE(lies_in_view(&source, i), "token %d of the sequence lies outside the view",
                        i);
        if (start > oldest) continue;
        const uint64_t rows = kvs_packable(layer, &source, start - KVS_PAGE, end);
        if (rows) leftovers = kvs_leftovers(layer, &source, start - KVS_PAGE, end);
        if (kvs_count_bits(rows | leftovers) < LEAST_PAGE_ROWS) break;
    }
    if (oldest < end) reopen(context, layer, &source, oldest, end);
    status = kvs_packed_fill(context, layer, &source, start, end);
    if (!status && first) *first = start < end ? start : count;
    return status;
}

kvs_status kvs_pack_age_for(kvs_context *context, const kvs_view *view, const kvs_batch *batch,
                            const int64_t *slots, int32_t count, int32_t *first) {
    return age(context, view, (kvs_source){.slots = slots, .batch = batch}, count, first);
}

kvs_status kvs_pack_restored(kvs_context *context, const kvs_view *view, const int64_t *slots,
                             int32_t count, int32_t *first) {
    return age(context, view, (kvs_source){.slots = slots, .waits = true}, count, first);
}

int32_t kvs_pack_holds(const kvs_pack *pack, int32_t layer, int32_t token) {
    return pack && layer >= 0 && layer < pack->layer_count && token >= 0 &&
           kvs_home_of(&pack->layers[layer], token) >= KVS_FIRST_HOME;
}

kvs_status kvs_pack_forget(kvs_context *context, kvs_pack *pack, int32_t layer, int32_t first_token,
                           int32_t count, int32_t copied) {
    kvs_status status = check_tokens(context, pack, layer, first_token, count);
    if (status) return status;
    kvs_packed *own = &pack->layers[layer];
    if (copied) status = kvs_packed_reserve_tokens(context, own, first_token + count);
    if (!status) kvs_packed_move(own, first_token, count, copied ? KVS_COPIED : KVS_EXACT);
    return status;
}

kvs_status kvs_pack_read(kvs_context *context, const kvs_pack *pack, int32_t layer,
                         int32_t first_token, int32_t count, void *keys, void *values) {
    const kvs_status status = check_tokens(context, pack, layer, first_token, count);
    if (status) return status;
    const kvs_packed *own = &pack->layers[layer];
    const size_t key = kvs_row_bytes(own->rows.key_type, own->rows.key_width);
    const size_t value = kvs_row_bytes(own->rows.value_type, own->rows.value_width);
    if (keys)
        kvs_packed_read(context, own, KVS_KEYS, first_token, count, keys, key * own->rows.heads,
                        key);
    if (values)
        kvs_packed_read(context, own, KVS_VALUES, first_token, count, values,
                        value * own->rows.heads, value);
    return KVS_OK;
}

static kvs_status check_list(kvs_context *context, const kvs_pack *pack, int layer,
                             const int32_t *tokens, int count) {
    const kvs_status status = check_tokens(context, pack, layer, 0, count);
    if (status) return status;
    KVS_REQUIRE(tokens || !count, "tokens is NULL");
    for (int i = 0; i < count; i++) KVS_REQUIRE_RANGE(tokens[i], 0, KVS_MAX_LENGTH - 1);
    return KVS_OK;
}

kvs_status kvs_pack_export(kvs_context *context, const kvs_pack *pack, int32_t layer,
                           const int32_t *tokens, int32_t count, void *bytes, size_t *size) {
    const kvs_status status = check_list(context, pack, layer, tokens, count);
    if (status) return status;
    KVS_REQUIRE(size, "size is NULL");
    return kvs_packed_export(context, &pack->layers[layer], tokens, count, bytes, size);
}

kvs_status kvs_pack_import(kvs_context *context, kvs_pack *pack, int32_t layer,
                           const int32_t *tokens, int32_t count, const void *bytes, size_t size) {
    const kvs_status status = check_list(context, pack, layer, tokens, count);
    if (status) return status;
    KVS_REQUIRE(bytes, "bytes is NULL");
    return kvs_packed_import(context, &pack->layers[layer], tokens, count, bytes, size);
}

static void give_back(const kvs_context *context, kvs_packed *layer, const kvs_view *view,
                      int token) {
    write_back(context, layer, view, token, token);
    kvs_note_frame(layer, kvs_place_of(view, token).keys, NULL);
    kvs_packed_move(layer, token, 1, KVS_COPIED);
}

kvs_status kvs_pack_shift(kvs_context *context, const kvs_view *view, const kvs_rotation *rotation,
                          const int32_t *shifts, int32_t count) {
    kvs_view own;
    kvs_status status = open_view(context, view, count, &own);
    if (status) return status;
    kvs_packed *layer = &own.pack->layers[own.pack_layer];
    KVS_REQUIRE(shifts && !own.slot_map, "a shift needs shifts, and a view with no slot_map");
    for (int token = own.blocks * own.block_tokens; token < layer->tokens; token++)
        KVS_REQUIRE(layer->homes[token] < KVS_FIRST_HOME, "the view lacks packed token %d", token);
    kvs_page_scratch pages = {.count = layer->page_count}; /* its numbers are their shifts */
    status = kvs_take_page_scratch(context, &pages);
    if (!status) status = kvs_packed_take_rotation(context, layer, &own, rotation);
    if (status) return status;
    /* A page goes with its last token. Those before it are usually the ones that were cut out. */
    for (int pass = 0; pass < 2; pass++) {
        for (int token = 0; token < layer->tokens; token++) {
            if (layer->homes[token] < KVS_FIRST_HOME) continue;
            int32_t *chosen = &pages.numbers[kvs_page_of_home(layer->homes[token])];
            const int32_t shift = token < count ? shifts[token] : 0;
            if (!pass) *chosen = shift;
            if (shift != *chosen) give_back(context, layer, &own, token);
        }
    }
    for (int i = 0; i < pages.count; i++) {
        kvs_packed_page *page = &layer->pages[i];
        if (page->held)
            page->frame.shift = (int32_t)((int64_t)page->frame.shift + pages.numbers[i]);
    }
    return KVS_OK;
}

kvs_status kvs_pack_scale(kvs_context *context, kvs_pack *pack, int32_t layer, float factor) {
    const kvs_status status = check_tokens(context, pack, layer, 0, 0);
    if (status) return status;
    const kvs_packed *own = &pack->layers[layer];
    KVS_REQUIRE(isfinite(factor) && factor > 0, "factor must be finite and above 0");
    KVS_REQUIRE(own->rotation.pairs, "the layer has no rotation; shift it first");
    for (int i = 0; i < own->page_count; i++) own->pages[i].frame.gain *= factor;
    return KVS_OK;
}

kvs_status kvs_pack_describe(kvs_context *context, const kvs_pack *pack, int32_t layer,
                             kvs_pack_info *info) {
    const kvs_status status = check_tokens(context, pack, layer, 0, 0);
    if (status) return status;
    const kvs_packed *own = &pack->layers[layer];
    const kvs_pack_info found = {.bytes_resident = kvs_packed_bytes(own),
                                 .tokens = own->tokens_held};
    return kvs_return_sized(context, "info", &found, sizeof found, info);
}
