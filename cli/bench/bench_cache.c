#include "bench_cache.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/system.h"
#include "random.h"

enum { PAGE_ROWS = 64, BLOCK = 32, HUGE_PAGE = 2 << 20 };
enum { HALF_EIGHT = 0x4800, HALF_SMALL_SCALE = 0x2000 };

static int cache_rows(const bench_cache *cache) { return cache->shape.depth + BENCH_MOST_QUERIES; }

static size_t block_bytes(kvs_type type) {
    static const size_t bytes[] = {
        [KVS_F32] = 128, [KVS_F16] = 64, [KVS_BF16] = 64, [KVS_Q8_0] = 34, [KVS_Q4_0] = 18};
    return bytes[type];
}

static size_t head_bytes(const bench_cache *cache, kvs_type type) {
    return block_bytes(type) * (cache->shape.width / BLOCK);
}

void bench_cache_open(bench_cache *cache, kvs_context *context, bench_shape shape) {
    *cache = (bench_cache){.shape = shape};
    const size_t rows = cache_rows(cache);
    cache->capacity = rows * shape.heads * head_bytes(cache, KVS_F32) * 2 * BENCH_LAYERS;
    if (posix_memalign((void **)&cache->memory, HUGE_PAGE, cache->capacity)) fail("out of memory");
    kvs_expect(cache->memory, cache->capacity, KVS_ACCESS_HUGE_PAGES); /* as the plug-in does */
    memset(cache->memory, 1, cache->capacity);

    const size_t floats = (size_t)BENCH_MOST_QUERIES * shape.heads * shape.group * shape.width;
    cache->queries = allocate(floats, sizeof(float));
    cache->out = allocate(floats, sizeof(float));
    uint64_t seed = 1;
    for (size_t i = 0; i < floats; i++)
        cache->queries[i] = i % shape.width ? random_signed(&seed) : 2 * sqrtf((float)shape.width);

    for (int layer = 0; layer < BENCH_LAYERS; layer++) {
        if (kvs_index_create(context, 1, (int)rows, &cache->indexes[layer]))
            fail("%s", kvs_context_error(context));
    }
}

void bench_cache_close(bench_cache *cache) {
    for (int layer = 0; layer < BENCH_LAYERS; layer++) kvs_index_free(cache->indexes[layer]);
    free(cache->memory);
    free(cache->queries);
    free(cache->out);
}

/* Random signs and fractions under a fixed exponent: every number is below 1 and far from 0. */
static void fill_random(uint8_t *memory, size_t bytes, kvs_type type) {
    uint64_t kept = UINT64_MAX, exponents = 0, seed = 2;
    if (type == KVS_F32) kept = 0x807FFFFF807FFFFF, exponents = 0x3F0000003F000000;
    if (type == KVS_F16) kept = 0x83FF83FF83FF83FF, exponents = 0x3800380038003800;
    if (type == KVS_BF16) kept = 0x807F807F807F807F, exponents = 0x3F003F003F003F00;
    for (size_t at = 0; at < bytes; at += sizeof kept) {
        const uint64_t word = (random_next(&seed) & kept) | exponents;
        memcpy(memory + at, &word, sizeof word);
    }
    for (size_t at = 0; !exponents && at < bytes; at += block_bytes(type))
        memcpy(memory + at, &(uint16_t){HALF_SMALL_SCALE}, sizeof(uint16_t));
}

/* The queries' first channel is large, so raising it in a page's keys draws the attention there. */
static void raise_quarter(const bench_cache *cache, uint8_t *keys, size_t token_stride,
                          uint64_t *seed) {
    const int pages = cache->shape.depth / PAGE_ROWS;
    for (int page = 0, wanted = pages / 4; page < pages; page++) {
        if (random_below(seed, pages - page) >= wanted) continue;
        wanted--;
        for (int row = page * PAGE_ROWS; row < (page + 1) * PAGE_ROWS; row++)
            memcpy(keys + row * token_stride, &(uint16_t){HALF_EIGHT}, sizeof(uint16_t));
    }
}

