#include "bench_eviction.h"

#include <math.h>

enum { REPEATS = 7, STEPS = 100, WINDOW = 32, STEP_FACTOR = 8, EVICT_FACTOR = 10 };

typedef struct bench {
    const bench_cache *cache;
    kvs_context *context;
    kvs_policy *policy;
    cJSON *results;
} bench;

static void check(const bench *run, kvs_status status) {
    if (status) fail("%s", kvs_context_error(run->context));
}

static void attend(const bench *run, kvs_store *store, int32_t queries) {
    const bench_shape *shape = &run->cache->shape;
    const kvs_batch batch = {.size = sizeof batch,
                             .queries = run->cache->queries,
                             .query_stride =
                                 sizeof(float) * shape->width * shape->heads * shape->group,
                             .query_head_stride = sizeof(float) * shape->width,
                             .query_counts = &queries,
                             .sequences = 1,
                             .query_heads = shape->heads * shape->group,
                             .scale = 1 / sqrtf((float)shape->width)};
    check(run, kvs_store_attend(run->context, store, 0, &batch, run->cache->out, NULL));
}

/* One layer, made of the cache's layers end to end, whose prompt has just been read. */
static kvs_store *fill_store(const bench *run, int tokens) {
    const int depth = run->cache->shape.depth;
    kvs_store *store;
    check(run, kvs_store_create(run->context, run->policy, 1, &store));
    for (int done = 0; done < tokens; done += depth)
        check(run, kvs_store_append(run->context, store, 0, &run->cache->views[done / depth], NULL,
                                    tokens - done < depth ? tokens - done : depth));
    attend(run, store, WINDOW);
    return store;
}

static double time_eviction(const bench *run, int tokens) {
    kvs_store *store = fill_store(run, tokens);
    const double start = seconds_now();
    check(run, kvs_store_evict(run->context, store, 0, NULL));
    const double seconds = seconds_now() - start;
    kvs_store_free(store);
    return seconds;
}

static double time_step(const bench *run, int tokens) {
    kvs_store *store = fill_store(run, tokens);
    double seconds[STEPS];
    check(run, kvs_store_evict(run->context, store, 0, NULL));
    for (int i = 0; i < STEPS; i++) {
        const double start = seconds_now();
        check(run, kvs_store_append(run->context, store, 0, run->cache->views, NULL, 1));
        attend(run, store, 1);
        seconds[i] = seconds_now() - start;
    }
    kvs_store_free(store);
    return median(seconds, STEPS);
}

static void compare(bench *run, const char *policy, const char *work,
                    double (*time_once)(const bench *, int), int factor) {
    const int tokens = run->cache->shape.depth / 4;
    double short_times[REPEATS], long_times[REPEATS];
    check(run, kvs_policy_parse(run->context, policy, &run->policy));
    for (int i = 0; i < REPEATS; i++) {
        short_times[i] = time_once(run, tokens);
        long_times[i] = time_once(run, factor * tokens);
    }
    kvs_policy_free(run->policy);
    const double short_ms = median(short_times, REPEATS) * 1e3,
                 long_ms = median(long_times, REPEATS) * 1e3;
    if (!run->results) {
        printf("%-32s %-6s %7d %9.3f %7d %9.3f %6.2f\n", policy, work, tokens, short_ms,
               factor * tokens, long_ms, long_ms / short_ms);
        return;
    }
    cJSON *result = add_object(run->results);
    cJSON_AddStringToObject(result, "policy", policy);
    cJSON_AddStringToObject(result, "work", work);
    cJSON_AddNumberToObject(result, "short_tokens", tokens);
    cJSON_AddNumberToObject(result, "short_ms", short_ms);
    cJSON_AddNumberToObject(result, "long_tokens", factor * tokens);
    cJSON_AddNumberToObject(result, "long_ms", long_ms);
}

void bench_eviction(const bench_cache *cache, kvs_context *context, cJSON *results) {
    static const char *const policies[] = {
        "snapkv,budget=512", "graphkv,base=snapkv,budget=512", "cake,budget=512",
        "knorm,budget=512",  "graphkv,base=knorm,budget=512",  "keydiff,budget=512"};
    bench run = {.cache = cache, .context = context, .results = results};
    if (!results)
        printf("\nEviction with %s kernels\n%-32s %-6s %7s %9s %7s %9s %6s\n",
               kvs_context_kernels(context), "policy", "work", "tokens", "ms/layer", "tokens",
               "ms/layer", "ratio");
    compare(&run, policies[0], "step", time_step, STEP_FACTOR);
    for (size_t i = 0; i < sizeof policies / sizeof *policies; i++)
        compare(&run, policies[i], "evict", time_eviction, EVICT_FACTOR);
}
