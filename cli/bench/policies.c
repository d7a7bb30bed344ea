/* Lossy policies against dense, in turns on the same f16 rows. */
#include "machine.h"
#include "report.h"
#include "timings.h"

enum { REPEATS = 21, CHUNK_REPEATS = 3, LEAST_TOKENS = 1024, FLUSHED_BYTES = 128 << 20 };

typedef struct comparison {
    double dense, own, ratio; /* medians of the seconds for a layer, and of own over dense */
    double read_share;
} comparison;

/* A model's weights leave no rows in the CPU's cache from one token to the next. */
static double time_cold(const bench *run, const kvs_policy *policy, int queries) {
    const size_t bytes = run->capacity < FLUSHED_BYTES ? run->capacity : FLUSHED_BYTES;
    stream_rate(run->memory + run->capacity - bytes, bytes, run->threads, 0);
    return cache_attend(run, policy, queries, queries > 1 ? 1 : BENCH_LAYERS);
}

static comparison compare(const bench *run, const kvs_policy *policy, int queries) {
    const int repeats = queries > 1 ? CHUNK_REPEATS : REPEATS;
    double dense[REPEATS], own[REPEATS], ratios[REPEATS];
    time_cold(run, policy, queries);
    for (int i = 0; i < repeats; i++) {
        dense[i] = time_cold(run, NULL, queries);
        take_counters(run);
        own[i] = time_cold(run, policy, queries);
        ratios[i] = own[i] / dense[i];
    }
    const kvs_counters counters = take_counters(run);
    return (comparison){median(dense, repeats), median(own, repeats), median(ratios, repeats),
                        (double)counters.bytes_read / (double)counters.bytes_dense};
}

static void report_speed(const char *policy, double chunk, double step, double bytes) {
    enum { MODEL_LAYERS = 32 };
    report_row(FIELDS(TEXT("policy", policy),
                      NUMBER("prompt_tokens_per_s", BENCH_MOST_QUERIES / chunk / MODEL_LAYERS),
                      NUMBER("decode_tokens_per_s", 1 / step / MODEL_LAYERS),
                      NUMBER("cache_mb", bytes * MODEL_LAYERS * 1e-6)));
}

void time_overview(bench *run) {
    enum { SPREAD = 3 };
    report_section("overview", "What attention alone allows a model with 32 such layers");
    kvs_policy *policy = policy_of(run, "auto");
    cache_fill(run, KVS_F16);
    cache_draw_queries(run, SPREAD);
    cache_pack(run, policy);
    kvs_pack_info packed = {.size = sizeof packed};
    check(run, kvs_pack_describe(run->context, run->pack, 0, &packed));
    const comparison chunk = compare(run, policy, BENCH_MOST_QUERIES),
                     step = compare(run, policy, 1);
    const double token_bytes = 2.0 * (double)run->views->key_token_stride;
    const double whole = token_bytes * run->depth,
                 held = (double)packed.bytes_resident + token_bytes * (run->depth - packed.tokens);
    report_speed("dense", chunk.dense, step.dense, whole);
    report_speed("auto", chunk.own, step.own, held);
    report_note(
        "Here auto reads a prompt %.1f times as fast as dense, and decodes %.1f times as fast, "
        "in %.0f%% of\nthe memory. A model's weights take time too: kvskim eval measures yours.\n",
        chunk.dense / chunk.own, step.dense / step.own, 100 * held / whole);
    cache_pack(run, NULL);
    kvs_policy_free(policy);
}

static void time_spreads(bench *run, const kvs_policy *policy) {
    static const float spreads[] = {0.5F, 2, 3, 4, 5, 7};
    for (size_t i = 0; i < sizeof spreads / sizeof *spreads; i++) {
        cache_draw_queries(run, spreads[i]);
        cache_pack(run, policy);
        const comparison step = compare(run, policy, 1);
        cache_pack(run, NULL);
        report_row(FIELDS(TEXT("policy", kvs_policy_text(policy)), NUMBER("tokens", run->depth),
                          NUMBER("logit_spread", spreads[i]), NUMBER("time_over_dense", step.ratio),
                          NUMBER("read_share", step.read_share)));
    }
}

void time_skims(bench *run) {
    static const char *const policies[] = {"auto", "skim", "skim,certify=0.01", "skim,certify=0.05",
                                           "skim,certify=0.2"};
    report_section("skim", "Decode steps, from flat attention to sharp");
    cache_fill(run, KVS_F16);
    for (size_t i = 0; i < sizeof policies / sizeof *policies; i++) {
        kvs_policy *policy = policy_of(run, policies[i]);
        for (bench shorter = *run; shorter.depth >= LEAST_TOKENS; shorter.depth /= 4)
            time_spreads(&shorter, policy);
        kvs_policy_free(policy);
    }
}
