/* Spreads tasks over OpenMP's threads or the caller's. */
#ifndef KVS_PHASES_H
#define KVS_PHASES_H

#include <stdatomic.h>

#include "base/context.h"

/* No two running tasks share a worker number, which is below the context's `threads`. */
typedef void kvs_task(void *job, int task, int worker);

typedef struct kvs_phase {
    kvs_task *run;
    void *job;
    int tasks;
    atomic_int taken; /* starts at 0 */
} kvs_phase;

/* Runs the phases in order, in one fork. Worker i starts each with task i, so what a task leaves in
 * its core's cache is there for the next phase; other tasks go to whoever is free. The caller's
 * parallel_for may run its workers in turn, so it gets one call for each phase. */
void kvs_run_phases(const kvs_context *context, kvs_phase *phases, int count);
void kvs_run_tasks(const kvs_context *context, int tasks, kvs_task *run, void *job);
int kvs_default_threads(const kvs_context_options *options);

#endif
