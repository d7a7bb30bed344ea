#include "gate.h"

#include <math.h>

const char *const verdict_names[] = {[PASS] = "pass",
                                     [FAIL] = "fail",
                                     [TOO_FEW_CASES] = "too-few-cases",
                                     [NOT_EXERCISED] = "not-exercised"};

/* With too few cases, harm fails a policy only if it would still be too much among enough. */
static bool loses_too_many(int lost, int cases, int least_cases, int percent) {
    return lost * 100L > (100L - percent) * (cases > least_cases ? cases : least_cases);
}

static void add_failures(evidence found, cJSON *reasons) {
    if (loses_too_many(found.lost, found.cases, GATE_CASES, GATE_KEPT_PERCENT))
        add_text(reasons, format_text("It lost %d of %d answers, and must keep %d%%.", found.lost,
                                      found.cases, GATE_KEPT_PERCENT));
    if (loses_too_many(found.hard_lost, found.hard_cases, GATE_HARD_CASES, GATE_HARD_KEPT_PERCENT))
        add_text(reasons,
                 format_text("It lost %d of %d multi-key and copying answers, and must keep %d%%.",
                             found.hard_lost, found.hard_cases, GATE_HARD_KEPT_PERCENT));
    if (found.kl > GATE_KL)
        add_text(reasons,
                 format_text("Its mean KL on prose is %.4f, above %g.", found.kl, GATE_KL));
    if (found.answer_kl * fmin(1, (double)(found.cases + found.near_ties) / GATE_CASES) > GATE_KL)
        add_text(reasons, format_text("Its mean KL on the answers is %.4f above stock's, and may "
                                      "be %g above.",
                                      found.answer_kl, GATE_KL));
}

static void add_shortfalls(evidence found, cJSON *reasons) {
    if (found.own_only) {
        if (found.cases < GATE_CASES)
            add_text(reasons, format_text("A pass needs %d cases that count.", GATE_CASES));
        return;
    }
    if (found.cases < GATE_CASES || found.hard_cases < GATE_HARD_CASES ||
        found.contexts < GATE_CONTEXTS)
        add_text(reasons, format_text("A pass needs %d cases that count, %d of them multi-key or "
                                      "copying, in %d contexts.",
                                      GATE_CASES, GATE_HARD_CASES, GATE_CONTEXTS));
    if (isnan(found.kl))
        add_text(reasons, format_text("A pass needs prose in which the policy skips rows."));
}

verdict gate_verdict(evidence found, cJSON *reasons) {
    if (found.idle) return NOT_EXERCISED;
    add_failures(found, reasons);
    if (reasons->child) return FAIL;
    if (found.exact_steps || found.exact_prompts) return NOT_EXERCISED;
    add_shortfalls(found, reasons);
    return reasons->child ? TOO_FEW_CASES : PASS;
}
