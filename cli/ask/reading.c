#include "reading.h"

#include <stdlib.h>

static void read_more(reading *self, const llama_token *tokens, int end) {
    const int first = self->held.count, count = end - first;
    const char *what =
        self->engine_count > 1 ? "Reading, in turns with stock llama.cpp" : "Reading";
    engines_read(self->engines, self->engine_count, tokens + first, count,
                 count > BATCH_TOKENS ? what : NULL, self->seconds);
    tokens_append(&self->held, tokens + first, count);
}

int reading_open(reading *self, token_list shared, bool goes_back) {
    const engine *model = self->engines[0];
    self->shared = shared.count;
    if (!shared.count) return 0;
    read_more(self, shared.ids, shared.count);
    /* What a cache folder has is loaded only once the state is asked about. */
    const double start = seconds_now();
    llama_state_seq_get_size(model->context, 0);
    *self->seconds += seconds_now() - start;
    if (goes_back && llama_model_is_hybrid(model->model)) self->checkpoint = engine_save(model);
    return (int)model->stats->reused_tokens;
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
