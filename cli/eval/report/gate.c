#include "gate.h"

#include <math.h>
#include <stdlib.h>

#include "random.h"

static void add_reason(cJSON *reasons, char *text) {
    cJSON_AddItemToArray(reasons, cJSON_CreateString(text));
    free(text);
}

/* With too few cases, losses fail only if they would still be too many among enough. */
static bool loses_too_many(int lost, int cases, int least_cases, int percent) {
    return lost * 100L > (100L - percent) * (cases > least_cases ? cases : least_cases);
}

const char *gate_verdict(evidence found, cJSON *reasons) {
    if (loses_too_many(found.lost, found.cases, GATE_CASES, GATE_KEPT_PERCENT))
        add_reason(
            reasons,
            format_text("it lost %d of the %d answers that dense got right, and must keep %d%%",
                        found.lost, found.cases, GATE_KEPT_PERCENT));
    if (loses_too_many(found.hard_lost, found.hard_cases, GATE_HARD_CASES, GATE_HARD_KEPT_PERCENT))
        add_reason(reasons,
                   format_text("it lost %d of %d multi-key and copying answers, and must keep %d%%",
                               found.hard_lost, found.hard_cases, GATE_HARD_KEPT_PERCENT));
    if (found.kl > GATE_KL)
        add_reason(reasons, format_text("its mean KL is %.4f, above %g", found.kl, GATE_KL));
    if (reasons->child) return "fail";

    if (found.cases < GATE_CASES || found.hard_cases < GATE_HARD_CASES ||
        found.contexts < GATE_CONTEXTS)
        add_reason(reasons,
                   format_text("dense got %d cases right, %d of them multi-key or copying, in %d "
                               "contexts, and a pass needs %d, %d and %d; raise --contexts",
                               found.cases, found.hard_cases, found.contexts, GATE_CASES,
                               GATE_HARD_CASES, GATE_CONTEXTS));
    if (isnan(found.kl)) add_reason(reasons, format_text("a pass needs the prose task"));
    return reasons->child ? "too-few-cases" : "pass";
}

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

static double resampled_mean(const series *self, int block, uint64_t *random) {
    double sum = 0;
    for (int i = 0, at = 0; i < self->count; i++, at = (at + 1) % self->count) {
        if (i % block == 0) at = random_below(random, self->count);
        sum += self->values[at];
    }
    return sum / self->count;
}

/* Each value is one case's or token's difference from dense, so the interval is a paired one. */
cJSON *series_interval(const series *self, int block) {
    enum { DRAWS = 2000 };
    double means[DRAWS];
    series drawn = {.values = means};
    for (uint64_t random = 0; self->count && drawn.count < DRAWS; drawn.count++)
        means[drawn.count] = resampled_mean(self, block, &random);
    cJSON *interval = cJSON_CreateObject();
    cJSON_AddNumberToObject(interval, "mean", series_mean(self));
    cJSON_AddNumberToObject(interval, "low", series_quantile(&drawn, 0.025));
    cJSON_AddNumberToObject(interval, "high", series_quantile(&drawn, 0.975));
    cJSON_AddNumberToObject(interval, "count", self->count);
    return interval;
}
