#include "bench_weights.h"

#include "ggml.h"
#include "kvskim_weights.h"
#include "machine.h"
#include "random.h"

enum { ROWS = 11008, WIDTH = 2048, TOKENS = 512, REPEATS = 5 };

/* The median share of the peak, or 0 if these kernels have no such product. */
static double time_product(kvs_context *context, int threads, const kvs_product *product) {
    double shares[REPEATS];
    for (int i = 0; i < REPEATS; i++) {
        const double peak = byte_rate(threads), start = seconds_now();
        if (kvs_multiply(context, product)) return 0;
        shares[i] = 2.0 * ROWS * WIDTH * TOKENS / (seconds_now() - start) / peak;
    }
    return median(shares, REPEATS);
}

void bench_weights(kvs_context *context, int threads, cJSON *results) {
    static const enum ggml_type types[] = {
        [KVS_WEIGHTS_Q8_0] = GGML_TYPE_Q8_0,    [KVS_WEIGHTS_Q4_0] = GGML_TYPE_Q4_0,
        [KVS_WEIGHTS_MXFP4] = GGML_TYPE_MXFP4,  [KVS_WEIGHTS_Q4_K] = GGML_TYPE_Q4_K,
        [KVS_WEIGHTS_Q5_K] = GGML_TYPE_Q5_K,    [KVS_WEIGHTS_Q6_K] = GGML_TYPE_Q6_K,
        [KVS_WEIGHTS_IQ4_XS] = GGML_TYPE_IQ4_XS};
    float *inputs = allocate((size_t)TOKENS * WIDTH, sizeof *inputs);
    uint8_t *weights = allocate(ROWS, ggml_row_size(GGML_TYPE_Q8_0, WIDTH));
    kvs_product product = {.size = sizeof product,
                           .weights = weights,
                           .inputs = inputs,
                           .input_stride = WIDTH * sizeof *inputs,
                           .outputs = allocate((size_t)TOKENS * ROWS, sizeof(float)),
                           .output_stride = ROWS * sizeof(float),
                           .matrices = 1,
                           .rows = ROWS,
                           .width = WIDTH,
                           .tokens = TOKENS,
                           .slots = 1};
    uint64_t random = 1;
    for (int i = 0; i < TOKENS * WIDTH; i++) inputs[i] = random_signed(&random);
    if (!results)
        printf("\nWeights: %d by %d, for %d tokens\nkernels type    of the peak for bytes\n", ROWS,
               WIDTH, TOKENS);
    for (; product.type < sizeof types / sizeof *types; product.type++) {
        const enum ggml_type type = types[product.type];
        product.row_stride = ggml_quantize_chunk(type, inputs, weights, 0, 1, WIDTH, NULL);
        for (size_t i = product.row_stride; i < ROWS * product.row_stride; i++)
            weights[i] = weights[i - product.row_stride];
        const double share = time_product(context, threads, &product);
        if (share && !results)
            printf("%-7s %-7s %3.0f%%\n", kvs_context_kernels(context), ggml_type_name(type),
                   100 * share);
        if (!share || !results) continue;
        cJSON *result = add_object(results);
        cJSON_AddStringToObject(result, "kernels", kvs_context_kernels(context));
        cJSON_AddStringToObject(result, "type", ggml_type_name(type));
        cJSON_AddNumberToObject(result, "peak_share", share);
    }
    free(inputs);
    free(weights);
    free(product.outputs);
}
