/* The phases that round a call's far pages for integer prefill. The tiles of all KV heads would
 * take half of a layer's memory, so a few heads at a time, a wave, are rounded and then attended.
 */
#ifndef KVS_ROUNDING_H
#define KVS_ROUNDING_H

#include "api/step.h"
#include "base/phases.h"

typedef struct kvs_tile_wave {
    kvs_tile_room room; /* all waves share its memory */
    const kvs_far_pages *far;
    int first_head, heads;
    int first_step, steps; /* the runs that attend its tiles */
} kvs_tile_wave;

typedef struct kvs_rounding {
    kvs_tile_wave *waves;
    int wave_count;
} kvs_rounding;

/* Returns the most phases that the waves take, with one for each to attend. */
size_t kvs_rounding_take(kvs_arena *arena, const kvs_plan *plan, const kvs_flash_room *flash,
                         kvs_rounding *rounding);
/* Writes those that round, and returns how many. */
int kvs_rounding_phases(kvs_tile_wave *wave, kvs_phase *phases);

#endif
