/* VestigeKV's salience: how far an MLA row's branch lies from the slow trend of its block. */
#ifndef KVS_SALIENCE_H
#define KVS_SALIENCE_H

#include "cache/view.h"
#include "kernels/panels.h"

typedef struct kvs_salience {
    const kvs_context *context;
    const kvs_view *rows;
    int block; /* tokens, a multiple of KVS_PAGE */

    float *circle; /* [block][2] cosine and sine of each step of one turn */
    float *trends; /* [threads][waves][padded branch] */
    kvs_tile_scratch *workers;
    int first; /* slot of the rows being scored */
    float *scores;
} kvs_salience;

void kvs_salience_take(kvs_arena *arena, kvs_salience *job);
/* Writes a score for each of `count` rows from slot `first`. They are whole blocks. */
void kvs_salience_score(kvs_salience *job, int first, int count, float *scores);

#endif
