/* Lists of measurements, and their 95% intervals, each as {mean, low, high, count}. */
#ifndef KVSKIM_SERIES_H
#define KVSKIM_SERIES_H

#include "cli.h"
#include "json.h"

typedef struct series {
    double *values;
    int count;
} series;

void series_add(series *self, double value);
/* NAN if it is empty. */
double series_mean(const series *self);
/* Sorts it. */
double series_quantile(series *self, double share);

/* Clopper and Pearson's exact interval. */
cJSON *binomial_interval(int successes, int trials);
/* By a bootstrap in which runs of `block` values are drawn together. */
cJSON *series_interval(const series *self, int block);
/* The same for ones and zeros, but no narrower than the binomial one. */
cJSON *share_interval(const series *self, int block);

#endif
