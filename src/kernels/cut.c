#include "kernels/cut.h"

static inline double cost_of(uint32_t key, bool by_count) {
    const uint32_t sign = UINT32_C(1) << 31;
    return by_count ? 1 : key & sign ? kvs_float_from_bits(key ^ sign) : INFINITY;
}

/* A radix select. Each round spreads the undecided keys' range over the digits, drops those that
 * the allowance covers, and goes on inside the next one. */
KVS_INLINE void drop_lightest(uint32_t *keys, size_t count, double allowance, bool by_count) {
    enum { DIGIT_BITS = 6, DIGITS = 1 << DIGIT_BITS, FEW = 512 };
    uint32_t low = UINT32_MAX, high = 0, few[FEW + 1];
    for (size_t i = 0; i < count; i++) {
        low = keys[i] < low ? keys[i] : low;
        high = keys[i] > high ? keys[i] : high;
    }
    const uint32_t *left = keys;
    for (size_t undecided = count; low < high && undecided > 1;) {
        const int shift = kvs_max(32 - __builtin_clz(high - low) - DIGIT_BITS, 0);
        double costs[DIGITS + 1] = {0};
        for (size_t i = 0; i < undecided; i++)
            costs[left[i] - low <= high - low ? (left[i] - low) >> shift : DIGITS] +=
                cost_of(left[i], by_count);
        uint32_t digit = 0;
        for (; digit < (high - low) >> shift && costs[digit] <= allowance; digit++)
            allowance -= costs[digit];
        low += digit << shift;
        if ((high - low) >> shift) high = low + ((UINT32_C(1) << shift) - 1);
        size_t within = 0;
        for (size_t i = 0; i < undecided && within <= FEW; i++) {
            const uint32_t key = left[i];
            few[within] = key;
            within += key - low <= high - low;
        }
        if (within <= FEW) left = few, undecided = within;
    }
    for (size_t i = 0; i < count; i++) {
        if (keys[i] - low <= high - low) {
            allowance -= cost_of(keys[i], by_count);
            if (!(allowance >= 0) && keys[i] != KVS_DROPPED) keys[i] = KVS_KEPT;
        }
        keys[i] |= -(uint32_t)(keys[i] > high);
    }
}

void kvs_top_k(uint32_t *keys, size_t count, size_t wanted) {
    drop_lightest(keys, count, (double)count - (double)wanted, true);
}

void kvs_top_p(uint32_t *keys, size_t count, double allowance) {
    drop_lightest(keys, count, allowance, false);
}

/* A bin is an eighth of an octave. Bin 0 takes the weights under allowance / weights, which can all
 * be dropped, so only the few others need to be counted one by one. */
enum { BIN_SHIFT = 20 };

static uint32_t first_edge(kvs_bins bins) {
    return kvs_float_bits(bins.allowance / (float)bins.weights);
}

void kvs_tally(const kvs_kernels *kernels, kvs_bins bins, const float *weights, int pages,
               int page_rows, kvs_histogram *histogram) {
    const uint32_t edge = first_edge(bins);
    *histogram = (kvs_histogram){{0}};
    for (int first = 0; first < pages; first += KVS_PAGE) {
        const int count = kvs_min(KVS_PAGE, pages - first);
        uint64_t light[KVS_PAGE];
        memset(light, 0xFF, sizeof light);
        histogram->masses[0] +=
            kernels->unmark_heavy(weights, count, page_rows, kvs_float_from_bits(edge), light);
        for (int page = 0; page < count; page++, weights += page_rows) {
            for (uint64_t rows = ~light[page] & kvs_low_bits(page_rows); rows; rows &= rows - 1) {
                const float weight = weights[__builtin_ctzll(rows)];
                const int bin = 1 + (int)((kvs_float_bits(weight) - edge) >> BIN_SHIFT);
                histogram->masses[kvs_min(bin, KVS_BINS - 1)] += weight;
            }
        }
    }
}

float kvs_histogram_limit(kvs_bins bins, const kvs_histogram *histogram, double *above) {
    const uint32_t edge = first_edge(bins);
    float dropped = histogram->masses[0];
    int bin = 1;
    for (; bin < KVS_BINS - 1 && dropped + histogram->masses[bin] <= bins.allowance; bin++)
        dropped += histogram->masses[bin];
    *above = 0;
    for (int i = bin; i < KVS_BINS - 1; i++)
        *above +=
            histogram->masses[i] / kvs_float_from_bits(edge + ((2 * i - 1) << (BIN_SHIFT - 1)));
    return kvs_float_from_bits(edge + ((bin - 1) << BIN_SHIFT));
}
