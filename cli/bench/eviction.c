/* How the time of an eviction, and of a step after it, grows with the prompt. */
#include "report.h"
#include "timings.h"

enum { REPEATS = 7, STEPS = 100, WINDOW = 32, STEP_FACTOR = 8, EVICT_FACTOR = 10 };

static void attend(const bench *run, kvs_store *store, int32_t queries) {
    kvs_batch batch = cache_batch(run);
    batch.query_counts = &queries;
    check(run, kvs_store_attend(run->context, store, 0, &batch, run->out, NULL));
}

/* On one layer, made of the cache's layers end to end. */
static double time_once(const bench *run, const kvs_policy *policy, int tokens, bool steps) {
    kvs_store *store;
    check(run, kvs_store_create(run->context, policy, 1, &store));
    for (int done = 0; done < tokens; done += run->depth)
        check(run, kvs_store_append(run->context, store, 0, &run->views[done / run->depth], NULL,
                                    tokens - done < run->depth ? tokens - done : run->depth));
    attend(run, store, WINDOW);
    double start = seconds_now(), seconds[STEPS];
    check(run, kvs_store_evict(run->context, store, 0, NULL));
    *seconds = seconds_now() - start;
    for (int i = 0; steps && i < STEPS; i++) {
        start = seconds_now();
        check(run, kvs_store_append(run->context, store, 0, run->views, NULL, 1));
        attend(run, store, 1);
        seconds[i] = seconds_now() - start;
    }
    kvs_store_free(store);
    return median(seconds, steps ? STEPS : 1);
}

static void compare(const bench *run, const char *text, bool steps) {
    const int few = run->depth / 4, many = few * (steps ? STEP_FACTOR : EVICT_FACTOR);
    double short_times[REPEATS], long_times[REPEATS];
    kvs_policy *policy = policy_of(run, text);
    for (int i = 0; i < REPEATS; i++) {
        short_times[i] = time_once(run, policy, few, steps);
        long_times[i] = time_once(run, policy, many, steps);
    }
    kvs_policy_free(policy);
    report_row(
        FIELDS(TEXT("policy", text), TEXT("work", steps ? "step" : "evict"),
               NUMBER("short_tokens", few), NUMBER("short_ms", median(short_times, REPEATS) * 1e3),
               NUMBER("long_tokens", many), NUMBER("long_ms", median(long_times, REPEATS) * 1e3)));
}

void time_evictions(const bench *run) {
    static const char *const policies[] = {
        "snapkv,budget=512", "graphkv,base=snapkv,budget=512", "cake,budget=512",
        "knorm,budget=512",  "graphkv,base=knorm,budget=512",  "keydiff,budget=512"};
    report_section("eviction", "Eviction in one layer, and a step after it");
    compare(run, policies[0], true);
    for (size_t i = 0; i < sizeof policies / sizeof *policies; i++)
        compare(run, policies[i], false);
}
