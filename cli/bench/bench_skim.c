#include "bench_skim.h"

#include <math.h>

#include "machine.h"
#include "random.h"

enum { REPEATS = 21, LEAST_TOKENS = 1024, FLUSHED_BYTES = 128 << 20 };

static const char *const policies[] = {"auto", "skim", "skim,certify=0.01", "skim,certify=0.05",
                                       "skim,certify=0.2"};
/* Standard deviations of the logits. */
static const float spreads[] = {0.5F, 2, 3, 4, 5, 7};
enum { SPREADS = sizeof spreads / sizeof *spreads };

typedef struct bench {
    bench_cache *cache;
    kvs_context *context;
    kvs_policy *policy;
    int threads;
    cJSON *results;
} bench;

static void spread_queries(const bench_cache *cache, float spread) {
    /* The cache's numbers have a mean square of 7/12, and these of 1/3. */
    const float factor = spread * sqrtf(36.0F / 7);
    const bench_shape *shape = &cache->shape;
    uint64_t seed = 4;
    for (int i = 0; i < shape->heads * shape->group * shape->width; i++)
        cache->queries[i] = factor * random_signed(&seed);
}

/* A model's weights leave no rows in the CPU's cache from one token to the next. */
static double time_cold(const bench *run, const kvs_policy *policy) {
    const bench_cache *cache = run->cache;
    const size_t bytes = cache->capacity < FLUSHED_BYTES ? cache->capacity : FLUSHED_BYTES;
    stream_rate(cache->memory + cache->capacity - bytes, bytes, run->threads, 0);
    return bench_cache_attend(run->cache, run->context, policy, 1, BENCH_LAYERS);
}

static void run_case(const bench *run, float spread) {
    kvs_counters counters = {.size = sizeof counters};
    double ratios[REPEATS];
    spread_queries(run->cache, spread);
    bench_cache_pack(run->cache, run->context, run->policy);
    time_cold(run, run->policy);
    for (int i = 0; i < REPEATS; i++) {
        const double dense = time_cold(run, NULL);
        kvs_context_take_counters(run->context, &counters);
        ratios[i] = time_cold(run, run->policy) / dense;
    }
    kvs_context_take_counters(run->context, &counters);
    bench_cache_pack(run->cache, run->context, NULL);
    const double read_share = (double)counters.bytes_read / (double)counters.bytes_dense;
    if (!run->results) {
        printf("  %4.2f %3.0f%%", median(ratios, REPEATS), 100 * read_share);
        return;
    }
    cJSON *result = add_object(run->results);
    cJSON_AddStringToObject(result, "policy", kvs_policy_text(run->policy));
    cJSON_AddNumberToObject(result, "tokens", run->cache->shape.depth);
    cJSON_AddNumberToObject(result, "logit_spread", spread);
    cJSON_AddNumberToObject(result, "time_over_dense", median(ratios, REPEATS));
    cJSON_AddNumberToObject(result, "read_share", read_share);
}

static void run_lengths(bench run) {
    bench_cache shortened = *run.cache;
    run.cache = &shortened;
    for (; shortened.shape.depth >= LEAST_TOKENS; shortened.shape.depth /= 4) {
        if (!run.results) printf("%-17s %7d", kvs_policy_text(run.policy), shortened.shape.depth);
        for (int i = 0; i < SPREADS; i++) run_case(&run, spreads[i]);
        if (!run.results) printf("\n");
    }
}

void bench_skim(bench_cache *cache, kvs_context *context, int threads, cJSON *results) {
    bench run = {.cache = cache, .context = context, .threads = threads, .results = results};
    bench_cache_fill(cache, context, KVS_F16);
    if (!results) {
        printf("\nTime and bytes over dense's, by the standard deviation of the logits\n"
               "policy             tokens");
        for (int i = 0; i < SPREADS; i++) printf("%11g", spreads[i]);
        printf("\n");
    }
    for (size_t i = 0; i < sizeof policies / sizeof *policies; i++) {
        if (kvs_policy_parse(context, policies[i], &run.policy))
            fail("%s", kvs_context_error(context));
        run_lengths(run);
        kvs_policy_free(run.policy);
    }
}
