#include "tables.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "gate.h"

enum { MOST_COLUMNS = 8 };

static cJSON *add_row(cJSON *table, const char *name) {
    cJSON *row = cJSON_CreateStringArray(&name, 1);
    cJSON_AddItemToArray(member(table, "rows"), row);
    return row;
}

static void add_note(cJSON *table, char *text) { add_text(member(table, "notes"), text); }

/* The headings end in NULL. */
static cJSON *new_table(const char *title, const char *const *headings) {
    cJSON *table = cJSON_CreateObject();
    cJSON_AddStringToObject(table, "title", title);
    cJSON_AddArrayToObject(table, "rows");
    cJSON_AddArrayToObject(table, "notes");
    for (cJSON *row = add_row(table, *headings); *++headings;)
        add_text(row, format_text("%s", *headings));
    return table;
}

static void add_figure(cJSON *row, double value, int decimals, const char *unit) {
    add_text(row,
             isfinite(value) ? format_text("%.*f%s", decimals, value, unit) : format_text("-"));
}

static void add_percent(cJSON *row, const cJSON *object, const char *name, int decimals) {
    add_figure(row, 100 * number_of(object, name), decimals, "%");
}

static void add_interval(cJSON *row, const cJSON *interval, bool percent) {
    const double scale = percent ? 100 : 1;
    const int decimals = percent ? 1 : 4;
    if (!number_of(interval, "count")) {
        add_text(row, format_text("-"));
        return;
    }
    add_text(row, format_text("%.*f%s [%.*f, %.*f]", decimals, scale * number_of(interval, "mean"),
                              percent ? "%" : "", decimals, scale * number_of(interval, "low"),
                              decimals, scale * number_of(interval, "high")));
}

/* A row for each policy, after one for each of these members of the summary. */
static void add_rows(cJSON *table, const cJSON *summary, const char *const *baselines,
                     void (*fill)(cJSON *row, const cJSON *runner, const cJSON *summary)) {
    for (; *baselines; baselines++)
        fill(add_row(table, *baselines), member(summary, *baselines), summary);
    const cJSON *policy;
    cJSON_ArrayForEach (policy, member(summary, "policies"))
        fill(add_row(table, text_of(policy, "policy")), policy, summary);
}

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

static void add_part(cJSON *row, double part, double whole) {
    add_text(row, whole ? format_text("%.0f of %.0f", part, whole) : format_text("-"));
}

static void fill_gate(cJSON *row, const cJSON *runner, const cJSON *summary) {
    add_figure(row, number_of(member(runner, "kept"), "count"), 0, "");
    add_interval(row, member(runner, "kept"), true);
    add_interval(row, member(runner, "kept_hard"), true);
    add_interval(row, member(runner, "kl"), false);
    if (runner == member(summary, "stock")) {
        add_text(row, format_text("-"));
    } else {
        add_interval(row, member(runner, "answer_kl_above_stock"), false);
    }
    const cJSON *ties = member(runner, "near_ties");
    add_part(row, number_of(ties, "lost"), number_of(ties, "right"));
    add_part(row, number_of(ties, "gained"), number_of(ties, "wrong"));
}

cJSON *gate_table(const cJSON *summary) {
    cJSON *table = new_table("Quality gate",
                             LIST("", "cases", "answers kept", "multi-key, copying", "KL on prose",
                                  "on answers, less stock's", "near ties lost", "gained"));
    add_rows(table, summary, LIST("stock"), fill_gate);
    add_note(table,
             format_text("Dense got %.0f of %d cases right. One counts if stock did too, the "
                         "policy skipped or rounded rows in it, and it is no near tie.",
                         number_of(member(member(summary, "dense"), "kept"), "count"),
                         cJSON_GetArraySize(member(summary, "cases"))));
    add_note(
        table,
        format_text("In a near tie, dense's runner-up was within a nat at a token of the answer. "
                    "Only the KL on answers takes those in."));
    add_note(table,
             format_text("A pass needs %d%%, %d%%, and at most %g nats in each. Brackets hold "
                         "95%% intervals.",
                         GATE_KEPT_PERCENT, GATE_HARD_KEPT_PERCENT, GATE_KL));
    return table;
}

cJSON *verdict_lines(const cJSON *policy) {
    cJSON *lines = cJSON_CreateArray();
    add_text(lines, format_text("%s: %s", text_of(policy, "policy"), text_of(policy, "verdict")));
    const cJSON *reason;
    cJSON_ArrayForEach (reason, member(policy, "reasons"))
        add_text(lines, format_text("%s", reason->valuestring));
    add_text(lines, format_text("%s", text_of(policy, "covers")));
    add_text(lines, format_text("Next: %s", text_of(policy, "next")));
    return lines;
}

