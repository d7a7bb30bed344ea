#include "advice.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH_STEP = 1024 }; /* a context leaves less than this for its question and answer */

static const char compare_only[] = "It is here to compare with.";

static const char *plural(int count) { return count == 1 ? "" : "s"; }

static char *coverage(const finding *self) {
    const evidence found = self->found;
    char *where = !found.contexts ? format_text("%s", "")
                  : found.contexts == 1
                      ? format_text(", in 1 context of %d tokens", self->longest)
                      : format_text(", in %d contexts of %d to %d tokens", found.contexts,
                                    self->shortest, self->longest);
    char *text =
        found.own_only
            ? format_text("This covers only your own cases, with no test of prose, "
                          "look-alike keys or copying: %d counted%s.",
                          found.cases, where)
            : format_text("This covers %d counted case%s, %d of them multi-key or copying%s.",
                          found.cases, plural(found.cases), found.hard_cases, where);
    free(where);
    return text;
}

static char *ask_for_length(const finding *self, int64_t whole_tokens) {
    const int64_t length =
        (whole_tokens + LENGTH_STEP - 1) / LENGTH_STEP * LENGTH_STEP + LENGTH_STEP;
    if (length > self->job->model_tokens)
        return format_text("Judging it takes --length %lld, and the model's context holds %d. Use "
                           "dense, or a policy that starts sooner, such as skim.",
                           (long long)length, self->job->model_tokens);
    if (self->found.own_only || self->job->options.length >= length)
        return format_text("Give it contexts of more than %lld tokens.", (long long)whole_tokens);
    return format_text("Run again with --length %lld or more.", (long long)length);
}

/* A sliding window's steps are short at any length, so that is the cause only if nothing else is.
 */
static kvs_fallback main_fallback(const cJSON *fallbacks) {
    int cause = KVS_FALLBACK_SHORT;
    double most = 0;
    for (int i = 0; i < cJSON_GetArraySize(fallbacks); i++) {
        const double steps = cJSON_GetArrayItem(fallbacks, i)->valuedouble;
        if (i == KVS_FALLBACK_SHORT || steps <= most) continue;
        cause = i;
        most = steps;
    }
    return (kvs_fallback)cause;
}

int longest_context(const evaluation *job) {
    int longest = 0;
    for (int i = 0; i < job->suite.count; i++) {
        if (job->suite.contexts[i].tokens.count > longest)
            longest = job->suite.contexts[i].tokens.count;
    }
    return longest;
}

static bool packs_in(const kvs_policy_info *policy, const char *cache_type) {
    return policy->may_pack && (!cache_type || strstr(cache_type, "f16"));
}

static char *explain_idle(const finding *self, cJSON *reasons) {
    const kvs_policy_info info = describe_policy(policy_of(self->policy));
    const kvs_fallback cause = main_fallback(self->fallbacks);
    if (!info.lossy) {
        add_text(reasons, format_text("It is exact, so there is nothing to judge."));
        return format_text("Use it at any length.");
    }
    if (cause == KVS_FALLBACK_SHORT && info.rounds_prefill &&
        longest_context(self->job) > MOST_EXACT_PROMPT) {
        add_text(reasons, format_text("It skipped nothing: integer prefill does not apply to this "
                                      "model, and the steps were too short."));
        return format_text("Use dense, which does the same here.");
    }
    if (cause == KVS_FALLBACK_SHORT) {
        /* auto starts later on rows that it cannot pack. */
        const int64_t whole = info.may_pack && !packs_in(&info, self->job->control_type)
                                  ? MOST_EXACT_PROMPT
                                  : info.whole_tokens;
        add_text(reasons, format_text("It skipped nothing: it reads every row up to %lld tokens.",
                                      (long long)whole));
        return ask_for_length(self, whole);
    }
    add_text(reasons, format_text("It skipped nothing: its steps fell back to dense as \"%s\".",
                                  kvs_fallback_name(cause)));
    return format_text("Use dense, which does the same here.");
}

static char *explain_half_idle(const finding *self, cJSON *reasons) {
    enum { LONG_ENOUGH = 8192 };
    if (self->found.exact_prompts) {
        add_text(reasons,
                 format_text("Its prefill was not exercised: every context was too short to "
                             "round, so these figures are of its decode alone."));
        return ask_for_length(self, MOST_EXACT_PROMPT);
    }
    if (main_fallback(self->fallbacks) != KVS_FALLBACK_SHORT) {
        add_text(reasons,
                 format_text("Its decode was not exercised: attention was too flat to skip "
                             "a row, so these figures are of its prefill alone."));
        return format_text("Use dense, or judge it on other text.");
    }
    add_text(reasons,
             format_text("Its decode was not exercised: every step was too short to skip a "
                         "row, so these figures are of its prefill alone."));
    return ask_for_length(self, (int64_t)fmin(LONG_ENOUGH, self->job->model_tokens) - LENGTH_STEP);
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
            "The model is sure of no right answer; try a shorter --length or another model.");
    const double more =
        fmax(fmax((double)GATE_CASES / found.cases, (double)GATE_CONTEXTS / found.contexts),
             (double)GATE_HARD_CASES / fmax(found.hard_cases, 1));
    const double contexts = fmax(ceil(more * options->contexts), options->contexts + 1);
    return format_text("Run again with --contexts %.0f%s.", fmin(contexts, MOST_CONTEXTS),
                       self->job->journals->path ? "; finished cases are not run twice" : "");
}

bool gains_nothing(const char *policy, const char *cache_type, double speed) {
    const kvs_policy_info info = describe_policy(policy_of(policy));
    return speed <= 1 && !info.evicts && !info.packs && !packs_in(&info, cache_type);
}

/* The runners that read a context themselves meet the host's rounding noise in every row. */
static char *explain_failure(const finding *self) {
    const char *type = self->job->control_type;
    char *control = format_text("%s" CACHE_SUFFIX, type ? type : "");
    const bool is_control = strcmp(self->policy, control) == 0;
    free(control);
    if (is_control)
        return format_text("It is exact, so rounding noise alone fails the gate on these weights. "
                           "Judge auto and pack on the model's F16 weights.");
    if (is_cache_type(self->policy)) return format_text("%s", compare_only);
    if (type && describe_policy(policy_of(self->policy)).rounds_prefill &&
        !(self->found.kl > GATE_KL) && self->found.answer_kl <= GATE_KL)
        return format_text("Use dense, or try skim. Its KL is within the limits, so the cause may "
                           "be rounding noise: compare it with --beside %s.",
                           type);
    return format_text("Use dense, or try a setting that reads or keeps more, on another --seed.");
}

static char *next_step(const finding *self, verdict given, cJSON *reasons) {
    if (given == NOT_EXERCISED)
        return self->found.idle ? explain_idle(self, reasons) : explain_half_idle(self, reasons);
    if (given == TOO_FEW_CASES) return ask_for_cases(self);
    if (given == FAIL) return explain_failure(self);
    if (is_cache_type(self->policy)) return format_text("%s", compare_only);
    if (gains_nothing(self->policy, self->job->control_type, self->speed))
        return format_text("It was no faster than dense at this length, so dense is the better "
                           "choice.");
    if (has_own_scorer(self->policy))
        return format_text(
            "Give kvskim.enable that scorer and policy, for this model at those lengths.");
    return format_text("Name it with -p or KVSKIM_POLICY, for this model at those lengths.");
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
                 self->found.idle ? format_text("This run says nothing of its quality.")
                                  : coverage(self));
    cJSON_AddItemToObject(object, "reasons", reasons);
    add_sentence(object, "next", next_step(self, given, reasons));
}
