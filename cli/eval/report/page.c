#include "page.h"

#include <stdlib.h>

#include "gate.h"
#include "tables.h"

static const char head[] =
    "<!doctype html>\n<html lang=en>\n<meta charset=utf-8>\n"
    "<meta name=viewport content='width=device-width,initial-scale=1'>\n"
    "<meta http-equiv=Content-Security-Policy content=\"default-src 'none';style-src "
    "'unsafe-inline'\">\n"
    "<title>kvskim eval</title>\n<style>\n"
    "body{font:15px/1.45 "
    "system-ui,sans-serif;color:#222;background:#fff;max-width:68rem;margin:2rem auto;padding:0 "
    "1rem}\n"
    "h2{margin:2rem 0 .5rem;font-size:1.2rem}h3{margin:1rem 0 .3rem;font-size:1rem}\n"
    "section{overflow-x:auto}table{border-collapse:collapse;font-variant-numeric:tabular-nums}\n"
    "td,th{padding:.25rem .7rem;border-bottom:1px solid #ddd;text-align:right;white-space:nowrap}\n"
    "td:first-child,th:first-child,.cases td,.cases th{text-align:left}\n"
    ".cases td{white-space:pre-wrap;vertical-align:top;overflow-wrap:anywhere;min-width:7rem}\n"
    "p{margin:.3rem 0}.note{color:#555;font-size:.9rem}summary{cursor:pointer;margin:.4rem 0}\n"
    ".row{display:flex;flex-wrap:wrap;gap:0 2rem}svg{max-width:100%;height:auto;font-size:12px}\n"
    ".key span{margin-right:1.2rem;display:inline-block}\n"
    ".c0{color:#888}.c1{color:#111}.c2{color:#0072b2}.c3{color:#d55e00}.c4{color:#009e73}\n"
    ".c5{color:#cc79a7}.c6{color:#b8860b}.c7{color:#56b4e9}.c8{color:#6a3d9a}.c9{color:#b2182b}\n"
    ".c10{color:#6b8e23}.c11{color:#8c510a}.c12{color:#01665e}.c13{color:#e7298a}\n"
    "</style>\n<h1>kvskim eval</h1>\n";

static void put_text(FILE *out, const char *text) {
    for (; *text; text++) {
        if (*text == '<' || *text == '>' || *text == '&') {
            fprintf(out, "&#%d;", *text);
        } else {
            fputc(*text, out);
        }
    }
}

/* Text goes only between tags, never into an attribute. */
static void put_element(FILE *out, const char *tag, const char *attributes, const char *text) {
    fprintf(out, "<%s%s>", tag, attributes);
    put_text(out, text);
    fprintf(out, "</%s>\n", tag);
}

/* Frees the table, if there is one. */
static void put_table(FILE *out, const char *heading, cJSON *table) {
    if (!table) return;
    fputs("<section>", out);
    put_element(out, heading, "", text_of(table, "title"));
    fputs("<table>", out);
    const cJSON *rows = member(table, "rows"), *row, *cell;
    cJSON_ArrayForEach (row, rows) {
        fputs("<tr>", out);
        cJSON_ArrayForEach (cell, row)
            put_element(out, row == rows->child ? "th" : "td", "", cell->valuestring);
    }
    fputs("</table>", out);
    cJSON_ArrayForEach (cell, member(table, "notes"))
        put_element(out, "p", " class=note", cell->valuestring);
    fputs("</section>\n", out);
    cJSON_Delete(table);
}

static void put_verdicts(FILE *out, const cJSON *summary) {
    fputs("<h2>Verdict</h2>\n", out);
    const cJSON *policy;
    cJSON_ArrayForEach (policy, member(summary, "policies")) {
        cJSON *lines = verdict_lines(policy);
        for (const cJSON *line = lines->child; line; line = line->next)
            put_element(out, line == lines->child ? "h3" : "p", "", line->valuestring);
        cJSON_Delete(lines);
    }
}

