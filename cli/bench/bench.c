/* kvskim bench: each kernel's speed as a share of this machine's limits. */
#include <stdio.h>
#include <stdlib.h>

#include "bench_cache.h"
#include "bench_eviction.h"
#include "bench_latent.h"
#include "bench_skim.h"
#include "bench_weights.h"
#include "machine.h"

static const char help[] =
    "usage: kvskim bench [options]\n"
    "\n"
    "Times attention on a made-up cache, and gives each result as a share of the memory bandwidth\n"
    "and the arithmetic peak that this machine reaches between the same repetitions. Then it\n"
    "times MLA rows at four times the depth, eviction at a short and a long length, and auto on\n"
    "packed rows, skim and certify against dense, from flat attention to sharp.\n"
    "\n"
    "  -t, --threads N   threads (default: one for each core)\n"
    "      --depth N     cached tokens (default: 16384)\n"
    "      --heads N     KV heads (default: 8)\n"
    "      --group N     query heads for each KV head (default: 4)\n"
    "      --width N     numbers in a head, a multiple of 32 (default: 128)\n"
    "      --json        print one JSON object\n"
    "\n"
    "KVSKIM_KERNELS=NAME times that tier alone.\n";

enum { MOST_REPEATS = 15, LEAST_REPEATS = 3 };
static const double case_seconds = 1.5;

typedef struct bench {
    kvs_context *context;
    bench_cache cache;
    int threads, stream_pattern;
    cJSON *results; /* NULL prints a table */
} bench;

typedef struct timing {
    double seconds, dense_seconds; /* for one layer */
    double stream, peak;           /* the machine's rates meanwhile */
    double bytes_read;
} timing;

static const char *const type_names[] = {[KVS_F32] = "f32",
                                         [KVS_F16] = "f16",
                                         [KVS_BF16] = "bf16",
                                         [KVS_Q8_0] = "q8_0",
                                         [KVS_Q4_0] = "q4_0"};

/* It reads the whole allocation, and so also leaves none of the timed rows in a CPU cache. */
static double stream_once(const bench *run, int pattern) {
    return stream_rate(run->cache.memory, run->cache.capacity, run->threads, pattern);
}

static double pick_stream_pattern(bench *run) {
    enum { TRIES = 5 };
    double rates[STREAM_PATTERNS][TRIES], best = 0;
    for (int i = 0; i < TRIES; i++) {
        for (int pattern = 0; pattern < STREAM_PATTERNS; pattern++)
            rates[pattern][i] = stream_once(run, pattern);
    }
    for (int pattern = 0; pattern < STREAM_PATTERNS; pattern++) {
        const double rate = median(rates[pattern], TRIES);
        if (rate <= best) continue;
        best = rate;
        run->stream_pattern = pattern;
    }
    return best;
}

static kvs_counters take_counters(const bench *run) {
    kvs_counters counters = {.size = sizeof counters};
    if (kvs_context_take_counters(run->context, &counters))
        fail("%s", kvs_context_error(run->context));
    return counters;
}

static timing time_case(bench *run, const kvs_policy *policy, int queries) {
    /* A long chunk is bound by arithmetic, so one layer tells as much as four. */
    const int layers = queries > 16 ? 1 : BENCH_LAYERS;
    double seconds[MOST_REPEATS], dense[MOST_REPEATS], stream[MOST_REPEATS], peak[MOST_REPEATS];
    kvs_counters counters;
    bench_cache_attend(&run->cache, run->context, policy, queries, layers);
    int count = 0;
    for (const double start = seconds_now();
         count < LEAST_REPEATS || (count < MOST_REPEATS && seconds_now() - start < case_seconds);
         count++) {
        peak[count] = (policy && queries > 1 ? byte_rate : fma_rate)(run->threads);
        dense[count] =
            policy ? bench_cache_attend(&run->cache, run->context, NULL, queries, layers) : 0;
        stream[count] = stream_once(run, run->stream_pattern);
        take_counters(run);
        seconds[count] = bench_cache_attend(&run->cache, run->context, policy, queries, layers);
        counters = take_counters(run);
    }
    const bench_shape *shape = &run->cache.shape;
    const double every_row =
        2.0 * (double)run->cache.views->key_token_stride * (shape->depth + queries);
    return (timing){.seconds = median(seconds, count) / layers,
                    .dense_seconds = median(dense, count) / layers,
                    .stream = median(stream, count),
                    .peak = median(peak, count),
                    .bytes_read = queries == 1 ? (double)counters.bytes_read / layers : every_row};
}

