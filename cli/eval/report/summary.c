#include "summary.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "advice.h"
#include "measure.h"
#include "series.h"

/* Neighbouring tokens' errors go together. */
enum { PROSE_BLOCK_TOKENS = 32, ANSWER_BLOCK_TOKENS = 8 };

typedef struct task_tally {
    int cases, counted, lost;
    double bytes_read, bytes_dense;
} task_tally;

typedef struct tally {
    bool lossy, quantised; /* the second for a cache type, which rounds every row */
    bool rounds_prefill;
    task_tally by_task[TASKS];
    series kl, loss, same_top;     /* on prose */
    series answer_kl, above_stock; /* on the right answers' tokens */
    int contexts, shortest, longest, idle_cases;
    struct {
        int right, lost, wrong, gained; /* right and wrong under dense */
    } near_ties;
    cJSON *work;
    double logits_rounded, logits_skipped;
    bool rounded; /* as it read the present context */
} tally;

/* Both have the same shape. A field named "most..." is a maximum, and the rest are sums. */
static void add_numbers(cJSON *sum, const cJSON *more) { // NOLINT(misc-no-recursion): 3 levels
    if (cJSON_IsNumber(sum)) {
        const bool most = sum->string && strncmp(sum->string, "most", strlen("most")) == 0;
        cJSON_SetNumberHelper(sum, most ? fmax(sum->valuedouble, more->valuedouble)
                                        : sum->valuedouble + more->valuedouble);
    }
    for (sum = sum->child, more = more->child; sum && more; sum = sum->next, more = more->next)
        add_numbers(sum, more);
}

static void add_work(tally *self, task_id task, const cJSON *result) {
    const cJSON *work = member(result, "work");
    if (!work) return;
    self->by_task[task].bytes_read += number_of(work, "bytes_read");
    self->by_task[task].bytes_dense += number_of(work, "bytes_dense");
    if (self->work) {
        add_numbers(self->work, work);
    } else {
        self->work = cJSON_Duplicate(work, true);
    }
}

static void add_all(series *self, const cJSON *numbers) {
    const cJSON *number;
    cJSON_ArrayForEach (number, numbers) series_add(self, number->valuedouble);
}

/* Where a lossy policy read every row exactly, it was only dense under another name. */
static bool is_idle(const tally *self, const cJSON *result) {
    return self->lossy && !self->quantised && !self->rounded &&
           number_of(member(result, "work"), "sparse_steps") == 0;
}

static void add_answer_kl(tally *self, const cJSON *result, const cJSON *stock) {
    const cJSON *own, *floor = member(stock, "kl") ? member(stock, "kl")->child : NULL;
    cJSON_ArrayForEach (own, member(result, "kl")) {
        series_add(&self->answer_kl, own->valuedouble);
        series_add(&self->above_stock, own->valuedouble - cJSON_GetNumberValue(floor));
        floor = floor ? floor->next : NULL;
    }
}

/* Returns whether it counts. Dense's own tally has all of its right answers. */
static bool tally_case(tally *self, const evaluation *job, int context, int number, int runner) {
    const task_id task = job->suite.contexts[context].cases[number].task;
    self->by_task[task].cases++;
    const cJSON *dense = case_result(job, context, number, DENSE);
    const cJSON *result = case_result(job, context, number, runner);
    const bool near_tie = runner != DENSE && is_near_tie(dense);
    if (!flag_of(dense, "right")) {
        if (near_tie && result && !is_idle(self, result)) {
            self->near_ties.wrong++;
            self->near_ties.gained += flag_of(result, "right");
        }
        return false;
    }
    const cJSON *stock = case_result(job, context, number, STOCK);
    add_work(self, task, result);
    /* An answer that rounding alone can flip says nothing of a policy. */
    if (runner > DENSE && !flag_of(stock, "right")) return false;
    if (is_idle(self, result)) {
        self->idle_cases += !near_tie;
        return false;
    }
    if (flag_of(stock, "right")) add_answer_kl(self, result, stock);
    if (near_tie) {
        self->near_ties.right++;
        self->near_ties.lost += !flag_of(result, "right");
        return false;
    }
    self->by_task[task].counted++;
    self->by_task[task].lost += !flag_of(result, "right");
    return true;
}

