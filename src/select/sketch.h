/* VestigeKV's index of MLA rows, and the trigger that scans it.
 *
 * A row is [content | branch]. With V an orthonormal basis of part of the content's space, its code
 * is [V content | branch] and its residual is the length of what V leaves out. A query's projection
 * and gap are the same two things. By Cauchy-Schwarz, logit <= projection . code + gap * residual
 */
#ifndef KVS_SKETCH_H
#define KVS_SKETCH_H

#include "base/settings.h"
#include "cache/view.h"
#include "kernels/panels.h"

typedef struct kvs_sketch {
    int content, branch, rank;
    float *basis;     /* [rank, padded to KVS_STRIP with zeros][content] */
    uint16_t *codes;  /* [rows][rank + branch] f16 */
    float *residuals; /* [rows]; NaN for a row too large for f16, which then always fires */
    float longest;    /* of the other rows */
    float trust;      /* the share of gap * residual that the trigger adds; at 1 it is sound */
} kvs_sketch;

static inline int kvs_code_dim(const kvs_sketch *sketch) { return sketch->rank + sketch->branch; }

static inline size_t kvs_basis_floats(const kvs_sketch *sketch) {
    return (size_t)kvs_round_up(sketch->rank, KVS_STRIP) * sketch->content;
}

static inline size_t kvs_sketch_row_bytes(const kvs_sketch *sketch) {
    return kvs_code_dim(sketch) * sizeof *sketch->codes + sizeof *sketch->residuals;
}

/* The widths for these rows, with no arrays. The rank is 0 if nothing is recalled. */
kvs_sketch kvs_sketch_shape(const kvs_settings *settings, const kvs_view *rows);
/* Bounds the f32 error of a projection or a product, relative to the lengths that went in. */
float kvs_sketch_rounding(const kvs_sketch *sketch);
/* The paper's largest z, as a trust. */
float kvs_most_trust(const kvs_sketch *sketch);
/* Sets up the provisional index, whose basis is the first coordinate axes. */
void kvs_sketch_start(kvs_sketch *sketch, bool sound);

/* ---- Coding rows ---- */

typedef struct kvs_coder {
    const kvs_context *context;
    kvs_panels basis;
    kvs_tile_scratch *workers;
    float *codes;   /* [threads][KVS_PAGE][padded code dim] */
    float *longest; /* [threads] */
} kvs_coder;

void kvs_coder_take(kvs_arena *arena, const kvs_context *context, const kvs_sketch *sketch,
                    kvs_coder *coder);
/* Codes the rows from `first` up to `end`, in whole tiles. The first is at `slot` of the view. */
void kvs_sketch_rows(const kvs_coder *coder, const kvs_view *view, int slot, int first, int end,
                     kvs_sketch *sketch);

/* ---- The trigger ---- */

typedef struct kvs_trigger {
    kvs_panels queries, projected;
    float *gaps, *lengths; /* [lanes] */
    float *slopes,
        *limits; /* [lanes] a row fires if projection . code + slope * residual > limit */
} kvs_trigger;

void kvs_trigger_take(kvs_arena *arena, const kvs_kernels *kernels, const kvs_sketch *sketch,
                      int count, kvs_trigger *trigger);
/* From the queries, which have been filled in. */
void kvs_trigger_project(const kvs_sketch *sketch, const kvs_trigger *trigger);
/* What a sound trigger allows for rounding, over a query's length, if this many of a product's two
 * factors are f16. */
float kvs_trigger_slack(const kvs_sketch *sketch, int halves);
/* Once the caller has put the logit that each query's rows must beat in `limits`. */
void kvs_trigger_arm(const kvs_sketch *sketch, const kvs_trigger *trigger);
/* Returns a bit for each of the page's rows that may beat one of those, and prefetches `next`. */
uint64_t kvs_trigger_scan(const kvs_sketch *sketch, const kvs_trigger *trigger, int page, int next,
                          const kvs_tile_scratch *scratch);

#endif