static void run_case(bench *run, const kvs_policy *policy, int queries) {
    const timing time = time_case(run, policy, queries);
    const bench_shape *shape = &run->cache.shape;
    const kvs_view *view = run->cache.views;
    const double dense_bytes = 2.0 * (double)view->key_token_stride * (shape->depth + queries);
    const double read_share = time.bytes_read / dense_bytes;
    const double visible = shape->depth + (queries + 1) / 2.0;
    const double flops =
        4.0 * queries * shape->heads * shape->group * shape->width * visible * read_share;
    const double bandwidth_share = time.bytes_read / time.seconds / time.stream;
    const double peak_share = flops / time.seconds / time.peak;
    const double index_share =
        (double)kvs_index_bytes(run->cache.indexes[0]) / (double)run->cache.layer_bytes;
    const char *kernels = kvs_context_kernels(run->context), *type = type_names[view->key_type];

    if (!run->results) {
        printf("%-7s %-5s %-17s %7d %10.3f %6.1f %9.0f%% %8.0f %7.0f%%\n", kernels, type,
               kvs_policy_text(policy), queries, time.seconds * 1e3,
               time.bytes_read / time.seconds * 1e-9, bandwidth_share * 100,
               flops / time.seconds * 1e-9, peak_share * 100);
        if (policy && queries > 1)
            printf("%14s%.2f times as fast as dense; its peak is that of bytes\n", "",
                   time.dense_seconds / time.seconds);
        if (policy && queries == 1)
            printf(
                "%14s%.2f times as fast as dense, reading %.1f%% of its bytes; the index is %.2f%% "
                "of the cache\n",
                "", time.dense_seconds / time.seconds, read_share * 100, index_share * 100);
        fflush(stdout);
        return;
    }
    cJSON *result = cJSON_CreateObject();
    cJSON_AddItemToArray(run->results, result);
    cJSON_AddStringToObject(result, "kernels", kernels);
    cJSON_AddStringToObject(result, "type", type);
    cJSON_AddStringToObject(result, "policy", kvs_policy_text(policy));
    cJSON_AddNumberToObject(result, "queries", queries);
    cJSON_AddNumberToObject(result, "ms_per_layer", time.seconds * 1e3);
    cJSON_AddNumberToObject(result, "gb_per_s", time.bytes_read / time.seconds * 1e-9);
    cJSON_AddNumberToObject(result, "bandwidth_share", bandwidth_share);
    cJSON_AddNumberToObject(result, "gflop_per_s", flops / time.seconds * 1e-9);
    cJSON_AddNumberToObject(result, "peak_share", peak_share);
    if (!policy) return;
    cJSON_AddNumberToObject(result, "speedup_over_dense", time.dense_seconds / time.seconds);
    cJSON_AddNumberToObject(result, "read_share", read_share);
    cJSON_AddNumberToObject(result, "index_share", index_share);
}

static void run_policy(bench *run, const char *text, int queries) {
    kvs_policy *policy;
    if (kvs_policy_parse(run->context, text, &policy)) fail("%s", kvs_context_error(run->context));
    run_case(run, policy, queries);
    kvs_policy_free(policy);
}

static void run_tier(bench *run, const char *kernels) {
    static const kvs_type types[] = {KVS_F32, KVS_BF16, KVS_Q4_0, KVS_Q8_0, KVS_F16};
    static const int chunks[] = {2, 3, 4, 8, 16, 64, BENCH_MOST_QUERIES};
    if (kvs_context_set_kernels(run->context, kernels)) fail("%s", kvs_context_error(run->context));
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        bench_cache_fill(&run->cache, run->context, types[i]);
        run_case(run, NULL, 1);
        if (types[i] == KVS_Q4_0 || types[i] == KVS_Q8_0) run_case(run, NULL, BENCH_MOST_QUERIES);
    }
    /* Integer prefill over the host's rows. Attention is flat here, so the first finds nothing to
     * skip. */
    run_policy(run, "auto", BENCH_MOST_QUERIES);
    run_policy(run, "auto,skip=0", BENCH_MOST_QUERIES);
    bench_cache_fill(&run->cache, run->context, KVS_F16);
    bench_cache_raise_quarter(&run->cache);
    run_policy(run, "moira", 1);
    for (size_t i = 0; i < sizeof chunks / sizeof *chunks; i++) run_case(run, NULL, chunks[i]);
}