static void tally_context(tally *self, const evaluation *job, int context, int runner) {
    const cJSON *reading = reading_result(job, context, runner);
    self->rounded = number_of(reading, "logits_rounded") > 0;
    if (self->rounded) {
        self->logits_rounded += number_of(reading, "logits_rounded");
        self->logits_skipped += number_of(reading, "logits_skipped");
    }
    bool counts = false;
    for (int i = 0; i < job->suite.contexts[context].count; i++)
        counts |= tally_case(self, job, context, i, runner);
    const int tokens = job->suite.contexts[context].tokens.count;
    if (counts && (!self->contexts || tokens < self->shortest)) self->shortest = tokens;
    if (counts && tokens > self->longest) self->longest = tokens;
    self->contexts += counts;
    const cJSON *prose = prose_result(job, context, runner);
    add_work(self, TASK_PROSE, prose);
    if (is_idle(self, prose)) return;
    add_all(&self->kl, member(prose, "kl"));
    add_all(&self->loss, member(prose, "loss"));
    add_all(&self->same_top, member(prose, "same_top"));
}

static double fell_back(const tally *self, kvs_fallback cause) {
    return cJSON_GetNumberValue(cJSON_GetArrayItem(member(self->work, "fallbacks"), (int)cause));
}

static evidence evidence_of(const tally *self, const evaluation *job) {
    evidence found = {.contexts = self->contexts,
                      .kl = series_mean(&self->kl),
                      .answer_kl = series_mean(&self->above_stock),
                      .idle = !self->lossy || (!self->quantised && !self->logits_rounded &&
                                               number_of(self->work, "sparse_steps") == 0),
                      .own_only = job->options.contexts == 0,
                      .near_ties = self->near_ties.right};
    const bool all_short =
        fell_back(self, KVS_FALLBACK_SHORT) == number_of(self->work, "decode_steps");
    found.exact_steps = self->logits_rounded && number_of(self->work, "sparse_steps") == 0 &&
                        (all_short ? job->options.length < job->model_tokens
                                   : fell_back(self, KVS_FALLBACK_FLAT) > 0);
    found.exact_prompts = self->rounds_prefill && !self->logits_rounded &&
                          longest_context(job) <= MOST_EXACT_PROMPT &&
                          job->model_tokens > MOST_EXACT_PROMPT;
    for (int i = 0; i < TASKS; i++) {
        const task_tally *each = &self->by_task[i];
        found.cases += each->counted;
        found.lost += each->lost;
        found.hard_cases += tasks[i].hard ? each->counted : 0;
        found.hard_lost += tasks[i].hard ? each->lost : 0;
    }
    return found;
}

static void add_kept(cJSON *object, const char *name, int cases, int lost) {
    cJSON_AddItemToObject(object, name, binomial_interval(cases - lost, cases));
}

static void add_quality(cJSON *object, tally *self, evidence found) {
    add_kept(object, "kept", found.cases, found.lost);
    add_kept(object, "kept_hard", found.hard_cases, found.hard_lost);
    cJSON *ties = cJSON_AddObjectToObject(object, "near_ties");
    cJSON_AddNumberToObject(ties, "right", self->near_ties.right);
    cJSON_AddNumberToObject(ties, "lost", self->near_ties.lost);
    cJSON_AddNumberToObject(ties, "wrong", self->near_ties.wrong);
    cJSON_AddNumberToObject(ties, "gained", self->near_ties.gained);
    cJSON_AddItemToObject(object, "answer_kl",
                          series_interval(&self->answer_kl, ANSWER_BLOCK_TOKENS));
    cJSON_AddItemToObject(object, "answer_kl_above_stock",
                          series_interval(&self->above_stock, ANSWER_BLOCK_TOKENS));
    cJSON_AddItemToObject(object, "kl", series_interval(&self->kl, PROSE_BLOCK_TOKENS));
    cJSON_AddNumberToObject(object, "kl_p99", series_quantile(&self->kl, 0.99));
    cJSON_AddItemToObject(object, "same_top", share_interval(&self->same_top, PROSE_BLOCK_TOKENS));
    cJSON_AddNumberToObject(object, "perplexity", exp(series_mean(&self->loss)));

    cJSON *list = cJSON_AddArrayToObject(object, "tasks");
    for (int i = 0; i < TASKS; i++) {
        const task_tally *each = &self->by_task[i];
        if (!each->cases && !(i == TASK_PROSE && self->kl.count)) continue;
        cJSON *entry = add_object(list);
        cJSON_AddStringToObject(entry, "task", tasks[i].name);
        cJSON_AddNumberToObject(entry, "cases", each->cases);
        add_kept(entry, "kept", each->counted, each->lost);
        cJSON_AddNumberToObject(entry, "share_read", each->bytes_read / each->bytes_dense);
    }
}

