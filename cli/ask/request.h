/* What `kvskim ask` was told to do. */
#ifndef KVSKIM_REQUEST_H
#define KVSKIM_REQUEST_H

#include "engine.h"

typedef struct request {
    engine_options engine;
    const char **paths, **questions;
    int path_count, question_count;
    const char *cache_folder; /* or NULL */
    char *policy;
    int answer_tokens; /* 0 for the default */
    float temperature;
    bool compare, json, interactive;
} request;

request request_parse(int argc, char **argv);
void request_free(request *self);
/* The files as one text. */
char *request_document(const request *self);
/* Where follow-up questions are typed. */
FILE *request_keyboard(const request *self);

#endif
