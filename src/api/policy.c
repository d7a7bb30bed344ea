/* The policy string and its presets. */
#include "api/policy.h"

#include <ctype.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "select/skim.h"
#include "select/vestige.h"

enum {
    BASE,
    KEY_BITS,
    VALUE_BITS,
    GAMMA,
    CERTIFY,
    DRAFTS,
    SKIP,
    BUDGET,
    KEEP,
    WINDOW,
    SINKS,
    POOL,
    HEADS,
    SEED,
    SOURCES,
    NEIGHBOURS,
    ROUNDS,
    BLOCK,
    RECALL,
    SKIMS,
    RANK,
    TAU,
    LIMIT,
    MIN_TOKENS,
    MARGIN,
    REFIT,
    CALIBRATE,
    ARCHIVE,
    KEYS
};

#define BIT(key) (1U << (key))
#define SIZED (BIT(BUDGET) | BIT(KEEP))
#define SKIMMED (BIT(GAMMA) | BIT(CERTIFY) | BIT(DRAFTS))
#define BITS (BIT(KEY_BITS) | BIT(VALUE_BITS))
#define PACKING (BITS | BIT(GAMMA) | BIT(DRAFTS) | BIT(SKIP) | BIT(WINDOW))
#define EVICTING (SIZED | BIT(SINKS) | BIT(ARCHIVE) | BIT(SKIMS) | BIT(GAMMA) | BITS)
#define SCORED (EVICTING | BIT(WINDOW) | BIT(HEADS))
#define POOLED (SCORED | BIT(POOL))
#define GRAPH (BIT(BASE) | BIT(SOURCES) | BIT(NEIGHBOURS) | BIT(ROUNDS))
#define TIERED                                                                                     \
    (BIT(KEEP) | BIT(SINKS) | BIT(ARCHIVE) | BIT(BLOCK) | BIT(RECALL) | BIT(RANK) | BIT(TAU) |     \
     BIT(LIMIT) | BIT(MIN_TOKENS) | BIT(MARGIN) | BIT(REFIT) | BIT(CALIBRATE))

typedef enum value_kind { TEXT, SHARE, COUNT, REAL, CHOICE } value_kind;

typedef struct key {
    const char *name;
    value_kind kind;
    size_t offset;
    int least, most;            /* of a count or a real */
    const char *const *choices; /* ending in NULL */
} key;

typedef struct preset {
    const char *name;
    unsigned keys;
    const kvs_keeper *keeper; /* NULL takes its base's */
    const kvs_selector *selector;
    kvs_settings defaults;
} preset;

static const char *const head_rules[] = {"equal", "adaptive", NULL};
static const char *const recalls[] = {"none", "skim", NULL};
static const char *const triggers[] = {"sketch", "sound", "none", NULL};
static const char *const calibrations[] = {"steps", "prompt", "both", NULL};

#define AT(field) .offset = offsetof(kvs_settings, field)
static const key keys[KEYS] = {
    [BASE] = {"base", .kind = TEXT},
    [KEY_BITS] = {"key_bits", COUNT, AT(key_bits), KVS_LEAST_KEY_BITS, KVS_MOST_KEY_BITS},
    [VALUE_BITS] = {"value_bits", COUNT, AT(value_bits), KVS_LEAST_VALUE_BITS, KVS_MOST_VALUE_BITS},
    [GAMMA] = {"gamma", SHARE, AT(gamma)},
    [CERTIFY] = {"certify", SHARE, AT(certify)},
    [DRAFTS] = {"drafts", COUNT, AT(drafts), 0, 63},
    [SKIP] = {"skip", SHARE, AT(skip)},
    [BUDGET] = {"budget", COUNT, AT(budget), 1, KVS_MAX_LENGTH},
    [KEEP] = {"keep", SHARE, AT(keep)},
    [WINDOW] = {"window", COUNT, AT(window), 0, 1024},
    [SINKS] = {"sinks", COUNT, AT(sinks), 0, KVS_MAX_LENGTH / 2},
    [POOL] = {"pool", COUNT, AT(pool), 1, 255},
    [HEADS] = {"heads", CHOICE, AT(adaptive), .choices = head_rules},
    [SEED] = {"seed", COUNT, AT(seed), 0, INT32_MAX},
    [SOURCES] = {"sources", SHARE, AT(sources)},
    [NEIGHBOURS] = {"neighbours", COUNT, AT(neighbours), 1, 256},
    [ROUNDS] = {"rounds", COUNT, AT(rounds), 1, 16},
    [BLOCK] = {"block", COUNT, AT(block), KVS_PAGE, 1 << 16},
    [RECALL] = {"recall", CHOICE, AT(recall), .choices = triggers},
    [SKIMS] = {"recall", CHOICE, AT(skims), .choices = recalls},
    [RANK] = {"rank", COUNT, AT(rank), 1, KVS_MAX_WIDTH},
    [TAU] = {"tau", SHARE, AT(tau)},
    [LIMIT] = {"limit", COUNT, AT(limit), 0, KVS_MAX_LENGTH},
    [MIN_TOKENS] = {"min_tokens", COUNT, AT(min_tokens), 0, KVS_MAX_LENGTH / 2},
    [MARGIN] = {"margin", REAL, AT(margin), 0, 100},
    [REFIT] = {"refit", COUNT, AT(refit), 0, KVS_MAX_LENGTH},
    [CALIBRATE] = {"calibrate", CHOICE, AT(calibrate), .choices = calibrations},
    [ARCHIVE] = {"archive", .kind = TEXT}};

