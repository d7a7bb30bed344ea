#include "run.h"

#include <math.h>
#include <stdlib.h>
#include <sys/utsname.h>

#include "measure.h"
#include "progress.h"

/* The others share dense's reading of a context. */
static bool reads_itself(const evaluation *self, int runner) {
    return runner != DENSE && !session_shares_reading(self->runners[runner]);
}

/* Dense given as a policy is run again, apart from the reference. */
static uint64_t runner_key(const evaluation *self, int runner) {
    return hash_text(runner == DENSE, self->runners[runner]);
}

static uint64_t case_key(const evaluation *self, int context, int number, int runner) {
    const eval_case *asked = &self->suite.contexts[context].cases[number];
    const int form[] = {self->question_known, asked->task, asked->question_tokens};
    uint64_t key = hash_bytes(runner_key(self, runner), form, sizeof form);
    key = hash_tokens(hash_tokens(key, &asked->prompt), &asked->draft);
    const cJSON *answer;
    cJSON_ArrayForEach (answer, asked->answers) key = hash_text(key, answer->valuestring);
    return key;
}

static uint64_t prose_key(const evaluation *self, int context, int runner) {
    return hash_tokens(runner_key(self, runner), &self->suite.contexts[context].continuation);
}

static uint64_t sample_key(const evaluation *self, int context, int runner) {
    const eval_context *text = &self->suite.contexts[context];
    const int form[] = {self->question_known, text->sample_tokens, self->options.seed};
    return hash_tokens(hash_bytes(runner_key(self, runner), form, sizeof form),
                       &text->sample_prompt);
}

/* Times compare only within one run on one machine, so they are kept together. */
static uint64_t times_key(const evaluation *self) {
    struct utsname machine = {0};
    uname(&machine);
    uint64_t key = hash_text(0, machine.nodename);
    for (int i = 0; i < self->runner_count; i++) key = hash_text(key, self->runners[i]);
    return key;
}

const cJSON *case_result(const evaluation *self, int context, int number, int runner) {
    return journal_find(&self->journals[context], case_key(self, context, number, runner));
}

const cJSON *prose_result(const evaluation *self, int context, int runner) {
    if (!self->suite.contexts[context].continuation.count) return NULL;
    return journal_find(&self->journals[context], prose_key(self, context, runner));
}

const cJSON *sample_result(const evaluation *self, int context, int runner) {
    if (!self->suite.contexts[context].sample_tokens) return NULL;
    return journal_find(&self->journals[context], sample_key(self, context, runner));
}

const cJSON *reading_result(const evaluation *self, int context, int runner) {
    return journal_find(&self->journals[context], reading_key(self->runners[runner]));
}

const cJSON *times_result(const evaluation *self) {
    return self->timed ? journal_find(&self->journals[0], times_key(self)) : NULL;
}

static bool follows_dense(const cJSON *dense, int runner) {
    return flag_of(dense, "right") || (runner != STOCK && is_near_tie(dense));
}

static bool case_is_due(const evaluation *self, int context, int number, int runner) {
    const cJSON *dense = case_result(self, context, number, DENSE);
    return context < contexts_run(self, runner) &&
           (!dense ||
            (follows_dense(dense, runner) && !case_result(self, context, number, runner)));
}

static bool prose_is_due(const evaluation *self, int context, int runner) {
    return context < contexts_run(self, runner) &&
           self->suite.contexts[context].continuation.count && !prose_result(self, context, runner);
}

static bool sample_is_due(const evaluation *self, int context, int runner) {
    return context < contexts_run(self, runner) && self->suite.contexts[context].sample_tokens &&
           !sample_result(self, context, runner);
}

/* ---- Progress. Work is counted in tokens fed. ---- */

typedef struct run {
    evaluation *job;
    session *model;
    int context;
    long cases, cases_done;
    double work_left, work_done, work_seconds;
    double unread_tokens, seconds_per_token;
} run;

static double case_work(const eval_case *asked) {
    return asked->prompt.count - asked->question_tokens + asked->draft.count;
}

static double work_due(const evaluation *self, int context, int first_runner, int end_runner) {
    const eval_context *text = &self->suite.contexts[context];
    double work = 0;
    for (int runner = first_runner; runner < end_runner; runner++) {
        if (prose_is_due(self, context, runner)) work += text->continuation.count;
        if (sample_is_due(self, context, runner)) work += text->sample_tokens;
        for (int i = 0; i < text->count; i++) {
            if (case_is_due(self, context, i, runner)) work += case_work(&text->cases[i]);
        }
    }
    return work;
}

static void note_work(run *self, double work, double start) {
    self->work_left -= work;
    self->work_done += work;
    self->work_seconds += seconds_now() - start;
    char *what = format_text("Context %d of %d", self->context + 1, self->job->suite.count);
    progress_show(what, self->cases_done, self->cases, "cases",
                  self->work_left * self->work_seconds / self->work_done +
                      self->unread_tokens * self->seconds_per_token);
    free(what);
}

/* ---- Work ---- */

/* As the runner reads it. */
static void load_context(run *self, int runner) {
    evaluation *job = self->job;
    const eval_context *context = &job->suite.contexts[self->context];
    const char *name = job->runners[runner];
    const bool unnoted = reading_key(name) && !reading_result(job, self->context, runner);
    if (!session_has_saved(self->model, context, name))
        self->unread_tokens = fmax(self->unread_tokens - context->tokens.count, 0);
    char *what =
        format_text("Reading context %d of %d under %s", self->context + 1, job->suite.count, name);
    const double start = seconds_now();
    cJSON *counts = session_load(self->model, context, name, unnoted, what);
    free(what);
    if (counts) self->seconds_per_token = (seconds_now() - start) / context->tokens.count;
    if (unnoted) {
        journal_add(&job->journals[self->context], reading_key(name), counts);
    } else {
        cJSON_Delete(counts);
    }
}