static void add_ratio(cJSON *object, const char *name, const cJSON *sums, const char *above,
                      const char *below) {
    cJSON_AddNumberToObject(object, name, number_of(sums, above) / number_of(sums, below));
}

static void add_reads(cJSON *object, const cJSON *work) {
    add_ratio(object, "share_read", work, "bytes_read", "bytes_dense");
    const cJSON *item, *sums = member(work, "oracle");
    cJSON *stats = cJSON_AddObjectToObject(object, "stats");
    cJSON_ArrayForEach (item, work) {
        if (cJSON_IsNumber(item)) cJSON_AddNumberToObject(stats, item->string, item->valuedouble);
    }
    cJSON *oracle = cJSON_AddObjectToObject(object, "oracle");
    add_ratio(oracle, "rows_read", sums, "rows_read", "rows_seen");
    add_ratio(oracle, "fewest_pages", sums, "fewest_page_rows", "rows_seen");
    add_ratio(oracle, "fewest_rows", sums, "fewest_rows", "rows_seen");
    add_ratio(oracle, "mass_left_out", sums, "mass_left_out", "heads");
    cJSON_AddNumberToObject(oracle, "most_left_out",
                            number_of(sums, "heads") > 0 ? number_of(sums, "most_left_out") : NAN);

    const cJSON *layer;
    cJSON *layers = cJSON_AddArrayToObject(object, "share_by_head");
    cJSON_ArrayForEach (layer, member(work, "layers")) {
        cJSON *heads = cJSON_CreateArray();
        cJSON_AddItemToArray(layers, heads);
        cJSON_ArrayForEach (item, member(layer, "read"))
            cJSON_AddItemToArray(heads,
                                 cJSON_CreateNumber(item->valuedouble / number_of(layer, "seen")));
    }
}

static double ms_per_token(const evaluation *job, int runner) {
    const cJSON *times = member(cJSON_GetArrayItem(times_result(job), runner), "times");
    return number_of(cJSON_GetArrayItem(times, 0), "ms_per_token");
}

static const cJSON *prefill_of(const evaluation *job, int runner) {
    return member(cJSON_GetArrayItem(times_result(job), runner), "prefill");
}

/* Of decode, or of prefill if the policy changed that and gains more there. */
static double best_speed(const tally *self, const evaluation *job, int runner) {
    const double decode = ms_per_token(job, DENSE) / ms_per_token(job, runner);
    const double prefill = number_of(prefill_of(job, DENSE), "ms_per_token") /
                           number_of(prefill_of(job, runner), "ms_per_token");
    return self->logits_rounded ? fmax(decode, prefill) : decode;
}

static tally tally_contexts(const evaluation *job, int runner, int contexts) {
    const char *name = job->runners[runner];
    tally all = {.lossy = is_cache_type(name) || describe_policy(policy_of(name)).lossy,
                 .quantised = is_cache_type(name),
                 .rounds_prefill = describe_policy(policy_of(name)).rounds_prefill};
    for (int i = 0; i < contexts; i++) tally_context(&all, job, i, runner);
    return all;
}

static void tally_free(tally *self) {
    const series used[] = {self->kl, self->loss, self->same_top, self->answer_kl,
                           self->above_stock};
    for (size_t i = 0; i < sizeof used / sizeof *used; i++) free(used[i].values);
    cJSON_Delete(self->work);
}

bool cannot_pass(const evaluation *job, int runner, int contexts) {
    tally so_far = tally_contexts(job, runner, contexts);
    evidence best = evidence_of(&so_far, job);
    tally_free(&so_far);
    if (contexts < contexts_run(job, runner)) best.kl = best.answer_kl = 0;
    for (int i = contexts; i < contexts_run(job, runner); i++) {
        const eval_context *later = &job->suite.contexts[i];
        best.cases += later->count;
        for (int j = 0; j < later->count; j++) best.hard_cases += tasks[later->cases[j].task].hard;
    }
    cJSON *reasons = cJSON_CreateArray();
    const bool fails = gate_verdict(best, reasons) == FAIL;
    cJSON_Delete(reasons);
    return fails;
}

static void add_sample(cJSON *object, const cJSON *result) {
    if (!result) return;
    cJSON *sample = cJSON_Duplicate(result, true);
    add_ratio(sample, "share_read", member(result, "work"), "bytes_read", "bytes_dense");
    cJSON_DeleteItemFromObject(sample, "work");
    cJSON_AddItemToObject(object, "sample", sample);
}

