/* Stands before the calls that build and run a batch, and that read its outputs. */
#include <pthread.h>

#include "disk/follower.h"
#include "util/util.h"

typedef struct entry {
    int32_t id, token, position;
    bool is_output;
} entry;

typedef struct batch {
    entry *entries;
    int count;
    bool is_foreign; /* it holds more than plain tokens of one sequence each */
} batch;

/* ---- Running ---- */

/* One sequence's tokens in a batch. */
typedef struct run {
    int count, start;
    int quiet; /* those before its first output */
    int outputs;
    int skipped; /* before this position, which are deferred or have been loaded */
} run;

static void find_runs(follower *self, const batch *given, run *runs) {
    for (const entry *at = given->entries; at < given->entries + given->count; at++) {
        if (!follower_sequence(self, at->id)) continue;
        run *own = &runs[at->id];
        if (!own->count++) own->start = own->skipped = self->sequences[at->id].chain.count;
        own->outputs += at->is_output;
        own->quiet += !own->outputs;
    }
}

/* Why this run's rows would not be those of its tokens alone, or NULL. */
static const char *obstacle(const follower *self, const batch *given, int id) {
    const followed *own = &self->sequences[id];
    if (given->is_foreign || self->embeds || self->is_non_causal)
        return "it has an image, or a batch that is not plain text";
    if (own->chain.count && own->adapters != self->adapters) return "its LoRA adapters changed";
    bool follows = follower_tokens_in_memory(self, id) == own->held;
    int next = own->chain.count;
    for (const entry *at = given->entries; at < given->entries + given->count; at++) {
        if (at->id == id)
            follows &= at->position == next++ && (uint32_t)at->token < (uint32_t)self->vocabulary;
    }
    return follows ? NULL : "its positions do not follow one another";
}

static void append_run(follower *self, const batch *given, int id, const run *next) {
    followed *own = &self->sequences[id];
    if (!own->chain.count) {
        own->adapters = self->adapters;
        chain_set(&own->chain, follower_key(self, own->adapters), NULL, 0);
    }
    if (own->replying) follower_store(self, id, IN_REPLY); /* less the drafts that were rejected */
    if (own->replying && next->quiet >= BLOCK_TOKENS) {    /* a new prompt */
        own->stored = 0; /* its blocks may have been evicted since */
        if (own->stale &&
            blocks_found(&own->chain, 0, own->held) >= blocks_final(&self->blocks, own->held))
            follower_unload(self, id);
    }
    own->replying = next->outputs;
    for (const entry *at = given->entries; at < given->entries + given->count; at++) {
        if (at->id == id) chain_append(&own->chain, at->token);
    }
}

/* Returns a batch's result. */
static int prepare_run(follower *self, const batch *given, int id, run *next) {
    followed *own = &self->sequences[id];
    append_run(self, given, id, next);
    const int found = next->outputs ? 0 : blocks_found(&own->chain, own->stored, own->chain.count);
    if (found > own->held && found >= blocks_final(&self->blocks, own->chain.count)) {
        next->skipped = own->chain.count;
        return 0;
    }
    /* A snapshot after an output could never give that output again. So, as llama-server does, the
     * last few tokens get a batch of their own. */
    enum { QUIET_WITH_OUTPUT = 3 };
    const int most = next->start + next->quiet;
    const bool splits =
        self->blocks.layout.has_snapshots && next->outputs && next->quiet >= BLOCK_TOKENS;
    const int result =
        follower_settle(self, id, most, splits ? most - QUIET_WITH_OUTPUT : next->start);
    next->skipped = own->held;
    return result;
}

