/* Dense decode over MLA rows, which is bound by arithmetic. */
#ifndef KVSKIM_BENCH_LATENT_H
#define KVSKIM_BENCH_LATENT_H

#include "cli.h"
#include "json.h"

/* Adds to `results`, or prints a table if that is NULL. */
void bench_latent(kvs_context *context, int threads, int32_t tokens, cJSON *results);

#endif
