/* The product of each type of quantised weights with a prompt's activations. */
#include "kvskim_weights.h"
#include "machine.h"
#include "report.h"
#include "timings.h"

enum { ROWS = 11008, WIDTH = 2048, TOKENS = 512, REPEATS = 5 };

/* The median share of the peak, or 0 if these kernels have no such product. */
static double time_product(const bench *run, const kvs_product *product) {
    double shares[REPEATS];
    for (int i = 0; i < REPEATS; i++) {
        const double peak = byte_rate(run->threads), start = seconds_now();
        if (kvs_multiply(run->context, product)) return 0;
        shares[i] = 2.0 * ROWS * WIDTH * TOKENS / (seconds_now() - start) / peak;
    }
    return median(shares, REPEATS);
}

void time_weights(const bench *run) {
    static const struct {
        const char *name;
        size_t bytes; /* of 256 weights */
    } types[] = {[KVS_WEIGHTS_Q8_0] = {"q8_0", 272},    [KVS_WEIGHTS_Q4_0] = {"q4_0", 144},
                 [KVS_WEIGHTS_MXFP4] = {"mxfp4", 136},  [KVS_WEIGHTS_Q4_K] = {"q4_K", 144},
                 [KVS_WEIGHTS_Q5_K] = {"q5_K", 176},    [KVS_WEIGHTS_Q6_K] = {"q6_K", 210},
                 [KVS_WEIGHTS_IQ4_XS] = {"iq4_xs", 136}};
    const size_t most_bytes = types[KVS_WEIGHTS_Q8_0].bytes * ROWS * WIDTH / 256;
    float *inputs = allocate((size_t)TOKENS * WIDTH, sizeof *inputs);
    uint8_t *weights = allocate(most_bytes, 1);
    fill_random((uint8_t *)inputs, sizeof *inputs * TOKENS * WIDTH, KVS_F32);
    /* Wherever a type has its scales, these bytes make normal numbers of them. */
    for (size_t i = 0; i < most_bytes; i++) weights[i] = 0x30 + i % 61;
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
    report_section("weights",
                   "Weights of 11008 by 2048, for 512 tokens, against the peak for bytes");
    for (; product.type < sizeof types / sizeof *types; product.type++) {
        product.row_stride = types[product.type].bytes * WIDTH / 256;
        const double share = time_product(run, &product);
        if (share)
            report_row(FIELDS(TEXT("kernels", kvs_context_kernels(run->context)),
                              TEXT("type", types[product.type].name), NUMBER("peak_share", share)));
    }
    free(inputs);
    free(weights);
    free(product.outputs);
}
