/* The measurements, each of the session's present runner, and each returned as JSON. */
#ifndef KVSKIM_MEASURE_H
#define KVSKIM_MEASURE_H

#include "session.h"

/* {answer, right, work}. With question_known the question is read as part of the prompt, and
 * otherwise it goes through the policy, as the reply always does.
 *
 * With no reference, a reply also gets its `tokens` and its answer's least `margin`, and if it is
 * right or a near tie, `predictions` of each. With such a result as the reference, it gets `kl`:
 * for each of those tokens, after the ones before it. */
cJSON *measure_case(session *self, const eval_case *asked, bool question_known,
                    const cJSON *reference);
/* Whether the runner-up was less than a nat behind at some token of the reference's answer. */
bool is_near_tie(const cJSON *reference);

/* Dense's log-probabilities after each token of the continuation but the last. */
float *reference_predictions(session *self, const token_list *prose);
/* {kl, loss, same_top, work}, the first three with a number for each token. */
cJSON *measure_prose(session *self, const token_list *prose, const float *reference);

/* {text, tokens, repeated, work} for the context's long reply. */
cJSON *measure_sample(session *self, const eval_context *context, bool question_known, int seed);
/* The share of the runs of 8 tokens that have come before. A reply that loops has most. */
double share_repeated(const token_list *reply);

#endif
