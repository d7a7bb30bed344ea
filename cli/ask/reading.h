/* A document in the caches of one or more engines, on which prompts are read in turn. */
#ifndef KVSKIM_READING_H
#define KVSKIM_READING_H

#include "chat.h"

enum { MOST_ENGINES = 4 };

typedef struct reading {
    const engine *engines[MOST_ENGINES]; /* only one can go back, or use a folder */
    int engine_count;
    double seconds[MOST_ENGINES]; /* that each has spent, until the caller zeroes them */
    token_list held;              /* in the caches; the caller adds the tokens that it feeds */
    int shared;                   /* of those, the ones that are kept from question to question */
    saved_state checkpoint;       /* of those, for a model whose state cannot be cut back */
} reading;

/* Reads the tokens that all prompts start with. Returns how many came from a cache folder. */
int reading_open(reading *self, token_list shared, bool goes_back);
/* Makes the caches hold all of the prompt but its last token, which is left for a decode step so
 * that the whole answer comes through the policy. Returns how many it did not have to read. */
int reading_prepare(reading *self, const token_list *prompt);
void reading_free(reading *self);

#endif
