/* kvskim bench: how fast dense and auto are here, and each kernel against the machine's limits. */
#include "machine.h"
#include "report.h"
#include "timings.h"

static const char help[] =
    "usage: kvskim bench [options]\n"
    "\n"
    "Times attention on a made-up cache, and first says how fast dense and auto are on this\n"
    "machine. The details take a few minutes: each kernel as a share of the memory bandwidth and\n"
    "the arithmetic peak, MLA rows, eviction, the lossy policies from flat attention to sharp,\n"
    "and the products of quantised weights.\n"
    "\n"
    "  -t, --threads N   threads (default: one for each core)\n"
    "      --depth N     cached tokens (default: 16384)\n"
    "      --heads N     KV heads (default: 8)\n"
    "      --group N     query heads for each KV head (default: 4)\n"
    "      --width N     numbers in a head, a multiple of 32 (default: 128)\n"
    "      --json        print one JSON object\n"
    "\n"
    "KVSKIM_KERNELS=NAME times that tier alone.\n";

/* Returns the best pattern's bytes per second. */
static double pick_stream_pattern(const bench *run, int *chosen) {
    enum { TRIES = 5 };
    double rates[STREAM_PATTERNS][TRIES], best = 0;
    for (int i = 0; i < TRIES; i++) {
        for (int pattern = 0; pattern < STREAM_PATTERNS; pattern++)
            rates[pattern][i] = stream_rate(run->memory, run->capacity, run->threads, pattern);
    }
    for (int pattern = 0; pattern < STREAM_PATTERNS; pattern++) {
        const double rate = median(rates[pattern], TRIES);
        if (rate > best) best = rate, *chosen = pattern;
    }
    return best;
}

int bench_main(int argc, char **argv) {
    enum { JSON = 256, DEPTH, HEADS, GROUP, WIDTH };
    static const struct option options[] = {
        {"threads", required_argument, NULL, 't'}, {"depth", required_argument, NULL, DEPTH},
        {"heads", required_argument, NULL, HEADS}, {"group", required_argument, NULL, GROUP},
        {"width", required_argument, NULL, WIDTH}, {"json", no_argument, NULL, JSON},
        {"help", no_argument, NULL, 'h'},          {0}};
    bench run = {
        .threads = default_threads(), .depth = 16384, .heads = 8, .group = 4, .width = 128};
    bool json = false;
    for (int option; (option = next_option(argc, argv, ":ht:", options, help)) != -1;) {
        if (option == 't') run.threads = parse_count("--threads", optarg, 1, KVS_MAX_THREADS);
        if (option == DEPTH) run.depth = parse_count("--depth", optarg, 256, 1 << 20);
        if (option == HEADS) run.heads = parse_count("--heads", optarg, 1, 64);
        if (option == GROUP) run.group = parse_count("--group", optarg, 1, 16);
        if (option == WIDTH) run.width = parse_count("--width", optarg, 32, 1024);
        if (option == JSON) json = true;
    }
    if (optind < argc) fail_usage("bench takes no argument like '%s'", argv[optind]);
    if (run.width % 32) fail_usage("--width must be a multiple of 32");
#ifndef _OPENMP
    fputs("kvskim: this build has no OpenMP, so bench runs on one thread\n", stderr);
    run.threads = 1;
#endif
    cache_open(&run);

    int pattern = 0;
    const double stream = pick_stream_pattern(&run, &pattern) * 1e-9;
    double bursts[] = {fma_rate(run.threads), fma_rate(run.threads), fma_rate(run.threads)};
    const double peak = median(bursts, 3) * 1e-9;
    report_open(json, FIELDS(NUMBER("threads", run.threads), NUMBER("depth", run.depth),
                             NUMBER("heads", run.heads), NUMBER("group", run.group),
                             NUMBER("width", run.width), NUMBER("stream_gb_per_s", stream),
                             NUMBER("peak_gflop_per_s", peak)));
    report_note("A made-up cache of %d tokens, with %d query and %d KV heads of %d. Threads: %d. "
                "Kernels: %s.\n",
                run.depth, run.heads * run.group, run.heads, run.width, run.threads,
                kvs_context_kernels(run.context));
    time_overview(&run);
    report_note("\nThe rest is detail. This machine streams %.1f GB/s and peaks at %.0f GFLOP/s.\n",
                stream, peak);
    time_tiers(&run, pattern);
    time_latent(&run);
    time_evictions(&run);
    time_skims(&run);
    time_weights(&run);
    report_close();
    cache_close(&run);
    return EXIT_SUCCESS;
}
