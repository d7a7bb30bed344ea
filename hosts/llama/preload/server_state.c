/* Stands before the calls by which llama-server saves and restores a slot, so that rows stay
 * packed. */
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>

#include "preload/attach.h"

#define CALLER (kvskim_caller ? kvskim_caller : __builtin_return_address(0))
_Thread_local const void *kvskim_caller;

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
    return kvskim_plugin && !flags && !filed && is_in_server(caller);
}

EXPORTED size_t llama_state_seq_save_file(void *context, const char *path, int32_t sequence,
                                          const int32_t *tokens, size_t count) {
    filed = context;
    return HOSTS(size_t, llama_state_seq_save_file, void *, const char *, int32_t, const int32_t *,
                 size_t)(context, path, sequence, tokens, count);
}

EXPORTED size_t llama_state_seq_load_file(void *context, const char *path, int32_t sequence,
                                          int32_t *tokens, size_t room, size_t *count) {
    plugin_controls *plugin = kvskim_plugin;
    if (plugin) plugin->sequence_restores++;
    const size_t read =
        HOSTS(size_t, llama_state_seq_load_file, void *, const char *, int32_t, int32_t *, size_t,
              size_t *)(context, path, sequence, tokens, room, count);
    if (plugin) plugin->sequence_restores--;
    return read;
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
    if (!is_for_prompt_cache(context, flags, CALLER)) return full;
    return kvskim_plugin->save(&(host_state){get_state, context, sequence}, full, NULL, 0);
}

EXPORTED size_t llama_state_seq_get_data_ext(void *context, uint8_t *to, size_t room,
                                             int32_t sequence, uint32_t flags) {
    if (!is_for_prompt_cache(context, flags, CALLER))
        return HOSTS_MOVE(llama_state_seq_get_data_ext)(context, to, room, sequence, flags);
    return kvskim_plugin->save(&(host_state){get_state, context, sequence},
                               size_of_state(context, sequence, flags), to, room);
}

EXPORTED size_t llama_state_seq_set_data_ext(void *context, const uint8_t *from, size_t bytes,
                                             int32_t sequence, uint32_t flags) {
    if (!kvskim_plugin || flags || !is_in_server(CALLER))
        return HOSTS_MOVE(llama_state_seq_set_data_ext)(context, from, bytes, sequence, flags);
    const size_t read =
        kvskim_plugin->restore(&(host_state){set_state, context, sequence}, from, bytes);
    void *memory = HOSTS(void *, llama_get_memory, void *)(context);
    if (!read) HOSTS(bool, llama_memory_seq_rm, void *, int, int, int)(memory, sequence, -1, -1);
    return read;
}
