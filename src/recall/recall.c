/* What the page selectors share: scoring summaries, and cutting off the lightest pages. */
#include "recall/recall.h"

#include "kernels/half.h"

int kvs_score_pages(const kvs_choice *choice, int first, kvs_probe *probe) {
    const int width = choice->width, lanes = kvs_min(KVS_QUAD, choice->group - first);
    const size_t stride = kvs_padded(2 * width);
    memset(choice->probes, 0, lanes * stride * sizeof *choice->probes);
    for (int lane = 0; lane < lanes; lane++) {
        const float *query =
            (const float *)(choice->queries + (first + lane) * choice->query_stride);
        float *factors = choice->probes + lane * stride;
        for (int i = 0; i < width; i++)
            probe(choice->scale * query[i], &factors[i], &factors[width + i]);
    }
    enum { PREFETCH_PAGES = 16 };
    const kvs_rows summaries = {.at = choice->summaries,
                                .ahead = choice->summaries + PREFETCH_PAGES,
                                .count = choice->pages,
                                .width = 2 * width,
                                .type = KVS_F16};
    choice->kernels->score(&summaries, choice->probes, lanes, choice->scores);
    return lanes;
}

/* Floats that are not negative order like their bits, so this is a radix select from the top byte
 * down. Each round drops the bins that the allowance covers and goes on inside the next one. */
void kvs_drop_lightest(const kvs_choice *choice, double allowance, bool by_count) {
    enum { BINS = 256, FEW = 2 };
    const float *weights = choice->weights;
    int *undecided = choice->undecided, count = choice->pages;
    for (int page = 0; page < count; page++) undecided[page] = page;

    for (int shift = 23; count >= FEW && shift > -8; shift -= 8) {
        const int bits = kvs_max(shift, 0);
        double costs[BINS] = {0};
        for (int i = 0; i < count; i++) {
            const float weight = weights[undecided[i]];
            costs[(kvs_float_bits(weight) >> bits) % BINS] += by_count ? 1 : weight;
        }
        unsigned boundary = 0;
        for (; boundary < BINS && costs[boundary] <= allowance; boundary++)
            allowance -= costs[boundary];
        int remaining = 0;
        for (int i = 0; i < count; i++) {
            const int page = undecided[i];
            const unsigned bin = (kvs_float_bits(weights[page]) >> bits) % BINS;
            choice->chosen[page] = bin >= boundary;
            undecided[remaining] = page;
            remaining += bin == boundary;
        }
        count = remaining;
    }
    /* What is left is tied. Earlier pages go first. */
    for (int i = 0; i < count; i++) {
        allowance -= by_count ? 1 : weights[undecided[i]];
        choice->chosen[undecided[i]] = !(allowance >= 0);
    }
}
