#include "summary.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "gate.h"

/* Neighbouring tokens' errors go together. */
enum { PROSE_BLOCK_TOKENS = 32 };

typedef struct task_tally {
    int cases;
    series kept;
    double bytes_read, bytes_dense;
} task_tally;

typedef struct tally {
    task_tally by_task[TASKS];
    series kept, hard_kept, kl, loss, same_top;
    evidence found;
    cJSON *work;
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

static void tally_context(tally *self, const evaluation *job, int context, int runner) {
    const eval_context *text = &job->suite.contexts[context];
    const int before = self->kept.count;
    for (int i = 0; i < text->count; i++) {
        const task_id task = text->cases[i].task;
        self->by_task[task].cases++;
        if (!flag_of(case_result(job, context, i, DENSE), "right")) continue;
        const cJSON *result = case_result(job, context, i, runner);
        const bool kept = flag_of(result, "right");
        series_add(&self->by_task[task].kept, kept);
        series_add(&self->kept, kept);
        self->found.lost += !kept;
        if (tasks[task].hard) series_add(&self->hard_kept, kept);
        self->found.hard_lost += tasks[task].hard && !kept;
        add_work(self, task, result);
    }
    self->found.contexts += self->kept.count > before;
    const cJSON *prose = prose_result(job, context, runner);
    add_all(&self->kl, member(prose, "kl"));
    add_all(&self->loss, member(prose, "loss"));
    add_all(&self->same_top, member(prose, "same_top"));
    add_work(self, TASK_PROSE, prose);
}

static void add_quality(cJSON *object, tally *self) {
    self->found.cases = self->kept.count;
    self->found.hard_cases = self->hard_kept.count;
    self->found.kl = series_mean(&self->kl);
    cJSON *reasons = cJSON_CreateArray();
    cJSON_AddStringToObject(object, "verdict", gate_verdict(self->found, reasons));
    cJSON_AddItemToObject(object, "reasons", reasons);
    cJSON_AddItemToObject(object, "kept", series_interval(&self->kept, 1));
    cJSON_AddItemToObject(object, "kept_hard", series_interval(&self->hard_kept, 1));
    cJSON_AddItemToObject(object, "kl", series_interval(&self->kl, PROSE_BLOCK_TOKENS));
    cJSON_AddNumberToObject(object, "kl_p99", series_quantile(&self->kl, 0.99));
    cJSON_AddItemToObject(object, "same_top", series_interval(&self->same_top, PROSE_BLOCK_TOKENS));
    cJSON_AddNumberToObject(object, "perplexity", exp(series_mean(&self->loss)));

    cJSON *list = cJSON_AddArrayToObject(object, "tasks");
    for (int i = 0; i < TASKS; i++) {
        const task_tally *each = &self->by_task[i];
        if (!each->cases && !(i == TASK_PROSE && self->kl.count)) continue;
        cJSON *entry = add_object(list);
        cJSON_AddStringToObject(entry, "task", tasks[i].name);
        cJSON_AddNumberToObject(entry, "cases", each->cases);
        cJSON_AddItemToObject(entry, "kept", series_interval(&each->kept, 1));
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
    cJSON_AddNumberToObject(oracle, "most_left_out", number_of(sums, "most_left_out"));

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

static cJSON *summarize_runner(const evaluation *job, int runner) {
    tally all = {0};
    for (int i = 0; i < job->suite.count; i++) tally_context(&all, job, i, runner);
    cJSON *object = cJSON_CreateObject();
    cJSON_AddStringToObject(object, "policy", job->runners[runner]);
    add_quality(object, &all);
    if (runner != STOCK) add_reads(object, all.work);

    const cJSON *timed = cJSON_GetArrayItem(times_result(job), runner),
                *times = member(timed, "times");
    cJSON_AddNumberToObject(object, "bytes_resident", number_of(timed, "bytes_resident"));
    cJSON_AddNumberToObject(object, "ms_per_token",
                            number_of(cJSON_GetArrayItem(times, 0), "ms_per_token"));
    cJSON_AddItemToObject(object, "times", cJSON_Duplicate(times, true));

    for (int i = 0; i < TASKS; i++) free(all.by_task[i].kept.values);
    const series used[] = {all.kept, all.hard_kept, all.kl, all.loss, all.same_top};
    for (size_t i = 0; i < sizeof used / sizeof *used; i++) free(used[i].values);
    cJSON_Delete(all.work);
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
    cJSON_AddItemToObject(object, "dense", reply_json(dense));
    if (!flag_of(dense, "right")) return;
    cJSON_AddItemToObject(object, "stock", reply_json(case_result(job, context, number, STOCK)));
    cJSON *replies = cJSON_AddArrayToObject(object, "policies");
    for (int runner = FIRST_POLICY; runner < job->runner_count; runner++)
        cJSON_AddItemToArray(replies, reply_json(case_result(job, context, number, runner)));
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
