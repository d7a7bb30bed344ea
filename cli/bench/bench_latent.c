#include "bench_latent.h"

#include <stdlib.h>

#include "machine.h"
#include "random.h"

enum { CONTENT = 512, WIDTH = CONTENT + 64, LEAST_HEADS = 16, MOST_HEADS = 128, REPEATS = 15 };

typedef struct timing {
    double seconds, peak;
} timing;

static timing time_step(kvs_context *context, int threads, const kvs_view *view,
                        const kvs_batch *batch, float *out) {
    double seconds[REPEATS], peaks[REPEATS];
    for (int i = 0; i < REPEATS; i++) {
        peaks[i] = fma_rate(threads);
        const double start = seconds_now();
        if (kvs_attend(context, NULL, NULL, view, batch, out, NULL))
            fail("%s", kvs_context_error(context));
        seconds[i] = seconds_now() - start;
    }
    return (timing){median(seconds, REPEATS), median(peaks, REPEATS)};
}

static void report(const kvs_context *context, int heads, int tokens, timing time, cJSON *results) {
    const double rate = 2.0 * (WIDTH + CONTENT) * heads * tokens / time.seconds;
    if (!results) {
        printf("%-7s %5d %10.3f %8.0f %7.0f%%\n", kvs_context_kernels(context), heads,
               time.seconds * 1e3, rate * 1e-9, 100 * rate / time.peak);
        return;
    }
    cJSON *result = add_object(results);
    cJSON_AddStringToObject(result, "kernels", kvs_context_kernels(context));
    cJSON_AddNumberToObject(result, "heads", heads);
    cJSON_AddNumberToObject(result, "tokens", tokens);
    cJSON_AddNumberToObject(result, "ms_per_layer", time.seconds * 1e3);
    cJSON_AddNumberToObject(result, "gflop_per_s", rate * 1e-9);
    cJSON_AddNumberToObject(result, "peak_share", rate / time.peak);
}

void bench_latent(kvs_context *context, int threads, int32_t tokens, cJSON *results) {
    enum { BF16_HALF = 0x3F00, SIGN_AND_FRACTION = 0x80FF };
    uint16_t *rows = allocate((size_t)tokens * WIDTH, sizeof *rows);
    float *queries = allocate((size_t)MOST_HEADS * WIDTH, sizeof *queries);
    float *out = allocate((size_t)MOST_HEADS * CONTENT, sizeof *out);
    uint64_t random = 1;
    for (size_t i = 0; i < (size_t)tokens * WIDTH; i++)
        rows[i] = BF16_HALF | (random_next(&random) & SIGN_AND_FRACTION);
    for (int i = 0; i < MOST_HEADS * WIDTH; i++) queries[i] = random_signed(&random);
    const kvs_view view = {.size = sizeof view,
                           .keys = rows,
                           .values = rows,
                           .key_token_stride = WIDTH * sizeof *rows,
                           .value_token_stride = WIDTH * sizeof *rows,
                           .key_type = KVS_BF16,
                           .value_type = KVS_BF16,
                           .key_width = WIDTH,
                           .value_width = CONTENT,
                           .blocks = 1,
                           .block_tokens = tokens,
                           .heads = 1};
    kvs_batch batch = {.size = sizeof batch,
                       .queries = queries,
                       .query_head_stride = WIDTH * sizeof *queries,
                       .lengths = &tokens,
                       .sequences = 1,
                       .scale = 0.072F};
    if (!results)
        printf("\nMLA: %d bf16 rows of %d + %d\nkernels heads   ms/layer  GFLOP/s  of peak\n",
               tokens, CONTENT, WIDTH - CONTENT);
    for (batch.query_heads = LEAST_HEADS; batch.query_heads <= MOST_HEADS; batch.query_heads *= 2)
        report(context, batch.query_heads, tokens, time_step(context, threads, &view, &batch, out),
               results);
    free(rows);
    free(queries);
    free(out);
}
