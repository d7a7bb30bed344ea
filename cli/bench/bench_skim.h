/* auto on packed rows, skim and certify against dense, over lengths and from flat attention to
 * sharp. */
#ifndef KVSKIM_BENCH_SKIM_H
#define KVSKIM_BENCH_SKIM_H

#include "bench_cache.h"

/* Adds to `results`, or prints a table if that is NULL. It overwrites the rows and the queries. */
void bench_skim(bench_cache *cache, kvs_context *context, int threads, cJSON *results);

#endif
