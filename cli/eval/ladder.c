#include "ladder.h"

#include <string.h>

#include "advice.h"
#include "files.h"
#include "summary.h"

static ladder ladder_of(const char *need, const char *const *rungs) {
    ladder made = {.need = need};
    for (; *rungs; rungs++) made.rungs[made.count++] = checked_policy(*rungs);
    return made;
}

int make_ladders(const request *asked, ladder *ladders) {
    if (asked->policy_count) {
        *ladders = (ladder){.need = "Your policies", .count = asked->policy_count};
        for (int i = 0; i < ladders->count; i++)
            ladders->rungs[i] = checked_policy(asked->runners[i]);
        return 1;
    }
    ladders[0] =
        ladder_of("The shortest wait", (const char *[]){"auto", "skim", "skim,gamma=0.99", NULL});
    if (!strstr(asked->cache_type, "f16")) return 1; /* pack takes only f16 and bf16 */
    ladders[1] = ladder_of("Less memory", (const char *[]){"auto", "pack,skip=0", NULL});
    return 2;
}

void free_ladders(ladder *ladders, int count) {
    for (const ladder *each = ladders; each < ladders + count; each++) {
        for (int i = 0; i < each->count; i++) free(each->rungs[i]);
    }
}

static bool step_up(ladder *self, evaluation *job) {
    if (self->tried == self->count ||
        (self->tried && !cannot_pass(job, self->runner, contexts_run(job, self->runner))))
        return false;
    const char *rung = self->rungs[self->tried++];
    self->runner = FIRST_POLICY; /* another ladder may have the same rung */
    while (self->runner < job->runner_count && strcmp(job->runners[self->runner], rung) != 0)
        self->runner++;
    if (self->runner == job->runner_count) job->runners[job->runner_count++] = rung;
    return true;
}

void climb_ladders(ladder *ladders, int count, evaluation *job, session *model) {
    const bool timed = job->timed;
    job->timed = false; /* times compare only within one run, so they wait for the last rung */
    job->gives_up = cannot_pass;
    for (bool more = true; more;) {
        more = false;
        for (int i = 0; i < count; i++) more |= step_up(&ladders[i], job);
        if (!more) job->timed = timed;
        evaluation_run(job, model);
    }
}

/* As one word for a POSIX shell. */
static void print_word(FILE *out, const char *word) {
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+,-./:=@_";
    if (!word[strspn(word, plain)]) {
        fprintf(out, " %s", word);
        return;
    }
    fputs(" '", out);
    for (; *word; word++) fputs(*word == '\'' ? "'\\''" : (char[]){*word, 0}, out);
    fputc('\'', out);
}

static char *command_for(const char *policy, const char *model_path, const char *cache_type) {
    char *text;
    size_t bytes;
    FILE *out = open_text(&text, &bytes);
    fputs("kvskim exec -p", out);
    print_word(out, policy);
    fputs(" -- llama-server -m", out);
    print_word(out, model_path);
    if (strcmp(cache_type, "f16") != 0) fprintf(out, " -ctk %s -ctv %s", cache_type, cache_type);
    close_text(out);
    drop_broken_characters(text);
    return text;
}

/* NULL if it is the one to use. */
static const char *objection_to(const cJSON *result, const char *cache_type) {
    const char *given = text_of(result, "verdict");
    if (strcmp(given, verdict_names[FAIL]) == 0) return "Every setting failed";
    if (strcmp(given, verdict_names[PASS]) != 0) return "This run could not judge it";
    return gains_nothing(text_of(result, "policy"), cache_type, number_of(result, "speed"))
               ? "What passed was no faster"
               : NULL;
}

void add_commands(const ladder *ladders, int count, const char *model_path, cJSON *summary) {
    cJSON *commands = cJSON_AddArrayToObject(summary, "commands");
    const char *cache_type = text_of(summary, "cache_type");
    for (const ladder *each = ladders; each < ladders + count; each++) {
        const cJSON *last =
            cJSON_GetArrayItem(member(summary, "policies"), each->runner - FIRST_POLICY);
        const char *objection = objection_to(last, cache_type);
        const char *policy = objection ? "dense" : text_of(last, "policy");
        char *command = command_for(policy, model_path, cache_type);
        cJSON *entry = add_object(commands);
        cJSON_AddStringToObject(entry, "need", each->need);
        cJSON_AddStringToObject(entry, "policy", policy);
        cJSON_AddStringToObject(entry, "why", objection ? objection : "This passed");
        cJSON_AddStringToObject(entry, "command", command);
        free(command);
    }
}
