#include "disk/follower.h"

#include <pthread.h>
#include <string.h>

#include "util/clock.h"
#include "util/util.h"

followed *follower_sequence(follower *self, int id) {
    return self && id >= 0 && id < self->sequence_count ? &self->sequences[id] : NULL;
}

int follower_tokens_in_memory(const follower *self, int id) {
    return NEXT(llama_memory_seq_pos_max)(self->memory, id) + 1;
}

digest follower_key(const follower *self, const adapter_set *adapters) {
    const digest parts[] = {self->control_vector, adapters->key};
    return digest_of(self->key, parts, sizeof parts);
}

void follower_explain(const char *what, const char *cause) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static const char *said[32];
    pthread_mutex_lock(&lock);
    size_t i = 0;
    while (i < sizeof said / sizeof *said - 1 && said[i] && said[i] != cause) i++;
    if (cause && !said[i]) say("the cache folder is not used for %s: %s", what, said[i] = cause);
    pthread_mutex_unlock(&lock);
}

/* ---- Computing ---- */

static void use_adapters(const follower *self, const adapter_set *set) {
    NEXT(llama_set_adapters_lora)(self->context, set->list, set->count, set->scales);
}

void follower_note_batch_run(follower *self) {
    /* Under YaRN a shift rescales the keys of every sequence, and it rounds quantised ones anew. */
    for (int i = 0; self->is_shifting && i < self->sequence_count; i++)
        self->sequences[i].stale |= self->sequences[i].held || self->sequences[i].lost;
    self->has_shifted |= self->is_shifting;
    self->is_pending = self->is_shifting = false;
}

/* One batch, in which all the tokens are outputs or none is. */
static int compute(follower *self, int32_t id, const int32_t *tokens, int first, int count,
                   bool outputs) {
    int32_t *numbers = reallocate(NULL, count, 2 * sizeof *numbers);
    const llama_batch batch = {count,
                               (int32_t *)tokens + first,
                               .positions = numbers,
                               .sequence_counts = numbers + count,
                               .sequences = reallocate(NULL, count, sizeof(int32_t *)),
                               .outputs = memset(reallocate(NULL, count, 1), outputs, count)};
    for (int i = 0; i < count; i++) {
        batch.positions[i] = first + i;
        batch.sequence_counts[i] = 1;
        batch.sequences[i] = &id;
    }
    const int result = NEXT(llama_decode)(self->context, batch);
    free(numbers);
    free(batch.sequences);
    free(batch.outputs);
    return result;
}

static int compute_until(follower *self, int id, int end) {
    followed *own = &self->sequences[id];
    const int most = (int)NEXT(llama_n_batch)(self->context);
    int result = 0;
    if (own->held >= end) return 0;
    if (own->adapters != self->adapters) use_adapters(self, own->adapters);
    while (!result && own->held < end) {
        const int count = end - own->held < most ? end - own->held : most;
        result = compute(self, id, own->chain.tokens, own->held, count, false);
        if (result) break;
        own->held += count;
        follower_note_batch_run(self);
        follower_store(self, id, count == most ? IN_PROMPT : AT_BOUNDARY);
    }
    if (own->adapters != self->adapters) use_adapters(self, self->adapters);
    if (result && result != LLAMA_NO_ROOM) follower_unload(self, id); /* a part may have run */
    return result;
}

void follower_begin(follower *self, int id) {
    static const int32_t sample[SAMPLE_TOKENS] = {11, 12, 13, 14};
    const kvs_policy_info *policy = kvskim_plugin->policy;
    const char *text = kvskim_plugin->policy_text;
    if (needs_every_query(policy)) {
        follower_stop(self, "its policy scores rows by every query of a prompt");
        return;
    }
    self->key = digest_of(self->key, text, strlen(text));
    const bool known = NEXT(llama_n_batch)(self->context) >= SAMPLE_TOKENS &&
                       !compute(self, id, sample, 0, SAMPLE_TOKENS, false) &&
                       layout_learn(&self->blocks.layout, id, sample, &self->key);
    NEXT(llama_memory_seq_rm)(self->memory, id, -1, -1);
    follower_note_batch_run(self);
    self->window_queries = policy->window_queries;
    self->blocks.exact_window = self->blocks.layout.is_packed ? policy->exact_window : 0;
    self->state = FOLLOWING;
    if (!known)
        follower_stop(self, "flash attention is off, or its cache has a layout that is not known");
}