void bench_cache_raise_quarter(const bench_cache *cache) {
    const kvs_view *view = cache->views;
    uint64_t seed = 3;
    for (int layer = 0; layer < BENCH_LAYERS; layer++) {
        uint8_t *keys = cache->memory + layer * cache->layer_bytes;
        for (int head = 0; head < view->heads; head++)
            raise_quarter(cache, keys + head * view->key_head_stride, view->key_token_stride,
                          &seed);
    }
}

void bench_cache_fill(bench_cache *cache, kvs_context *context, kvs_type type) {
    const size_t head_stride = head_bytes(cache, type);
    const size_t token_stride = head_stride * cache->shape.heads;
    const size_t tensor_bytes = token_stride * cache_rows(cache);
    cache->layer_bytes = 2 * tensor_bytes;
    fill_random(cache->memory, BENCH_LAYERS * cache->layer_bytes, type);
    for (int layer = 0; layer < BENCH_LAYERS; layer++) {
        const uint8_t *keys = cache->memory + layer * cache->layer_bytes;
        cache->views[layer] = (kvs_view){.size = sizeof(kvs_view),
                                         .keys = keys,
                                         .values = keys + tensor_bytes,
                                         .key_token_stride = token_stride,
                                         .key_head_stride = head_stride,
                                         .value_token_stride = token_stride,
                                         .value_head_stride = head_stride,
                                         .key_type = type,
                                         .value_type = type,
                                         .key_width = cache->shape.width,
                                         .value_width = cache->shape.width,
                                         .blocks = 1,
                                         .block_tokens = cache_rows(cache),
                                         .heads = cache->shape.heads};
        if (kvs_index_invalidate(context, cache->indexes[layer], 0, cache_rows(cache)))
            fail("%s", kvs_context_error(context));
    }
}

static kvs_batch batch_of(const bench_cache *cache) {
    const bench_shape *shape = &cache->shape;
    const size_t query_head_stride = shape->width * sizeof(float);
    return (kvs_batch){.size = sizeof(kvs_batch),
                       .queries = cache->queries,
                       .query_stride = query_head_stride * shape->heads * shape->group,
                       .query_head_stride = query_head_stride,
                       .sequences = 1,
                       .query_heads = shape->heads * shape->group,
                       .scale = 1 / sqrtf((float)shape->width)};
}

static kvs_view view_of(const bench_cache *cache, const kvs_policy *policy, int layer) {
    kvs_view view = cache->views[layer];
    view.pack = policy ? cache->pack : NULL;
    view.pack_layer = layer;
    return view;
}

void bench_cache_pack(bench_cache *cache, kvs_context *context, const kvs_policy *policy) {
    kvs_pack_free(cache->pack);
    cache->pack = NULL;
    if (!kvs_pack_suits(policy, cache->views)) return;
    const kvs_batch batch = batch_of(cache);
    kvs_status status = kvs_pack_create(context, policy, BENCH_LAYERS, &cache->pack);
    for (int layer = 0; !status && layer < BENCH_LAYERS; layer++) {
        const kvs_view view = view_of(cache, policy, layer);
        status = kvs_pack_age_for(context, &view, &batch, NULL, cache->shape.depth, NULL);
    }
    if (status) fail("%s", kvs_context_error(context));
}

double bench_cache_attend(bench_cache *cache, kvs_context *context, const kvs_policy *policy,
                          int queries, int layers) {
    const int32_t length = cache->shape.depth + queries;
    kvs_batch batch = batch_of(cache);
    batch.lengths = &length;
    batch.query_counts = &queries;
    const double start = seconds_now();
    for (int layer = 0; layer < layers; layer++) {
        const kvs_view view = view_of(cache, policy, layer);
        if (kvs_attend(context, policy, cache->indexes[layer], &view, &batch, cache->out, NULL))
            fail("%s", kvs_context_error(context));
    }
    return seconds_now() - start;
}