/* The plain C tier is far slower than the rest, so it is timed only if it is asked for or alone. */
static void run_tiers(bench *run) {
    const char *forced = getenv("KVSKIM_KERNELS");
    if (forced) run_tier(run, forced);
    for (int i = kvs_kernels_name(1) ? 1 : 0; !forced && kvs_kernels_name(i); i++)
        run_tier(run, kvs_kernels_name(i));
}

int bench_main(int argc, char **argv) {
    enum { JSON = 256, DEPTH, HEADS, GROUP, WIDTH };
    static const struct option options[] = {
        {"threads", required_argument, NULL, 't'}, {"depth", required_argument, NULL, DEPTH},
        {"heads", required_argument, NULL, HEADS}, {"group", required_argument, NULL, GROUP},
        {"width", required_argument, NULL, WIDTH}, {"json", no_argument, NULL, JSON},
        {"help", no_argument, NULL, 'h'},          {0}};
    bench run = {.threads = default_threads()};
    bench_shape shape = {.depth = 16384, .heads = 8, .group = 4, .width = 128};
    bool json = false;
    for (int option; (option = next_option(argc, argv, ":ht:", options, help)) != -1;) {
        if (option == 't') run.threads = parse_count("--threads", optarg, 1, KVS_MAX_THREADS);
        if (option == DEPTH) shape.depth = parse_count("--depth", optarg, 256, 1 << 20);
        if (option == HEADS) shape.heads = parse_count("--heads", optarg, 1, 64);
        if (option == GROUP) shape.group = parse_count("--group", optarg, 1, 16);
        if (option == WIDTH) shape.width = parse_count("--width", optarg, 32, 1024);
        if (option == JSON) json = true;
    }
    if (optind < argc) fail_usage("bench takes no argument like '%s'", argv[optind]);
    if (shape.width % 32) fail_usage("--width must be a multiple of 32");
    if (kvs_context_create(NULL, &run.context)) fail("out of memory");
    if (kvs_context_set_threads(run.context, run.threads))
        fail("%s", kvs_context_error(run.context));
    bench_cache_open(&run.cache, run.context, shape);

    const double stream = pick_stream_pattern(&run) * 1e-9;
    double bursts[] = {fma_rate(run.threads), fma_rate(run.threads), fma_rate(run.threads)};
    const double peak = median(bursts, 3) * 1e-9;
    if (json) {
        cJSON *report = cJSON_CreateObject();
        cJSON_AddNumberToObject(report, "threads", run.threads);
        cJSON_AddNumberToObject(report, "depth", shape.depth);
        cJSON_AddNumberToObject(report, "heads", shape.heads);
        cJSON_AddNumberToObject(report, "group", shape.group);
        cJSON_AddNumberToObject(report, "width", shape.width);
        cJSON_AddNumberToObject(report, "stream_gb_per_s", stream);
        cJSON_AddNumberToObject(report, "peak_gflop_per_s", peak);
        run.results = cJSON_AddArrayToObject(report, "results");
        run_tiers(&run);
        bench_latent(run.context, run.threads, 4 * shape.depth,
                     cJSON_AddArrayToObject(report, "mla"));
        bench_eviction(&run.cache, run.context, cJSON_AddArrayToObject(report, "eviction"));
        bench_skim(&run.cache, run.context, run.threads, cJSON_AddArrayToObject(report, "skim"));
        bench_weights(run.context, run.threads, cJSON_AddArrayToObject(report, "weights"));
        print_json(report);
    } else {
        printf("%d threads stream %.1f GB/s and peak at %.0f GFLOP/s.\n"
               "%d layers of %d tokens; %d query and %d KV heads of %d.\n\n"
               "kernels rows  policy            queries   ms/layer   GB/s  of stream  GFLOP/s  of "
               "peak\n",
               run.threads, stream, peak, BENCH_LAYERS, shape.depth, shape.heads * shape.group,
               shape.heads, shape.width);
        run_tiers(&run);
        bench_latent(run.context, run.threads, 4 * shape.depth, NULL);
        bench_eviction(&run.cache, run.context, NULL);
        bench_skim(&run.cache, run.context, run.threads, NULL);
        bench_weights(run.context, run.threads, NULL);
    }
    bench_cache_close(&run.cache);
    kvs_context_free(run.context);
    return EXIT_SUCCESS;
}
