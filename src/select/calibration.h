/* Fits a sketch to a sequence's first decode steps: a basis to their queries, and by conformal
 * prediction a trust to their best archived rows. The work is spread over several steps. */
#ifndef KVS_CALIBRATION_H
#define KVS_CALIBRATION_H

#include "select/basis.h"
#include "select/sketch.h"

typedef struct kvs_best_row {
    float logit;
    int row; /* -1 if there is none */
} kvs_best_row;

typedef struct kvs_calibration {
    double coverage;   /* how often a query's best archived row should be within its bound */
    int wanted, count; /* samples, each one head's scaled query */
    int slices, stage; /* after the sampling: a stage for each slice of the rows, and a last one */
    float *samples;    /* [wanted][content + branch] */
    float *basis;      /* in the making */
    kvs_best_row *bests; /* [wanted] */
} kvs_calibration;

/* A coverage of 0 fits only the basis. */
kvs_calibration kvs_calibration_plan(const kvs_sketch *sketch, int heads, double coverage);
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
