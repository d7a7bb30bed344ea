/* What `kvskim eval` asks: long contexts, each with many cases. */
#ifndef KVSKIM_SUITE_H
#define KVSKIM_SUITE_H

#include "tokens.h"

typedef enum task_id {
    TASK_NEEDLE_PROSE,
    TASK_NEEDLE_NOISE,
    TASK_NEEDLE_UUID,
    TASK_MULTI_KEY,
    TASK_RECORDS,
    TASK_RECORDS_UUID,
    TASK_MULTI_VALUE,
    TASK_MULTI_QUERY,
    TASK_VARIABLES,
    TASK_COMMON_WORDS,
    TASK_FREQUENT_WORDS,
    TASK_COPY,
    TASK_TOOL_CALL,
    TASK_SQUAD,
    TASK_OWN,
    TASK_PROSE, /* has no cases: it scores a context's continuation */
    TASKS
} task_id;

enum { ALL_TASKS = (1 << TASKS) - 1, MOST_CONTEXTS = 600 };

typedef enum judge_rule { HAS_ALL, HAS_ANY, IS_COPY, IS_SAME_JSON } judge_rule;

typedef struct task_kind {
    const char *name;
    judge_rule rule;
    bool hard; /* multi-key or copying, which the gate counts apart */
} task_kind;

extern const task_kind tasks[TASKS];

typedef struct eval_case {
    task_id task;
    char *question;
    char *lead; /* the reply's first words, which the model is given */
    cJSON *answers;

    token_list prompt;   /* the question, the end of the user's turn, and the lead */
    int question_tokens; /* of those, all but the lead */
    token_list draft;    /* how a right reply most likely goes on */
    int most_tokens;     /* of a reply */
} eval_case;

typedef struct eval_context {
    const char *kind;
    token_list tokens;
    token_list continuation; /* prose that follows on from the tokens, or none */
    eval_case *cases;
    int count;
    token_list sample_prompt; /* asks for a long reply, of sample_tokens; or none */
    int sample_tokens;
} eval_context;

typedef struct suite_options {
    int length, contexts, seed, sample_tokens;
    unsigned tasks; /* a bit for each */
    const char *text_path, *squad_path, *cases_path;
} suite_options;

typedef struct suite {
    eval_context *contexts;
    int count;
} suite;

/* Exits, before any work, if a file is malformed or a context is too long. */
suite suite_build(const engine *model, const suite_options *options);
void suite_free(suite *self);
/* The pointer lasts until the next one is added. */
eval_context *suite_add_context(suite *self, const char *kind);

/* Takes over `answers`, a JSON array of strings. `reply` is the lead and a right answer, with a
 * '|' between the two. A case that the context already has is left out. */
void context_add_case(eval_context *context, const engine *model, task_id task,
                      const char *question, const char *reply, cJSON *answers);
/* The most tokens that a case, the continuation or the long reply adds to the context's own. */
int context_reserve(const eval_context *context);

#endif
