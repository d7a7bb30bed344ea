/* A store's life: rows in, rows forgotten, and what it holds. */
#include "api/store.h"

#include <string.h>

#include "base/phases.h"

kvs_status kvs_store_create(kvs_context *context, const kvs_policy *policy, int32_t layers,
                            kvs_store **store) {
    if (!context) return KVS_ERR_ARGUMENT;
    KVS_REQUIRE(store, "store is NULL");
    KVS_REQUIRE_RANGE(layers, 1, KVS_MAX_LAYERS);
    const size_t bytes = sizeof(kvs_store) + layers * sizeof(kvs_layer);
    kvs_store *made = kvs_allocate(context, &context->allocator, bytes);
    if (!made) return KVS_ERR_MEMORY;
    memset(made, 0, bytes);
    made->policy = policy ? *policy : kvs_dense;
    made->packing = kvs_as_pack(&made->policy);
    made->sequence = (kvs_sequence){&made->packing.settings, context->allocator,
                                    .layer_count = layers, .layers = made->layers};
    for (int number = 0; number < layers; number++)
        made->layers[number] = (kvs_layer){.sequence = &made->sequence, .number = number};
    const kvs_policy *own = &made->packing;
    kvs_status status = kvs_archive_open(context, own->archive, layers, &made->sequence.archive);
    if (!status && (own->packs || own->packs_evicted))
        status = kvs_pack_open(context, &own->settings, layers, &made->sequence.pack);
    if (status) {
        kvs_store_free(made);
        return status;
    }
    *store = made;
    return KVS_OK;
}

void kvs_store_free(kvs_store *store) {
    if (!store) return;
    for (kvs_layer *layer = store->layers; layer < store->layers + store->sequence.layer_count;
         layer++) {
        kvs_resident_free(&layer->rows);
        kvs_index_free(layer->index);
        kvs_release(&store->sequence.allocator, layer->window);
        if (layer->state) store->policy.keeper->truncate(layer, 0);
    }
    kvs_archive_close(&store->sequence.archive);
    kvs_pack_free(store->sequence.pack);
    kvs_release(&store->sequence.allocator, store);
}

const kvs_policy *kvs_layer_policy(const kvs_store *store, const kvs_layer *layer) {
    return !layer->unpacked && kvs_pack_suits(&store->policy, &layer->rows.view) ? &store->packing
                                                                                 : &store->policy;
}

kvs_status kvs_check_layer(kvs_context *context, const kvs_store *store, int layer) {
    if (!context) return KVS_ERR_ARGUMENT;
    KVS_REQUIRE(store, "store is NULL");
    KVS_REQUIRE_RANGE(layer, 0, store->sequence.layer_count - 1);
    return KVS_OK;
}

/* Counts the slots that are not padding. */
static kvs_status check_slots(kvs_context *context, const kvs_view *source, const int64_t *slots,
                              size_t count, size_t *tokens) {
    const int64_t room = (int64_t)source->blocks * source->block_tokens;
    KVS_REQUIRE(slots || count <= (size_t)room, "count is %zu, and the view has %lld slots", count,
                (long long)room);
    *tokens = count;
    for (size_t i = 0; slots && i < count; i++) {
        KVS_REQUIRE(slots[i] < room, "slot %lld is past the view's %lld slots", (long long)slots[i],
                    (long long)room);
        *tokens -= slots[i] < 0;
    }
    return KVS_OK;
}

static kvs_status check_pack(kvs_context *context, const kvs_view *view) {
    if (!view->pack) return KVS_OK;
    KVS_REQUIRE_RANGE(view->pack_layer, 0, view->pack->layer_count - 1);
    return kvs_packed_check(context, &view->pack->layers[view->pack_layer], view);
}

typedef struct packed_job {
    const kvs_kernels *kernels;
    const kvs_resident *rows;
    const kvs_source *source;
    int count, added;
} packed_job;

