#include "cache.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/system.h"
#include "random.h"

enum { PAGE_ROWS = 64, BLOCK = 32, HUGE_PAGE = 2 << 20 };
enum { HALF_EIGHT = 0x4800, HALF_SMALL_SCALE = 0x2000 };

static int cache_rows(const bench *run) { return run->depth + BENCH_MOST_QUERIES; }

static size_t query_floats(const bench *run) {
    return (size_t)BENCH_MOST_QUERIES * run->heads * run->group * run->width;
}

static size_t block_bytes(kvs_type type) {
    static const size_t bytes[] = {
        [KVS_F32] = 128, [KVS_F16] = 64, [KVS_BF16] = 64, [KVS_Q8_0] = 34, [KVS_Q4_0] = 18};
    return bytes[type];
}

static size_t head_bytes(const bench *run, kvs_type type) {
    return block_bytes(type) * (run->width / BLOCK);
}

void cache_open(bench *run) {
    if (kvs_context_create(NULL, &run->context)) fail("out of memory");
    check(run, kvs_context_set_threads(run->context, run->threads));
    const char *kernels = getenv("KVSKIM_KERNELS");
    if (kernels) check(run, kvs_context_set_kernels(run->context, kernels));
    run->capacity = head_bytes(run, KVS_F32) * cache_rows(run) * run->heads * 2 * BENCH_LAYERS;
    if (posix_memalign((void **)&run->memory, HUGE_PAGE, run->capacity)) fail("out of memory");
    kvs_expect(run->memory, run->capacity, KVS_ACCESS_HUGE_PAGES); /* as the plug-in does */
    memset(run->memory, 1, run->capacity);
    run->queries = allocate(query_floats(run), sizeof(float));
    run->out = allocate(query_floats(run), sizeof(float));
    for (int layer = 0; layer < BENCH_LAYERS; layer++)
        check(run, kvs_index_create(run->context, 1, cache_rows(run), &run->indexes[layer]));
}

void cache_close(bench *run) {
    for (int layer = 0; layer < BENCH_LAYERS; layer++) kvs_index_free(run->indexes[layer]);
    free(run->memory);
    free(run->queries);
    free(run->out);
    kvs_context_free(run->context);
}

void cache_draw_queries(const bench *run, float spread) {
    /* The cache's numbers have a mean square of 7/12, and these of 1/3. */
    const float factor = spread ? spread * sqrtf(36.0F / 7) : 1;
    uint64_t seed = 1;
    for (size_t i = 0; i < query_floats(run); i++)
        run->queries[i] =
            spread || i % run->width ? factor * random_signed(&seed) : 2 * sqrtf((float)run->width);
}

void fill_random(uint8_t *memory, size_t bytes, kvs_type type) {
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
static void raise_quarter(const bench *run, uint8_t *keys, size_t token_stride, uint64_t *seed) {
    const int pages = run->depth / PAGE_ROWS;
    for (int page = 0, wanted = pages / 4; page < pages; page++) {
        if (random_below(seed, pages - page) >= wanted) continue;
        wanted--;
        for (int row = page * PAGE_ROWS; row < (page + 1) * PAGE_ROWS; row++)
            memcpy(keys + row * token_stride, &(uint16_t){HALF_EIGHT}, sizeof(uint16_t));
    }
}

void cache_raise_quarter(const bench *run) {
    const kvs_view *view = run->views;
    uint64_t seed = 3;
    for (int layer = 0; layer < BENCH_LAYERS; layer++) {
        uint8_t *keys = run->memory + layer * run->layer_bytes;
        for (int head = 0; head < view->heads; head++)
            raise_quarter(run, keys + head * view->key_head_stride, view->key_token_stride, &seed);
    }
}

void cache_fill(bench *run, kvs_type type) {
    const size_t head_stride = head_bytes(run, type);
    const size_t token_stride = head_stride * run->heads;
    const size_t tensor_bytes = token_stride * cache_rows(run);
    run->layer_bytes = 2 * tensor_bytes;
    fill_random(run->memory, BENCH_LAYERS * run->layer_bytes, type);
    for (int layer = 0; layer < BENCH_LAYERS; layer++) {
        const uint8_t *keys = run->memory + layer * run->layer_bytes;
        run->views[layer] = (kvs_view){.size = sizeof(kvs_view),
                                       .keys = keys,
                                       .values = keys + tensor_bytes,
                                       .key_token_stride = token_stride,
                                       .key_head_stride = head_stride,
                                       .value_token_stride = token_stride,
                                       .value_head_stride = head_stride,
                                       .key_type = type,
                                       .value_type = type,
                                       .key_width = run->width,
                                       .value_width = run->width,
                                       .blocks = 1,
                                       .block_tokens = cache_rows(run),
                                       .heads = run->heads};
        check(run, kvs_index_invalidate(run->context, run->indexes[layer], 0, cache_rows(run)));
    }
}

kvs_batch cache_batch(const bench *run) {
    return (kvs_batch){.size = sizeof(kvs_batch),
                       .queries = run->queries,
                       .query_stride = sizeof(float) * run->width * run->heads * run->group,
                       .query_head_stride = sizeof(float) * run->width,
                       .sequences = 1,
                       .query_heads = run->heads * run->group,
                       .scale = 1 / sqrtf((float)run->width)};
}

static kvs_view view_of(const bench *run, const kvs_policy *policy, int layer) {
    kvs_view view = run->views[layer];
    view.pack = policy ? run->pack : NULL;
    view.pack_layer = layer;
    return view;
}

void cache_pack(bench *run, const kvs_policy *policy) {
    kvs_pack_free(run->pack);
    run->pack = NULL;
    if (!kvs_pack_suits(policy, run->views)) return;
    const kvs_batch batch = cache_batch(run);
    check(run, kvs_pack_create(run->context, policy, BENCH_LAYERS, &run->pack));
    for (int layer = 0; layer < BENCH_LAYERS; layer++) {
        const kvs_view view = view_of(run, policy, layer);
        check(run, kvs_pack_age_for(run->context, &view, &batch, NULL, run->depth, NULL));
    }
}

double cache_attend(const bench *run, const kvs_policy *policy, int queries, int layers) {
    kvs_batch batch = cache_batch(run);
    batch.lengths = &(int32_t){run->depth + queries};
    batch.query_counts = &queries;
    const double start = seconds_now();
    for (int layer = 0; layer < layers; layer++) {
        const kvs_view view = view_of(run, policy, layer);
        check(run,
              kvs_attend(run->context, policy, run->indexes[layer], &view, &batch, run->out, NULL));
    }
    return (seconds_now() - start) / layers;
}
