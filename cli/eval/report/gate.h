/* The quality gate. */
#ifndef KVSKIM_GATE_H
#define KVSKIM_GATE_H

#include "cli.h"
#include "json.h"

enum { GATE_CASES = 200, GATE_HARD_CASES = 60, GATE_CONTEXTS = 5 };
enum { GATE_KEPT_PERCENT = 98, GATE_HARD_KEPT_PERCENT = 95 };
enum { MOST_EXACT_PROMPT = 1024 }; /* tokens, which no policy reads in integers */
#define GATE_KL 0.01

typedef enum verdict { PASS, FAIL, TOO_FEW_CASES, NOT_EXERCISED } verdict;
extern const char *const verdict_names[];

/* A case counts if dense and stock got it right, the policy skipped or rounded something in it, and
 * it is no near tie. */
typedef struct evidence {
    int cases, lost, hard_cases, hard_lost, contexts;
    double kl;          /* NAN if no prose counts */
    double answer_kl;   /* on the tokens of those and the near ties, less stock's */
    bool idle;          /* the policy is exact, or ran and never skipped a row */
    bool own_only;      /* the user asked for a verdict on their own cases alone */
    bool exact_steps;   /* it rounded prompts, and every step was too short or flat to skip a row */
    bool exact_prompts; /* it would round prompts, and every context was too short for that */
    int near_ties;      /* that would otherwise count */
} evidence;

/* Adds a sentence to `reasons` for each limit that was missed. */
verdict gate_verdict(evidence found, cJSON *reasons);

#endif