#define SKIM_GAMMA 0.97
#define PREFILL_SKIP 0.25
#define PACKED_VALUE_BITS 4
#define PACK_DEFAULTS .window = 128, .drafts = 7
#define PACKING_QUERIES 8      /* for the keys' bits, behind a keeper that scores by none */
#define CALIBRATING_QUERIES 32 /* enough for a rank of 16 times the query heads */

#define PRESET(...)
#define SELECTS(name, ...) extern const kvs_selector kvs_select_##name;
#define KEEPS(name, ...) extern const kvs_keeper kvs_keep_##name;
#include "api/presets.h"
#undef PRESET
#undef SELECTS
#undef KEEPS

#define PRESET(name, keys, keeper, selector, ...) {#name, keys, keeper, selector, {__VA_ARGS__}},
#define SELECTS(name, keys, ...) PRESET(name, keys, &kvs_keep_all, &kvs_select_##name, __VA_ARGS__)
#define KEEPS(name, keys, ...) PRESET(name, keys, &kvs_keep_##name, NULL, __VA_ARGS__)
static const preset presets[] = {
#include "api/presets.h"
    {0}};

const kvs_policy kvs_dense = {.keeper = &kvs_keep_all, .text = "dense"};

/* A policy string, cut into its parts. */
typedef struct parts {
    const preset *named, *base; /* the same, unless it is graphkv */
    const char *values[KEYS];   /* NULL where a key was not given */
} parts;

static double *setting(kvs_settings *settings, int number) {
    return (double *)((char *)settings + keys[number].offset);
}

