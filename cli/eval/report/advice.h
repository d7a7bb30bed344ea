/* The words that go with a verdict: what it covers, and what to do next. */
#ifndef KVSKIM_ADVICE_H
#define KVSKIM_ADVICE_H

#include "gate.h"
#include "run.h"

typedef struct finding {
    const evaluation *job;
    const char *policy;
    evidence found;
    int shortest, longest;  /* tokens, of the contexts with a case that counts */
    int idle_cases;         /* that would count, had the policy skipped anything in them */
    const cJSON *fallbacks; /* steps, by kvs_fallback */
    double speed;           /* over dense, or NAN */
} finding;

/* In tokens. */
int longest_context(const evaluation *job);

/* Whether a policy that frees no memory was also no faster than dense. The speed may be NAN, and
 * the cache's type is llama.cpp's, or NULL in a store. */
bool gains_nothing(const char *policy, const char *cache_type, double speed);

/* Adds verdict, covers, reasons and next. */
void add_verdict(cJSON *object, const finding *self);

#endif