static void fill_prose(cJSON *row, const cJSON *runner, const cJSON *summary) {
    (void)summary;
    add_figure(row, number_of(member(runner, "kl"), "mean"), 4, "");
    add_figure(row, number_of(runner, "kl_p99"), 4, "");
    add_interval(row, member(runner, "same_top"), true);
    add_figure(row, number_of(runner, "perplexity"), 2, "");
}

cJSON *prose_table(const cJSON *summary) {
    cJSON *table =
        new_table("Prose", LIST("", "mean KL", "99th percentile", "same top token", "perplexity"));
    add_rows(table, summary, LIST("stock", "dense"), fill_prose);
    add_note(table, format_text("Against dense, over %.0f teacher-forced tokens.",
                                number_of(member(member(summary, "dense"), "kl"), "count")));
    return table;
}

static void fill_sample(cJSON *row, const cJSON *runner, const cJSON *summary) {
    (void)summary;
    add_percent(row, member(runner, "sample"), "repeated", 1);
    add_percent(row, member(runner, "sample"), "share_read", 1);
}

cJSON *sample_table(const cJSON *summary) {
    const cJSON *sample = member(member(summary, "dense"), "sample");
    if (!sample) return NULL;
    cJSON *table = new_table("A long reply", LIST("", "repeated", "bytes read"));
    add_rows(table, summary, LIST("stock", "dense"), fill_sample);
    add_note(table, format_text("The share of its runs of 8 tokens that came before, in one sample "
                                "of %.0f tokens. The gate does not count it.",
                                number_of(sample, "tokens")));
    return table;
}

static void fill_cost(cJSON *row, const cJSON *runner, const cJSON *summary) {
    const double ms = number_of(runner, "ms_per_token");
    add_percent(row, runner, "share_read", 1);
    add_figure(row, number_of(runner, "bytes_resident") * 1e-6, 1, " MB");
    add_figure(row, ms, 1, "");
    add_figure(row, number_of(cJSON_GetArrayItem(member(runner, "times"), 0), "attention_ms"), 1,
               "");
    add_figure(row, number_of(member(summary, "dense"), "ms_per_token") / ms, 2, "x");
}

bool was_timed(const cJSON *summary) { return member(member(summary, "dense"), "times")->child; }

bool was_audited(const cJSON *summary) {
    return strcmp(text_of(summary, "host"), "llama.cpp") == 0;
}

cJSON *cost_table(const cJSON *summary) {
    cJSON *table = new_table(
        "Cost", LIST("", "bytes read", "resident", "ms/token", "in attention", "speed over dense"));
    add_rows(table, summary, LIST("stock", "dense"), fill_cost);
    if (!was_timed(summary)) {
        add_note(table,
                 format_text("Bytes are over all tasks, index included. Nothing was timed."));
        return table;
    }
    add_note(table,
             format_text("Bytes are over all tasks, index included. Memory and time are at %.0f "
                         "tokens of the first context.",
                         number_of(cJSON_GetArrayItem(member(summary, "contexts"), 0), "tokens")));
    if (was_audited(summary))
        add_note(
            table,
            format_text("Stock is llama.cpp with flash attention on or off, whichever is faster."));
    return table;
}

static void fill_prefill(cJSON *row, const cJSON *runner, const cJSON *summary) {
    const cJSON *prefill = member(runner, "prefill");
    const double ms = number_of(prefill, "ms_per_token");
    add_percent(row, prefill, "share_skipped", 1);
    add_figure(row, ms, 2, "");
    add_figure(row, number_of(prefill, "attention_ms"), 2, "");
    add_figure(row, number_of(member(member(summary, "dense"), "prefill"), "ms_per_token") / ms, 2,
               "x");
}

cJSON *prefill_table(const cJSON *summary) {
    cJSON *table = new_table(
        "Prefill", LIST("", "PV skipped", "ms/token", "in attention", "speed over dense"));
    add_rows(table, summary, LIST("stock", "dense"), fill_prefill);
    const double tokens = number_of(member(member(summary, "dense"), "prefill"), "tokens");
    add_note(table,
             format_text("A share is given for a policy that read the contexts in integers."));
    if (tokens > 0)
        add_note(table,
                 format_text("Time is for the last %.0f tokens of the first context.", tokens));
    return table;
}

