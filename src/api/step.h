/* The one way that attention runs, for prefill and decode, in a view or a store, under any policy:
 *
 *     pinned rows -> attend -> score pages -> cut -> attend -> merge, count
 */
#ifndef KVS_STEP_H
#define KVS_STEP_H

#include "api/policy.h"

typedef struct kvs_plan {
    const kvs_call *call;
    const kvs_policy *policy;
    kvs_index *index; /* of the view that candidates come from, or NULL */
    /* If the policy evicts: the layer, and its rows that may be recalled from a file or a host. */
    kvs_layer *layer;
    kvs_view archive;
    int archived;
    int packed_end; /* in a store: its packed tokens before this one are not pinned */

    const kvs_selector *selector; /* NULL if the policy's does not apply */
    kvs_step *steps;              /* prefill first, since its tasks are the longest */
    int step_count, prefill_count;
    int integer_count;   /* the first of the prefill steps */
    kvs_choice *choices; /* of the steps that have candidates */
    int choice_count;
    bool refreshed; /* the summaries, in this call */
    kvs_item *items;
    kvs_item *packed_items;
    size_t packed_room, packed_count; /* the count may pass the room */
    uint64_t *held;
    uint8_t *states;
} kvs_plan;

/* The caller has set the fields above `selector`. Lists each step's pages, and brings their
 * summaries up to date. */
kvs_status kvs_plan_steps(kvs_plan *plan);
/* Writes no output unless it succeeds. */
kvs_status kvs_run_steps(kvs_plan *plan);

#endif
