/* A made-up cache to time the kernels on, laid out as llama.cpp does it. */
#ifndef KVSKIM_BENCH_CACHE_H
#define KVSKIM_BENCH_CACHE_H

#include "cli.h"
#include "kvskim_pack.h"

enum { BENCH_LAYERS = 4, BENCH_MOST_QUERIES = 512 };

typedef struct bench {
    int threads, depth, heads, group, width;
    kvs_context *context;
    uint8_t *memory; /* room for f32 rows */
    size_t capacity;
    kvs_view views[BENCH_LAYERS];
    kvs_index *indexes[BENCH_LAYERS];
    kvs_pack *pack; /* NULL, or what any policy but dense reads in place of the aged rows */
    size_t layer_bytes;
    float *queries, *out;
} bench;

static inline void check(const bench *run, kvs_status status) {
    if (status) fail("%s", kvs_context_error(run->context));
}

static inline kvs_policy *policy_of(const bench *run, const char *text) {
    kvs_policy *policy;
    check(run, kvs_policy_parse(run->context, text, &policy));
    return policy;
}

static inline kvs_counters take_counters(const bench *run) {
    kvs_counters counters = {.size = sizeof counters};
    check(run, kvs_context_take_counters(run->context, &counters));
    return counters;
}

/* For a bench that has its threads and its shape. */
void cache_open(bench *run);
void cache_close(bench *run);
/* Random signs and fractions under a fixed exponent: every number is below 1 and far from 0. */
void fill_random(uint8_t *memory, size_t bytes, kvs_type type);
void cache_fill(bench *run, kvs_type type);
/* `spread` is the logits' standard deviation over f16 rows. With 0, the first channel leads. */
void cache_draw_queries(const bench *run, float spread);
/* Gives a different random quarter of each head's pages f16 keys that hold nearly all the
 * attention. No policy may have used the indexes since the cache was filled. */
void cache_raise_quarter(const bench *run);
/* Packs the rows for the present queries, if the policy does so. NULL frees the pack. */
void cache_pack(bench *run, const kvs_policy *policy);
/* The queries, with no lengths or counts. */
kvs_batch cache_batch(const bench *run);
/* Seconds for each of `layers` layers to attend `queries` new tokens after `depth` cached ones. */
double cache_attend(const bench *run, const kvs_policy *policy, int queries, int layers);

#endif