static void run_prose(run *self, int runner, const float *reference) {
    evaluation *job = self->job;
    if (!prose_is_due(job, self->context, runner)) return;
    const double start = seconds_now();
    const token_list *prose = &job->suite.contexts[self->context].continuation;
    session_use(self->model, job->runners[runner]);
    journal_add(&job->journals[self->context], prose_key(job, self->context, runner),
                measure_prose(self->model, prose, reference));
    note_work(self, prose->count, start);
}

static void run_sample(run *self, int runner) {
    evaluation *job = self->job;
    if (!sample_is_due(job, self->context, runner)) return;
    const double start = seconds_now();
    const eval_context *context = &job->suite.contexts[self->context];
    session_use(self->model, job->runners[runner]);
    journal_add(&job->journals[self->context], sample_key(job, self->context, runner),
                measure_sample(self->model, context, job->question_known, job->options.seed));
    note_work(self, context->sample_tokens, start);
}

static void run_case(run *self, int number, int runner) {
    evaluation *job = self->job;
    if (!case_is_due(job, self->context, number, runner)) return;
    const double start = seconds_now();
    const eval_case *asked = &job->suite.contexts[self->context].cases[number];
    session_use(self->model, job->runners[runner]);
    const uint64_t key = case_key(job, self->context, number, runner);
    const cJSON *reference = case_result(job, self->context, number, DENSE);
    const cJSON *result =
        journal_add(&job->journals[self->context], key,
                    measure_case(self->model, asked, job->question_known, reference));
    if (runner == DENSE && !flag_of(result, "right"))
        self->work_left -= case_work(asked) * (is_near_tie(result) ? 1 : job->runner_count - 1);
    note_work(self, case_work(asked), start);
}

/* If the question is known, the policies take each case in turn and share one reading of it. If
 * not, each takes all the cases, which then share one choice of the rows to keep. */
static void run_cases(run *self, int count) {
    const int runners = self->job->runner_count - DENSE, before = (int)self->cases_done;
    const bool by_case = self->job->question_known;
    for (int i = 0; i < count * runners; i++) {
        self->cases_done = before + i / runners;
        const int runner = DENSE + (by_case ? i % runners : i / count);
        if (!reads_itself(self->job, runner))
            run_case(self, by_case ? i / runners : i % count, runner);
    }
    self->cases_done = before + count;
}

/* Stock and the runners that read the context themselves need a cache of their own. */
static void run_apart(run *self, int runner, const float *reference) {
    const evaluation *job = self->job;
    if (!work_due(job, self->context, runner, runner + 1)) return;
    if (reads_itself(job, runner)) load_context(self, runner);
    for (int i = 0; i < job->suite.contexts[self->context].count; i++) run_case(self, i, runner);
    run_prose(self, runner, reference);
    run_sample(self, runner);
}

static void run_context(run *self) {
    evaluation *job = self->job;
    const eval_context *context = &job->suite.contexts[self->context];
    load_context(self, DENSE);
    run_cases(self, context->count);
    float *reference = NULL;
    for (int runner = STOCK; !reference && runner < job->runner_count; runner++) {
        if (prose_is_due(job, self->context, runner))
            reference = reference_predictions(self->model, &context->continuation);
    }
    for (int runner = DENSE; runner < job->runner_count; runner++) {
        if (reads_itself(job, runner)) continue;
        run_prose(self, runner, reference);
        run_sample(self, runner);
    }
    run_apart(self, STOCK, reference);
    for (int runner = FIRST_POLICY; runner < job->runner_count; runner++)
        run_apart(self, runner, reference);
    free(reference);
}

static void stop_the_hopeless(run *self) {
    evaluation *job = self->job;
    for (int runner = FIRST_POLICY; job->gives_up && runner < job->runner_count; runner++) {
        if (job->left_out[runner] || !job->gives_up(job, runner, self->context)) continue;
        for (int i = self->context; i < job->suite.count; i++)
            self->work_left -= work_due(job, i, runner, runner + 1);
        job->left_out[runner] = job->suite.count - self->context;
    }
}

void evaluation_run(evaluation *self, session *model) {
    run state = {.job = self, .model = model};
    const bool resumes = self->journals;
    if (!resumes) self->journals = allocate(self->suite.count, sizeof *self->journals);
    for (int i = 0; i < self->suite.count; i++) {
        const eval_context *context = &self->suite.contexts[i];
        if (!resumes) self->journals[i] = session_journal(model, context);
        const double work = work_due(self, i, STOCK, self->runner_count);
        state.work_left += work;
        state.cases += context->count;
        for (int runner = STOCK; runner < self->runner_count; runner++) {
            const bool reads = runner == DENSE ? work > 0
                                               : reads_itself(self, runner) &&
                                                     work_due(self, i, runner, runner + 1) > 0;
            if (reads && !session_has_saved(model, context, self->runners[runner]))
                state.unread_tokens += context->tokens.count;
        }
    }
    for (; state.context < self->suite.count; state.context++) {
        stop_the_hopeless(&state);
        if (work_due(self, state.context, STOCK, self->runner_count)) {
            run_context(&state);
        } else {
            state.cases_done += self->suite.contexts[state.context].count;
        }
        if (self->timed && state.context == 0 && !times_result(self))
            journal_add(&self->journals[0], times_key(self),
                        session_times(model, self->suite.contexts, self->runners + DENSE,
                                      self->runner_count - DENSE));
    }
    progress_end();
}

void evaluation_free(evaluation *self) {
    for (int i = 0; i < self->suite.count; i++) journal_free(&self->journals[i]);
    free(self->journals);
    suite_free(&self->suite);
}
