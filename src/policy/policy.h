/* A parsed policy string. */
#ifndef KVS_POLICY_H
#define KVS_POLICY_H

#include "core/context.h"

/* Keys that a policy does not take are 0. */
typedef struct kvs_settings {
    double gamma;  /* share of the estimated mass to cover */
    double budget; /* most rows to read for each KV head */
    double keep;   /* the same, as a share of the rows */
} kvs_settings;

struct kvs_policy {
    const struct kvs_recall *recall; /* NULL reads everything */
    kvs_settings settings;
    bool lossy;
    kvs_allocator allocator;
    char text[96];
};

#endif
