/* Preloaded by `kvskim exec`.
 *
 * Many llama.cpp programs never read GGML_BACKEND_PATH, so this loads the plug-in as libllama
 * starts, even one that was opened late and privately, as Python does. It also stands in front of
 * the calls by which llama-server fills its prompt cache. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <link.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "util/controls.h"

/* The host's function of this name, never ours. */
#define HOSTS(result, name, ...) ((result(*)(__VA_ARGS__))dlsym(llama, #name))

static void *llama = RTLD_NEXT;
static const plugin_controls *plugin;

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
    plugin = HOSTS(void *, ggml_backend_reg_get_proc_address, void *,
                   const char *)(registry, PLUGIN_CONTROLS);
}

/* ---- The prompt cache ---- */

/* The context whose state last went to a file, until it is next asked for its state. */
static _Thread_local const void *filed;

/* Whether this code lies in the server, under any name, alone or in a library. It has this route.
 */
static bool is_in_server(const void *code) {
    static const char route[] = "/slots/:id_slot";
    static _Thread_local const struct link_map *known;
    static _Thread_local bool found;
    struct link_map *object;
    if (!dladdr1(code, &(Dl_info){0}, (void **)&object, RTLD_DL_LINKMAP)) return false;
    if (object == known) return found;
    known = object;
    const int file =
        open(*object->l_name ? object->l_name : "/proc/self/exe", O_RDONLY | O_CLOEXEC);
    const size_t size = lseek(file, 0, SEEK_END);
    void *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
    found = bytes != MAP_FAILED && memmem(bytes, size, route, sizeof route);
    if (bytes != MAP_FAILED) munmap(bytes, size);
    close(file);
    return found;
}

/* The server keeps such state in its memory alone, but for a draft model's, which it appends to a
 * slot file. What goes to a file, or to another program, must have llama.cpp's format. */
static bool is_for_prompt_cache(const void *context, uint32_t flags, const void *caller) {
    if (context == filed) filed = NULL;
    return plugin && !flags && !filed && is_in_server(caller);
}

EXPORTED size_t llama_state_seq_save_file(void *context, const char *path, int32_t sequence,
                                          const int32_t *tokens, size_t count) {
    filed = context;
    return HOSTS(size_t, llama_state_seq_save_file, void *, const char *, int32_t, const int32_t *,
                 size_t)(context, path, sequence, tokens, count);
}

#define HOSTS_MOVE(name) HOSTS(size_t, name, void *, const uint8_t *, size_t, int32_t, uint32_t)

static size_t size_of_state(void *context, int32_t sequence, uint32_t flags) {
    return HOSTS(size_t, llama_state_seq_get_size_ext, void *, int32_t, uint32_t)(context, sequence,
                                                                                  flags);
}

static size_t get_state(const host_state *self, uint8_t *bytes, size_t count) {
    return HOSTS_MOVE(llama_state_seq_get_data_ext)(self->context, bytes, count, self->sequence, 0);
}

static size_t set_state(const host_state *self, uint8_t *bytes, size_t count) {
    return HOSTS_MOVE(llama_state_seq_set_data_ext)(self->context, bytes, count, self->sequence, 0);
}

EXPORTED size_t llama_state_seq_get_size_ext(void *context, int32_t sequence, uint32_t flags) {
    const size_t full = size_of_state(context, sequence, flags);
    if (!is_for_prompt_cache(context, flags, __builtin_return_address(0))) return full;
    return plugin->save(&(host_state){get_state, context, sequence}, full, NULL, 0);
}

EXPORTED size_t llama_state_seq_get_data_ext(void *context, uint8_t *to, size_t room,
                                             int32_t sequence, uint32_t flags) {
    if (!is_for_prompt_cache(context, flags, __builtin_return_address(0)))
        return HOSTS_MOVE(llama_state_seq_get_data_ext)(context, to, room, sequence, flags);
    return plugin->save(&(host_state){get_state, context, sequence},
                        size_of_state(context, sequence, flags), to, room);
}

EXPORTED size_t llama_state_seq_set_data_ext(void *context, const uint8_t *from, size_t bytes,
                                             int32_t sequence, uint32_t flags) {
    if (!plugin || flags || !is_in_server(__builtin_return_address(0)))
        return HOSTS_MOVE(llama_state_seq_set_data_ext)(context, from, bytes, sequence, flags);
    const size_t read = plugin->restore(&(host_state){set_state, context, sequence}, from, bytes);
    void *memory = HOSTS(void *, llama_get_memory, void *)(context);
    if (!read) HOSTS(bool, llama_memory_seq_rm, void *, int, int, int)(memory, sequence, -1, -1);
    return read;
}