/* ---- The folder ---- */

void follower_store(follower *self, int id, pause_kind pause) {
    /* A snapshot can be as large as thousands of tokens' rows. */
    static const int spacing[] = {
        [AT_BOUNDARY] = BLOCK_TOKENS, [IN_REPLY] = 512, [IN_PROMPT] = 2048};
    FOR_SEQUENCES(self, id, i) {
        followed *own = &self->sequences[i];
        if (self->state != FOLLOWING || self->is_pending || own->lost || own->stale) continue;
        const bool snapshot =
            self->blocks.layout.has_snapshots && own->held >= own->snapshot_at + spacing[pause];
        if (blocks_store(&self->blocks, i, &own->chain, own->held, snapshot, &own->stored) &&
            snapshot)
            own->snapshot_at = own->held;
    }
}

/* A load replaces the rows that are held, and reading a row costs far less than computing one. */
static int least_load(const followed *own) {
    enum { READS_FOR_A_TOKEN = 32 };
    const int rereading = own->held / READS_FOR_A_TOKEN;
    return own->held + (rereading > BLOCK_TOKENS ? rereading : BLOCK_TOKENS);
}

void follower_unload(follower *self, int id) {
    followed *own = &self->sequences[id];
    NEXT(llama_memory_seq_rm)(self->memory, id, -1, -1);
    own->held = own->loaded = own->snapshot_at = own->stored = 0;
    own->stale = false;
}

static bool is_crowded(const follower *self, int tokens) {
    for (int i = 0; self->blocks.layout.streams == 1 && i < self->sequence_count; i++)
        tokens += follower_tokens_in_memory(self, i);
    return tokens > (int)NEXT(llama_n_ctx_seq)(self->context);
}

static int load(follower *self, int id, int most) {
    followed *own = &self->sequences[id];
    const int held = own->held;
    for (int best; (best = blocks_best_start(&self->blocks, &own->chain, least_load(own), most));) {
        const int result = self->is_pending ? compute_until(self, id, own->held + 1) : 0;
        if (result) return result;
        const double start = seconds_now();
        follower_unload(self, id);
        most = blocks_load(&self->blocks, id, &own->chain, best);
        if (most != best) {
            follower_unload(self, id);
            /* At once, so that llama-server frees its idle slots and tries again. */
            if (most == LOAD_REFUSED) return is_crowded(self, best) ? LLAMA_NO_ROOM : 0;
            continue;
        }
        own->held = own->loaded = own->snapshot_at = best;
        own->stored = self->blocks.layout.has_snapshots ? blocks_final(&self->blocks, best) : best;
        if (best > held) kvskim_plugin->stats->reused_tokens += best - held;
        say("loaded %d tokens from the cache folder in %.3f s", best, seconds_now() - start);
        break;
    }
    return 0;
}

int follower_settle(follower *self, int id, int most, int end) {
    /* A scorer must see the last queries, and the newest rows are to be exact, as in a cold run. */
    const int computed =
        self->window_queries + (self->blocks.layout.has_snapshots ? 0 : self->blocks.exact_window);
    const int latest = self->sequences[id].chain.count - computed;
    const int result = self->state == FOLLOWING ? load(self, id, most < latest ? most : latest) : 0;
    return result ? result : compute_until(self, id, end);
}

/* ---- What the host does to a sequence ---- */

void follower_forget(follower *self, int id) {
    FOR_SEQUENCES(self, id, i) {
        followed *own = &self->sequences[i];
        *own = (followed){own->chain, .lost = follower_tokens_in_memory(self, i) > 0};
        own->chain.count = 0;
    }
}

