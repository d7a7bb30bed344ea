#include "reading.h"

#include <stdlib.h>

/* Returns how many of them came from a cache folder. */
static int read_more(reading *self, const llama_token *tokens, int end) {
    const int first = self->held.count, count = end - first;
    const char *what =
        self->engine_count > 1 ? "Reading, in turns with stock llama.cpp" : "Reading";
    const engine *model = self->engines[0];
    const uint64_t reused = model->stats->reused_tokens;
    engines_read(self->engines, self->engine_count, tokens + first, count,
                 count > BATCH_TOKENS ? what : NULL, self->seconds);
    /* A folder defers what it has until an output is wanted, or the state. */
    const double start = seconds_now();
    if (getenv(DISK_FOLDER_VARIABLE)) llama_state_seq_get_size(model->context, 0);
    *self->seconds += seconds_now() - start;
    tokens_append(&self->held, tokens + first, count);
    return (int)(model->stats->reused_tokens - reused);
}

int reading_open(reading *self, token_list shared, bool goes_back) {
    const engine *model = self->engines[0];
    self->shared = shared.count;
    if (!shared.count) return 0;
    const int reused = read_more(self, shared.ids, shared.count);
    if (goes_back && llama_model_is_hybrid(model->model)) self->checkpoint = engine_save(model);
    return reused;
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
    const int kept = self->held.count;
    return kept + read_more(self, prompt->ids, prompt->count - 1);
}

void reading_free(reading *self) {
    free(self->held.ids);
    free(self->checkpoint.bytes);
}
