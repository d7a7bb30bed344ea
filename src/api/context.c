/* The public calls on an execution context. */
#include <stdlib.h>
#include <strings.h>

#include "base/phases.h"
#include "kernels/kernels.h"

const char *kvs_version(void) { return KVS_VERSION; }

const char *kvs_status_text(kvs_status status) {
    static const char *const texts[] = {[KVS_OK] = "success",
                                        [KVS_ERR_ARGUMENT] = "invalid argument",
                                        [KVS_ERR_UNSUPPORTED] = "not supported",
                                        [KVS_ERR_MEMORY] = "out of memory",
                                        [KVS_ERR_STALE_INDEX] = "stale index",
                                        [KVS_ERR_FILE] = "file error",
                                        [KVS_ERR_DEVICE] = "device error"};
    return (size_t)status < sizeof texts / sizeof *texts ? texts[status] : "unknown status";
}

const char *kvs_fallback_name(int32_t fallback) {
    static const char *const names[KVS_FALLBACK_SLOTS] = {
        [KVS_FALLBACK_SHORT] = "short",       [KVS_FALLBACK_FLAT] = "flat",
        [KVS_FALLBACK_NO_PAGES] = "no_pages", [KVS_FALLBACK_NO_INDEX] = "no_index",
        [KVS_FALLBACK_NO_STORE] = "no_store", [KVS_FALLBACK_NO_QUERIES] = "no_queries",
        [KVS_FALLBACK_OVERFLOW] = "overflow"};
    return fallback >= 0 && fallback < KVS_FALLBACK_SLOTS ? names[fallback] : NULL;
}

static void *allocate_aligned(void *user, size_t bytes) {
    (void)user;
    void *memory;
    return posix_memalign(&memory, KVS_CACHE_LINE, bytes) ? NULL : memory;
}

static void release_aligned(void *user, void *memory) {
    (void)user;
    free(memory);
}

kvs_status kvs_context_create(const kvs_context_options *options, kvs_context **context) {
    if (!context) return KVS_ERR_ARGUMENT;
    kvs_context made = {.allocator = {allocate_aligned, release_aligned, NULL}};
    if (options) {
        const kvs_status status =
            kvs_copy_sized(&made, "options", options, &made.options, sizeof made.options);
        if (status) return status;
    }
    made.threads = kvs_default_threads(&made.options);
    if (!made.options.allocate != !made.options.release) return KVS_ERR_ARGUMENT;
    if (made.options.allocate)
        made.allocator =
            (kvs_allocator){made.options.allocate, made.options.release, made.options.user};
    for (const kvs_kernels *const *tier = kvs_tiers; *tier; tier++) {
        if ((*tier)->runs_here()) made.kernels = *tier;
    }
    kvs_context *memory = kvs_allocate(&made, &made.allocator, sizeof made);
    if (!memory) return KVS_ERR_MEMORY;
    *memory = made;
    *context = memory;
    return KVS_OK;
}

void kvs_context_free(kvs_context *context) {
    if (!context) return;
    kvs_release(&context->allocator, context->plan_scratch.memory);
    kvs_release(&context->allocator, context->step_scratch.memory);
    kvs_release(&context->allocator, context->mass_scratch.memory);
    kvs_release(&context->allocator, context->keep_scratch.memory);
    kvs_release(&context->allocator, context->pack_scratch.memory);
    kvs_release(&context->allocator, context->product_scratch.memory);
    kvs_release(&context->allocator, context);
}

const char *kvs_context_error(const kvs_context *context) {
    return context ? context->error : "the context is NULL";
}

kvs_status kvs_context_set_threads(kvs_context *context, int32_t threads) {
    if (!context) return KVS_ERR_ARGUMENT;
    KVS_REQUIRE_RANGE(threads, 1, KVS_MAX_THREADS);
    context->threads = threads;
    return KVS_OK;
}

kvs_status kvs_context_set_kernels(kvs_context *context, const char *name) {
    if (!context) return KVS_ERR_ARGUMENT;
    if (!name) return kvs_fail(context, KVS_ERR_ARGUMENT, "the kernels' name is NULL");
    char choices[64] = "";
    kvs_status status = KVS_ERR_ARGUMENT;
    for (const kvs_kernels *const *tier = kvs_tiers; *tier; tier++) {
        const bool named = strcasecmp(name, (*tier)->name) == 0;
        if (!(*tier)->runs_here()) {
            if (named) status = KVS_ERR_UNSUPPORTED;
        } else if (named) {
            context->kernels = *tier;
            return KVS_OK;
        } else {
            kvs_list_append(choices, sizeof choices, (*tier)->name);
        }
    }
    return kvs_fail(context, status, "no kernels named '%.40s' run on this CPU; choose from %s",
                    name, choices);
}

const char *kvs_context_kernels(const kvs_context *context) {
    return context ? context->kernels->name : NULL;
}

kvs_status kvs_context_take_counters(kvs_context *context, kvs_counters *counters) {
    if (!context) return KVS_ERR_ARGUMENT;
    const kvs_status status =
        kvs_return_sized(context, "counters", &context->counters, sizeof *counters, counters);
    if (!status) context->counters = (kvs_counters){0};
    return status;
}
