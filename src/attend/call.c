/* Checks a call's view and batch, so that nothing after this needs to. */
#include "attend/call.h"

#include <math.h>

static kvs_status check_blocks(kvs_context *context, const kvs_view *view, const kvs_batch *batch,
                               int sequence) {
    const int length = batch->lengths[sequence], blocks = kvs_divide_up(length, view->block_tokens);
    KVS_REQUIRE(blocks <= (batch->block_table ? batch->table_width : 1),
                "sequence %d has %d positions, more than its blocks of %d tokens hold", sequence,
                length, view->block_tokens);
    for (int i = 0; i < blocks; i++) {
        const int block = kvs_block_of(batch, sequence, i);
        KVS_REQUIRE(block >= 0 && block < view->blocks,
                    "sequence %d uses block %d of a view with %d", sequence, block, view->blocks);
    }
    return KVS_OK;
}

static kvs_status check_sequences(kvs_context *context, const kvs_call *call) {
    const kvs_batch *batch = &call->batch;
    int64_t total = 0;
    KVS_REQUIRE(!batch->sequences || batch->lengths, "batch->lengths is NULL");
    for (int i = 0; i < batch->sequences; i++) {
        const int length = batch->lengths[i], queries = kvs_query_count(call, i);
        KVS_REQUIRE_RANGE(length, 0, KVS_MAX_LENGTH);
        KVS_REQUIRE(queries >= 0, "sequence %d has %d queries", i, queries);
        KVS_REQUIRE(batch->mask || batch->bidirectional || queries <= kvs_max(length, 1),
                    "sequence %d has %d queries but only %d positions", i, queries, length);
        total += queries;
        const kvs_status status = check_blocks(context, &call->view, batch, i);
        if (status) return status;
    }
    KVS_REQUIRE(total * batch->query_heads <= KVS_MAX_LENGTH,
                "a batch holds at most %d queries of %d heads", KVS_MAX_LENGTH / batch->query_heads,
                batch->query_heads);
    return KVS_OK;
}

kvs_status kvs_check_logits(kvs_context *context, const kvs_view *view, const kvs_batch *batch) {
    KVS_REQUIRE_RANGE(batch->query_heads, 1, KVS_MAX_QUERY_HEADS);
    KVS_REQUIRE(batch->query_heads % view->heads == 0, "%d query heads cannot share %d KV heads",
                batch->query_heads, view->heads);
    KVS_REQUIRE(!batch->mask || batch->mask_type == KVS_F32 || batch->mask_type == KVS_F16 ||
                    batch->mask_type == KVS_BF16,
                "batch->mask_type must be F32, F16 or BF16");
    KVS_REQUIRE(isfinite(batch->scale) && batch->scale != 0,
                "batch->scale must be finite and not 0; it is usually 1 / sqrt(key_width)");
    KVS_REQUIRE(isfinite(batch->softcap) && batch->softcap >= 0,
                "batch->softcap must be finite and not negative");
    KVS_REQUIRE_RANGE(batch->sliding_window, 0, KVS_MAX_LENGTH);
    KVS_REQUIRE(!batch->sliding_window || !(batch->mask || batch->bidirectional),
                "batch->sliding_window takes no mask and no bidirectional batch");
    return KVS_OK;
}

kvs_status kvs_check_queries(kvs_context *context, const kvs_view *view, const kvs_batch *batch) {
    KVS_REQUIRE_RANGE(batch->sequences, 0, KVS_MAX_LENGTH);
    KVS_REQUIRE(!batch->sequences || batch->queries, "batch->queries is NULL");
    KVS_REQUIRE(((uintptr_t)batch->queries | batch->query_stride | batch->query_head_stride) %
                        sizeof(float) ==
                    0,
                "the queries and their strides must be aligned to a float");
    return kvs_check_logits(context, view, batch);
}

static kvs_status open_pack(kvs_context *context, kvs_call *call) {
    const kvs_view *view = &call->view;
    KVS_REQUIRE_RANGE(view->pack_layer, 0, view->pack->layer_count - 1);
    const kvs_packed *layer = &view->pack->layers[view->pack_layer];
    if (layer->pages_held) call->packed = layer;
    return kvs_packed_check(context, layer, view);
}

kvs_status kvs_call_open(kvs_context *context, const kvs_view *view, const kvs_batch *batch,
                         kvs_call *call) {
    if (!context) return KVS_ERR_ARGUMENT;
    *call = (kvs_call){.context = context, .kernels = context->kernels};
    kvs_status status = kvs_copy_sized(context, "view", view, &call->view, sizeof *view);
    if (!status) status = kvs_copy_sized(context, "batch", batch, &call->batch, sizeof *batch);
    if (!status) status = kvs_check_view(context, &call->view);
    if (!status) status = kvs_check_queries(context, &call->view, &call->batch);
    if (!status) status = check_sequences(context, call);
    if (!status && call->view.pack) status = open_pack(context, call);
    if (!status) call->group = call->batch.query_heads / call->view.heads;
    return status;
}
