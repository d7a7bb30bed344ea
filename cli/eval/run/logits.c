#include "logits.h"

#include <float.h>
#include <math.h>

#define LEAST_LISTED 1e-5

int likeliest(const float *logits, int count) {
    int best = 0;
    for (int token = 1; token < count; token++) {
        if (logits[token] > logits[best]) best = token;
    }
    return best;
}

double margin_of(const float *logits, int count) {
    const int best = likeliest(logits, count);
    float second = -FLT_MAX;
    for (int token = 0; token < count; token++) {
        if (token != best && logits[token] > second) second = logits[token];
    }
    return (double)logits[best] - second;
}

void log_softmax(const float *logits, int count, float *out) {
    const float most = logits[likeliest(logits, count)];
    double sum = 0;
    for (int i = 0; i < count; i++) sum += expf(logits[i] - most);
    const float offset = most + (float)log(sum);
    for (int i = 0; i < count; i++) out[i] = logits[i] - offset;
}

static double checked(double nats) {
    if (!isfinite(nats)) fail("the model's logits are not finite");
    return nats;
}

double divergence(const float *reference, const float *other, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++) {
        if (reference[i] > -INFINITY) sum += expf(reference[i]) * (reference[i] - other[i]);
    }
    return checked(sum);
}

cJSON *pool_unlikely(const float *log_probabilities, int count) {
    cJSON *pooled = cJSON_CreateObject(), *tokens = cJSON_AddArrayToObject(pooled, "tokens");
    cJSON *logs = cJSON_AddArrayToObject(pooled, "logs");
    double rest = 0;
    for (int i = 0; i < count; i++) {
        const double probability = exp((double)log_probabilities[i]);
        if (probability >= LEAST_LISTED) {
            cJSON_AddItemToArray(tokens, cJSON_CreateNumber(i));
            cJSON_AddItemToArray(logs, cJSON_CreateNumber(log_probabilities[i]));
        } else {
            rest += probability;
        }
    }
    cJSON_AddNumberToObject(pooled, "rest", checked(rest));
    return pooled;
}

double pooled_divergence(const cJSON *reference, const float *other, int count) {
    const cJSON *token = member(reference, "tokens")->child;
    const cJSON *listed = member(reference, "logs")->child;
    double sum = 0, other_rest = 0;
    for (int i = 0; i < count; i++) {
        if (token && token->valueint == i) {
            sum += exp(listed->valuedouble) * (listed->valuedouble - other[i]);
            token = token->next;
            listed = listed->next;
        } else {
            other_rest += exp((double)other[i]);
        }
    }
    const double rest = number_of(reference, "rest");
    return checked(rest > 0 ? sum + rest * log(rest / other_rest) : sum);
}