static cJSON *summarize_runner(const evaluation *job, int runner) {
    tally all = tally_contexts(job, runner, contexts_run(job, runner));
    const evidence found = evidence_of(&all, job);
    cJSON *object = cJSON_CreateObject();
    cJSON_AddStringToObject(object, "policy", job->runners[runner]);
    add_verdict(object, &(finding){.job = job,
                                   .policy = job->runners[runner == STOCK ? DENSE : runner],
                                   .found = found,
                                   .shortest = all.shortest,
                                   .longest = all.longest,
                                   .idle_cases = all.idle_cases,
                                   .fallbacks = member(all.work, "fallbacks"),
                                   .speed = best_speed(&all, job, runner)});
    cJSON_AddNumberToObject(object, "contexts_run", contexts_run(job, runner));
    cJSON_AddNumberToObject(object, "speed", best_speed(&all, job, runner));
    add_quality(object, &all, found);
    if (runner != STOCK) add_reads(object, all.work);

    const cJSON *timed = cJSON_GetArrayItem(times_result(job), runner);
    cJSON_AddNumberToObject(object, "bytes_resident", number_of(timed, "bytes_resident"));
    cJSON_AddNumberToObject(object, "ms_per_token", ms_per_token(job, runner));
    cJSON_AddItemToObject(object, "times",
                          timed ? cJSON_Duplicate(member(timed, "times"), true)
                                : cJSON_CreateArray());
    const cJSON *chunk = prefill_of(job, runner);
    cJSON *prefill = chunk ? cJSON_Duplicate(chunk, true) : cJSON_CreateObject();
    cJSON_AddNumberToObject(prefill, "share_skipped", all.logits_skipped / all.logits_rounded);
    cJSON_AddItemToObject(object, "prefill", prefill);
    add_sample(object, sample_result(job, 0, runner));

    tally_free(&all);
    return object;
}

static cJSON *reply_json(const cJSON *result) {
    cJSON *reply = cJSON_CreateObject();
    cJSON_AddStringToObject(reply, "answer", text_of(result, "answer"));
    cJSON_AddBoolToObject(reply, "right", flag_of(result, "right"));
    add_ratio(reply, "share_read", member(result, "work"), "bytes_read", "bytes_dense");
    return reply;
}

static void add_case(cJSON *object, const evaluation *job, int context, int number) {
    const eval_case *asked = &job->suite.contexts[context].cases[number];
    const cJSON *dense = case_result(job, context, number, DENSE);
    cJSON_AddStringToObject(object, "task", tasks[asked->task].name);
    cJSON_AddNumberToObject(object, "context", context);
    cJSON_AddStringToObject(object, "question", asked->question);
    cJSON_AddStringToObject(object, "lead", asked->lead);
    cJSON_AddItemToObject(object, "answers", cJSON_Duplicate(asked->answers, true));
    cJSON_AddNumberToObject(object, "margin", number_of(dense, "margin"));
    cJSON_AddItemToObject(object, "dense", reply_json(dense));
    if (!flag_of(dense, "right")) return;
    cJSON_AddItemToObject(object, "stock", reply_json(case_result(job, context, number, STOCK)));
    cJSON *replies = cJSON_AddArrayToObject(object, "policies");
    for (int runner = FIRST_POLICY; runner < job->runner_count; runner++)
        cJSON_AddItemToArray(replies, context < contexts_run(job, runner)
                                          ? reply_json(case_result(job, context, number, runner))
                                          : cJSON_CreateNull());
}

void summarize(const evaluation *job, cJSON *summary) {
    cJSON_AddItemToObject(summary, "dense", summarize_runner(job, DENSE));
    cJSON_AddItemToObject(summary, "stock", summarize_runner(job, STOCK));
    cJSON *policies = cJSON_AddArrayToObject(summary, "policies");
    for (int runner = FIRST_POLICY; runner < job->runner_count; runner++)
        cJSON_AddItemToArray(policies, summarize_runner(job, runner));

    cJSON *contexts = cJSON_AddArrayToObject(summary, "contexts");
    cJSON *cases = cJSON_AddArrayToObject(summary, "cases");
    for (int i = 0; i < job->suite.count; i++) {
        const eval_context *context = &job->suite.contexts[i];
        cJSON *entry = add_object(contexts);
        cJSON_AddStringToObject(entry, "kind", context->kind);
        cJSON_AddNumberToObject(entry, "tokens", context->tokens.count);
        for (int j = 0; j < context->count; j++) add_case(add_object(cases), job, i, j);
    }
}
