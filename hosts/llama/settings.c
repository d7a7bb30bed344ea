/* The policy and counters, which every backend in the process shares. */
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "plugin.h"

static plugin_stats own_stats;
static kvs_policy *policy, *store_policy;
static kvs_policy_info info = {.size = sizeof info};
static int version;

static void say_list(const char *format, va_list arguments) {
    char message[512];
    vsnprintf(message, sizeof message, format, arguments);
    fprintf(stderr, "kvskim: %s\n", message);
}

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say_list(format, arguments);
    va_end(arguments);
}

void refuse(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say_list(format, arguments);
    va_end(arguments);
    _Exit(EXIT_FAILURE);
}

void *reallocate(void *memory, size_t count, size_t size) {
    void *moved = reallocarray(memory, count, size);
    if (!moved) refuse("out of memory");
    return moved;
}

kvs_context *settings_new_context(void) {
    const char *check = getenv("KVSKIM_CHECK_INDEX"), *kernels = getenv("KVSKIM_KERNELS");
    const kvs_context_options options = {.size = sizeof options,
                                         .check_index = check && strcmp(check, "1") == 0};
    kvs_context *context;
    if (kvs_context_create(&options, &context)) return NULL;
    if (kernels && kvs_context_set_kernels(context, kernels))
        refuse("KVSKIM_KERNELS: %s", kvs_context_error(context));
    return context;
}

static void adopt(kvs_context *context, kvs_policy *parsed) {
    const char *text = kvs_policy_text(parsed), *archive = strstr(text, ",archive=");
    version += !policy || strcmp(text, kvs_policy_text(policy)) != 0;
    kvs_policy_free(policy);
    kvs_policy_free(store_policy);
    policy = parsed;
    kvs_policy_describe(context, policy, &info);
    char *rest = strndup(text, archive && !info.recalls ? (size_t)(archive - text) : strlen(text));
    if (kvs_policy_parse(context, rest, &store_policy)) refuse("out of memory");
    free(rest);
}

static bool set_policy(const char *text) {
    kvs_context *context = settings_new_context();
    kvs_policy *parsed;
    const bool valid = kvs_policy_parse(context, text, &parsed) == KVS_OK;
    if (valid) {
        adopt(context, parsed);
    } else {
        say("%s", kvs_context_error(context));
    }
    kvs_context_free(context);
    return valid;
}

plugin_controls controls = {.stats = &own_stats, .set_policy = set_policy};

static void share_stats(const char *path) {
    const int file = open(path, O_RDWR | O_CLOEXEC);
    if (file < 0 || lseek(file, 0, SEEK_END) != sizeof(plugin_stats))
        refuse("cannot reach the counters of `kvskim exec`, which must outlive this program");
    void *shared = mmap(NULL, sizeof(plugin_stats), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (shared == MAP_FAILED) refuse("cannot map the counters: %s", strerror(errno));
    close(file);
    controls.stats = shared;
}

void settings_load(void) {
    const char *text = getenv("KVSKIM_POLICY"), *shared = getenv(PLUGIN_STATS_VARIABLE);
    if (!set_policy(text ? text : "auto")) _Exit(EXIT_FAILURE);
    if (shared) share_stats(shared);
}

const kvs_policy *settings_policy(void) { return policy; }
const kvs_policy_info *settings_info(void) { return &info; }
const kvs_policy *settings_store_policy(void) { return store_policy; }
int settings_version(void) { return version; }

void stats_collect(kvs_context *context) {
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
    for (double most = stats->certified_bound; most < counters.certified_bound;) {
        if (atomic_compare_exchange_weak(&stats->certified_bound, &most, counters.certified_bound))
            break;
    }
    for (int i = 0; i < KVS_FALLBACK_SLOTS; i++) {
        if (counters.fallbacks[i]) stats->fallbacks[i] += counters.fallbacks[i];
    }
}
