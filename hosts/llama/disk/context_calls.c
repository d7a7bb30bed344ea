/* Stands before the calls that make a context, or change how it computes. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "disk/folder.h"
#include "disk/follower.h"
#include "disk/key.h"
#include "disk/state_calls.h"
#include "util/util.h"

static follower *followers;
static pthread_mutex_t followers_lock = PTHREAD_MUTEX_INITIALIZER;

follower *follower_of(const void *handle) {
    pthread_mutex_lock(&followers_lock);
    follower *found = followers;
    while (found && found->context != handle && found->memory != handle) found = found->next;
    pthread_mutex_unlock(&followers_lock);
    return found;
}

/* ---- Adapters ---- */

static void *copy_of(const void *from, size_t bytes) {
    void *copy = reallocate(NULL, bytes + 1, 1);
    return bytes ? memcpy(copy, from, bytes) : copy;
}

static void note_adapters(follower *self, void **list, size_t count, const float *scales) {
    digest key = {0}, files;
    for (size_t i = 0; i < count; i++) {
        if (scales[i] == 0) continue;
        if (!key_of_weights(list[i], &files))
            follower_stop(self, "an adapter was not loaded from a named file");
        key = digest_of(digest_of(key, &files, sizeof files), &scales[i], sizeof *scales);
    }
    adapter_set *set = self->adapter_sets;
    while (set && !is_same_digest(set->key, key)) set = set->next;
    if (!set) {
        set = copy_of(&(adapter_set){self->adapter_sets, key, count,
                                     copy_of(list, count * sizeof *list),
                                     copy_of(scales, count * sizeof *scales)},
                      sizeof *set);
        self->adapter_sets = set;
    }
    self->adapters = set;
}

int32_t llama_set_adapters_lora(llama_context *context, void **list, size_t count, float *scales) {
    follower *self = follower_of(context);
    if (self) note_adapters(self, list, count, scales);
    return NEXT(llama_set_adapters_lora)(context, list, count, scales);
}

/* A context that is still followed, and has had this adapter. */
static follower *user_of(const void *adapter) {
    follower *found = NULL;
    pthread_mutex_lock(&followers_lock);
    for (follower *self = followers; self; self = self->next) {
        for (const adapter_set *set = self->adapter_sets; set; set = set->next) {
            for (size_t i = 0; i < set->count; i++)
                found = set->list[i] == adapter && self->state != STOPPED ? self : found;
        }
    }
    pthread_mutex_unlock(&followers_lock);
    return found;
}

/* Deferred tokens may need it. */
static void free_adapter(const void *adapter) {
    for (follower *self; (self = user_of(adapter));) follower_stop(self, NULL);
    key_forget_weights(adapter);
}

BEFORE(llama_adapter_lora_free, if (first) free_adapter(first))

EXPORTED int32_t llama_set_adapter_cvec(llama_context *context, const float *numbers, size_t count,
                                        int32_t width, int32_t first_layer, int32_t last_layer) {
    follower *self = follower_of(context);
    if (self) {
        follower_catch_up(self, -1);
        follower_forget(self, -1);
        const int32_t facts[] = {width, first_layer, last_layer};
        /* A short vector leaves the later layers as they were. */
        self->control_vector = digest_of(digest_of(self->control_vector, facts, sizeof facts),
                                         numbers, numbers ? count * sizeof *numbers : 0);
    }
    return NEXT(llama_set_adapter_cvec)(context, numbers, count, width, first_layer, last_layer);
}

/* ---- A context's life ---- */

static void follow(const llama_model *model, llama_context *context,
                   const llama_parameters *given) {
    static char unknown[128];
    follower *self = reallocate(NULL, 1, sizeof *self);
    *self = (follower){.context = context,
                       .memory = NEXT(llama_get_memory)(context),
                       .blocks.layout.context = context,
                       .vocabulary = NEXT(llama_vocab_n_tokens)(NEXT(llama_model_get_vocab)(model)),
                       .sliding_window = NEXT(llama_model_n_swa)(model),
                       .is_hybrid = NEXT(llama_model_is_hybrid)(model)};
    self->sequence_count = self->memory ? (int)NEXT(llama_n_seq_max)(context) : 0;
    self->sequences = allocate_zeros(self->sequence_count + 1, sizeof *self->sequences);
    note_adapters(self, NULL, 0, NULL);
    const char *call = libllama_unknown_call();
    if (call) snprintf(unknown, sizeof unknown, "its libllama has %s, which is not known", call);
    const char *cause = call            ? unknown
                        : !self->memory ? "it has no cache"
                                        : key_of_context(model, context, given, &self->key);
    if (cause) follower_stop(self, cause);
    pthread_mutex_lock(&followers_lock);
    self->next = followers;
    followers = self;
    pthread_mutex_unlock(&followers_lock);
}

TAKES_PARAMETERS llama_context *llama_init_from_model(llama_model *model, llama_parameters given) {
    llama_context *context = NEXT(llama_init_from_model)(model, given);
    if (context && kvskim_plugin) follow(model, context, &given);
    return context;
}

static void end(follower *self) {
    if (!self) return;
    folder_finish_writing(); /* so that there is room for the last of it */
    follower_store(self, -1, AT_BOUNDARY);
    folder_finish_writing();
    pthread_mutex_lock(&followers_lock);
    follower **link = &followers;
    while (*link != self) link = &(*link)->next;
    *link = self->next;
    pthread_mutex_unlock(&followers_lock);
    for (int i = 0; i < self->sequence_count; i++) chain_free(&self->sequences[i].chain);
    for (adapter_set *set = self->adapter_sets, *next; set; set = next) {
        next = set->next;
        free(set->list);
        free(set->scales);
        free(set);
    }
    forget_states(&self->remembered);
    free(self->blocks.layout.tensors);
    free(self->sequences);
    free(self->indexes);
    free(self);
}

BEFORE(llama_free, if (first) end(follower_of(first)))

/* ---- Ways of computing that cannot be followed ---- */

#define SET_FOR_NOW(field, value)                                                                  \
    follower *self = follower_of(first);                                                           \
    if (value) follower_catch_up(self, -1);                                                        \
    if (self) self->field = value

/* A bool is only the low byte of its register. */
BEFORE(llama_set_embeddings, SET_FOR_NOW(embeds, (uint8_t)a))
BEFORE(llama_set_causal_attn, SET_FOR_NOW(is_non_causal, !(uint8_t)a))

#define STOP_IF(on)                                                                                \
    if ((uint8_t)(on))                                                                             \
    follower_stop(follower_of(first), "a draft model reads its hidden states, as MTP does")

BEFORE(llama_set_embeddings_nextn, STOP_IF(a))
BEFORE(llama_set_embeddings_nextn_dev, STOP_IF(a))
BEFORE(llama_set_embeddings_layer_inp, STOP_IF(b))
BEFORE(llama_set_embeddings_layer_inp_dev, STOP_IF(a))
BEFORE(llama_set_ctx_state_src, STOP_IF(true))
STAND_IN(set_pre_norm, "_Z29llama_set_embeddings_pre_normP13llama_contextbb", STOP_IF(a), )

TAKES_PARAMETERS void llama_opt_init(llama_context *context, llama_model *model,
                                     llama_parameters given) {
    follower_stop(follower_of(context), "it is being trained");
    NEXT(llama_opt_init)(context, model, given);
}
