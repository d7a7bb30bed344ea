/* The quality gate. */
#ifndef KVSKIM_GATE_H
#define KVSKIM_GATE_H

#include "cli.h"
#include "json.h"

enum { GATE_CASES = 200, GATE_HARD_CASES = 60, GATE_CONTEXTS = 5 };
enum { GATE_KEPT_PERCENT = 98, GATE_HARD_KEPT_PERCENT = 95 };
#define GATE_KL 0.01

typedef enum verdict { PASS, FAIL, TOO_FEW_CASES, NOT_EXERCISED } verdict;
extern const char *const verdict_names[];

/* A case counts if dense and stock got it right, and the policy skipped something in it. */
typedef struct evidence {
    int cases, lost, hard_cases, hard_lost, contexts;
    double kl;        /* NAN if no prose counts */
    double answer_kl; /* on the counted answers' tokens, less stock's */
    bool idle;        /* the policy is exact, or ran and never skipped a row */
    bool own_only;    /* the user asked for a verdict on their own cases alone */
    bool short_steps; /* it rounded prompts, and every step was shorter than its lossy ones */
} evidence;

/* Adds a sentence to `reasons` for each limit that was missed. */
verdict gate_verdict(evidence found, cJSON *reasons);

#endif
