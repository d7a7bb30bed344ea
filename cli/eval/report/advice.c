#include "advice.h"

#include <math.h>
#include <stdlib.h>

static int longest_context(const suite *run) {
    int longest = 0;
    for (int i = 0; i < run->count; i++)
        longest = (int)fmax(longest, run->contexts[i].tokens.count);
    return longest;
}

static const char *plural(int count) { return count == 1 ? "" : "s"; }

static char *coverage(const finding *self) {
    const evidence found = self->found;
    const int longest = longest_context(&self->job->suite);
    if (found.own_only)
        return format_text(
            "This covers only your own cases, with no test of prose, look-alike keys "
            "or copying: %d counted, in %d context%s of up to %d tokens.",
            found.cases, found.contexts, plural(found.contexts), longest);
    return format_text("This covers %d counted case%s, %d of them multi-key or copying, in %d "
                       "context%s of up to %d tokens.",
                       found.cases, plural(found.cases), found.hard_cases, found.contexts,
                       plural(found.contexts), longest);
}

static char *ask_for_length(const finding *self, int64_t whole_tokens) {
    enum { STEP = 1024 }; /* a context leaves less than this for its question and answer */
    const int64_t length = (whole_tokens + STEP - 1) / STEP * STEP + STEP;
    if (length > self->job->model_tokens)
        return format_text("Judging it takes --length %lld, and the model's context holds %d. Use "
                           "dense, or a policy that starts sooner, such as skim.",
                           (long long)length, self->job->model_tokens);
    if (self->found.own_only || self->job->options.length >= length)
        return format_text("Give it contexts of more than %lld tokens.", (long long)whole_tokens);
    return format_text("Run again with --length %lld or more.", (long long)length);
}

static kvs_fallback commonest_fallback(const cJSON *fallbacks) {
    int commonest = KVS_FALLBACK_SHORT;
    for (int i = 0; i < cJSON_GetArraySize(fallbacks); i++) {
        if (cJSON_GetArrayItem(fallbacks, i)->valuedouble >
            cJSON_GetArrayItem(fallbacks, commonest)->valuedouble)
            commonest = i;
    }
    return (kvs_fallback)commonest;
}

static char *explain_idle(const finding *self, cJSON *reasons) {
    const kvs_policy_info info = describe_policy(self->policy);
    const kvs_fallback cause = commonest_fallback(self->fallbacks);
    if (!info.lossy) {
        add_text(reasons, format_text("It is exact, so there is nothing to judge."));
        return format_text("Use it at any length.");
    }
    if (cause == KVS_FALLBACK_SHORT) {
        add_text(reasons, format_text("It skipped nothing: it reads every row up to %lld tokens.",
                                      (long long)info.whole_tokens));
        return ask_for_length(self, info.whole_tokens);
    }
    add_text(reasons, format_text("It skipped nothing: its steps fell back to dense as \"%s\".",
                                  kvs_fallback_name(cause)));
    return format_text("Use dense, which does the same here.");
}

static char *ask_for_cases(const finding *self) {
    const evidence found = self->found;
    const suite_options *options = &self->job->options;
    if (self->idle_cases > found.cases)
        return format_text("Use longer contexts, so that it skips rows in them.");
    if (found.own_only)
        return format_text("Add at least %d more, or drop --contexts 0 for the built-in tasks.",
                           GATE_CASES - found.cases);
    if (options->tasks != ALL_TASKS) return format_text("Run again without --tasks.");
    if (!found.cases)
        return format_text(
            "The model gets no case right; try a shorter --length or another model.");
    const double more =
        fmax(fmax((double)GATE_CASES / found.cases, (double)GATE_CONTEXTS / found.contexts),
             (double)GATE_HARD_CASES / fmax(found.hard_cases, 1));
    const double contexts = fmax(ceil(more * options->contexts), options->contexts + 1);
    return format_text("Run again with --contexts %.0f; finished cases are not run twice.",
                       fmin(contexts, MOST_CONTEXTS));
}

static char *next_step(const finding *self, verdict given, cJSON *reasons) {
    if (given == NOT_EXERCISED) return explain_idle(self, reasons);
    if (given == TOO_FEW_CASES) return ask_for_cases(self);
    if (given == FAIL)
        return format_text(
            "Use dense, or try a setting that reads or keeps more, on another --seed.");
    if (self->speed <= 1 && !describe_policy(self->policy).evicts)
        return format_text("It was no faster than dense at this length, so dense is the better "
                           "choice.");
    return format_text("Name it with -p or KVSKIM_POLICY, for this model at about this length.");
}

static void add_sentence(cJSON *object, const char *name, char *text) {
    cJSON_AddStringToObject(object, name, text);
    free(text);
}

void add_verdict(cJSON *object, const finding *self) {
    cJSON *reasons = cJSON_CreateArray();
    const verdict given = gate_verdict(self->found, reasons);
    if (given == TOO_FEW_CASES && self->idle_cases)
        add_text(reasons,
                 format_text("It skipped nothing in %d more case%s, so those do not count.",
                             self->idle_cases, plural(self->idle_cases)));
    cJSON_AddStringToObject(object, "verdict", verdict_names[given]);
    add_sentence(object, "covers",
                 given == NOT_EXERCISED ? format_text("This run says nothing of its quality.")
                                        : coverage(self));
    cJSON_AddItemToObject(object, "reasons", reasons);
    add_sentence(object, "next", next_step(self, given, reasons));
}
