/* A store's layers as records, which serve its exports and its copies. Users keep these in files,
 * so whatever changes here must go on reading what it wrote before. An index is built again. */
#include "api/store.h"

static kvs_status transfer_progress(kvs_stream *io, const kvs_policy *policy, kvs_layer *layer) {
    kvs_context *context = io->context;
    const kvs_settings *settings = layer->sequence->settings;
    const int number = kvs_transfer_int(io, &(int){layer->number}, KVS_MAX_LAYERS);
    const int tokens = kvs_transfer_int(io, &layer->tokens, KVS_MAX_LENGTH);
    kvs_transfer_int(io, &layer->evicted_at, tokens);
    kvs_transfer_int(io, &layer->archived, tokens);
    kvs_transfer_int(io, &layer->packed, tokens);
    kvs_transfer_int(io, &layer->expired, tokens);
    kvs_transfer_int(io, &layer->replayed, tokens);
    kvs_transfer_int(io, &layer->sliding_window, KVS_MAX_LENGTH);
    kvs_transfer_flag(io, &layer->attended);
    if (kvs_transfer_flag(io, &layer->unpacked) && policy->packs) layer->unpacked = false;
    kvs_transfer_flag(io, &layer->awaits_batch);
    kvs_transfer_flag(io, &layer->generating);
    KVS_TRANSFER(io, &layer->preference, 1);
    KVS_TRANSFER(io, &layer->share, 1);
    const int key_bits = kvs_transfer_int(io, &(int){(int)settings->key_bits}, INT32_MAX);
    const int value_bits = kvs_transfer_int(io, &(int){(int)settings->value_bits}, INT32_MAX);
    KVS_REQUIRE_SOUND(kvs_stream_holds(io, 0) && number == layer->number && layer->share >= 0 &&
                      (!layer->expired || (layer->attended && layer->sliding_window)));

    KVS_REQUIRE(!layer->packed || (layer->sequence->pack && key_bits == settings->key_bits &&
                                   value_bits == settings->value_bits),
                "the export needs a policy that packs, with value_bits=%d and %s%.0d", value_bits,
                key_bits ? "key_bits=" : "no key_bits", key_bits);
    KVS_REQUIRE(!layer->evicted_at || policy->evicts, "the export needs a policy that evicts");
    KVS_REQUIRE(!layer->archived || kvs_has_archive(layer), "the export needs an archive");
    const int lost = kvs_max(layer->evicted_at, layer->expired);
    KVS_REQUIRE(!policy->evicts || ((!kvs_has_archive(layer) || lost <= layer->archived) &&
                                    (!policy->packs_evicted || lost <= layer->packed)),
                "the export has lost rows that an archive or recall=skim would keep");
    return KVS_OK;
}

static kvs_status transfer_rows(kvs_stream *io, const kvs_policy *policy, kvs_layer *layer) {
    static const uint8_t nowhere[2]; /* a view shows MLA rows by its pointers */
    kvs_context *context = io->context;
    const kvs_view *own = &layer->rows.view;
    kvs_view shape = {.keys = nowhere, .blocks = 1, .block_tokens = 1};
    shape.heads = kvs_transfer_int(io, &(int){own->heads}, KVS_MAX_KV_HEADS);
    if (!shape.heads) return KVS_OK;
    shape.key_type = kvs_transfer_int(io, &(int){own->key_type}, KVS_TYPES - 1);
    shape.value_type = kvs_transfer_int(io, &(int){own->value_type}, KVS_TYPES - 1);
    shape.key_width = kvs_transfer_int(io, &(int){own->key_width}, KVS_MAX_WIDTH);
    shape.value_width = kvs_transfer_int(io, &(int){own->value_width}, KVS_MAX_WIDTH);
    shape.values = nowhere + !kvs_transfer_flag(io, &(bool){kvs_value_is_in_key(own)});
    kvs_status status = kvs_check_view(context, &shape);
    if (!status && policy->keeper->check) status = policy->keeper->check(context, &shape, NULL);
    if (!status && layer->sequence->pack && (policy->packs || policy->evicts))
        status = kvs_packed_check(context, kvs_packed_of(layer), &shape);
    /* With an archive there is room for every token, as after an append. */
    if (!status)
        status = kvs_resident_transfer(io, &layer->rows, &shape,
                                       kvs_has_archive(layer) ? layer->tokens : 0);
    return status ? status
                  : kvs_archive_transfer(io, &layer->sequence->archive, layer->number, &layer->rows,
                                         layer->archived);
}

static void list_tokens(kvs_arena *arena, void *argument) {
    kvs_page_scratch *tokens = argument;
    KVS_TAKE(arena, tokens->numbers, tokens->count);
    for (int i = 0; tokens->numbers && i < tokens->count; i++) tokens->numbers[i] = i;
}

