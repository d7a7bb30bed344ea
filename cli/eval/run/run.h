/* Takes a suite through dense, the stock host and each policy, doing only what is not on disk. */
#ifndef KVSKIM_RUN_H
#define KVSKIM_RUN_H

#include "session.h"

typedef struct evaluation {
    suite_options options;
    int model_tokens; /* the most that its context holds */
    suite suite;
    const char *runners[FIRST_POLICY + MOST_POLICIES]; /* see runner.h */
    int runner_count;
    const char *control_type; /* the cache type that is a control, or NULL if the host has none */
    bool question_known, timed;
    /* NULL, or asked before each context whether a policy that has had the earlier ones stops. */
    bool (*gives_up)(const struct evaluation *self, int runner, int contexts);
    int left_out[FIRST_POLICY + MOST_POLICIES]; /* the last contexts, after each one stopped */
    journal *journals;                          /* one for each context */
} evaluation;

static inline int contexts_run(const evaluation *self, int runner) {
    return self->suite.count - self->left_out[runner];
}

/* It can be called again, after more runners were added. */
void evaluation_run(evaluation *self, session *model);
void evaluation_free(evaluation *self);

/* Each is NULL if it has not been run; see measure.h. Stock does not run a case that dense gets
 * wrong, and the policies do only if it is a near tie. */
const cJSON *case_result(const evaluation *self, int context, int number, int runner);
const cJSON *prose_result(const evaluation *self, int context, int runner);
const cJSON *sample_result(const evaluation *self, int context, int runner);
/* {logits_rounded, logits_skipped}, for a policy that reads the context itself. */
const cJSON *reading_result(const evaluation *self, int context, int runner);
const cJSON *times_result(const evaluation *self);

#endif
