/* Stands before the calls that edit sequences, or ask what they hold. */
#include "disk/follower.h"

static void rearrange(follower *self, int id, int first) {
    follower_fill_in(self, id);
    follower_lose(self, id, first, "it was shifted, or cut in the middle");
}

int32_t llama_memory_seq_pos_max(llama_memory *memory, int32_t id) {
    const followed *own = follower_sequence(follower_of(memory), id);
    return defers(own) ? own->chain.count - 1 : NEXT(llama_memory_seq_pos_max)(memory, id);
}

/* The oldest position that every layer is sure to have. */
int32_t llama_memory_seq_pos_min(llama_memory *memory, int32_t id) {
    follower *self = follower_of(memory);
    const followed *own = follower_sequence(self, id);
    if (!defers(own)) return NEXT(llama_memory_seq_pos_min)(memory, id);
    const int kept = self->is_hybrid ? 1 : self->sliding_window;
    return kept && kept < own->chain.count ? own->chain.count - kept : 0;
}

bool llama_memory_seq_rm(llama_memory *memory, int32_t id, int32_t first, int32_t end) {
    follower *self = follower_of(memory);
    if (first < 0) first = 0;
    FOR_SEQUENCES(self, id, i) {
        const followed *own = &self->sequences[i];
        const bool cuts_known = first < own->chain.count && (end < 0 || end > first);
        if (cuts_known && !first) follower_store(self, i, AT_BOUNDARY);
        /* Only llama.cpp can tell whether a recurrent state goes back that far. */
        if (cuts_known && first && self->is_hybrid && !follower_can_save(self, i)) return false;
        if (cuts_known && end >= 0 && (end < own->chain.count || own->lost))
            rearrange(self, i, first);
    }
    const bool removed = NEXT(llama_memory_seq_rm)(memory, id, first, end);
    FOR_SEQUENCES(self, id, i) {
        const followed *own = &self->sequences[i];
        if (removed && (end < 0 || (!own->lost && end >= own->chain.count)))
            follower_cut(self, i, first);
    }
    return removed;
}

EXPORTED void llama_memory_seq_cp(llama_memory *memory, int32_t from, int32_t to, int32_t first,
                                  int32_t end) {
    follower *self = follower_of(memory);
    followed *source = follower_sequence(self, from), *target = follower_sequence(self, to);
    const bool is_plain = source && target && !target->chain.count && !target->lost && first <= 0 &&
                          !source->lost &&
                          (end < 0 || end >= source->chain.count || !self->is_hybrid);
    if (from != to && !is_plain) {
        if (source) follower_fill_in(self, from);
        if (target) follower_catch_up(self, to);
    }
    NEXT(llama_memory_seq_cp)(memory, from, to, first, end);
    if (!self || from == to) return;
    self->is_pending |= self->blocks.layout.streams != 1;
    if (target && !is_plain) follower_forget(self, to);
    if (source && target) source->shares = target->shares = self->blocks.layout.streams == 1;
    if (!is_plain) return;
    chain tokens = target->chain;
    if (source->chain.count)
        chain_set(&tokens, *source->chain.names, source->chain.tokens, source->chain.count);
    *target = *source;
    target->chain = tokens;
    if (end >= 0) follower_cut(self, to, end);
}

/* In a cache that is not unified, llama.cpp leaves the others as they are. */
static void note_kept(follower *self, int id) {
    FOR_SEQUENCES(self, -1, i) {
        if (i != id && follower_tokens_in_memory(self, i) != self->sequences[i].held)
            follower_forget(self, i);
    }
}

/* Cells that sequences share move for all of them. */
static void before_shift(follower *self, int id, int first, int distance) {
    FOR_SEQUENCES(self, -1, i) {
        if (id < 0 || i == id || self->sequences[i].shares)
            rearrange(self, i, first + (distance < 0 ? distance : 0));
    }
    if (self) self->is_pending = self->is_shifting = true;
}

STAND_IN(llama_memory_seq_keep, "llama_memory_seq_keep", follower_catch_up(follower_of(first), -1),
         note_kept(follower_of(first), a))
STAND_IN(llama_memory_clear, "llama_memory_clear",
         follower_store(follower_of(first), -1, AT_BOUNDARY),
         follower_forget(follower_of(first), -1))
BEFORE(llama_memory_seq_add, if ((int32_t)d) before_shift(follower_of(first), a, b, d))
BEFORE(llama_memory_seq_div, if ((int32_t)d != 1) before_shift(follower_of(first), a, 0, 0))
