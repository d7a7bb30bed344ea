#include "chat.h"

#include <stdlib.h>
#include <string.h>

/* Stands for the message while the template is applied, so the two can be tokenised apart. */
#define MESSAGE "KVSKIM-MESSAGE"

void tokens_append(token_list *list, const llama_token *ids, int count) {
    list->ids = reallocate(list->ids, (size_t)list->count + count, sizeof *ids);
    if (count) memcpy(list->ids + list->count, ids, count * sizeof *ids);
    list->count += count;
}

static void append(token_list *list, const engine *model, const char *text, bool control_tokens) {
    const int length = (int)strlen(text), room = length + 2;
    list->ids = reallocate(list->ids, (size_t)list->count + room, sizeof *list->ids);
    const int count = llama_tokenize(model->vocab, text, length, list->ids + list->count, room,
                                     false, control_tokens);
    if (count < 0) fail("the model's tokenizer could not read the text");
    list->count += count;
}

void tokens_append_text(token_list *list, const engine *model, const char *text) {
    append(list, model, text, false);
}

/* A base model has no template, and simply continues the text. */
static char *framed_message(const engine *model) {
    enum { ROOM = 8192 };
    const char *template = llama_model_chat_template(model->model, NULL);
    if (!template) return format_text(MESSAGE "\nAnswer:");
    char *framed = allocate(ROOM, 1);
    const struct llama_chat_message message = {.role = "user", .content = MESSAGE};
    const int length = llama_chat_apply_template(template, &message, 1, true, framed, ROOM - 1);
    if (length < 0 || length >= ROOM || !strstr(framed, MESSAGE))
        fail("libllama does not know the chat template of %s; use `kvskim exec -- llama-server`, "
             "which can run any template",
             model->options.model_path);
    return framed;
}

void tokens_append_opening(token_list *list, const engine *model) {
    char *framed = framed_message(model);
    *strstr(framed, MESSAGE) = '\0';
    token_list opening = {0};
    append(&opening, model, framed, true);
    const llama_token start = llama_vocab_bos(model->vocab);
    if (llama_vocab_get_add_bos(model->vocab) && !(opening.count && opening.ids[0] == start))
        tokens_append(list, &start, 1);
    tokens_append(list, opening.ids, opening.count);
    free(opening.ids);
    free(framed);
}

void tokens_append_closing(token_list *list, const engine *model) {
    char *framed = framed_message(model);
    append(list, model, strstr(framed, MESSAGE) + strlen(MESSAGE), true);
    free(framed);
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
