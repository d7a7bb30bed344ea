/* The seeded contexts, with tasks in the manner of RULER (arXiv 2404.06654). */
#ifndef KVSKIM_GENERATORS_H
#define KVSKIM_GENERATORS_H

#include "haystack.h"

/* The kinds of context come round again after this many. */
enum { CONTEXTS_PER_ROUND = 6 };

void generate_contexts(suite *built, const engine *model, const suite_options *options);
/* A seed for one context, whatever the number of others. */
uint64_t context_seed(const suite_options *options, int number);

/* ---- needles.c: each plants sentences that end in ". ", and asks about them ---- */

void plant_needles(haystack *hay, task_id task, int numbers, int uuids);
void plant_keys(haystack *hay);
void plant_values(haystack *hay);
void plant_variables(haystack *hay);

/* ---- Whole contexts ---- */

void make_records(haystack *hay); /* needles.c */
void make_code(haystack *hay);    /* code.c */
void make_words(haystack *hay);   /* words.c */

#endif
