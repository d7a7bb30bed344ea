#include "reading.h"

#include <stdlib.h>

#include "fingerprint.h"
#include "state_file.h"

static void read_more(reading *self, const llama_token *tokens, int end) {
    const int first = self->held.count, count = end - first;
    const char *what =
        self->engine_count > 1 ? "Reading, in turns with stock llama.cpp" : "Reading";
    engines_read(self->engines, self->engine_count, tokens + first, count,
                 count > BATCH_TOKENS ? what : NULL, self->seconds);
    tokens_append(&self->held, tokens + first, count);
}

/* Policies that leave a prompt exact and whole can share one file. */
static uint64_t key_of(const engine *model, const token_list *tokens) {
    const kvs_policy_info info = describe_policy(model->policy);
    const bool is_exact = !info.rounds_prefill && !info.packs && !info.evicts;
    const uint64_t hash = hash_text(hash_engine(model, HASH_STATUS), is_exact ? "" : model->policy);
    return hash_reading(hash, model, tokens, (int)llama_n_ctx(model->context));
}

int reading_open(reading *self, token_list shared, const char *folder, bool goes_back) {
    const engine *model = self->engines[0];
    const double start = seconds_now();
    self->shared = shared.count;
    if (!shared.count) return 0;
    const uint64_t key = folder ? key_of(model, &shared) : 0;
    saved_state state = folder ? state_file_load(folder, key) : (saved_state){0};
    const bool restored = state.bytes && engine_restore(model, state);
    const bool needs_checkpoint = goes_back && llama_model_is_hybrid(model->model);
    if (restored) {
        tokens_append(&self->held, shared.ids, shared.count);
        *self->seconds += seconds_now() - start;
    } else {
        free(state.bytes);
        read_more(self, shared.ids, shared.count);
        state = folder || needs_checkpoint ? engine_save(model) : (saved_state){0};
        if (folder) state_file_save(folder, key, state);
    }
    if (needs_checkpoint) {
        self->checkpoint = state;
    } else {
        free(state.bytes);
    }
    return restored ? shared.count : 0;
}

/* Returns how many tokens are left, which may be fewer. */
static int cut_back(const reading *self, int tokens) {
    const engine *model = self->engines[0];
    llama_memory_t memory = llama_get_memory(model->context);
    if (llama_model_is_hybrid(model->model)) {
        if (tokens == self->shared && self->checkpoint.bytes &&
            engine_restore(model, self->checkpoint))
            return tokens;
    } else if (llama_memory_seq_rm(memory, 0, tokens, -1)) {
        return tokens;
    }
    llama_memory_clear(memory, false);
    return 0;
}

int reading_prepare(reading *self, const token_list *prompt) {
    const int common = tokens_in_common(&self->held, &(token_list){prompt->ids, prompt->count - 1});
    /* Always to the same place, so that a scorer sees its whole window of queries. */
    if (common < self->held.count)
        self->held.count = cut_back(self, common < self->shared ? common : self->shared);
    const int reused = self->held.count;
    read_more(self, prompt->ids, prompt->count - 1);
    return reused;
}

void reading_free(reading *self) {
    free(self->held.ids);
    free(self->checkpoint.bytes);
}
