/* Next-token distributions, and how far apart two are. Each array has a number for each token. */
#ifndef KVSKIM_LOGITS_H
#define KVSKIM_LOGITS_H

#include "cli.h"
#include "json.h"

int likeliest(const float *logits, int count);
/* How many nats the runner-up is behind it. */
double margin_of(const float *logits, int count);
void log_softmax(const float *logits, int count, float *out);
/* KL(reference || other) in nats, from log-probabilities. */
double divergence(const float *reference, const float *other, int count);

/* A distribution small enough to save: the tokens of probability 1e-5 or more, and the sum of the
 * rest as one more. */
cJSON *pool_unlikely(const float *log_probabilities, int count);
double pooled_divergence(const cJSON *reference, const float *other, int count);

#endif
