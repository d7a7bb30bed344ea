/* Greedy decoding of a case's reply. The right answer is fed ahead as a draft, and only tokens that
 * the model itself chose are kept, so the reply is the same as with no draft, and comes sooner. */
#include <stdlib.h>

#include "files.h"
#include "judge.h"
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
} reply;

static void accept(reply *self, llama_token token) {
    const engine *model = &self->session->model;
    const eval_case *asked = self->asked;
    const bool stopped = llama_vocab_is_eog(model->vocab, token);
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
}

static int draft_length(const reply *self) {
    const int left = self->on_draft ? self->asked->draft.count - self->draft_at : 0;
    const int room = self->asked->most_tokens - self->tokens.count - 1;
    const int length = left < room ? left : room;
    return length < MOST_DRAFT_TOKENS ? length : MOST_DRAFT_TOKENS;
}

/* Feeds the tokens and a draft, and accepts up to the first token that the draft missed. */
static void extend(reply *self, const llama_token *tokens, int count) {
    const llama_token *draft = self->asked->draft.ids + self->draft_at;
    const int drafted = draft_length(self);
    token_list batch = {0};
    tokens_append(&batch, tokens, count);
    tokens_append(&batch, draft, drafted);
    session_step(self->session, batch.ids, batch.count, drafted + 1);
    free(batch.ids);

    const int vocabulary = llama_vocab_n_tokens(self->session->model.vocab);
    for (int i = 0; self->judgement == UNDECIDED; i++) {
        const llama_token token =
            likeliest(session_logits(self->session, i, drafted + 1), vocabulary);
        accept(self, token);
        if (i < drafted && token == draft[i]) continue;
        if (self->judgement == UNDECIDED) session_take_back(self->session, drafted - i);
        break;
    }
}

cJSON *measure_case(session *self, const eval_case *asked, bool question_known) {
    const int exact = question_known ? asked->question_tokens : 0;
    session_begin_case(self, &asked->prompt, exact);
    reply made = {.session = self, .asked = asked, .on_draft = true};
    extend(&made, asked->prompt.ids + exact, asked->prompt.count - exact);
    while (made.judgement == UNDECIDED) extend(&made, &made.tokens.ids[made.tokens.count - 1], 1);

    drop_broken_characters(made.text);
    cJSON *result = cJSON_CreateObject();
    cJSON_AddStringToObject(result, "answer", made.text);
    cJSON_AddBoolToObject(result, "right", made.judgement == RIGHT);
    cJSON_AddItemToObject(result, "work", session_work(self));
    free(made.text);
    free(made.tokens.ids);
    return result;
}
