/* Text to tokens and back, in the model's chat format. */
#ifndef KVSKIM_CHAT_H
#define KVSKIM_CHAT_H

#include "engine.h"

typedef struct token_list {
    llama_token *ids;
    int count;
} token_list;

void tokens_append(token_list *list, const llama_token *ids, int count);
/* How many they start with. */
int tokens_in_common(const token_list *a, const token_list *b);
/* Users' text stays text: a control token's name in it is spelled out like any other word. */
void tokens_append_text(token_list *list, const engine *model, const char *text);
/* Runs the model's template, for the two calls below. With fixed_date they are the same every day.
 */
void chat_open(engine *model, bool fixed_date);
/* What comes before a user's first message, and what comes between it and the model's reply. */
void tokens_append_opening(token_list *list, const engine *model);
void tokens_append_closing(token_list *list, const engine *model);
/* What comes between a reply and the user's next message, once chat_open_turns has found it. */
void chat_open_turns(engine *model);
void tokens_append_turn(token_list *list, const engine *model);
/* The caller frees it. A token can hold part of a character. */
char *tokens_text(const engine *model, const llama_token *ids, int count);

#endif
