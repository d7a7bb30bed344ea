/* Which cells make up each sequence. A backend is not told, so it is worked out from the masks and
 * from the order in which cells were written. */
#ifndef KVSKIM_SEQUENCES_H
#define KVSKIM_SEQUENCES_H

#include "controls.h"

/* Dense steps before rows are chosen without a prompt: they give the scorer some queries, and keep
 * a sliding window from being chosen from anew at each token. */
enum { SETTLING_TOKENS = 8 };

typedef struct sequence {
    struct sequence *next;
    int64_t *slots; /* oldest token first */
    int tokens, capacity;
    uint64_t stamp; /* its newest token's: a cell with a later one is no longer its own */
    uint64_t graph; /* that last added to it */
    int settled_at; /* its length when it may have a store again, after it lost older rows */

    kvs_store *store;
    uint64_t policy_version;
    int least_tokens; /* a rollback to fewer ends the store */
    int layers;
    layer_notes *notes[];
} sequence;

/* One sequence's consecutive queries in a graph. */
typedef struct run {
    uint64_t graph;
    const void *mask;
    sequence *sequence; /* NULL unless the queries are plainly causal */
    int first_token;
    kvs_fallback fallback; /* why it has no store */
} run;

typedef struct tracker {
    uint64_t *stamps; /* [slots] the clock when each was written */
    size_t slots;
    uint64_t clock, graph;
    sequence *sequences;
    run *runs; /* by first query */
    size_t run_capacity;
} tracker;

typedef struct run_shape {
    const uint16_t *first_mask, *last_mask; /* [cells] f16, of the first and the last query */
    int cells;
    int64_t first_slot; /* the stream's */
    const int64_t *slots;
    int queries;
} run_shape;

void tracker_cover(tracker *self, size_t slots);
void tracker_free(tracker *self);
void tracker_forget(tracker *self);
void tracker_note_written(tracker *self, int64_t slot);
void tracker_begin_graph(tracker *self, const int64_t *slots, size_t count);
/* Adds the run to the sequence that it continues, rolled back if need be, or to a new one.
 * `went_back` tells whether that is not where the sequence last ended. */
sequence *tracker_follow(tracker *self, const run_shape *shape, int layers, bool *went_back);

void sequence_drop_store(sequence *self);

#endif
