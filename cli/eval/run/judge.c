#include "judge.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

static bool joined(char left, char right) {
    return isalnum((unsigned char)left) && isalnum((unsigned char)right);
}

/* As whole words, so that 123 is not found in 1234, nor in a reply that may yet go on to it. */
static bool holds(const char *reply, const char *answer, bool ended) {
    const size_t length = strlen(answer);
    for (const char *at = reply; (at = strcasestr(at, answer)); at++) {
        if ((at == reply || !joined(at[-1], *at)) &&
            (at[length] ? !joined(at[length - 1], at[length]) : ended))
            return true;
    }
    return false;
}

static judgement judge_words(const cJSON *answers, bool all, const char *reply, bool ended) {
    int found = 0;
    const cJSON *answer;
    cJSON_ArrayForEach (answer, answers) found += holds(reply, answer->valuestring, ended);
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