static int run_rest(follower *self, const batch *given, const run *runs) {
    const size_t most = given->count;
    int32_t *numbers = reallocate(NULL, most, 3 * sizeof *numbers);
    llama_batch rest = {.tokens = numbers,
                        .positions = numbers + most,
                        .sequence_counts = numbers + 2 * most,
                        .sequences = reallocate(NULL, most, sizeof(int32_t *)),
                        .outputs = reallocate(NULL, most, 1)};
    self->indexes = reallocate(self->indexes, most, sizeof *self->indexes);
    for (entry *at = given->entries; at < given->entries + given->count; at++) {
        const bool skips = follower_sequence(self, at->id) && at->position < runs[at->id].skipped;
        self->indexes[self->index_count++] = skips ? INT32_MAX : rest.count;
        if (skips) continue;
        rest.tokens[rest.count] = at->token;
        rest.positions[rest.count] = at->position;
        rest.sequence_counts[rest.count] = 1;
        rest.sequences[rest.count] = &at->id;
        rest.outputs[rest.count++] = (int8_t)at->is_output;
    }
    const int result = rest.count ? NEXT(llama_decode)(self->context, rest) : 0;
    if (rest.count && !result) follower_note_batch_run(self);
    free(numbers);
    free(rest.sequences);
    free(rest.outputs);
    return result;
}

/* After a failure, the host takes the sequence to be as it was before the batch. */
static void take_back(follower *self, int id, const run *last) {
    followed *own = &self->sequences[id];
    if (own->held > last->start) follower_unload(self, id);
    follower_cut(self, id, last->start);
    if (follower_tokens_in_memory(self, id) != own->held) own->lost = true; /* a part has run */
}

static void finish_run(follower *self, int id, const run *last, bool is_full) {
    followed *own = &self->sequences[id];
    if (own->held < last->skipped) return;
    own->held = own->chain.count;
    /* llama-server ends a batch early where a user's message starts, and near the prompt's end. */
    if (last->quiet) follower_store(self, id, is_full ? IN_PROMPT : AT_BOUNDARY);
}

/* Sets aside the sequences that cannot be followed. Returns a batch's result. */
static int check_runs(follower *self, const batch *given, run *runs) {
    for (int id = 0; id < self->sequence_count; id++) {
        followed *own = &self->sequences[id];
        if (!runs[id].count) continue;
        if (own->lost && !own->broken && !follower_tokens_in_memory(self, id))
            follower_forget(self, id), runs[id].start = runs[id].skipped = 0;
        const char *cause = own->lost ? NULL : obstacle(self, given, id);
        if (self->state == UNTRIED && !cause && !own->lost) follower_begin(self, id);
        if (cause || self->state != FOLLOWING) {
            const int result =
                defers(own) ? follower_settle(self, id, own->chain.count, own->chain.count) : 0;
            if (result) return result;
            follower_lose(self, id, own->chain.count, cause);
        }
        if (own->broken) return LLAMA_FATAL;
        if (own->lost) runs[id] = (run){0};
    }
    return 0;
}

static void note_outputs(follower *self, const batch *given) {
    int outputs = 0;
    for (const entry *at = given->entries; at < given->entries + given->count; at++) {
        if (!at->is_output) continue;
        self->sole_output.id = at->id;
        self->sole_output.position = at->position;
        outputs++;
    }
    if (outputs != 1) self->sole_output.id = -1;
}

/* `run_whole` makes the host's own call. */
static int process(follower *self, const batch *given, int (*run_whole)(const follower *, void *),
                   void *hosts) {
    run *runs = allocate_zeros(self->sequence_count + 1, sizeof *runs);
    self->index_count = 0;
    note_outputs(self, given);
    find_runs(self, given, runs);
    int result = check_runs(self, given, runs), prepared = 0;
    bool skips = false;
    for (; !result && prepared < self->sequence_count; prepared++) {
        run *next = &runs[prepared];
        if (next->count) result = prepare_run(self, given, prepared, next);
        skips |= next->skipped > next->start;
    }
    if (!result) result = skips ? run_rest(self, given, runs) : run_whole(self, hosts);
    if (!result && !skips) follower_note_batch_run(self);
    const bool is_full = given->count >= (int)NEXT(llama_n_batch)(self->context);
    for (int id = 0; id < prepared; id++) {
        if (runs[id].count && result) take_back(self, id, &runs[id]);
        if (runs[id].count && !result) finish_run(self, id, &runs[id], is_full);
    }
    free(runs);
    return result;
}

static follower *follower_for_batch(llama_context *context) {
    follower *self = follower_of(context);
    if (!self) follower_explain("a model", "its context was made by a call that is not known");
    return self;
}

/* ---- The older batch ---- */

