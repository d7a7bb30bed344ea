/* Text to tokens and back, in the model's chat format. */
#ifndef KVSKIM_TOKENS_H
#define KVSKIM_TOKENS_H

#include "cli.h"
#include "json.h"

typedef struct token_list {
    int32_t *ids;
    int count;
} token_list;

void tokens_append(token_list *list, const int32_t *ids, int count);
/* How many they start with. */
int tokens_in_common(const token_list *a, const token_list *b);

/* ---- A program links one host's version of these: chat.c, or eval/transformers ---- */

typedef struct engine engine;

/* Users' text stays text: a control token's name in it is spelled out like any other word. */
void tokens_append_text(token_list *list, const engine *model, const char *text);
/* What comes before a user's first message, and what comes between it and the model's reply. */
void tokens_append_opening(token_list *list, const engine *model);
void tokens_append_closing(token_list *list, const engine *model);
/* The caller frees it. A token can hold part of a character. */
char *tokens_text(const engine *model, const int32_t *ids, int count);
bool token_ends_reply(const engine *model, int32_t id);
int vocabulary_size(const engine *model);
/* The most tokens that the model's context holds. */
int context_limit(const engine *model);

/* ---- In any host ---- */

/* Exits if the text is far too long for that, without the wait for all its tokens. */
void refuse_endless_text(const engine *model, const char *text, const char *name);

#endif
