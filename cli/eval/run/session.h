/* A model that has read one context, and can go back to it after each case. This is all that an
 * evaluation needs of a host, and a program links one: ../llama or ../transformers. */
#ifndef KVSKIM_SESSION_H
#define KVSKIM_SESSION_H

#include "journal.h"
#include "request.h"

typedef struct session session;

extern const char host_name[];
extern const bool host_takes_beside, host_takes_scorers;

/* Loads the model, or exits if the request does not suit this host. */
session *session_open(const request *asked);
const engine *session_model(const session *self);
/* Call it once the suite is made, before the calls below. */
void session_prepare(session *self, const request *asked);
void session_close(session *self, const suite *done);

journal session_journal(const session *self, const eval_context *context);
/* Whether the runner can go on from dense's reading of a context. */
bool session_shares_reading(const char *runner);
/* Whether session_load will be quick. */
bool session_has_saved(const session *self, const eval_context *context, const char *runner);
/* Makes this the context, as the runner reads it. If it was read now, which `afresh` demands, the
 * result is {logits_rounded, logits_skipped}, and otherwise NULL. `what` is for a progress line. */
cJSON *session_load(session *self, const eval_context *context, const char *runner, bool afresh,
                    const char *what);
/* The runner that loaded the context, or one that shares its reading. */
void session_use(session *self, const char *runner);

/* Goes back to the context and the prompt's first `exact` tokens, read as the context was, and
 * starts counting afresh. */
void session_begin_case(session *self, const token_list *prompt, int exact);
/* Feeds tokens in one batch, each as a decode step, with logits for the last `outputs`. */
void session_step(session *self, const int32_t *tokens, int count, int outputs);
/* The logits that follow output number `output` of that batch. */
const float *session_logits(const session *self, int output, int outputs);
/* Forgets the last tokens that were stepped. */
void session_take_back(session *self, int count);

/* What the case's steps read, as numbers that can be summed over cases. NULL for stock. */
cJSON *session_work(const session *self);

/* For stock and then each of the others: {bytes_resident, times: [{tokens, ms_per_token}], prefill:
 * {tokens, ms_per_token}}. A context must be loaded again after it. */
cJSON *session_times(session *self, const eval_context *context, const char *const *runners,
                     int count);

#endif