static int decode_whole(const follower *self, void *hosts) {
    return NEXT(llama_decode)(self->context, *(llama_batch *)hosts);
}

int32_t llama_decode(llama_context *context, llama_batch hosts) {
    follower *self = follower_for_batch(context);
    if (!self || hosts.count < 1) return NEXT(llama_decode)(context, hosts);
    batch given = {reallocate(NULL, hosts.count, sizeof(entry)), hosts.count,
                   !hosts.tokens || hosts.embeddings};
    int32_t *next = reallocate(NULL, self->sequence_count + 1, sizeof *next);
    for (int id = 0; !hosts.positions && id < self->sequence_count; id++)
        next[id] = llama_memory_seq_pos_max(self->memory, id) + 1;
    for (int i = 0; i < hosts.count; i++) {
        const int32_t id = hosts.sequences ? *hosts.sequences[i] : 0;
        given.entries[i] = (entry){id, hosts.tokens ? hosts.tokens[i] : -1,
                                   hosts.positions               ? hosts.positions[i]
                                   : follower_sequence(self, id) ? next[id]++
                                                                 : -1,
                                   hosts.outputs ? hosts.outputs[i] : i == hosts.count - 1};
        for (int j = 1; hosts.sequences && hosts.sequence_counts && j < hosts.sequence_counts[i];
             j++) {
            if (follower_sequence(self, hosts.sequences[i][j]))
                follower_lose(self, hosts.sequences[i][j], INT32_MAX, NULL);
            given.is_foreign = true;
        }
    }
    const int result = process(self, &given, decode_whole, &hosts);
    free(given.entries);
    free(next);
    return result;
}

/* ---- The newer batch, which is opaque, so each has a shadow ---- */

typedef struct shadow {
    struct shadow *next;
    const llama_batch_ext *hosts;
    batch own;
    int room;
    bool shares_tokens; /* among sequences */
} shadow;

static shadow *shadows;
static pthread_mutex_t shadows_lock = PTHREAD_MUTEX_INITIALIZER;

static shadow *shadow_of(const llama_batch_ext *hosts, bool takes_out) {
    pthread_mutex_lock(&shadows_lock);
    shadow **link = &shadows;
    while (*link && (*link)->hosts != hosts) link = &(*link)->next;
    if (!*link) *link = allocate_zeros(1, sizeof **link);
    shadow *found = *link;
    found->hosts = hosts;
    if (takes_out) *link = found->next;
    pthread_mutex_unlock(&shadows_lock);
    return found;
}

static void free_shadow(const llama_batch_ext *hosts) {
    shadow *found = shadow_of(hosts, true);
    free(found->own.entries);
    free(found);
}

static void clear_shadow(const llama_batch_ext *hosts) {
    shadow *found = shadow_of(hosts, false);
    found->own.count = 0;
    found->own.is_foreign = found->shares_tokens = false;
}

/* Without a token, or if it failed half-way, the batch is foreign. */
static int32_t note_entry(const llama_batch_ext *hosts, int32_t index, int32_t id, int32_t token) {
    enum { BATCH_IS_FULL = -1 };
    shadow *found = shadow_of(hosts, false);
    batch *own = &found->own;
    if (index == BATCH_IS_FULL) return index;
    own->is_foreign |= token < 0 || index != own->count;
    if (own->count == found->room)
        own->entries = reallocate(own->entries, found->room = 2 * found->room + 1, sizeof(entry));
    own->entries[own->count++] = (entry){id, token, -1, false};
    return index;
}

static entry *entry_of(const llama_batch_ext *hosts, int32_t index) {
    static _Thread_local entry none;
    const batch *own = &shadow_of(hosts, false)->own;
    return index >= 0 && index < own->count ? &own->entries[index] : &none;
}

#define FOREIGN                                                                                    \
    if ((uint8_t)result) shadow_of(first, false)->own.is_foreign = true

