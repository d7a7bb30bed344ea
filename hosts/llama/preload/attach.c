/* Preloaded by `kvskim exec`.
 *
 * Many llama.cpp programs never read GGML_BACKEND_PATH, so this loads the plug-in as libllama
 * starts, even one that was opened late and privately, as Python does. */
#include "preload/attach.h"

#include <dlfcn.h>
#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *llama = RTLD_NEXT;
plugin_controls *kvskim_plugin;

/* The caller's own library comes last. It may hold a llama.cpp, and have been opened privately. */
void *kvskim_hosts_call(const char *name, const void *caller) {
    void *found = dlsym(llama, name);
    Dl_info own;
    void *library =
        !found && dladdr(caller, &own) ? dlopen(own.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    return library ? dlsym(library, name) : found;
}

/* A program built with ASan would end, since a preloaded library comes before its runtime. */
// NOLINTNEXTLINE(bugprone-reserved-identifier): ASan's name
EXPORTED __attribute__((no_sanitize_address)) const char *__asan_default_options(void) {
    return ASAN_ALLOWS_PRELOAD;
}

static void find_plugin(char path[PATH_MAX]) {
    Dl_info own;
    dladdr(&llama, &own);
    const int folder = (int)(strrchr(own.dli_fname, '/') - own.dli_fname);
    snprintf(path, PATH_MAX, "%.*s/../" PLUGIN_FILE, folder, own.dli_fname);
}

/* So that a static llama.cpp is refused as it starts. ggml's other programs are left alone. */
__attribute__((constructor)) static void meet_static_build(void) {
    char path[PATH_MAX];
    if (fnmatch("llama?(-*)", program_invocation_short_name, FNM_EXTMATCH) != 0 ||
        dlsym(RTLD_DEFAULT, "llama_backend_init"))
        return;
    find_plugin(path);
    setenv("GGML_BACKEND_PATH", path, false);
}

static void *load_plugin(void) {
    char path[PATH_MAX];
    find_plugin(path);
    if (!HOSTS(size_t, ggml_backend_reg_count, void)()) HOSTS(void, ggml_backend_load_all, void)();
    void *registry = HOSTS(void *, ggml_backend_reg_by_name, const char *)(PLUGIN_DEVICE);
    if (registry) return registry;
    /* The library brings OpenMP, which under OMP_PROC_BIND pins the thread that loads it. */
    cpu_set_t cpus;
    const bool known = sched_getaffinity(0, sizeof cpus, &cpus) == 0;
    registry = HOSTS(void *, ggml_backend_load, const char *)(path);
    if (known) sched_setaffinity(0, sizeof cpus, &cpus);
    return registry;
}

/* libllama calls it first of all, and again before it loads a model. On Linux, ggml's is empty. */
EXPORTED void ggml_time_init(void) {
    static atomic_flag attached = ATOMIC_FLAG_INIT;
    Dl_info caller;
    if (!dladdr(__builtin_return_address(0), &caller) ||
        fnmatch("*/libllama*.so*", caller.dli_fname, 0) != 0 || atomic_flag_test_and_set(&attached))
        return;
    llama = dlopen(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    void *registry = dlsym(llama, "ggml_backend_load_all") ? load_plugin() : NULL;
    if (!registry) {
        fprintf(stderr, "kvskim: cannot run in %s: it does not load the plug-in as a backend\n",
                caller.dli_fname);
        _Exit(EXIT_FAILURE);
    }
    kvskim_plugin = HOSTS(void *, ggml_backend_reg_get_proc_address, void *,
                          const char *)(registry, PLUGIN_CONTROLS);
}