static void fill_oracle(cJSON *row, const cJSON *runner, const cJSON *summary) {
    (void)summary;
    const cJSON *oracle = member(runner, "oracle");
    add_percent(row, oracle, "rows_read", 1);
    add_percent(row, oracle, "fewest_pages", 1);
    add_percent(row, oracle, "fewest_rows", 1);
    add_percent(row, oracle, "mass_left_out", 2);
    add_percent(row, oracle, "most_left_out", 1);
}

cJSON *oracle_table(const cJSON *summary) {
    if (!was_audited(summary)) return NULL;
    cJSON *table = new_table("Oracle", LIST("", "rows read", "fewest pages", "fewest rows",
                                            "mass left out", "at worst"));
    add_rows(table, summary, LIST(NULL), fill_oracle);
    add_note(table, format_text("The fewest pages, and single rows, that hold the same true "
                                "attention mass, as shares of the cache."));
    return table;
}

cJSON *task_table(const cJSON *policy) {
    cJSON *table =
        new_table(text_of(policy, "policy"), LIST("task", "counted", "answers kept", "bytes read"));
    const cJSON *task;
    cJSON_ArrayForEach (task, member(policy, "tasks")) {
        cJSON *row = add_row(table, text_of(task, "task"));
        const cJSON *kept = member(task, "kept");
        add_part(row, number_of(kept, "count"), number_of(task, "cases"));
        add_interval(row, kept, true);
        add_percent(row, task, "share_read", 1);
    }
    return table;
}

char *describe_run(const cJSON *summary) {
    const cJSON *context, *contexts = member(summary, "contexts");
    const int count = cJSON_GetArraySize(contexts);
    double longest = 0;
    cJSON_ArrayForEach (context, contexts) longest = fmax(longest, number_of(context, "tokens"));
    return format_text(
        "%s, %d context%s of up to %.0f tokens, %s cache, question %s, seed %.0f, threads %.0f.",
        text_of(summary, "model"), count, count == 1 ? "" : "s", longest,
        text_of(summary, "cache_type"), text_of(summary, "order"), number_of(summary, "seed"),
        number_of(summary, "threads"));
}

/* Frees the table, if there is one. */
static void print_table(FILE *out, cJSON *table) {
    if (!table) return;
    int widths[MOST_COLUMNS] = {0};
    const cJSON *row, *cell;
    cJSON_ArrayForEach (row, member(table, "rows")) {
        int *width = widths;
        for (cell = row->child; cell; cell = cell->next, width++) {
            if ((int)strlen(cell->valuestring) > *width) *width = (int)strlen(cell->valuestring);
        }
    }
    fprintf(out, "\n%s\n", text_of(table, "title"));
    cJSON_ArrayForEach (row, member(table, "rows")) {
        const int *width = widths;
        for (cell = row->child; cell; cell = cell->next, width++)
            fprintf(out, "  %*s", width == widths ? -*width : *width, cell->valuestring);
        fputc('\n', out);
    }
    cJSON_ArrayForEach (cell, member(table, "notes")) fprintf(out, "  %s\n", cell->valuestring);
    cJSON_Delete(table);
}

/* The verdict comes last, where a terminal shows it. */
void print_tables(FILE *out, const cJSON *summary) {
    char *description = describe_run(summary);
    fprintf(out, "%s\n", description);
    free(description);
    const cJSON *policy;
    cJSON_ArrayForEach (policy, member(summary, "policies")) print_table(out, task_table(policy));
    if (number_of(member(member(summary, "dense"), "kl"), "count"))
        print_table(out, prose_table(summary));
    print_table(out, sample_table(summary));
    print_table(out, oracle_table(summary));
    print_table(out, prefill_table(summary));
    print_table(out, cost_table(summary));
    print_table(out, gate_table(summary));
    fputs("\nVerdict\n", out);
    cJSON_ArrayForEach (policy, member(summary, "policies")) {
        cJSON *lines = verdict_lines(policy);
        for (const cJSON *line = lines->child; line; line = line->next)
            fprintf(out, "%*s%s\n", line == lines->child ? 2 : 4, "", line->valuestring);
        cJSON_Delete(lines);
    }
    const cJSON *advised;
    if (member(summary, "commands")) fputs("\nTo use\n", out);
    cJSON_ArrayForEach (advised, member(summary, "commands"))
        fprintf(out, "  %s. %s:\n    %s\n", text_of(advised, "need"), text_of(advised, "why"),
                text_of(advised, "command"));
}
