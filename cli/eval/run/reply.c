/* Greedy decoding of a case's reply. The right answer is fed ahead as a draft, and only tokens that
 * the model itself chose are kept, so the reply is the same as with no draft, and comes sooner. */
#include <math.h>
#include <stdlib.h>

#include "files.h"
#include "judge.h"
#include "logits.h"
#include "measure.h"

enum { MOST_DRAFT_TOKENS = 64 };

typedef struct reply {
    session *session;
    const eval_case *asked;
    token_list tokens;
    char *text;
    judgement judgement;
    int draft_at; /* the draft's token that should come next */
    bool on_draft;
    int vocabulary;
    float *predicted;            /* scratch: log-probabilities */
    cJSON *chosen, *predictions; /* if this is the reference */
    double margin;               /* the least, up to the answer's last token */
} reply;

/* Adds the likeliest token to the reply, and returns it. */
static int32_t accept(reply *self, const float *logits) {
    const engine *model = session_model(self->session);
    const eval_case *asked = self->asked;
    const int32_t token = likeliest(logits, self->vocabulary);
    if (self->predictions) {
        /* It can take more tokens to show that an answer has ended, and they are no part of it. */
        if (!self->text ||
            judge(tasks[asked->task].rule, asked->answers, asked->lead, self->text, true) != RIGHT)
            self->margin = fmin(self->margin, margin_of(logits, self->vocabulary));
        log_softmax(logits, self->vocabulary, self->predicted);
        cJSON_AddItemToArray(self->chosen, cJSON_CreateNumber(token));
        cJSON_AddItemToArray(self->predictions, pool_unlikely(self->predicted, self->vocabulary));
    }
    const bool stopped = token_ends_reply(model, token);
    if (!stopped) tokens_append(&self->tokens, &token, 1);
    free(self->text);
    self->text = tokens_text(model, self->tokens.ids, self->tokens.count);
    self->judgement = judge(tasks[asked->task].rule, asked->answers, asked->lead, self->text,
                            stopped || self->tokens.count == asked->most_tokens);

    /* A reply that strays often comes back, as when it puts a quote before the number. */
    int at = self->draft_at;
    while (at < asked->draft.count && asked->draft.ids[at] != token) at++;
    self->on_draft = at < asked->draft.count;
    if (self->on_draft) self->draft_at = at + 1;
    return token;
}

static int draft_length(const reply *self) {
    const int left = self->on_draft ? self->asked->draft.count - self->draft_at : 0;
    const int room = self->asked->most_tokens - self->tokens.count - 1;
    const int length = left < room ? left : room;
    return length < MOST_DRAFT_TOKENS ? length : MOST_DRAFT_TOKENS;
}

/* Feeds the tokens and a draft, and accepts up to the first token that the draft missed. */
static void extend(reply *self, const int32_t *tokens, int count) {
    const int32_t *draft = self->asked->draft.ids + self->draft_at;
    const int drafted = draft_length(self);
    token_list batch = {0};
    tokens_append(&batch, tokens, count);
    tokens_append(&batch, draft, drafted);
    session_step(self->session, batch.ids, batch.count, drafted + 1);
    free(batch.ids);

    for (int i = 0; self->judgement == UNDECIDED; i++) {
        const int32_t token = accept(self, session_logits(self->session, i, drafted + 1));
        if (i < drafted && token == draft[i]) continue;
        if (self->judgement == UNDECIDED) session_take_back(self->session, drafted - i);
        break;
    }
}

/* Like extend, but the draft is all of the reference's reply, even past a token that it missed.
 * Returns the KL at each of them. */
static cJSON *follow(reply *self, const int32_t *tokens, int count, const cJSON *reference) {
    token_list fed = {0};
    tokens_append(&fed, tokens, count);
    const cJSON *item;
    cJSON_ArrayForEach (item, member(reference, "tokens")) tokens_append(&fed, &item->valueint, 1);
    const int length = fed.count - count;

    cJSON *kl = cJSON_CreateArray();
    item = member(reference, "predictions")->child;
    int agreed = 0;
    for (int done = 0; done < length;) {
        const int outputs = length - done < MOST_DRAFT_TOKENS ? length - done : MOST_DRAFT_TOKENS;
        const int first = done ? count - 1 + done : 0, end = count - 1 + done + outputs;
        session_step(self->session, fed.ids + first, end - first, outputs);
        for (int i = 0; i < outputs; i++, done++, item = item->next) {
            const float *logits = session_logits(self->session, i, outputs);
            log_softmax(logits, self->vocabulary, self->predicted);
            cJSON_AddItemToArray(
                kl, cJSON_CreateNumber(pooled_divergence(item, self->predicted, self->vocabulary)));
            if (agreed == done) agreed += accept(self, logits) == fed.ids[count + done];
        }
    }
    if (self->judgement == UNDECIDED) session_take_back(self->session, length - 1 - agreed);
    free(fed.ids);
    return kl;
}

bool is_near_tie(const cJSON *reference) { return number_of(reference, "margin") < 1; }

cJSON *measure_case(session *self, const eval_case *asked, bool question_known,
                    const cJSON *reference) {
    const int exact = question_known ? asked->question_tokens : 0;
    const int32_t *rest = asked->prompt.ids + exact;
    session_begin_case(self, &asked->prompt, exact);
    reply made = {.session = self,
                  .asked = asked,
                  .on_draft = true,
                  .margin = INFINITY,
                  .vocabulary = vocabulary_size(session_model(self))};
    made.predicted = allocate(made.vocabulary, sizeof *made.predicted);
    cJSON *result = cJSON_CreateObject();
    if (reference) {
        cJSON_AddItemToObject(result, "kl",
                              follow(&made, rest, asked->prompt.count - exact, reference));
    } else {
        made.chosen = cJSON_AddArrayToObject(result, "tokens");
        made.predictions = cJSON_AddArrayToObject(result, "predictions");
        extend(&made, rest, asked->prompt.count - exact);
    }
    while (made.judgement == UNDECIDED) extend(&made, &made.tokens.ids[made.tokens.count - 1], 1);

    if (!reference) cJSON_AddNumberToObject(result, "margin", made.margin);
    if (made.judgement != RIGHT && !is_near_tie(result))
        cJSON_DeleteItemFromObject(result, "predictions");
    drop_broken_characters(made.text);
    cJSON_AddStringToObject(result, "answer", made.text);
    cJSON_AddBoolToObject(result, "right", made.judgement == RIGHT);
    cJSON_AddItemToObject(result, "work", session_work(self));
    free(made.predicted);
    free(made.text);
    free(made.tokens.ids);
    return result;
}
