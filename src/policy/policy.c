/* The policy string and its presets. */
#include "policy/policy.h"

#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "recall/recall.h"

enum { LONGEST_TEXT = 1024 };
enum { GAMMA = 1 << 0, BUDGET = 1 << 1, KEEP = 1 << 2 };

typedef struct key {
    const char *name;
    unsigned bit;
    size_t offset;
    bool whole; /* a count of tokens; otherwise a share */
} key;

typedef struct preset {
    const char *name;
    const kvs_recall *recall;
    unsigned keys;
    kvs_settings defaults;
    bool lossy;
} preset;

static const key keys[] = {{"gamma", GAMMA, offsetof(kvs_settings, gamma), false},
                           {"budget", BUDGET, offsetof(kvs_settings, budget), true},
                           {"keep", KEEP, offsetof(kvs_settings, keep), false},
                           {0}};

/* auto takes only settings that pass the quality gate and gain time, and so far none does. It
 * counts as lossy all the same, so that no caller comes to rely on its being exact. */
static const preset presets[] = {
    {"auto", NULL, 0, {.gamma = 0}, true},
    {"dense", NULL, 0, {.gamma = 0}, false},
    {"moira", &kvs_recall_moira, GAMMA, {.gamma = 0.99}, true},
    {"quest", &kvs_recall_quest, BUDGET | KEEP, {.budget = 2048}, true},
    {0}};

static double *setting(kvs_settings *settings, const key *which) {
    return (double *)((char *)settings + which->offset);
}

/* Cuts the text up to the separator off *rest, and trims it. *rest is NULL after the last part. */
static char *cut(char **rest, char separator) {
    static const char blanks[] = " \t\r\n";
    char *part = *rest + strspn(*rest, blanks), *end = strchr(part, separator);
    *rest = end && separator ? end + 1 : NULL;
    if (!end) end = part + strlen(part);
    while (end > part && strchr(blanks, end[-1])) end--;
    *end = '\0';
    return part;
}

static const preset *find_preset(kvs_context *context, const char *name) {
    char choices[160] = "";
    for (const preset *found = presets; found->name; found++) {
        if (strcasecmp(name, found->name) == 0) return found;
        kvs_list_append(choices, sizeof choices, found->name);
    }
    kvs_fail(context, KVS_ERR_ARGUMENT, "unknown policy '%.40s'; choose from %s", name, choices);
    return NULL;
}

static const key *find_key(kvs_context *context, const preset *chosen, const char *name) {
    char choices[160] = "";
    for (const key *found = keys; found->name; found++) {
        if (!(chosen->keys & found->bit)) continue;
        if (strcasecmp(name, found->name) == 0) return found;
        kvs_list_append(choices, sizeof choices, found->name);
    }
    kvs_fail(context, KVS_ERR_ARGUMENT, "policy %s has no key '%.40s'; it takes %s", chosen->name,
             name, *choices ? choices : "none");
    return NULL;
}

static kvs_status read_value(kvs_context *context, const key *which, const char *text,
                             double *value) {
    char *end;
    *value = strtod(text, &end);
    const bool number = end != text && !*end;
    if (which->whole &&
        !(number && *value >= 1 && *value <= KVS_MAX_LENGTH && *value == floor(*value)))
        return kvs_fail(context, KVS_ERR_ARGUMENT,
                        "%s is '%.40s'; it must be a whole number of tokens from 1 to %d",
                        which->name, text, KVS_MAX_LENGTH);
    if (!which->whole && !(number && *value > 0 && *value <= 1))
        return kvs_fail(context, KVS_ERR_ARGUMENT,
                        "%s is '%.40s'; it must be above 0 and at most 1, written like 0.95",
                        which->name, text);
    return KVS_OK;
}

static kvs_status read_keys(kvs_context *context, const preset *chosen, char *rest,
                            kvs_settings *settings) {
    unsigned seen = 0;
    while (rest) {
        char *value = cut(&rest, ',');
        const key *which = find_key(context, chosen, cut(&value, '='));
        if (!which) return KVS_ERR_ARGUMENT;
        if (seen & which->bit)
            return kvs_fail(context, KVS_ERR_ARGUMENT, "%s is given twice", which->name);
        seen |= which->bit;
        const kvs_status status =
            read_value(context, which, value ? cut(&value, '\0') : "", setting(settings, which));
        if (status) return status;
    }
    if ((seen & BUDGET) && (seen & KEEP))
        return kvs_fail(context, KVS_ERR_ARGUMENT, "give budget or keep, not both");
    if (seen & KEEP) settings->budget = 0;
    return KVS_OK;
}

static kvs_status read_policy(kvs_context *context, char *rest, kvs_policy *policy) {
    const preset *chosen = find_preset(context, cut(&rest, ','));
    if (!chosen) return KVS_ERR_ARGUMENT;
    policy->settings = chosen->defaults;
    const kvs_status status = read_keys(context, chosen, rest, &policy->settings);
    if (status) return status;
    policy->lossy = chosen->lossy && policy->settings.gamma != 1 && policy->settings.keep != 1;
    policy->recall = policy->lossy ? chosen->recall : NULL;

    char *text = policy->text, *end = text + sizeof policy->text;
    text += snprintf(text, end - text, "%s", chosen->name);
    for (const key *which = keys; which->name; which++) {
        const double value = *setting(&policy->settings, which);
        if ((chosen->keys & which->bit) && value != 0)
            text += snprintf(text, end - text, ",%s=%.15g", which->name, value);
    }
    return KVS_OK;
}

kvs_status kvs_policy_parse(kvs_context *context, const char *text, kvs_policy **policy) {
    if (!context) return KVS_ERR_ARGUMENT;
    if (!text || !policy) return kvs_fail(context, KVS_ERR_ARGUMENT, "the policy is NULL");
    char copy[LONGEST_TEXT + 1];
    if (strnlen(text, sizeof copy) > LONGEST_TEXT)
        return kvs_fail(context, KVS_ERR_ARGUMENT, "a policy is at most %d bytes", LONGEST_TEXT);
    snprintf(copy, sizeof copy, "%s", text);

    /* The host's locale may write decimals with a comma. */
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) return kvs_fail(context, KVS_ERR_MEMORY, "could not load the C locale");
    const locale_t hosts = uselocale(plain);
    kvs_policy parsed = {.allocator = context->allocator};
    const kvs_status status = read_policy(context, copy, &parsed);
    uselocale(hosts);
    freelocale(plain);
    if (status) return status;

    kvs_policy *memory = kvs_allocate(context, &context->allocator, sizeof parsed);
    if (!memory) return KVS_ERR_MEMORY;
    *memory = parsed;
    *policy = memory;
    return KVS_OK;
}

void kvs_policy_free(kvs_policy *policy) {
    if (policy) kvs_release(&policy->allocator, policy);
}

const char *kvs_policy_text(const kvs_policy *policy) { return policy ? policy->text : "dense"; }

int32_t kvs_policy_is_lossy(const kvs_policy *policy) { return policy && policy->lossy; }
