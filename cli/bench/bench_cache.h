/* A made-up cache to time the kernels on, laid out as llama.cpp does it. */
#ifndef KVSKIM_BENCH_CACHE_H
#define KVSKIM_BENCH_CACHE_H

#include "cli.h"
#include "json.h"
#include "kvskim_pack.h"

enum { BENCH_LAYERS = 4, BENCH_MOST_QUERIES = 512 };

typedef struct bench_shape {
    int depth, heads, group, width;
} bench_shape;

typedef struct bench_cache {
    bench_shape shape;
    uint8_t *memory; /* room for f32 rows */
    size_t capacity;
    kvs_view views[BENCH_LAYERS];
    kvs_index *indexes[BENCH_LAYERS];
    kvs_pack *pack; /* NULL, or what any policy but dense reads in place of the aged rows */
    size_t layer_bytes;
    float *queries, *out;
} bench_cache;

void bench_cache_open(bench_cache *cache, kvs_context *context, bench_shape shape);
void bench_cache_close(bench_cache *cache);
void bench_cache_fill(bench_cache *cache, kvs_context *context, kvs_type type);
/* Gives a different random quarter of each head's pages f16 keys that hold nearly all the
 * attention. No policy may have used the indexes since the cache was filled. */
void bench_cache_raise_quarter(const bench_cache *cache);
/* Packs the rows for the present queries, if the policy does so. NULL frees the pack. */
void bench_cache_pack(bench_cache *cache, kvs_context *context, const kvs_policy *policy);
/* Seconds to attend `queries` new tokens, which follow `depth` cached ones, in `layers` layers. */
double bench_cache_attend(bench_cache *cache, kvs_context *context, const kvs_policy *policy,
                          int queries, int layers);

#endif
