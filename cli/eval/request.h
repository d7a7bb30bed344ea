/* The command line of an evaluation. */
#ifndef KVSKIM_REQUEST_H
#define KVSKIM_REQUEST_H

#include "runner.h"
#include "suite.h"

enum { LEAST_LENGTH = 1024 };

typedef struct request {
    const char *model_path, *folder, *page_path;
    char *cache_type; /* in lower case, and for the host to check */
    int threads;
    suite_options suite;          /* its length is 0 if none was given */
    char *runners[MOST_POLICIES]; /* the policies, and then the caches beside them */
    int runner_count, policy_count;
    bool ladder, question_known, untimed, json;
} request;

/* Exits on a wrong option. */
request eval_request_parse(int argc, char **argv);
void eval_request_free(request *self);
/* Exits if the page would overwrite this file. */
void protect_input(const request *self, const char *path);
/* Exits if the page cannot be written, before the work and not after it. */
void check_page_path(const request *self);

#endif
