/* skim over the KV heads of some decode steps: spreads their scans over the threads, and attends
 * the rows that they choose. */
#ifndef KVS_SKIMMED_H
#define KVS_SKIMMED_H

#include "recall/skim.h"

typedef struct kvs_skimmed {
    const kvs_call *call;
    const kvs_settings *settings;
    const kvs_index *index;
    kvs_ragged *ragged;
    int steps, most_pages;
    size_t pages; /* of all steps */

    kvs_skim_head *heads; /* [steps][KV heads] */
    uint64_t *unread;
    kvs_span *spans;
    uint8_t *whole; /* [steps][KV heads][pages] nonzero if the head reads all of its rows */
    float *tails;
    kvs_list *lists;
    kvs_skim_head **waiting;
    kvs_skim *skims;
    kvs_round round;
} kvs_skimmed;

/* The caller has set the fields above `heads`. */
void kvs_skimmed_take(kvs_arena *arena, kvs_skimmed *job);
/* Starts with all rows of each step's `optional` pages unread. `fixed` lists the rows that are
 * already in its result.
 */
void kvs_skimmed_open(kvs_skimmed *job, const kvs_list *fixed, const kvs_list *optional);
/* Counts the bytes of the codes, and returns the rows that it read, summed over KV heads. */
uint64_t kvs_skimmed_attend(kvs_skimmed *job);
/* Writes the step's outputs. The lse is that of the rows that were read. */
void kvs_skimmed_finish(const kvs_skimmed *job, int step);

#endif
