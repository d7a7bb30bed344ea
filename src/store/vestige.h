/* VestigeKV's state for one layer of MLA rows. The rows of whole blocks are "closed". Each is
 * either kept, and always attended, or archived, and attended when the trigger recalls it.
 *
 * With no file, the layer's packed rows hold every token. With one they hold the kept and the open
 * rows, from an eviction until the next prompt. */
#ifndef KVS_VESTIGE_H
#define KVS_VESTIGE_H

#include "policy/policy.h"
#include "recall/calibration.h"

/* An arena's arrays in one mapping, whose memory goes back to the system. */
typedef struct kvs_owned {
    uint8_t *memory;
    size_t bytes;
} kvs_owned;

void kvs_owned_free(kvs_owned *owned);

typedef struct kvs_vestige {
    int closed;
    bool chosen; /* `kept` is in force; until then steps are dense */
    bool calibrated;
    float *salience;           /* [closed] */
    uint64_t *kept, *recalled; /* a bit for each closed row; recalled by the latest step */
    kvs_sketch sketch;         /* its rank is 0 if nothing is recalled */
    kvs_calibration calibration;
    kvs_owned index_memory, calibration_memory;
} kvs_vestige;

struct kvs_store;
struct kvs_call;

kvs_status kvs_vestige_check_rows(kvs_context *context, const kvs_view *rows);
bool kvs_vestige_is_due(const kvs_policy *policy, const kvs_vestige *state, int tokens);
/* Closes the layer's full blocks, and chooses the kept rows afresh among all that are closed. */
kvs_status kvs_vestige_rebalance(kvs_context *context, struct kvs_store *store, int number);
kvs_status kvs_vestige_start_calibration(kvs_context *context, const kvs_settings *settings,
                                         int heads, kvs_vestige *state);
kvs_status kvs_vestige_copy(kvs_context *context, const kvs_vestige *state, kvs_vestige *copy);
/* Leaves it as new. */
void kvs_vestige_free(kvs_vestige *state);

/* vestige_step.c: a decode step, once rows are chosen. */
kvs_status kvs_vestige_step(const struct kvs_call *call, struct kvs_store *store, int number);

#endif
