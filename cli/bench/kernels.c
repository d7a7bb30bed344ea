/* Attention's kernels, against the machine's limits as measured between the same repetitions. */
#include "machine.h"
#include "report.h"
#include "timings.h"

enum { MOST_REPEATS = 15, LEAST_REPEATS = 3 };
static const double case_seconds = 1.5;

static const char *const type_names[] = {[KVS_F32] = "f32",
                                         [KVS_F16] = "f16",
                                         [KVS_BF16] = "bf16",
                                         [KVS_Q8_0] = "q8_0",
                                         [KVS_Q4_0] = "q4_0"};

/* With no policy's text, it is dense. */
static void time_case(const bench *run, int pattern, const char *text, int queries) {
    kvs_policy *policy = text ? policy_of(run, text) : NULL;
    /* A long chunk is bound by arithmetic, so one layer tells as much as four. */
    const int layers = queries > 16 ? 1 : BENCH_LAYERS;
    double times[MOST_REPEATS], dense[MOST_REPEATS], stream[MOST_REPEATS], peak[MOST_REPEATS];
    cache_attend(run, policy, queries, layers);
    int count = 0;
    for (const double start = seconds_now();
         count < LEAST_REPEATS || (count < MOST_REPEATS && seconds_now() - start < case_seconds);
         count++) {
        peak[count] = (policy && queries > 1 ? byte_rate : fma_rate)(run->threads);
        dense[count] = policy ? cache_attend(run, NULL, queries, layers) : 0;
        /* It reads the whole allocation, and so also leaves none of the rows in a CPU cache. */
        stream[count] = stream_rate(run->memory, run->capacity, run->threads, pattern);
        take_counters(run);
        times[count] = cache_attend(run, policy, queries, layers);
    }
    const double seconds = median(times, count);
    const double every_row = 2.0 * (double)run->views->key_token_stride * (run->depth + queries);
    const double bytes = queries == 1 ? (double)take_counters(run).bytes_read / layers : every_row;
    const double visible = (run->depth + (queries + 1) / 2.0) * bytes / every_row;
    const double flops = 4.0 * queries * run->heads * run->group * run->width * visible / seconds;
    report_row(FIELDS(
        TEXT("kernels", kvs_context_kernels(run->context)),
        TEXT("type", type_names[run->views->key_type]), TEXT("policy", kvs_policy_text(policy)),
        NUMBER("queries", queries), NUMBER("ms_per_layer", seconds * 1e3),
        NUMBER("gb_per_s", bytes / seconds * 1e-9),
        NUMBER("bandwidth_share", bytes / seconds / median(stream, count)),
        NUMBER("gflop_per_s", flops * 1e-9), NUMBER("peak_share", flops / median(peak, count)),
        NUMBER("speedup_over_dense", policy ? median(dense, count) / seconds : 1),
        NUMBER("read_share", bytes / every_row),
        NUMBER("index_share",
               policy ? (double)kvs_index_bytes(*run->indexes) / (double)run->layer_bytes : 0)));
    kvs_policy_free(policy);
}

static void time_tier(bench *run, int pattern) {
    static const kvs_type types[] = {KVS_F32, KVS_BF16, KVS_Q4_0, KVS_Q8_0, KVS_F16};
    static const int chunks[] = {2, 3, 4, 8, 16, 64, BENCH_MOST_QUERIES};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        cache_fill(run, types[i]);
        time_case(run, pattern, NULL, 1);
        if (types[i] == KVS_Q4_0 || types[i] == KVS_Q8_0)
            time_case(run, pattern, NULL, BENCH_MOST_QUERIES);
    }
    /* Integer prefill over the host's rows. Attention is flat here, so the first finds nothing to
     * skip. */
    time_case(run, pattern, "auto", BENCH_MOST_QUERIES);
    time_case(run, pattern, "auto,skip=0", BENCH_MOST_QUERIES);
    cache_fill(run, KVS_F16);
    cache_raise_quarter(run);
    time_case(run, pattern, "moira", 1);
    for (size_t i = 0; i < sizeof chunks / sizeof *chunks; i++)
        time_case(run, pattern, NULL, chunks[i]);
}

/* The plain C tier is far slower than the rest, so it is timed only if it is asked for or alone. */
void time_tiers(bench *run, int pattern) {
    report_section("results",
                   "Each kernel, against those limits. For auto, the peak is that of bytes");
    cache_draw_queries(run, 0);
    const bool forced = getenv("KVSKIM_KERNELS");
    if (forced) time_tier(run, pattern);
    for (int i = kvs_kernels_name(1) ? 1 : 0; !forced && kvs_kernels_name(i); i++) {
        check(run, kvs_context_set_kernels(run->context, kvs_kernels_name(i)));
        time_tier(run, pattern);
    }
}

void time_latent(const bench *run) {
    enum { CONTENT = 512, WIDTH = CONTENT + 64, LEAST_HEADS = 16, MOST_HEADS = 128 };
    const int32_t tokens = 4 * run->depth;
    const size_t row_bytes = WIDTH * sizeof(uint16_t), query_bytes = WIDTH * sizeof(float);
    uint8_t *rows = allocate(tokens, row_bytes);
    float *queries = allocate(MOST_HEADS, query_bytes), *out = allocate(MOST_HEADS, query_bytes);
    fill_random(rows, tokens * row_bytes, KVS_BF16);
    fill_random((uint8_t *)queries, MOST_HEADS * query_bytes, KVS_F32);
    const kvs_view view = {.size = sizeof view,
                           .keys = rows,
                           .values = rows,
                           .key_token_stride = row_bytes,
                           .value_token_stride = row_bytes,
                           .key_type = KVS_BF16,
                           .value_type = KVS_BF16,
                           .key_width = WIDTH,
                           .value_width = CONTENT,
                           .blocks = 1,
                           .block_tokens = tokens,
                           .heads = 1};
    kvs_batch batch = {.size = sizeof batch,
                       .queries = queries,
                       .query_head_stride = query_bytes,
                       .lengths = &tokens,
                       .sequences = 1,
                       .scale = 0.072F};
    report_section("mla", "MLA steps on bf16 rows of 512 + 64");
    for (batch.query_heads = LEAST_HEADS; batch.query_heads <= MOST_HEADS; batch.query_heads *= 2) {
        double times[MOST_REPEATS], peaks[MOST_REPEATS];
        for (int i = 0; i < MOST_REPEATS; i++) {
            peaks[i] = fma_rate(run->threads);
            const double start = seconds_now();
            check(run, kvs_attend(run->context, NULL, NULL, &view, &batch, out, NULL));
            times[i] = seconds_now() - start;
        }
        const double seconds = median(times, MOST_REPEATS),
                     flops = 2.0 * (WIDTH + CONTENT) * batch.query_heads * tokens / seconds;
        report_row(FIELDS(TEXT("kernels", kvs_context_kernels(run->context)),
                          NUMBER("heads", batch.query_heads), NUMBER("tokens", tokens),
                          NUMBER("ms_per_layer", seconds * 1e3),
                          NUMBER("gflop_per_s", flops * 1e-9),
                          NUMBER("peak_share", flops / median(peaks, MOST_REPEATS))));
    }
    free(rows);
    free(queries);
    free(out);
}