static void read_packed_head(void *argument, int head, int worker) {
    (void)worker;
    const packed_job *job = argument;
    const kvs_source *source = job->source;
    const kvs_packed *packed = &source->view->pack->layers[source->view->pack_layer];
    kvs_rotor rotor = {0};
    for (int i = 0, row = job->rows->lengths[head] - job->added; i < job->count; i++) {
        if (source->slots && source->slots[i] < 0) continue;
        const int token = kvs_source_token(source, i);
        kvs_packed_read_row(job->kernels, packed, KVS_KEYS, token, head, &rotor,
                            kvs_resident_at(job->rows, KVS_PART_KEYS, head, row));
        if (!packed->codec.latent)
            kvs_packed_read_row(job->kernels, packed, KVS_VALUES, token, head, &rotor,
                                kvs_resident_at(job->rows, KVS_PART_VALUES, head, row));
        row++;
    }
}

/* Dequantises those of the last `added` rows that their source holds packed. */
static void read_packed(const kvs_context *context, const kvs_resident *rows, const kvs_view *view,
                        const int64_t *slots, size_t count, int added) {
    const kvs_source source = {.view = view, .slots = slots};
    kvs_run_tasks(context, rows->view.heads, read_packed_head,
                  &(packed_job){context->kernels, rows, &source, (int)count, added});
}

static void restore(kvs_layer *layer) {
    kvs_archive_restore(&layer->sequence->archive, layer->number, &layer->rows, layer->archived,
                        layer->tokens - layer->archived);
    layer->evicted_at = layer->expired = 0;
    layer->kept = NULL;
}

kvs_status kvs_store_append(kvs_context *context, kvs_store *store, int32_t layer,
                            const kvs_view *rows, const int64_t *slots, size_t count) {
    kvs_view source;
    size_t added = 0;
    kvs_status status = kvs_check_layer(context, store, layer);
    if (!status) status = kvs_copy_sized(context, "rows", rows, &source, sizeof source);
    if (!status) status = kvs_check_view(context, &source);
    if (!status && store->policy.keeper->check)
        status = store->policy.keeper->check(context, &source, NULL);
    if (!status && store->sequence.pack && (store->policy.packs || store->policy.evicts))
        status = kvs_packed_check(context, kvs_packed_of(&store->layers[layer]), &source);
    if (!status) status = check_slots(context, &source, slots, count, &added);
    if (status) return status;
    kvs_layer *own = &store->layers[layer];
    kvs_resident *resident = &own->rows;
    KVS_REQUIRE(kvs_rows_join(&resident->view, &source),
                "these rows differ in heads, width or type from layer %d's earlier ones", layer);
    KVS_REQUIRE(added <= (size_t)(KVS_MAX_LENGTH - own->tokens), "a store holds at most %d tokens",
                KVS_MAX_LENGTH);
    KVS_REQUIRE(source.keys != resident->view.keys, "these rows are the layer's own");
    status = check_pack(context, &source);
    if (status) return status;
    if (!added) return KVS_OK;

    /* With an archive there is always room for every token, so that a rollback cannot fail. */
    const int capacity = resident->view.block_tokens;
    const int held = kvs_has_archive(own) ? own->tokens : kvs_resident_longest(resident);
    status = kvs_resident_reserve(context, resident, &source, held + (int)added);
    if (status) return status;
    if (resident->view.block_tokens != capacity) kvs_forget_index(own);
    if (kvs_layer_policy(store, own)->packs && !own->awaits_batch)
        status = kvs_pack_aged(context, own);
    if (status) return status;
    if (added > 1 && own->evicted_at && own->archived) restore(own);
    if (own->index) kvs_index_invalidate(context, own->index, resident->lengths[0], added);
    kvs_resident_append(context, resident, &source, slots, count, (int)added, own->tokens);
    if (source.pack) read_packed(context, resident, &source, slots, count, (int)added);
    own->tokens += (int)added;
    own->generating &= added == 1;
    own->awaits_batch = true;
    return KVS_OK;
}