/* The queries that the next page's bits go by, and then the pages, as a record within this one. */
static kvs_status transfer_packed(kvs_stream *io, kvs_layer *layer) {
    kvs_context *context = io->context;
    const kvs_view *rows = &layer->rows.view;
    kvs_packed *packed = kvs_packed_of(layer);
    if (kvs_transfer_flag(io, &(bool){packed && packed->has_squares})) {
        if (io->reads && packed) {
            if (kvs_packed_reserve_squares(context, packed, rows)) return KVS_ERR_MEMORY;
            packed->has_squares = true;
        }
        kvs_transfer(io, packed ? packed->squares : NULL,
                     sizeof(float) * rows->heads * rows->key_width);
    }
    if (!packed || !layer->packed) return KVS_OK;
    KVS_REQUIRE_SOUND(kvs_stream_holds(io, layer->packed * sizeof(kvs_home)));
    kvs_page_scratch tokens = {.count = layer->packed};
    kvs_status status = kvs_arena_lay_out(context, &context->keep_scratch, list_tokens, &tokens);
    if (status) return status;
    if (io->reads) {
        const kvs_reader pages = kvs_take_record(&io->in);
        status = kvs_packed_reserve_pages(context, packed, rows, 0); /* which sets their shape */
        return status ? status
                      : kvs_packed_import(context, packed, tokens.numbers, tokens.count,
                                          pages.bytes, pages.left);
    }
    uint8_t *at = kvs_transfer(io, NULL, 0);
    size_t size = io->out.room - io->out.used;
    status = kvs_packed_export(context, packed, tokens.numbers, tokens.count, at, &size);
    if (!status) kvs_transfer(io, NULL, size);
    return status;
}

/* Oldest first, so that the ring can have another size. */
static kvs_status transfer_window(kvs_stream *io, const kvs_keeper *keeper, kvs_layer *layer) {
    kvs_context *context = io->context;
    const int heads =
        kvs_transfer_int(io, &(int){layer->window ? layer->window->heads : 0}, KVS_MAX_QUERY_HEADS);
    if (!heads) return KVS_OK;
    KVS_REQUIRE_SOUND(heads % layer->rows.view.heads == 0);
    const kvs_status status =
        kvs_reserve_window(context, keeper, layer, &(kvs_batch){.query_heads = heads});
    if (status) return status;
    kvs_window *window = layer->window;
    KVS_REQUIRE(window, "the export needs a policy that scores by a window of queries");
    kvs_transfer_int(io, &window->first, layer->tokens);
    kvs_transfer_int(io, &window->end, layer->tokens);
    KVS_TRANSFER(io, &window->scale, 1);
    KVS_TRANSFER(io, &window->softcap, 1);
    for (int token = window->first; token < window->end && kvs_stream_holds(io, 0); token++)
        KVS_TRANSFER(io, kvs_window_queries(window, token), kvs_window_entry_floats(window));
    if (io->reads) window->first = kvs_max(window->first, window->end - window->capacity);
    return KVS_OK;
}

/* A page holds consecutive tokens that have never been shifted. Pack leaves the first exact. */
static bool has_sound_pages(const kvs_policy *policy, const kvs_layer *layer) {
    const kvs_packed *packed = kvs_packed_of(layer);
    for (int token = policy->evicts ? 0 : KVS_PAGE; token < layer->packed; token++) {
        if (kvs_home_of(packed, token) < KVS_UNCODABLE) return false;
    }
    for (int page = 0; packed && page < packed->page_count; page++) {
        if (packed->pages[page].first_token < 0) return false;
    }
    return !packed || !packed->rotation.pairs;
}

/* Each head's tokens rise, and it has all of those that its keeper has not yet acted on. */
static bool has_sound_rows(const kvs_policy *policy, const kvs_layer *layer) {
    const int cut = layer->kept ? kvs_min(layer->closed, layer->evicted_at) : layer->evicted_at;
    const int whole_from = kvs_max(policy->evicts ? cut : layer->packed, layer->expired);
    for (int head = 0; head < layer->rows.view.heads; head++) {
        const int32_t *tokens = kvs_resident_at(&layer->rows, KVS_PART_POSITIONS, head, 0);
        const int length = layer->rows.lengths[head];
        for (int row = 0; row < length; row++) {
            if (tokens[row] <= (row ? tokens[row - 1] : -1) || tokens[row] >= layer->tokens)
                return false;
        }
        if (length - kvs_tokens_before(tokens, length, whole_from) != layer->tokens - whole_from)
            return false;
    }
    return layer->rows.view.heads || !(layer->tokens || layer->attended);
}

