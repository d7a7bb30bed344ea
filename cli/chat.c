#include "chat.h"

#include <stdlib.h>
#include <string.h>

#include "template.h"

/* Stands for the message while the template is applied, so the two can be tokenised apart. */
#define MESSAGE "KVSKIM-MESSAGE"
#define REPLY "KVSKIM-REPLY"

static void append(token_list *list, const engine *model, const char *text, bool control_tokens) {
    const int length = (int)strlen(text);
    /* A byte can take several tokens. With too little room the call says how much it needs. */
    int count = -length;
    while (count < 0) {
        list->ids = reallocate(list->ids, (size_t)list->count - count, sizeof *list->ids);
        count = llama_tokenize(model->vocab, text, length, list->ids + list->count, -count, false,
                               control_tokens);
    }
    list->count += count;
}

void tokens_append_text(token_list *list, const engine *model, const char *text) {
    append(list, model, text, false);
}

static char *render(const engine *model, const char *const *messages, bool fixed_date) {
    char *framed;
    if (!template_apply(model->model, messages, fixed_date, &framed)) {
        for (char *at = framed; at && (at = strchr(at, '\n'));) *at = ' ';
        fail("the chat template of %s failed: %.400s", model->options.model_path,
             framed ? framed : "out of memory");
    }
    const char *message = strstr(framed, MESSAGE);
    if (!message || strstr(message + 1, MESSAGE))
        fail("the chat template of %s does not write the user's message just once",
             model->options.model_path);
    return framed;
}

/* A base model has no template, and simply continues the text. */
void chat_open(engine *model, bool fixed_date) {
    model->opening = llama_model_chat_template(model->model, NULL)
                         ? render(model, (const char *[]){MESSAGE, NULL}, fixed_date)
                         : format_text(MESSAGE "\nAnswer:");
    char *message = strstr(model->opening, MESSAGE);
    *message = '\0';
    model->closing = message + strlen(MESSAGE);
}

void chat_open_turns(engine *model) {
    char *framed = llama_model_chat_template(model->model, NULL)
                       ? render(model, (const char *[]){"Hello", REPLY, MESSAGE, NULL}, false)
                       : format_text(REPLY "\n\n" MESSAGE);
    *strstr(framed, MESSAGE) = '\0';
    const char *reply = strstr(framed, REPLY);
    if (!reply)
        fail("the chat template of %s has no place for follow-up questions",
             model->options.model_path);
    model->turn = format_text("%s", reply + strlen(REPLY));
    free(framed);
}

void tokens_append_turn(token_list *list, const engine *model) {
    append(list, model, model->turn, true);
}

void tokens_append_opening(token_list *list, const engine *model) {
    token_list opening = {0};
    append(&opening, model, model->opening, true);
    const llama_token start = llama_vocab_bos(model->vocab);
    if (llama_vocab_get_add_bos(model->vocab) && !(opening.count && opening.ids[0] == start))
        tokens_append(list, &start, 1);
    tokens_append(list, opening.ids, opening.count);
    free(opening.ids);
}

void tokens_append_closing(token_list *list, const engine *model) {
    append(list, model, model->closing, true);
}

char *tokens_text(const engine *model, const llama_token *ids, int count) {
    char *text = allocate(1, 1);
    int length = 0;
    for (int i = 0; i < count; i++) {
        const int size = -llama_token_to_piece(model->vocab, ids[i], NULL, 0, 0, false);
        text = reallocate(text, (size_t)length + size + 1, 1);
        length += llama_token_to_piece(model->vocab, ids[i], text + length, size, 0, false);
    }
    text[length] = '\0';
    return text;
}

bool token_ends_reply(const engine *model, llama_token id) {
    return llama_vocab_is_eog(model->vocab, id);
}

int vocabulary_size(const engine *model) { return llama_vocab_n_tokens(model->vocab); }

int context_limit(const engine *model) { return llama_model_n_ctx_train(model->model); }
