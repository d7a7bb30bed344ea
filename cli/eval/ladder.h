/* A ladder is policies for one need, the boldest first. Each is tried only if those before it
 * failed. */
#ifndef KVSKIM_LADDER_H
#define KVSKIM_LADDER_H

#include "run.h"

typedef struct ladder {
    const char *need;
    char *rungs[MOST_POLICIES];
    int count;
    int tried;  /* rungs */
    int runner; /* of the last that was tried */
} ladder;

enum { MOST_LADDERS = 2 };

/* One of the request's policies, or if it has none, one for each need. Returns how many. */
int make_ladders(const request *asked, ladder *ladders);
void free_ladders(ladder *ladders, int count);
/* Adds the rungs that it tries to the job's runners. */
void climb_ladders(ladder *ladders, int count, evaluation *job, session *model);
/* Adds `commands` to a summary: for each ladder {need, policy, why, command}. */
void add_commands(const ladder *ladders, int count, const char *model_path, cJSON *summary);

#endif
