/* Contexts from the user's files of questions. A fault in one exits, naming the place. */
#ifndef KVSKIM_QUESTIONS_H
#define KVSKIM_QUESTIONS_H

#include "suite.h"

/* One context for each round, filled with paragraphs that no other has. */
void add_squad_contexts(suite *built, const engine *model, const suite_options *options);
/* JSON Lines. Cases with the same context share it. */
void add_own_contexts(suite *built, const engine *model, const char *path);

#endif
