#include "ask_report.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static double counter(const ask_run *run, const char *name) { return number_of(run->stats, name); }

static const char *run_name(const ask_run *run) {
    if (run->policy) return run->policy;
    return run->flash_attention ? "stock -fa on" : "stock -fa off";
}

static double whole_seconds(const ask_run *run) {
    return run->prompt_seconds + run->answer_seconds;
}

static double percent_read(const ask_run *run) {
    return 100 * counter(run, "bytes_read") / counter(run, "bytes_dense");
}

static void print_comparison(const ask_run *runs, int count) {
    const ask_run *stock = &runs[count - 2];
    const double stock_whole = fmin(whole_seconds(stock), whole_seconds(stock + 1));
    const double stock_ms = fmin(stock[0].ms_per_token, stock[1].ms_per_token);
    fprintf(stderr, "\n%-21s %9s %9s %9s %9s %9s %9s %5s  %s\n", "", "prompt, s", "answer, s",
            "speed-up", "ms/token", "speed-up", "cache, MB", "read", "answer");
    for (const ask_run *run = runs + count - 1; run >= runs; run--) {
        fprintf(stderr, "%-7s%-14s %9.1f %9.2f %8.2fx %9.1f %8.2fx %9.1f %4.0f%%  %s\n",
                run->policy ? "kvskim" : "llama", run_name(run), run->prompt_seconds,
                run->answer_seconds, stock_whole / whole_seconds(run), run->ms_per_token,
                stock_ms / run->ms_per_token, run->cache_bytes * 1e-6,
                run->stats ? percent_read(run) : 100,
                run == runs                              ? "above"
                : strcmp(run->answer, runs->answer) == 0 ? "the same"
                                                         : "differs");
    }
    fprintf(stderr, "The settings took turns. The speed-ups, of the whole wait and of a token, are "
                    "over the faster stock setting.\n");
    for (const ask_run *run = runs + count - 1; run > runs; run--) {
        if (strcmp(run->answer, runs->answer) != 0)
            fprintf(stderr, "\n%s answered: %s\n", run_name(run), run->answer);
    }
}

void ask_print_report(const ask_run *runs, int count, ask_prompt prompt) {
    fprintf(stderr, "\nPrompt: %d tokens in %.1f s", prompt.tokens, runs->prompt_seconds);
    if (prompt.reused) fprintf(stderr, ", %d of them read before", prompt.reused);
    fprintf(stderr, ". Answer: %d tokens at %.1f ms each%s.\n", runs->answer_tokens,
            runs->ms_per_token, runs->cut_short ? ", stopped by the limit (-n)" : "");
    fprintf(stderr, "%s read %.0f%% of the cache, with %.1f MB in memory", runs->policy,
            percent_read(runs), counter(runs, "bytes_resident") * 1e-6);
    if (counter(runs, "bytes_archived") > 0)
        fprintf(stderr, " and %.1f MB in the archive", counter(runs, "bytes_archived") * 1e-6);
    fprintf(stderr, "; %.0f of %.0f steps were sparse", counter(runs, "sparse_steps"),
            counter(runs, "decode_steps"));
    const cJSON *fallback;
    cJSON_ArrayForEach (fallback, cJSON_GetObjectItem(runs->stats, "fallbacks"))
        fprintf(stderr, ", %.0f dense as \"%s\"", fallback->valuedouble, fallback->string);
    fputs(".\n", stderr);
    if (counter(runs, "logits_rounded") > 0)
        fprintf(stderr, "It read the prompt in integers, and skipped %.0f%% of PV.\n",
                100 * counter(runs, "logits_skipped") / counter(runs, "logits_rounded"));
    if (counter(runs, "certified_bound") > 0)
        fprintf(stderr, "It is proved that no head left out more than %.3g%% of its attention.\n",
                100 * counter(runs, "certified_bound"));
    if (count > 1) print_comparison(runs, count);
}

static cJSON *run_json(const ask_run *run) {
    cJSON *object = cJSON_CreateObject();
    cJSON_AddStringToObject(object, run->policy ? "policy" : "stock",
                            run->policy ? run->policy : run_name(run) + strlen("stock "));
    cJSON_AddStringToObject(object, "answer", run->answer);
    cJSON_AddNumberToObject(object, "answer_tokens", run->answer_tokens);
    cJSON_AddNumberToObject(object, "ms_per_token", run->ms_per_token);
    cJSON_AddNumberToObject(object, "prompt_seconds", run->prompt_seconds);
    cJSON_AddNumberToObject(object, "answer_seconds", run->answer_seconds);
    cJSON_AddNumberToObject(object, "cache_bytes", run->cache_bytes);
    if (run->stats) cJSON_AddItemToObject(object, "stats", cJSON_Duplicate(run->stats, true));
    return object;
}

cJSON *ask_json(const ask_run *runs, int count, ask_prompt prompt) {
    cJSON *object = run_json(runs);
    cJSON_AddNumberToObject(object, "prompt_tokens", prompt.tokens);
    cJSON_AddNumberToObject(object, "reused_tokens", prompt.reused);
    if (count == 1) return object;
    cJSON *others = cJSON_AddArrayToObject(object, "compare");
    for (int i = 1; i < count; i++) cJSON_AddItemToArray(others, run_json(&runs[i]));
    return object;
}