static void put_charts(FILE *out, const cJSON *summary) {
    fputs("<h2>Quality against bytes read, and time against length</h2>\n<p class=key>"
          "<span class=c0>&#9679; stock</span><span class=c1>&#9679; dense</span>",
          out);
    int number = 2;
    const cJSON *policy;
    cJSON_ArrayForEach (policy, member(summary, "policies")) {
        fprintf(out, "<span class=c%d>&#9679; ", number++);
        put_text(out, text_of(policy, "policy"));
        fputs("</span>", out);
    }
    fputs("</p>\n<div class=row>", out);
    chart_quality(out, summary, "kept", "answers kept (%)", GATE_KEPT_PERCENT / 100.0);
    chart_quality(out, summary, "kept_hard", "multi-key and copying kept (%)",
                  GATE_HARD_KEPT_PERCENT / 100.0);
    chart_quality(out, summary, "kl", "KL on prose (nats)", GATE_KL);
    chart_quality(out, summary, "answer_kl_above_stock", "KL on answers, less that of stock (nats)",
                  GATE_KL);
    if (was_timed(summary)) chart_times(out, summary);
    fputs("</div>\n", out);
    if (!was_audited(summary)) return;
    fputs("<h2>Share of rows read, by layer and KV head</h2>\n"
          "<p class=note>White is none and dark blue is all.</p>\n<div class=row>",
          out);
    cJSON_ArrayForEach (policy, member(summary, "policies")) {
        fputs("<section>", out);
        put_element(out, "h3", "", text_of(policy, "policy"));
        chart_heads(out, policy);
        fputs("</section>", out);
    }
    fputs("</div>\n", out);
}

/* The cases that a policy lost, or with a number below 0, that dense got wrong. */
static void put_wrong_cases(FILE *out, const cJSON *summary, int number, const char *name) {
    char *rows;
    FILE *list = open_text(&rows, &(size_t){0});
    int count = 0;
    const cJSON *each, *answer;
    cJSON_ArrayForEach (each, member(summary, "cases")) {
        const cJSON *reply = number < 0 ? member(each, "dense")
                                        : cJSON_GetArrayItem(member(each, "policies"), number);
        if (!cJSON_IsObject(reply) || flag_of(reply, "right")) continue;
        count++;
        fputs("<tr>", list);
        put_element(list, "td", "", text_of(each, "task"));
        put_element(list, "td", "", text_of(each, "question"));
        fputs("<td>", list);
        cJSON_ArrayForEach (answer, member(each, "answers")) {
            put_text(list, answer->valuestring);
            if (answer->next) fputs("<br>", list);
        }
        fputs("<td><span class=c0>", list);
        put_text(list, text_of(each, "lead"));
        fputs("</span>", list);
        put_text(list, text_of(reply, "answer"));
    }
    close_text(list);
    fputs("<details><summary>", out);
    put_text(out, name);
    fprintf(out,
            " %s %d</summary><section><table class=cases><tr><th>task<th>question<th>answers"
            "<th>reply (the grey part was given)%s</table></section></details>\n",
            number < 0 ? "got wrong" : "lost", count, rows);
    free(rows);
}

char *page_html(const cJSON *summary) {
    char *html, *description = describe_run(summary);
    FILE *out = open_text(&html, &(size_t){0});
    fputs(head, out);
    put_element(out, "p", "", description);
    free(description);
    put_verdicts(out, summary);
    put_table(out, "h2", gate_table(summary));
    put_table(out, "h2", prefill_table(summary));
    put_table(out, "h2", cost_table(summary));
    put_charts(out, summary);
    put_table(out, "h2", oracle_table(summary));
    put_table(out, "h2", prose_table(summary));
    put_table(out, "h2", sample_table(summary));

    const cJSON *policy;
    fputs("<h2>Tasks</h2>\n<div class=row>", out);
    cJSON_ArrayForEach (policy, member(summary, "policies"))
        put_table(out, "h3", task_table(policy));
    fputs("</div>\n<h2>Wrong answers</h2>\n", out);
    int number = 0;
    cJSON_ArrayForEach (policy, member(summary, "policies"))
        put_wrong_cases(out, summary, number++, text_of(policy, "policy"));
    put_wrong_cases(out, summary, -1, "Dense itself");
    fputs("</html>\n", out);
    close_text(out);
    return html;
}
