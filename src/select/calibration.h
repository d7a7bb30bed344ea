/* Fits a sketch to some tokens' queries: a basis to those, and by conformal prediction a trust to
 * their best archived rows. The work comes in stages, so that decode steps can share it. */
#ifndef KVS_CALIBRATION_H
#define KVS_CALIBRATION_H

#include "select/basis.h"
#include "select/sketch.h"

typedef struct kvs_best_row {
    float logit;
    int row; /* -1 if there is none */
} kvs_best_row;

typedef struct kvs_calibration {
    /* How often a query's best archived row should be within its bound. 0 fits only the basis. */
    double coverage;
    int wanted, count; /* samples, each one head's scaled query */
    int slices, stage; /* after the sampling: a stage for each slice of the rows, and a last one */
    float *samples;    /* [wanted][content + branch] */
    float *basis;      /* in the making */
    kvs_best_row *bests; /* [wanted] */
} kvs_calibration;

kvs_calibration kvs_calibration_plan(const kvs_sketch *sketch, int heads,
                                     const kvs_settings *settings);
void kvs_calibration_take(kvs_arena *arena, const kvs_sketch *sketch, kvs_calibration *state);
void kvs_calibration_sample(kvs_calibration *state, const kvs_sketch *sketch,
                            const kvs_batch *step);

typedef struct kvs_calibrator {
    const kvs_context *context;
    kvs_calibration *state;
    kvs_sketch *sketch;
    const kvs_view *view; /* of the sketch's rows */
    const uint64_t *kept;
    int rows;

    kvs_basis_fit fit;
    kvs_coder coder;
    kvs_trigger trigger;
    kvs_best_row *found; /* [threads][wanted] */
} kvs_calibrator;

void kvs_calibrator_take(kvs_arena *arena, kvs_calibrator *job);
/* The rows that the next stage reads are from *first up to *end. */
void kvs_calibrator_reads(const kvs_calibrator *job, int *first, int *end);
/* Runs one stage, once the samples are in. Returns true after the last, which changes the sketch.
 */
bool kvs_calibrator_run(const kvs_calibrator *job);

#endif
