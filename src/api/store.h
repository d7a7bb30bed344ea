/* A store: one sequence under one policy. */
#ifndef KVS_STORE_H
#define KVS_STORE_H

#include "api/policy.h"

struct kvs_store {
    kvs_policy policy;
    kvs_sequence sequence;
    kvs_layer layers[];
};

kvs_status kvs_check_layer(kvs_context *context, const kvs_store *store, int layer);

#endif
