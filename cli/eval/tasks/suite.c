#include "suite.h"

#include <stdlib.h>
#include <string.h>

#include "generators.h"
#include "questions.h"

const task_kind tasks[TASKS] = {[TASK_NEEDLE_PROSE] = {"needle-prose", HAS_ALL, false},
                                [TASK_NEEDLE_NOISE] = {"needle-noise", HAS_ALL, false},
                                [TASK_NEEDLE_UUID] = {"needle-uuid", HAS_ALL, false},
                                [TASK_MULTI_KEY] = {"multi-key", HAS_ALL, true},
                                [TASK_RECORDS] = {"records", HAS_ALL, true},
                                [TASK_RECORDS_UUID] = {"records-uuid", HAS_ALL, true},
                                [TASK_MULTI_VALUE] = {"multi-value", HAS_ALL, false},
                                [TASK_MULTI_QUERY] = {"multi-query", HAS_ALL, false},
                                [TASK_VARIABLES] = {"variables", HAS_ALL, false},
                                [TASK_COMMON_WORDS] = {"common-words", HAS_ALL, false},
                                [TASK_FREQUENT_WORDS] = {"frequent-words", HAS_ALL, false},
                                [TASK_COPY] = {"copy", IS_COPY, true},
                                [TASK_TOOL_CALL] = {"tool-call", IS_SAME_JSON, false},
                                [TASK_SQUAD] = {"squad", HAS_ANY, false},
                                [TASK_OWN] = {"own", HAS_ANY, false},
                                [TASK_PROSE] = {"prose", HAS_ALL, false}};

eval_context *suite_add_context(suite *self, const char *kind) {
    self->contexts = reallocate(self->contexts, self->count + 1, sizeof *self->contexts);
    self->contexts[self->count] = (eval_context){.kind = kind};
    return &self->contexts[self->count++];
}

/* A token that spans the end of the lead is left to the model. */
static void split_reply(eval_case *added, const engine *model, const char *marked) {
    const int mark = (int)strcspn(marked, "|");
    char *start = format_text("%.*s", mark, marked),
         *whole = format_text("%s%s", start, marked + mark + 1);
    token_list lead = {0}, reply = {0};
    tokens_append_text(&lead, model, start);
    tokens_append_text(&reply, model, whole);
    int shared = 1;
    while (shared < lead.count && shared < reply.count && lead.ids[shared] == reply.ids[shared])
        shared++;
    tokens_append(&added->prompt, reply.ids, shared);
    tokens_append(&added->draft, reply.ids + shared, reply.count - shared);
    added->lead = tokens_text(model, reply.ids, shared);
    free(start);
    free(lead.ids);
    free(reply.ids);
    free(whole);
}

static void free_case(eval_case *self) {
    free(self->question);
    free(self->lead);
    cJSON_Delete(self->answers);
    free(self->prompt.ids);
    free(self->draft.ids);
}

static bool has_case(const eval_context *context, const char *question, const cJSON *answers) {
    for (const eval_case *each = context->cases; each < context->cases + context->count; each++) {
        if (!strcmp(each->question, question) && cJSON_Compare(each->answers, answers, true))
            return true;
    }
    return false;
}

void context_add_case(eval_context *context, const engine *model, task_id task,
                      const char *question, const char *reply, cJSON *answers) {
    enum { SPARE_TOKENS = 8, FREE_FORM_TOKENS = 32 };
    /* Or one case, given often, could stand for all that a pass needs. */
    if (has_case(context, question, answers)) {
        cJSON_Delete(answers);
        return;
    }
    eval_case added = {.task = task, .question = format_text("%s", question), .answers = answers};
    char *paragraph = format_text("\n\n%s", question);
    tokens_append_text(&added.prompt, model, paragraph);
    free(paragraph);
    tokens_append_closing(&added.prompt, model);
    added.question_tokens = added.prompt.count;
    split_reply(&added, model, reply);
    added.most_tokens =
        added.draft.count + (tasks[task].rule == HAS_ANY ? FREE_FORM_TOKENS : SPARE_TOKENS);
    context->cases = reallocate(context->cases, context->count + 1, sizeof added);
    context->cases[context->count++] = added;
}

int context_reserve(const eval_context *context) {
    int most = context->sample_prompt.count + context->sample_tokens;
    if (context->continuation.count > most) most = context->continuation.count;
    for (const eval_case *each = context->cases; each < context->cases + context->count; each++) {
        if (each->prompt.count + each->most_tokens > most)
            most = each->prompt.count + each->most_tokens;
    }
    return most;
}

static void free_context(eval_context *self) {
    for (int i = 0; i < self->count; i++) free_case(&self->cases[i]);
    free(self->cases);
    free(self->tokens.ids);
    free(self->continuation.ids);
    free(self->sample_prompt.ids);
}

void suite_free(suite *self) {
    for (int i = 0; i < self->count; i++) free_context(&self->contexts[i]);
    free(self->contexts);
}

/* Contexts are made whole and then thinned, so that they do not depend on the choice of tasks. */
static void keep_tasks(suite *self, unsigned wanted) {
    int contexts = 0;
    for (int i = 0; i < self->count; i++) {
        eval_context context = self->contexts[i];
        context.count = 0;
        for (int j = 0; j < self->contexts[i].count; j++) {
            if (wanted >> context.cases[j].task & 1) {
                context.cases[context.count++] = context.cases[j];
            } else {
                free_case(&context.cases[j]);
            }
        }
        if (!(wanted >> TASK_PROSE & 1)) context.continuation.count = 0;
        if (context.count || context.continuation.count) {
            self->contexts[contexts++] = context;
        } else {
            free_context(&context);
        }
    }
    self->count = contexts;
}

/* After the context is made, so that it is the same with and without. */
static void ask_for_sample(eval_context *context, const engine *model, int tokens) {
    tokens_append_text(
        &context->sample_prompt, model,
        "\n\nRetell the text above in your own words, in order and at great length.");
    tokens_append_closing(&context->sample_prompt, model);
    const int room = context_limit(model) - context->tokens.count - context->sample_prompt.count;
    if (tokens > room)
        fail("--sample is %d, and the model's context has room for %d; use a smaller --length",
             tokens, room > 0 ? room : 0);
    context->sample_tokens = tokens;
}

suite suite_build(const engine *model, const suite_options *options) {
    suite built = {0};
    generate_contexts(&built, model, options);
    if (options->squad_path) add_squad_contexts(&built, model, options);
    if (options->cases_path) add_own_contexts(&built, model, options->cases_path);
    keep_tasks(&built, options->tasks);
    if (!built.count)
        fail_usage("these options leave nothing to measure; see --tasks and --contexts in kvskim "
                   "eval --help");
    if (options->sample_tokens) ask_for_sample(built.contexts, model, options->sample_tokens);
    return built;
}
