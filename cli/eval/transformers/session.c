/* The session of kvskim.evaluate, in which transformers runs the model. Nothing is saved, since a
 * model in memory has no fingerprint. */
#include "session.h"

#include "channel.h"
#include "progress.h"

struct session {
    engine model;
    float *logits; /* of the latest step */
};

const char host_name[] = "transformers";
const bool host_takes_beside = false, host_takes_scorers = true;

session *session_open(const request *asked) {
    (void)asked;
    session *self = allocate(1, sizeof *self);
    self->model = engine_from_python();
    return self;
}

const engine *session_model(const session *self) { return &self->model; }

void session_prepare(session *self, const request *asked) { (void)self, (void)asked; }

void session_close(session *self, const suite *done) {
    (void)done;
    free(self->model.opening.ids);
    free(self->model.closing.ids);
    free(self->model.reply_ends.ids);
    free(self->logits);
    free(self);
}

journal session_journal(const session *self, const eval_context *context) {
    (void)self, (void)context;
    return journal_open(NULL, 0);
}

/* A cache belongs to the policy that filled it. */
bool session_shares_reading(const char *runner) {
    (void)runner;
    return false;
}

bool session_has_saved(const session *self, const eval_context *context, const char *runner) {
    (void)self, (void)context, (void)runner;
    return false;
}

cJSON *session_load(session *self, const eval_context *context, const char *runner, bool afresh,
                    const char *what) {
    (void)self, (void)afresh;
    progress_show(what, 0, context->tokens.count, "tokens", -1);
    return CALL("load", cJSON_CreateString(runner),
                ids_json(context->tokens.ids, context->tokens.count));
}

void session_use(session *self, const char *runner) { (void)self, (void)runner; }

void session_begin_case(session *self, const token_list *prompt, int exact) {
    (void)self;
    cJSON_Delete(CALL("begin_case", ids_json(prompt->ids, exact)));
}

void session_step(session *self, const int32_t *tokens, int count, int outputs) {
    cJSON_Delete(CALL("step", ids_json(tokens, count), cJSON_CreateNumber(outputs)));
    const size_t numbers = (size_t)outputs * self->model.vocabulary;
    self->logits = reallocate(self->logits, numbers, sizeof *self->logits);
    read_floats(self->logits, numbers);
}

const float *session_logits(const session *self, int output, int outputs) {
    (void)outputs;
    return self->logits + (size_t)output * self->model.vocabulary;
}

void session_take_back(session *self, int count) {
    (void)self;
    if (count) cJSON_Delete(CALL("take_back", cJSON_CreateNumber(count)));
}

cJSON *session_work(const session *self) {
    (void)self;
    cJSON *work = CALL("work", NULL);
    if (cJSON_IsObject(work)) return work;
    cJSON_Delete(work);
    return NULL;
}

cJSON *session_times(session *self, const eval_context *context, const char *const *runners,
                     int count) {
    (void)self;
    return CALL("times", cJSON_CreateStringArray(runners, count),
                ids_json(context->tokens.ids, context->tokens.count));
}

int main(int argc, char **argv) { return eval_main(argc, argv); }