static bool catch_up(follower *self, int id, int most_loaded) {
    const followed *own = &self->sequences[id];
    const int count = own->chain.count;
    return own->held == count || !follower_settle(self, id, most_loaded, count);
}

bool follower_can_save(follower *self, int id) {
    bool whole = true;
    FOR_SEQUENCES(self, id, i) {
        whole &= catch_up(self, i, self->sequences[i].chain.count) && !self->sequences[i].broken;
    }
    return whole;
}

/* For a call that has no way to fail. */
static void catch_up_or_break(follower *self, int id, int most_loaded) {
    if (catch_up(self, id, most_loaded)) return;
    say("llama.cpp could not compute a sequence's tokens, and its batches fail until it is "
        "removed");
    follower_forget(self, id);
    self->sequences[id].lost = self->sequences[id].broken = true;
}

void follower_catch_up(follower *self, int id) {
    FOR_SEQUENCES(self, id, i) catch_up_or_break(self, i, self->sequences[i].chain.count);
}

static void shorten(followed *own, int count) {
    own->chain.count = count;
    if (own->held > count) own->held = count;
    if (own->stored > count) own->stored = count - count % BLOCK_TOKENS;
    if (own->snapshot_at > count) own->snapshot_at = count;
}

/* A snapshot has only the last window's rows of the layers that slide. */
static bool slides(const follower *self) { return self->sliding_window && !self->is_hybrid; }

void follower_fill_in(follower *self, int id) {
    FOR_SEQUENCES(self, id, i) {
        const followed *own = &self->sequences[i];
        if (slides(self) && own->loaded && !own->lost) follower_unload(self, i);
        catch_up_or_break(self, i, slides(self) ? 0 : own->chain.count);
    }
}

bool follower_can_save_all(follower *self) {
    bool computes = false;
    FOR_SEQUENCES(self, -1, i) computes |= slides(self) && self->sequences[i].loaded;
    if (!computes) return follower_can_save(self, -1);
    follower_fill_in(self, -1);
    /* That has cost the last batch's logits, which the host may not have read yet. */
    const int id = self->sole_output.id, last = self->sole_output.position;
    if (id < 0 || id >= self->sequence_count) return follower_can_save(self, -1);
    followed *own = &self->sequences[id];
    if (!own->lost && own->held == last + 1 && own->adapters == self->adapters &&
        NEXT(llama_memory_seq_rm)(self->memory, id, last, -1)) {
        self->index_count = ALL_INDEXES_FIRST;
        if (compute(self, id, own->chain.tokens, last, 1, true)) own->held--;
    }
    return follower_can_save(self, -1);
}

void follower_lose(follower *self, int id, int first, const char *cause) {
    follower_catch_up(self, id);
    follower_store(self, id, AT_BOUNDARY);
    FOR_SEQUENCES(self, id, i) {
        followed *own = &self->sequences[i];
        if (first < own->chain.count) shorten(own, first > 0 ? first : 0);
        own->lost = true;
    }
    if (self && self->state == FOLLOWING) follower_explain("the rest of a sequence", cause);
}

void follower_stop(follower *self, const char *cause) {
    if (!self || self->state == STOPPED) return;
    follower_catch_up(self, -1);
    self->state = STOPPED;
    follower_explain("a model", cause);
}

void follower_cut(follower *self, int id, int count) {
    followed *own = &self->sequences[id];
    if (!count) follower_forget(self, id);
    if (count > own->chain.count) return;
    const bool goes_back = count < own->held;
    shorten(own, count);
    own->lost = false;
    if (!goes_back || !slides(self)) return;
    const int oldest = NEXT(llama_memory_seq_pos_min)(self->memory, id);
    if (oldest == 0 || (oldest > 0 && oldest <= count - self->sliding_window + 1)) return;
    own->stale = true;
    if (count < own->loaded) follower_unload(self, id);
}