kvs_status kvs_store_recall_from(kvs_context *context, kvs_store *store, int32_t layer,
                                 const kvs_view *view) {
    kvs_view host;
    kvs_status status = kvs_check_layer(context, store, layer);
    if (!status) status = kvs_copy_sized(context, "view", view, &host, sizeof host);
    if (!status) status = kvs_check_view(context, &host);
    if (!status) status = check_pack(context, &host);
    if (status) return status;
    KVS_REQUIRE(store->policy.packs_evicted && !*store->policy.archive,
                "%.80s has no recall=skim, or has an archive", store->policy.text);
    for (int i = 0; store->sequence.pack && i < store->sequence.layer_count; i++)
        KVS_REQUIRE(!store->layers[i].packed, "layer %d has packed rows of its own already", i);
    kvs_pack_free(store->sequence.pack);
    store->sequence.pack = NULL;
    store->layers[layer].host = host;
    return KVS_OK;
}

/* A layer that was evicted from is lossy already, and may lose more. */
static int earliest_rollback(const kvs_layer *layer) {
    return layer->expired && !layer->evicted_at ? layer->expired + layer->sliding_window - 1 : 0;
}

kvs_status kvs_store_truncate(kvs_context *context, kvs_store *store, int32_t tokens) {
    const kvs_status status = kvs_check_layer(context, store, 0);
    if (status) return status;
    KVS_REQUIRE_RANGE(tokens, 0, KVS_MAX_LENGTH);
    for (int number = 0; tokens && number < store->sequence.layer_count; number++) {
        const int earliest = earliest_rollback(&store->layers[number]);
        if (tokens < earliest)
            return kvs_fail(context, KVS_ERR_UNSUPPORTED,
                            "layer %d's sliding window has moved on: it can go back to %d tokens, "
                            "not to %d",
                            number, earliest, tokens);
    }
    for (int number = 0; number < store->sequence.layer_count; number++) {
        kvs_layer *layer = &store->layers[number];
        if (tokens >= layer->tokens) continue;
        kvs_resident_truncate(&layer->rows, tokens);
        kvs_window_truncate(layer->window, tokens);
        if (layer->state) store->policy.keeper->truncate(layer, tokens);
        if (layer->packed > tokens)
            kvs_packed_move(kvs_packed_of(layer), tokens, layer->packed - tokens, KVS_EXACT);
        layer->packed = kvs_min(layer->packed, tokens);
        layer->tokens = tokens;
        layer->archived = kvs_min(layer->archived, tokens);
        layer->expired = kvs_min(layer->expired, tokens);
        layer->replayed = kvs_min(layer->replayed, tokens);
        if (tokens >= layer->evicted_at) continue;
        layer->evicted_at = tokens;
        layer->generating = false;
        if (layer->archived) restore(layer);
    }
    return KVS_OK;
}

kvs_status kvs_store_describe(kvs_context *context, const kvs_store *store, int32_t layer,
                              kvs_store_info *info) {
    const kvs_status status = kvs_check_layer(context, store, layer);
    if (status) return status;
    const kvs_layer *own = &store->layers[layer];
    const kvs_resident *rows = &own->rows;
    const kvs_keeper *keeper = kvs_layer_policy(store, own)->keeper;
    const uint64_t row_bytes = kvs_head_row_bytes(&rows->view);
    kvs_store_info found = {.rows = rows->view.heads ? &rows->view : NULL,
                            .lengths = rows->lengths,
                            .positions = (const int32_t *)rows->parts[KVS_PART_POSITIONS],
                            .bytes_resident = kvs_resident_bytes(rows) +
                                              kvs_index_bytes(own->index) +
                                              (own->window ? kvs_window_bytes(own->window) : 0),
                            .bytes_archived = row_bytes * rows->view.heads * own->archived,
                            .tokens = own->tokens,
                            .evicted_at = own->evicted_at,
                            .eviction_due = keeper->is_due(keeper, own),
                            .earliest_rollback = earliest_rollback(own)};
    if (store->sequence.pack && !own->unpacked) {
        found.bytes_packed = kvs_packed_bytes(kvs_packed_of(own));
        found.bytes_resident += found.bytes_packed;
    }
    if (own->state) keeper->describe(own, &found);
    for (int head = 0; head < rows->view.heads; head++)
        found.bytes_rows += row_bytes * rows->lengths[head];
    return kvs_return_sized(context, "info", &found, sizeof found, info);
}
