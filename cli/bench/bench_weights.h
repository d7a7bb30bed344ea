/* The weights' products in a feed-forward layer of a 3B model, against the peak for bytes. */
#ifndef KVSKIM_BENCH_WEIGHTS_H
#define KVSKIM_BENCH_WEIGHTS_H

#include "cli.h"
#include "json.h"

/* Adds to `results`, or prints a table if that is NULL. */
void bench_weights(kvs_context *context, int threads, cJSON *results);

#endif
