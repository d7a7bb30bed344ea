/* A context in the making: text planted at seeded depths, in filler that is cut to fit. */
#ifndef KVSKIM_HAYSTACK_H
#define KVSKIM_HAYSTACK_H

#include <stdio.h>

#include "suite.h"

enum { FILLER_BYTES_PER_TOKEN = 8 };

typedef struct haystack {
    const engine *model;
    eval_context *context;
    int length;
    uint64_t random;

    FILE *opening; /* comes first, whole */
    FILE *filler;  /* its end is used, as much as fits */
    char *opening_text, *filler_text;
    size_t opening_bytes, filler_bytes;
    struct planted {
        int depth;
        char *text;
    } * planted;
    int planted_count;
} haystack;

void haystack_open(haystack *self, const engine *model, eval_context *context, int length,
                   uint64_t seed);
bool haystack_wants_filler(const haystack *self);
/* How many of something to plant, given the number for a context with ample room. */
int haystack_share(const haystack *self, int most);

/* Takes over the text. Of `parts` texts, one with a lower `part` comes earlier. */
void haystack_plant(haystack *self, int part, int parts, char *text);
/* Takes over the question, the reply and the answers; see context_add_case. */
void haystack_ask(haystack *self, task_id task, char *question, char *reply, cJSON *answers);
/* Makes the context's tokens. The filler is cut, and text planted, only after a separator. */
void haystack_close(haystack *self, const char *separator);

/* The first place from `text` on that follows a separator, or if none is near, a character. */
const char *next_boundary(const char *text, const char *separator);

#endif