BEFORE(llama_batch_ext_free, free_shadow(first))
BEFORE(llama_batch_ext_clear, clear_shadow(first))
AFTER(llama_batch_ext_add_token, note_entry(first, result, a, b))
AFTER(llama_batch_ext_add, note_entry(first, result, a, -1))
AFTER(llama_batch_ext_add_embd_row, note_entry(first, result, a, -1))
AFTER(llama_batch_ext_set_output_logits, entry_of(first, a)->is_output = (uint8_t)b)
AFTER(llama_batch_ext_set_output_embd, entry_of(first, a)->is_output = (uint8_t)b)
AFTER(llama_batch_ext_add_seq, shadow_of(first, false)->shares_tokens = true; FOREIGN)
AFTER(llama_batch_ext_set_embd_state_row, FOREIGN)
STAND_IN(set_decision_group, "_Z34llama_batch_ext_set_decision_groupP15llama_batch_extii", ,
         FOREIGN)
STAND_IN(set_decision_order,
         "_Z34llama_batch_ext_set_decision_orderP15llama_batch_exti20llama_decision_order", ,
         FOREIGN)

EXPORTED bool llama_batch_ext_set_pos(llama_batch_ext *hosts, int32_t index, const int32_t *place) {
    const bool result = NEXT(llama_batch_ext_set_pos)(hosts, index, place);
    if (result) entry_of(hosts, index)->position = *place;
    return result;
}

typedef struct llama_embedding {
    const float *numbers;
    size_t rows, width;
} llama_embedding;

EXPORTED int32_t llama_batch_ext_add_embd(llama_batch_ext *hosts, int32_t id, llama_embedding row) {
    return note_entry(hosts, NEXT(llama_batch_ext_add_embd)(hosts, id, row), id, -1);
}

#define SETS_EMBEDDING(function)                                                                   \
    EXPORTED bool function(llama_batch_ext *first, int32_t index, llama_embedding row) {           \
        const bool result = NEXT(function)(first, index, row);                                     \
        FOREIGN;                                                                                   \
        return result;                                                                             \
    }
SETS_EMBEDDING(llama_batch_ext_set_embd_token)
SETS_EMBEDDING(llama_batch_ext_set_embd_state)

EXPORTED int32_t llama_process(llama_context *context, int kind, llama_batch_ext *hosts);

static int process_whole(const follower *self, void *hosts) {
    return NEXT(llama_process)(self->context, LLAMA_PROCESS_DECODE, hosts);
}

int32_t llama_process(llama_context *context, int kind, llama_batch_ext *hosts) {
    follower *self = follower_for_batch(context);
    if (self) self->index_count = 0;
    if (!self || kind != LLAMA_PROCESS_DECODE) return NEXT(llama_process)(context, kind, hosts);
    const shadow *found = shadow_of(hosts, false);
    if (found->shares_tokens) follower_lose(self, -1, INT32_MAX, NULL);
    return process(self, &found->own, process_whole, hosts);
}

/* ---- Outputs, which the host asks for by their tokens' indexes in its own batch ---- */

static _Thread_local bool sampling; /* which may call the others, with the index that it got */

static int32_t index_in_rest(const llama_context *context, int32_t index) {
    const follower *self = sampling ? NULL : follower_of(context);
    if (self && self->index_count == ALL_INDEXES_FIRST) return 0;
    return self && index >= 0 && index < self->index_count ? self->indexes[index] : index;
}

#define BY_INDEX(function) BEFORE(function, a = index_in_rest(first, a))
BY_INDEX(llama_get_logits_ith)
BY_INDEX(llama_get_embeddings_ith)
BY_INDEX(llama_get_embeddings_nextn_ith)
BY_INDEX(llama_get_sampled_token_ith)
BY_INDEX(llama_get_sampled_probs_ith)
BY_INDEX(llama_get_sampled_probs_count_ith)
BY_INDEX(llama_get_sampled_logits_ith)
BY_INDEX(llama_get_sampled_logits_count_ith)
BY_INDEX(llama_get_sampled_candidates_ith)
BY_INDEX(llama_get_sampled_candidates_count_ith)
STAND_IN(get_pre_norm, "_Z33llama_get_embeddings_pre_norm_ithP13llama_contexti",
         a = index_in_rest(first, a), )

EXPORTED int32_t llama_sampler_sample(void *sampler, llama_context *context, int32_t index) {
    index = index_in_rest(context, index);
    sampling = true;
    const int32_t token = NEXT(llama_sampler_sample)(sampler, context, index);
    sampling = false;
    return token;
}
