/* The figures that `kvskim ask` ends with. The first run is the one that was asked for. */
#ifndef KVSKIM_ASK_REPORT_H
#define KVSKIM_ASK_REPORT_H

#include "cli.h"
#include "json.h"

typedef struct ask_run {
    const char *policy;   /* NULL for stock llama.cpp */
    bool flash_attention; /* stock's setting */
    char *answer;
    int answer_tokens;
    bool cut_short;
    double prompt_seconds, answer_seconds;
    double cache_bytes;  /* in memory at the end, an index included */
    double ms_per_token; /* the median */
    cJSON *stats;        /* NULL for stock */
} ask_run;

typedef struct ask_prompt {
    int tokens;
    int reused; /* from an earlier question or run */
} ask_prompt;

void ask_print_report(const ask_run *runs, int count, ask_prompt prompt);
cJSON *ask_json(const ask_run *runs, int count, ask_prompt prompt);

#endif
