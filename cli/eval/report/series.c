#include "series.h"

#include <math.h>

#include "random.h"

#define TAIL 0.025

void series_add(series *self, double value) {
    self->values = reallocate(self->values, self->count + 1, sizeof value);
    self->values[self->count++] = value;
}

double series_mean(const series *self) {
    double sum = 0;
    for (int i = 0; i < self->count; i++) sum += self->values[i];
    return self->count ? sum / self->count : NAN;
}

double series_quantile(series *self, double share) {
    if (!self->count) return NAN;
    sort_numbers(self->values, self->count);
    return self->values[(int)ceil(share * self->count) - 1];
}

static cJSON *interval_json(double mean, double low, double high, int count) {
    cJSON *interval = cJSON_CreateObject();
    cJSON_AddNumberToObject(interval, "mean", count ? mean : NAN);
    cJSON_AddNumberToObject(interval, "low", count ? low : NAN);
    cJSON_AddNumberToObject(interval, "high", count ? high : NAN);
    cJSON_AddNumberToObject(interval, "count", count);
    return interval;
}

/* The rate at which so many successes, or more, have the probability TAIL. */
static double least_rate(int successes, int trials) {
    enum { BISECTIONS = 40 };
    double low = 0, high = 1;
    for (int i = 0; successes && i < BISECTIONS; i++) {
        const double rate = (low + high) / 2;
        double tail = 0;
        for (int k = successes; k <= trials; k++)
            tail += exp(lgamma(trials + 1) - lgamma(k + 1) - lgamma(trials - k + 1) +
                        k * log(rate) + (trials - k) * log1p(-rate));
        *(tail < TAIL ? &low : &high) = rate;
    }
    return low;
}

cJSON *binomial_interval(int successes, int trials) {
    return interval_json((double)successes / trials, least_rate(successes, trials),
                         1 - least_rate(trials - successes, trials), trials);
}

static double resampled_mean(const series *self, int block, uint64_t *random) {
    double sum = 0;
    for (int i = 0, at = 0; i < self->count; i++, at = (at + 1) % self->count) {
        if (i % block == 0) at = random_below(random, self->count);
        sum += self->values[at];
    }
    return sum / self->count;
}

static void bootstrap(const series *self, int block, double *low, double *high) {
    enum { DRAWS = 2000 };
    double means[DRAWS];
    series drawn = {.values = means};
    for (uint64_t random = 0; self->count && drawn.count < DRAWS; drawn.count++)
        means[drawn.count] = resampled_mean(self, block, &random);
    *low = series_quantile(&drawn, TAIL);
    *high = series_quantile(&drawn, 1 - TAIL);
}

cJSON *series_interval(const series *self, int block) {
    double low, high;
    bootstrap(self, block, &low, &high);
    return interval_json(series_mean(self), low, high, self->count);
}

cJSON *share_interval(const series *self, int block) {
    double low, high;
    bootstrap(self, block, &low, &high);
    const int count = self->count, ones = count ? (int)lround(series_mean(self) * count) : 0;
    return interval_json(series_mean(self), fmin(low, least_rate(ones, count)),
                         fmax(high, 1 - least_rate(count - ones, count)), count);
}
