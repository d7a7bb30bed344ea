/* A store: one sequence under one policy. */
#ifndef KVS_STORE_H
#define KVS_STORE_H

#include "api/policy.h"
#include "attend/call.h"

struct kvs_store {
    kvs_policy policy, packing; /* the second is kvs_as_pack of the first */
    kvs_sequence sequence;
    kvs_layer layers[];
};

/* The one of those two that serves the layer, which differ only under auto. */
const kvs_policy *kvs_layer_policy(const kvs_store *store, const kvs_layer *layer);
kvs_status kvs_check_layer(kvs_context *context, const kvs_store *store, int layer);
/* For a batch of the layer's latest tokens. The call points at `longest`. */
kvs_status kvs_open_layer_call(kvs_context *context, const kvs_store *store, int number,
                               const kvs_batch *batch, int32_t *longest, kvs_call *call);
/* Rows that close ranks lose the positions that masks and ALiBi go by. */
kvs_status kvs_check_causal(const kvs_call *call, const char *subject);

#endif
