/* The quality gate, and the intervals printed beside it. */
#ifndef KVSKIM_GATE_H
#define KVSKIM_GATE_H

#include "cli.h"

enum { GATE_CASES = 200, GATE_HARD_CASES = 60, GATE_CONTEXTS = 5 };
enum { GATE_KEPT_PERCENT = 98, GATE_HARD_KEPT_PERCENT = 95 };
#define GATE_KL 0.01

/* Cases count only if dense got them right. */
typedef struct evidence {
    int cases, lost, hard_cases, hard_lost, contexts;
    double kl; /* NAN if no prose was scored */
} evidence;

/* "pass", "fail" or "too-few-cases". Adds a sentence to `reasons` for each thing that is amiss. */
const char *gate_verdict(evidence found, cJSON *reasons);

typedef struct series {
    double *values;
    int count;
} series;

void series_add(series *self, double value);
/* NAN if it is empty. */
double series_mean(const series *self);
/* Sorts it. */
double series_quantile(series *self, double share);
/* {mean, low, high, count}: a 95% bootstrap interval. Runs of `block` values are drawn together. */
cJSON *series_interval(const series *self, int block);

#endif
