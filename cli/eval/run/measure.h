/* The measurements, each of the session's engine and policy, and each returned as JSON. */
#ifndef KVSKIM_MEASURE_H
#define KVSKIM_MEASURE_H

#include "session.h"

/* {answer, right, work}. With question_known the question is read as part of the prompt, and
 * otherwise it goes through the policy, as the reply always does.
 *
 * With no reference, a right reply also gets its `tokens`, and `predictions` of each. With such a
 * result as the reference, it gets `kl`: for each of those tokens, after the ones before it. */
cJSON *measure_case(session *self, const eval_case *asked, bool question_known,
                    const cJSON *reference);

/* Dense's log-probabilities after each token of the continuation but the last. */
float *reference_predictions(session *self);
/* {kl, loss, same_top, work}, the first three with a number for each token. */
cJSON *measure_prose(session *self, const float *reference);

/* For stock and then each policy: {bytes_resident, times: [{tokens, ms_per_token}], prefill:
 * {tokens, ms_per_token}}. Leaves the session to be started again. */
cJSON *measure_times(session *self, const char *const *policies, int count);

#endif
