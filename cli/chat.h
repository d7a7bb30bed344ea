/* The calls of tokens.h, by llama.cpp's tokenizer and chat templates. */
#ifndef KVSKIM_CHAT_H
#define KVSKIM_CHAT_H

#include "engine.h"
#include "tokens.h"

/* Runs the model's template, for the opening and closing. With fixed_date they are the same every
 * day. */
void chat_open(engine *model, bool fixed_date);
/* What comes between a reply and the user's next message, once chat_open_turns has found it. */
void chat_open_turns(engine *model);
void tokens_append_turn(token_list *list, const engine *model);

#endif
