/* Stands before the calls that remove tokens, so that a packed cache gives their memory back. */
#include <pthread.h>

#include "preload/attach.h"

/* Fewer are soon written again, and are not worth a look at every cell. */
enum { LEAST_TOKENS = 512, MOST_CONTEXTS = 32 };

/* A program gets a context's memory only from this call, so it tells whose each is. */
static struct owner { void *memory, *context; } owners[MOST_CONTEXTS];
static pthread_mutex_t owners_lock = PTHREAD_MUTEX_INITIALIZER;

static void *note_owner(void *memory, void *context) {
    static int oldest;
    pthread_mutex_lock(&owners_lock);
    struct owner *found = owners;
    while (found < owners + MOST_CONTEXTS && found->memory != memory) found++;
    if (context) {
        if (found == owners + MOST_CONTEXTS) found = &owners[oldest = (oldest + 1) % MOST_CONTEXTS];
        *found = (struct owner){memory, context};
    }
    context = found < owners + MOST_CONTEXTS ? found->context : NULL;
    pthread_mutex_unlock(&owners_lock);
    return context;
}

EXPORTED void *llama_get_memory(void *context) {
    void *memory = HOSTS(void *, llama_get_memory, void *)(context);
    if (memory) note_owner(memory, context);
    return memory;
}

static size_t get_whole_state(const host_state *self, uint8_t *to, size_t room) {
    return to ? HOSTS(size_t, llama_state_get_data, void *, uint8_t *, size_t)(self->context, to,
                                                                               room)
              : HOSTS(size_t, llama_state_get_size, void *)(self->context);
}

typedef struct removal {
    /* Any of the three calls, which ignore the arguments that they lack. */
    bool (*call)(void *memory, int32_t id, int32_t first, int32_t end);
    void *memory;
    int32_t id, first, end;
    bool result;
} removal;

#define REMOVAL(name) HOSTS(bool, name, void *, int32_t, int32_t, int32_t)

static void remove_tokens(void *user) {
    removal *own = user;
    own->result = own->call(own->memory, own->id, own->first, own->end);
}

static bool run_removal(removal own, bool is_large) {
    void *context = is_large && kvskim_plugin && own.memory ? note_owner(own.memory, NULL) : NULL;
    if (context) {
        kvskim_plugin->run_removal(&(host_state){get_whole_state, context, -1}, remove_tokens,
                                   &own);
    } else {
        remove_tokens(&own);
    }
    return own.result;
}

EXPORTED bool llama_memory_seq_rm(void *memory, int32_t id, int32_t first, int32_t end) {
    int32_t last = id < 0 || !kvskim_plugin
                       ? INT32_MAX
                       : HOSTS(int32_t, llama_memory_seq_pos_max, void *, int32_t)(memory, id);
    if (end >= 0 && end < last) last = end;
    return run_removal((removal){REMOVAL(llama_memory_seq_rm), memory, id, first, end, false},
                       last - (first > 0 ? first : 0) >= LEAST_TOKENS);
}

EXPORTED void llama_memory_seq_keep(void *memory, int32_t id) {
    run_removal((removal){REMOVAL(llama_memory_seq_keep), memory, .id = id}, true);
}

/* With their data, the plug-in hears of it anyway. */
EXPORTED void llama_memory_clear(void *memory, bool data) {
    run_removal((removal){REMOVAL(llama_memory_clear), memory, .id = data}, !data);
}

EXPORTED void llama_memory_seq_cp(void *memory, int32_t from, int32_t to, int32_t first,
                                  int32_t end) {
    if (kvskim_plugin) kvskim_plugin->copies_asked++;
    HOSTS(void, llama_memory_seq_cp, void *, int32_t, int32_t, int32_t, int32_t)
    (memory, from, to, first, end);
}
