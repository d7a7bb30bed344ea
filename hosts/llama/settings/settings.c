#include "settings/settings.h"

#include <string.h>

#include "common/system.h"
#include "ggml/team.h"
#include "util/util.h"

static plugin_stats own_stats;
static kvs_policy *policy, *store_policy;
static kvs_policy_info info = {.size = sizeof info};
static stats_log usage_log;
static bool loaded, required;
static bool logs; /* the counters' line, unless `kvskim exec` does */

kvs_context *settings_new_context(void) {
    const char *check = getenv("KVSKIM_CHECK_INDEX"), *kernels = getenv("KVSKIM_KERNELS");
    const kvs_context_options options = {.size = sizeof options,
                                         .parallel_for = team_parallel_for,
                                         .check_index = check && strcmp(check, "1") == 0};
    kvs_context *context;
    if (kvs_context_create(&options, &context)) return NULL;
    if (kernels && kvs_context_set_kernels(context, kernels))
        refuse("KVSKIM_KERNELS: %s", kvs_context_error(context));
    return context;
}

static void set_policy(const char *text) {
    kvs_context *context = settings_new_context();
    if (!context) refuse("out of memory");
    kvs_policy_free(policy);
    kvs_policy_free(store_policy);
    if (kvs_policy_parse(context, text, &policy) || kvs_policy_describe(context, policy, &info))
        refuse("%s", kvs_context_error(context));
    if (info.replays)
        refuse("kvzip has the model repeat its prompt, which a llama.cpp plug-in cannot ask for; "
               "use it in transformers, or use expected or pack");
    text = controls.policy_text = kvs_policy_text(policy);
    const char *archive = strstr(text, ",archive=");
    char *rest = strndup(text, archive && !info.recalls ? (size_t)(archive - text) : strlen(text));
    if (kvs_policy_parse(context, rest, &store_policy)) refuse("out of memory");
    free(rest);
    kvs_context_free(context);
}

plugin_controls controls = {.stats = &own_stats, .set_policy = set_policy, .policy = &info};

/* Whether our counters are now those of a `kvskim exec`. */
static bool join_exec(void) {
    const exec_address exec = find_exec();
    if (!exec.process) return false;
    plugin_stats *shared = kvs_map_shared(exec.process, exec.file, sizeof *shared);
    if (shared) {
        controls.stats = shared;
    } else {
        say("cannot reach the counters of `kvskim exec`, so its --stats leaves this process out");
    }
    return shared;
}

void settings_load(void) {
    memset(&own_stats, 0, sizeof own_stats);
    const char *text = getenv("KVSKIM_POLICY");
    set_policy(text && *text ? text : "dense");
    const char *fault = stats_log_open(&usage_log);
    if (fault) refuse("%s", fault);
    logs = !join_exec();
    /* The cache folder is of use even where the attention is not ours. */
    required = is_run_by_exec() && !getenv(DISK_FOLDER_VARIABLE);
    loaded = true;
    controls.stats->loads++;
}

void settings_begin_graph(void) {
    static atomic_flag logging = ATOMIC_FLAG_INIT;
    stats_forget_ended(controls.stats);
    if (!logs || atomic_flag_test_and_set(&logging)) return;
    stats_log_tick(&usage_log, kvs_policy_text(policy), controls.stats);
    atomic_flag_clear(&logging);
}

__attribute__((destructor)) static void log_at_exit(void) {
    if (logs) stats_log_end(kvs_policy_text(policy), info.lossy, controls.stats);
}

const kvs_policy *settings_policy(void) { return policy; }
const kvs_policy_info *settings_info(void) { return &info; }
const kvs_policy *settings_store_policy(void) { return store_policy; }
bool settings_are_loaded(void) { return loaded; }
bool settings_require_attention(void) { return required; }

/* The other reasons come and go with the tokens. These mean that the policy cannot apply. */
void settings_count_fallbacks(kvs_fallback reason, uint64_t steps) {
    static const char *const causes[KVS_FALLBACK_SLOTS] = {
        [KVS_FALLBACK_NO_PAGES] = "their mask carries ALiBi's bias, or is not plainly causal",
        [KVS_FALLBACK_NO_INDEX] = "the cache is f32, on another device, or unsuited to the policy",
        [KVS_FALLBACK_NO_STORE] = ("a layer has a full sliding window, ALiBi, an f32 cache or "
                                   "another layer's rows, or the context has just been shifted")};
    static atomic_bool said[KVS_FALLBACK_SLOTS];
    if (!steps) return;
    controls.stats->fallbacks[reason] += steps;
    if (causes[reason] && !atomic_exchange(&said[reason], true))
        say("%s does not apply to some steps, which read every row: %s", kvs_policy_text(policy),
            causes[reason]);
}

kvs_counters settings_collect(kvs_context *context, bool by_mask) {
    plugin_stats *stats = controls.stats;
    kvs_counters counters = {.size = sizeof counters};
    kvs_context_take_counters(context, &counters);
    stats->bytes_read += counters.bytes_read;
    stats->bytes_dense += counters.bytes_dense;
    stats->bytes_summarized += counters.bytes_summarized;
    stats->decode_steps += counters.decode_steps;
    stats->sparse_steps += counters.sparse_steps;
    stats->prompt_queries += counters.prompt_queries;
    stats->evictions += counters.evictions;
    stats->rows_recalled += counters.rows_recalled;
    stats->logits_rounded += counters.logits_rounded;
    stats->logits_skipped += counters.logits_skipped;
    for (double most = stats->certified_bound; most < counters.certified_bound;) {
        if (atomic_compare_exchange_weak(&stats->certified_bound, &most, counters.certified_bound))
            break;
    }
    for (int i = 0; i < KVS_FALLBACK_SLOTS; i++)
        settings_count_fallbacks(by_mask && i == KVS_FALLBACK_NO_INDEX ? KVS_FALLBACK_NO_PAGES : i,
                                 counters.fallbacks[i]);
    return counters;
}