static kvs_status transfer_layer(kvs_stream *io, const kvs_store *store, int number) {
    kvs_context *context = io->context;
    const kvs_policy *policy = &store->policy;
    const kvs_keeper *keeper = policy->keeper;
    kvs_layer *layer = &store->sequence.layers[number];
    KVS_REFUSE_IF(policy->packs_evicted && !store->sequence.pack,
                  "a store that recalls from a host's view cannot be copied or exported");
    kvs_status status = transfer_progress(io, policy, layer);
    if (!status) status = transfer_rows(io, policy, layer);
    if (status) return status;
    KVS_REQUIRE(!layer->packed || policy->evicts || kvs_layer_policy(store, layer)->packs,
                "the export needs pack, since auto does not pack such rows");
    if (layer->rows.view.heads) {
        status = transfer_window(io, keeper, layer);
        if (!status) status = transfer_packed(io, layer);
        if (status) return status;
        const int own = keeper->recalls ? 2 : keeper->fits_queries;
        const int state = kvs_transfer_int(io, &(int){layer->state ? own : 0}, 2);
        KVS_REQUIRE(!state || state == own, "the export needs %s",
                    state == 2 ? "vestige" : "expected");
        status = state ? keeper->transfer(io, layer) : KVS_OK;
    }
    if (status || !io->reads) return status;
    KVS_REQUIRE_SOUND(kvs_is_all_read(io->in) && has_sound_rows(policy, layer) &&
                      has_sound_pages(policy, layer));
    KVS_REQUIRE(!keeper->recalls ||
                    (!layer->expired && (!layer->evicted_at || (layer->kept && layer->archived))),
                "the export has lost rows that vestige would keep");
    return KVS_OK;
}

kvs_status kvs_store_export(kvs_context *context, const kvs_store *store, int32_t layer,
                            void *bytes, size_t *size) {
    kvs_status status = kvs_check_layer(context, store, layer);
    if (status) return status;
    KVS_REQUIRE(size, "size is NULL");
    kvs_stream counter = {.context = context}, io = {context, .out = {bytes, *size, 0}};
    kvs_begin_record(&counter.out);
    status = transfer_layer(&counter, store, layer);
    if (!status && bytes) {
        KVS_REQUIRE(*size >= counter.out.used, "the export takes %zu bytes, and has room for %zu",
                    counter.out.used, *size);
        const size_t start = kvs_begin_record(&io.out);
        status = transfer_layer(&io, store, layer);
        kvs_end_record(&io.out, start, KVS_RECORD_LAYER);
    }
    if (!status) *size = counter.out.used;
    return status;
}

static kvs_status hand_over(kvs_status status, kvs_store *made, kvs_store **store) {
    if (status) kvs_store_free(made);
    if (!status) *store = made;
    return status;
}

kvs_status kvs_store_import(kvs_context *context, const kvs_policy *policy, int32_t layers,
                            const void *bytes, size_t size, kvs_store **store) {
    if (!context) return KVS_ERR_ARGUMENT;
    KVS_REQUIRE(bytes && store, "bytes or store is NULL");
    kvs_store *made = NULL;
    kvs_status status = kvs_store_create(context, policy, layers, &made);
    kvs_reader all = {bytes, size};
    for (int number = 0; !status && number < layers; number++) {
        kvs_stream io = {context, true, .in = kvs_open_record(&all, KVS_RECORD_LAYER)};
        status = transfer_layer(&io, made, number);
    }
    if (!status && all.left)
        status = kvs_fail(context, KVS_ERR_ARGUMENT, "the export has more than %d layers", layers);
    return hand_over(status, made, store);
}

/* Each layer passes through one buffer, and needs no checksum on that way. */
kvs_status kvs_store_copy(kvs_context *context, const kvs_store *store, kvs_store **copy) {
    kvs_status status = kvs_check_layer(context, store, 0);
    if (status) return status;
    KVS_REQUIRE(copy, "copy is NULL");
    const int layers = store->sequence.layer_count;
    size_t room = 0;
    for (int number = 0; !status && number < layers; number++) {
        kvs_stream counter = {.context = context};
        status = transfer_layer(&counter, store, number);
        if (counter.out.used > room) room = counter.out.used;
    }
    if (status) return status;
    uint8_t *buffer = kvs_allocate(context, &context->allocator, room);
    if (!buffer) return KVS_ERR_MEMORY;
    kvs_store *made = NULL;
    status = kvs_store_create(context, &store->policy, layers, &made);
    for (int number = 0; !status && number < layers; number++) {
        kvs_stream io = {context, .out = {buffer, room, 0}};
        status = transfer_layer(&io, store, number);
        io = (kvs_stream){context, true, .in = {buffer, io.out.used}};
        if (!status) status = transfer_layer(&io, made, number);
    }
    kvs_release(&context->allocator, buffer);
    return hand_over(status, made, copy);
}
