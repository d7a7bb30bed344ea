/* How the cost of eviction, and of a step after it, grows with the length. */
#ifndef KVSKIM_BENCH_EVICTION_H
#define KVSKIM_BENCH_EVICTION_H

#include "bench_cache.h"

/* Adds to `results`, or prints a table if that is NULL. The cache supplies the rows. */
void bench_eviction(const bench_cache *cache, kvs_context *context, cJSON *results);

#endif
