/* The summary as tables of text, for the terminal and the page alike. */
#ifndef KVSKIM_TABLES_H
#define KVSKIM_TABLES_H

#include "cli.h"
#include "json.h"

/* Each is {title, rows, notes}: lists of strings, and the first row has the headings. */
cJSON *gate_table(const cJSON *summary);
cJSON *prose_table(const cJSON *summary);
cJSON *cost_table(const cJSON *summary);
cJSON *prefill_table(const cJSON *summary);
/* These two are NULL if the run has nothing for them. */
cJSON *oracle_table(const cJSON *summary);
cJSON *sample_table(const cJSON *summary);
cJSON *task_table(const cJSON *policy);

/* A heading with the verdict, and then a few sentences. */
cJSON *verdict_lines(const cJSON *policy);
bool was_timed(const cJSON *summary);
/* Only llama.cpp lets an evaluation see the rows that each step reads. */
bool was_audited(const cJSON *summary);
/* One sentence on what was run. The caller frees it. */
char *describe_run(const cJSON *summary);
void print_tables(FILE *out, const cJSON *summary);

#endif