static double default_of(const parts *given, int number) {
    if (number == VALUE_BITS && given->named->keys & BITS) return PACKED_VALUE_BITS;
    kvs_settings defaults = (BIT(number) & GRAPH ? given->named : given->base)->defaults;
    return *setting(&defaults, number);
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

enum { SHOWN_LETTERS = 40 };

/* How many letters must be added, dropped, changed or swapped with the next. */
static int edit_distance(const char *typed, const char *name) {
    const int rows = (int)strnlen(typed, SHOWN_LETTERS),
              columns = (int)strnlen(name, SHOWN_LETTERS);
    int edits[SHOWN_LETTERS + 1][SHOWN_LETTERS + 1] = {{0}};
    for (int i = 0; i <= rows; i++) {
        for (int j = 0; j <= columns; j++) {
            int *least = &edits[i][j];
            *least = i + j;
            if (!i || !j) continue;
            const int letter = tolower((unsigned char)typed[i - 1]);
            *least = kvs_min(kvs_min(edits[i - 1][j], edits[i][j - 1]) + 1,
                             edits[i - 1][j - 1] + (letter != name[j - 1]));
            if (i > 1 && j > 1 && letter == name[j - 2] &&
                tolower((unsigned char)typed[i - 2]) == name[j - 1])
                *least = kvs_min(*least, edits[i - 2][j - 2] + 1);
        }
    }
    return edits[rows][columns];
}

static const preset *find_preset(kvs_context *context, const char *name, bool as_base) {
    char choices[160] = "", hint[64] = "";
    int nearest = SHOWN_LETTERS;
    /* The papers' names, where they differ by more than their capitals. */
    if (!as_base && strcasecmp(name, "VestigeKV") == 0) name = "vestige";
    if (strcasecmp(name, "ExpectedAttention") == 0) name = "expected";
    for (const preset *found = presets; found->name; found++) {
        if (as_base && !(found->keeper && found->keeper->score)) continue;
        if (strcasecmp(name, found->name) == 0) return found;
        kvs_list_append(choices, sizeof choices, found->name);
        /* With more than a third of the letters wrong, a guess would mislead. */
        const int distance = edit_distance(name, found->name);
        if (distance >= nearest || 3 * distance > (int)strlen(found->name)) continue;
        nearest = distance;
        snprintf(hint, sizeof hint, " (did you mean %s?)", found->name);
    }
    kvs_fail(context, KVS_ERR_ARGUMENT, "unknown %s '%.*s'%s; choose from %s",
             as_base ? "base" : "policy", SHOWN_LETTERS, name, hint, choices);
    return NULL;
}

/* Returns -1 if the preset has no such key. */
static int find_key(kvs_context *context, const preset *chosen, const char *name) {
    char choices[160] = "";
    for (int number = 0; number < KEYS; number++) {
        if (!(chosen->keys & BIT(number))) continue;
        if (strcasecmp(name, keys[number].name) == 0) return number;
        kvs_list_append(choices, sizeof choices, keys[number].name);
    }
    kvs_fail(context, KVS_ERR_ARGUMENT, "policy %s has no key '%.40s'; it takes %s", chosen->name,
             name, *choices ? choices : "none");
    return -1;
}

static kvs_status split(kvs_context *context, char *rest, parts *given) {
    given->named = given->base = find_preset(context, cut(&rest, ','), false);
    if (!given->named) return KVS_ERR_ARGUMENT;
    for (int number = -1; rest;) {
        const bool follows_folder = number == ARCHIVE;
        char *value = cut(&rest, ',');
        const char *name = cut(&value, '=');
        number = find_key(context, given->named, name);
        KVS_REQUIRE(number >= 0 || !follows_folder,
                    "'%.40s' follows a comma and is no key of %s; the archive folder's name cannot "
                    "hold a comma",
                    name, given->named->name);
        KVS_REQUIRE(!isdigit((unsigned char)*name),
                    "'%.40s' follows a comma and has no key; a share is written like 0.95", name);
        if (number < 0) return KVS_ERR_ARGUMENT;
        KVS_REQUIRE(!given->values[number], "%s is given twice", keys[number].name);
        given->values[number] = value ? cut(&value, '\0') : "";
    }
    if (!(given->named->keys & BIT(BASE))) return KVS_OK;
    given->base = find_preset(context, given->values[BASE] ? given->values[BASE] : "snapkv", true);
    if (!given->base) return KVS_ERR_ARGUMENT;
    for (int number = 0; number < KEYS; number++) {
        if (given->values[number] && !(BIT(number) & GRAPH) &&
            find_key(context, given->base, keys[number].name) < 0)
            return KVS_ERR_ARGUMENT;
    }
    return KVS_OK;
}

static kvs_status read_choice(kvs_context *context, const key *which, const char *text,
                              double *value) {
    char choices[160] = "";
    for (int i = 0; which->choices[i]; i++) {
        *value = i;
        if (strcasecmp(text, which->choices[i]) == 0) return KVS_OK;
        kvs_list_append(choices, sizeof choices, which->choices[i]);
    }
    return kvs_fail(context, KVS_ERR_ARGUMENT, "%s is '%.40s'; choose from %s", which->name, text,
                    choices);
}

/* VestigeKV's second tier alone keeps no row for its salience. */
static bool may_be_zero(const parts *given, const key *which) {
    return given->named->keys == TIERED && which == &keys[KEEP];
}

static kvs_status read_value(kvs_context *context, const parts *given, const key *which,
                             const char *text, double *value) {
    if (which->kind == CHOICE) return read_choice(context, which, text, value);
    char *end;
    *value = strtod(text, &end);
    if (which->kind == SHARE && end != text && *end == '/') *value /= strtod(end + 1, &end);
    const bool number = end != text && !*end,
               zero = may_be_zero(given, which) || which == &keys[SKIP];
    const bool in_range = number && *value >= which->least && *value <= which->most;
    KVS_REQUIRE(which->kind != REAL || in_range, "%s is '%.40s'; it must be a number from %d to %d",
                which->name, text, which->least, which->most);
    KVS_REQUIRE(which->kind != COUNT || (in_range && *value == floor(*value)),
                "%s is '%.40s'; it must be a whole number%s from %d to %d", which->name, text,
                which == &keys[BUDGET] ? " of tokens" : "", which->least, which->most);
    KVS_REQUIRE(which->kind != SHARE ||
                    (number && (zero ? *value >= 0 : *value > 0) && *value <= 1),
                "%s is '%.40s'; it must be %s 0 and at most 1, written like 0.95", which->name,
                text, zero ? "at least" : "above");
    return KVS_OK;
}

static kvs_status read_settings(kvs_context *context, const parts *given, kvs_settings *settings) {
    for (int number = 0; number < KEYS; number++) {
        if (keys[number].kind == TEXT) continue;
        double *value = setting(settings, number);
        *value = default_of(given, number);
        if (given->values[number] &&
            read_value(context, given, &keys[number], given->values[number], value))
            return KVS_ERR_ARGUMENT;
    }
    KVS_REQUIRE(!given->values[BUDGET] || !given->values[KEEP], "give budget or keep, not both");
    if (given->values[KEEP]) settings->budget = 0;
    KVS_REQUIRE(!given->values[GAMMA] || !given->values[CERTIFY],
                "give gamma or certify, not both");
    KVS_REQUIRE(!given->values[CERTIFY] || (settings->certify >= 1e-6 && settings->certify <= 0.5),
                "certify is %g; it is the share that may be left out, from 0.000001 to 0.5",
                settings->certify);
    if (given->values[CERTIFY]) settings->gamma = 0;
    KVS_REQUIRE((int)settings->block % KVS_PAGE == 0, "block is %.0f; it must be a multiple of %d",
                settings->block, KVS_PAGE);
    KVS_REQUIRE(settings->keep || settings->recall != KVS_RECALL_NONE,
                "keep=0 with recall=none turns off both tiers");
    if (settings->calibrate != KVS_ON_STEPS && settings->recall != KVS_RECALL_NONE)
        settings->window = CALIBRATING_QUERIES;

    const kvs_keeper *keeper = given->base->keeper;
    if (!keeper->score) return KVS_OK;
    KVS_REQUIRE(settings->skims || !settings->gamma, "gamma needs recall=skim");
    KVS_REQUIRE(settings->skims || !(given->values[KEY_BITS] || given->values[VALUE_BITS]),
                "key_bits and value_bits need recall=skim");
    if (settings->skims && !settings->gamma) settings->gamma = SKIM_GAMMA;
    KVS_REQUIRE(settings->window >= keeper->least_queries,
                "window is %.0f; %s scores by the window's queries, and needs at least %d",
                settings->window, given->base->name, keeper->least_queries);
    KVS_REQUIRE(!keeper->replays || kvs_protected_rows(settings),
                "kvzip needs sinks or a window, or a head could lose all its rows");
    KVS_REQUIRE(!settings->pool || (int)settings->pool % 2, "pool is %.0f; it must be odd",
                settings->pool);
    KVS_REQUIRE(settings->keep || settings->budget >= kvs_protected_rows(settings),
                "budget is %.0f, below the %d protected rows (window=%.0f, sinks=%.0f)",
                settings->budget, kvs_protected_rows(settings), settings->window, settings->sinks);
    return KVS_OK;
}

static kvs_status read_archive(kvs_context *context, const char *folder, kvs_policy *policy) {
    KVS_REQUIRE(*folder && strlen(folder) <= KVS_LONGEST_FOLDER,
                "archive must name a folder, in at most %d bytes", KVS_LONGEST_FOLDER);
    kvs_archive trial;
    const kvs_status status = kvs_archive_open(context, folder, 1, &trial);
    if (status) return status;
    kvs_archive_close(&trial);
    snprintf(policy->archive, sizeof policy->archive, "%s", folder);
    return KVS_OK;
}

static void spell(const parts *given, kvs_policy *policy) {
    char *text = policy->text, *end = text + sizeof policy->text;
    text += snprintf(text, end - text, "%s", given->named->name);
    if (given->base != given->named)
        text += snprintf(text, end - text, ",base=%s", given->base->name);
    for (int number = 0; number < KEYS; number++) {
        const key *which = &keys[number];
        if (which->kind == TEXT || !(given->named->keys & BIT(number))) continue;
        const double value = *setting(&policy->settings, number);
        const bool is_main = BIT(number) & (SIZED | BIT(GAMMA) | BIT(CERTIFY));
        if (value == (is_main ? 0 : default_of(given, number)) && !may_be_zero(given, which))
            continue;
        text += which->kind == CHOICE
                    ? snprintf(text, end - text, ",%s=%s", which->name, which->choices[(int)value])
                    : snprintf(text, end - text, ",%s=%.15g", which->name, value);
    }
    if (*policy->archive) snprintf(text, end - text, ",archive=%s", policy->archive);
}

static kvs_status read_policy(kvs_context *context, char *text, kvs_policy *policy) {
    parts given = {0};
    kvs_status status = split(context, text, &given);
    if (!status) status = read_settings(context, &given, &policy->settings);
    if (!status && given.values[ARCHIVE])
        status = read_archive(context, given.values[ARCHIVE], policy);
    if (status) return status;
    const kvs_settings *settings = &policy->settings;
    policy->keeper = given.base->keeper;
    policy->selector = settings->certify                     ? &kvs_select_certify
                       : settings->recall == KVS_RECALL_NONE ? NULL
                                                             : given.base->selector;
    policy->packs = policy->keeper == &kvs_keep_newest;
    if (!policy->packs && (settings->gamma == 1 || settings->keep == 1)) {
        policy->keeper = &kvs_keep_all;
        policy->selector = NULL;
    }
    policy->may_pack = policy->packs || policy->selector == &kvs_select_auto;
    policy->evicts = policy->keeper != &kvs_keep_all && !policy->packs;
    policy->packs_evicted = policy->evicts && settings->skims;
    policy->rounds_prefill = given.named->keys & BIT(SKIP);
    policy->lossy = policy->selector || policy->keeper != &kvs_keep_all;
    spell(&given, policy);
    return KVS_OK;
}

kvs_status kvs_policy_parse(kvs_context *context, const char *text, kvs_policy **policy) {
    if (!context) return KVS_ERR_ARGUMENT;
    KVS_REQUIRE(text && policy, "the policy is NULL");
    char copy[KVS_LONGEST_POLICY + 1];
    KVS_REQUIRE(strnlen(text, sizeof copy) <= KVS_LONGEST_POLICY, "a policy is at most %d bytes",
                KVS_LONGEST_POLICY);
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

const char *kvs_policy_text(const kvs_policy *policy) {
    return (policy ? policy : &kvs_dense)->text;
}

kvs_policy kvs_as_pack(const kvs_policy *policy) {
    kvs_policy packed = *policy;
    if (policy->packs || !policy->may_pack) return packed;
    packed.keeper = &kvs_keep_newest;
    packed.selector = NULL;
    packed.settings = (kvs_settings){PACK_DEFAULTS, .value_bits = PACKED_VALUE_BITS,
                                     .skip = policy->settings.skip};
    packed.packs = true;
    return packed;
}

/* No MLA model has been through the quality gate, so auto leaves those rows exact. */
int32_t kvs_pack_suits(const kvs_policy *policy, const kvs_view *rows) {
    return policy && rows && (policy->may_pack || policy->packs_evicted) &&
           rows->key_type <= KVS_BF16 && rows->value_type <= KVS_BF16 &&
           kvs_max(rows->key_width, rows->value_width) <= KVS_MOST_PACKED_WIDTH &&
           (policy->selector != &kvs_select_auto || !kvs_value_is_in_key(rows));
}

kvs_status kvs_policy_describe(kvs_context *context, const kvs_policy *policy,
                               kvs_policy_info *info) {
    if (!context) return KVS_ERR_ARGUMENT;
    if (!policy) policy = &kvs_dense;
    const kvs_keeper *keeper = policy->keeper;
    kvs_policy_info found = {.lossy = policy->lossy,
                             .evicts = policy->evicts,
                             .window_queries = kvs_scored_queries(keeper, &policy->settings),
                             .sums_attention = keeper->sums_attention,
                             .recalls = keeper->recalls,
                             .packs = policy->packs,
                             .rounds_prefill = policy->rounds_prefill,
                             .fits_queries = keeper->fits_queries,
                             .replays = keeper->replays,
                             .may_pack = policy->may_pack,
                             .packs_evicted = policy->packs_evicted};
    if (policy->packs_evicted && !found.window_queries) found.window_queries = PACKING_QUERIES;
    if (keeper != &kvs_keep_all && *policy->archive) found.archive = policy->archive;
    const kvs_policy boldest = kvs_as_pack(policy);
    if (boldest.packs) found.exact_window = (int32_t)boldest.settings.window;
    if (found.lossy)
        found.whole_tokens = boldest.keeper->whole_tokens
                                 ? boldest.keeper->whole_tokens(&boldest.settings)
                                 : kvs_whole_rows(policy, KVS_PAGE);
    if (found.rounds_prefill && found.whole_tokens > KVS_MOST_EXACT_ROWS)
        found.whole_tokens = KVS_MOST_EXACT_ROWS;
    return kvs_return_sized(context, "info", &found, sizeof found, info);
}
