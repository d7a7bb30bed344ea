/* The report's sections. */
#ifndef KVSKIM_BENCH_TIMINGS_H
#define KVSKIM_BENCH_TIMINGS_H

#include "cache.h"

void time_overview(bench *run);
/* `pattern` is stream_rate's fastest. The context keeps the last tier that was timed. */
void time_tiers(bench *run, int pattern);
void time_latent(const bench *run);
void time_skims(bench *run);
void time_evictions(const bench *run);
void time_weights(const bench *run);

#endif
