/* Which cells make up each sequence. A backend is not told, so it is worked out from the mask and
 * from the order in which cells were written. */
#ifndef KVSKIM_SEQUENCES_H
#define KVSKIM_SEQUENCES_H

#include "cells.h"
#include "observed.h"

typedef struct sequence {
    struct sequence *next;
    int32_t *slots; /* oldest token first */
    int tokens, capacity;
    int hidden;     /* of those, the first ones, which have left a sliding window */
    int lost;       /* of those, the first ones, whose cells may hold other tokens by now */
    int forgotten;  /* tokens before all of these */
    uint64_t stamp; /* its newest token's: a cell with a later one is no longer its own */
    uint64_t graph; /* that last added to it */
    int settled_at; /* its length when it may have a store again, after it lost older rows */

    kvs_store *store;
    int least_tokens;                      /* a rollback to fewer ends the store */
    observation *observed[KVS_MAX_LAYERS]; /* by the layer's number in its buffer */
} sequence;

typedef struct tracker {
    cell_table table;
    sequence *sequences;
    uint16_t *expected; /* scratch: one query's mask */
} tracker;

/* One sequence's consecutive queries in a graph. */
typedef struct run {
    const uint16_t *mask; /* [cells] f16, of the first query */
    size_t mask_stride;
    int cells;
    int first_slot; /* the stream's */
    const int64_t *slots;
    int first_query, queries;
    bool prefill; /* they are a prompt's */

    /* NULL unless each query sees just its own and earlier tokens, unbiased. */
    sequence *sequence;
    int first_token;
    int window;            /* the most tokens that a query sees, or 0 if none has left its sight */
    bool went_back;        /* it does not start where its sequence ended */
    bool begun;            /* a layer has attended it */
    const int32_t *pages;  /* its block table */
    kvs_fallback fallback; /* why it has no store */
} run;

void tracker_free(tracker *self);
void tracker_forget(tracker *self);
void tracker_begin_graph(tracker *self, const int64_t *slots, size_t count);
/* Adds the run to the sequence that it continues, rolled back if need be, or to a new one, and
 * fills in the fields from `sequence` to `went_back`. */
void tracker_follow(tracker *self, run *next);

void sequence_drop_store(sequence *self);
int count_visible(const uint16_t *mask, int cells);

#endif
