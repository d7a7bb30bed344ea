#include "judge.h"

#include <stdlib.h>
#include <string.h>

#include "match.h"

static judgement judge_words(const cJSON *answers, bool all, const char *reply, bool ended) {
    int found = 0;
    const cJSON *answer;
    cJSON_ArrayForEach (answer, answers) found += holds_whole(reply, answer->valuestring, ended);
    return found >= (all ? cJSON_GetArraySize(answers) : 1) ? RIGHT : UNDECIDED;
}

/* Some tokenizers put a space before the lead. */
static judgement judge_copy(const char *original, const char *reply) {
    reply += strspn(reply, " ");
    const size_t wanted = strlen(original), given = strlen(reply);
    if (strncmp(original, reply, given < wanted ? given : wanted) != 0) return WRONG;
    return given >= wanted ? RIGHT : UNDECIDED;
}

static judgement judge_json(const char *answer, const char *reply) {
    cJSON *wanted = cJSON_Parse(answer), *given = cJSON_Parse(reply);
    const judgement result = !given                               ? UNDECIDED
                             : cJSON_Compare(wanted, given, true) ? RIGHT
                                                                  : WRONG;
    cJSON_Delete(wanted);
    cJSON_Delete(given);
    return result;
}

judgement judge(judge_rule rule, const cJSON *answers, const char *lead, const char *reply,
                bool ended) {
    const char *first = answers->child->valuestring;
    char *whole = format_text("%s%s", lead, reply);
    const judgement result = rule == IS_COPY ? judge_copy(first, whole)
                             : rule == IS_SAME_JSON
                                 ? judge_json(first, whole)
                                 : judge_words(answers, rule == HAS_ALL, reply, ended);
    free(whole);
    return result == UNDECIDED && ended ? WRONG : result;
}
