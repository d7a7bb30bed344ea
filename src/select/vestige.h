/* VestigeKV's state for one layer of MLA rows. The rows of whole blocks are "closed". Each is
 * either kept, and always attended, or archived, and attended when the trigger recalls it.
 *
 * With no file, the layer's resident rows hold every token. With one they hold the kept and the
 * open rows, from an eviction until the next prompt. */
#ifndef KVS_VESTIGE_H
#define KVS_VESTIGE_H

#include "select/calibration.h"
#include "select/selector.h"

/* An arena's arrays in one mapping, whose memory goes back to the system. */
typedef struct kvs_mapping {
    uint8_t *memory;
    size_t bytes;
} kvs_mapping;

typedef struct kvs_vestige {
    int closed;
    bool calibrated;
    int overflows;             /* of calibrated steps, counted only under `refit` */
    float *salience;           /* [closed] */
    uint64_t *kept, *recalled; /* a bit for each closed row; recalled by the latest step */
    kvs_sketch sketch;         /* its rank is 0 if nothing is recalled */
    kvs_calibration calibration;
    kvs_mapping index_memory, calibration_memory;
} kvs_vestige;

typedef void kvs_vestige_layout(kvs_arena *arena, kvs_vestige *state);
kvs_status kvs_vestige_map(kvs_context *context, kvs_vestige_layout *lay_out, kvs_vestige *state,
                           kvs_mapping *mapping);
void kvs_vestige_lay_out_calibration(kvs_arena *arena, kvs_vestige *state);
void kvs_mapping_free(kvs_mapping *mapping);

/* Writes the index that a GPU takes, unless bytes is NULL, and returns its size. A NULL state has
 * no closed rows. */
size_t kvs_tiers_export(const kvs_vestige *state, uint8_t *bytes);

extern const kvs_selector kvs_select_vestige;

#endif
