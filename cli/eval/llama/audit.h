/* The hook by which `kvskim eval` sees, and steers, the plug-in's attention. */
#ifndef KVSKIM_AUDIT_H
#define KVSKIM_AUDIT_H

#include "oracle.h"
#include "util/controls.h"

enum { AUDIT_INTERVAL = 32 };

typedef struct audit {
    /* While this is set, each token of a batch is a decode step of its own. That gives the result
     * of feeding them one by one, and reads the weights once. What they read is summed below. */
    bool stepwise;
    int layers;
    struct audited_layer {
        int heads;
        double rows_seen, rows_read[KVS_MAX_KV_HEADS];
    } * by_layer;
    /* The oracle costs several dense steps, so it sees only this query of a batch, and every
     * AUDIT_INTERVAL-th after it. */
    int first_sample;
    oracle_sums oracle;
    kvs_context *context; /* the oracle's, since its reads are not the policy's */

    /* While this is set, logits are a millionth larger. That is as exact as attention gets, but
     * the model's later roundings fall otherwise, as they do under any policy. */
    bool nudges;

    /* A restored cache has rows but no queries, so a context's observations are kept here. Once
     * recorded, they go to each sequence that goes back to `tokens` tokens. */
    kvs_policy_info observes; /* the most that any policy needs */
    bool recording, evicts, reads_apart;
    int tokens;
    observation *observed[KVS_MAX_LAYERS];
} audit;

/* For plugin_controls, with an audit as its user. */
kvs_status audit_hook(void *user, sequence_call call, sequence_server *serve);

#endif
