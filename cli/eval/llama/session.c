/* Steps through a case, and goes back. */
#include "llama_session.h"

#include <stdlib.h>
#include <string.h>

#include "preload/transpose.h"

static void start_empty(session *self, const eval_context *context, engine_kind kind) {
    self->model.kind = kind;
    engine_start(&self->model, context->tokens.count + context_reserve(context));
}

static void use_policy(session *self, const char *policy) {
    const kvs_policy_info info = describe_policy(policy);
    self->audit.evicts = info.evicts;
    self->audit.reads_apart = self->reading || info.rounds_prefill;
    if (!self->plugin->set_policy(policy)) exit(EXIT_FAILURE);
}

void session_set_policy(session *self, const char *policy) {
    self->policy = policy;
    self->policy_info = describe_policy(policy);
    use_policy(self, policy);
}

/* Under dense, so that what is read does not depend on which policy came first. A policy that
 * changes prefill has a context of its own. */
static void read_prompt(session *self, const llama_token *tokens, int count, const char *what) {
    if (!count) return;
    if (!self->policy_info.rounds_prefill) use_policy(self, "dense");
    engines_read(&(const engine *){&self->model}, 1, tokens, count, what, &(double){0});
    if (self->policy) use_policy(self, self->policy);
}

/* Each layer's block in turn, or a size of 0 where it has none. */
static saved_state pack_observed(audit *from, int layers) {
    char *bytes;
    saved_state packed;
    FILE *stream = open_text(&bytes, &packed.size);
    for (int i = 0; i < layers; i++) {
        const size_t size = observation_bytes(from->observed[i]);
        fwrite(size ? (const void *)from->observed[i] : &size, size ? size : sizeof size, 1,
               stream);
        free(from->observed[i]);
        from->observed[i] = NULL;
    }
    close_text(stream);
    packed.bytes = (uint8_t *)bytes;
    return packed;
}

static void unpack_observed(saved_state packed, audit *to) {
    size_t at = 0;
    for (int i = 0; i < KVS_MAX_LAYERS; i++) {
        size_t size = 0;
        if (at < packed.size) memcpy(&size, packed.bytes + at, sizeof size);
        free(to->observed[i]);
        to->observed[i] = size ? memcpy(allocate(size, 1), packed.bytes + at, size) : NULL;
        at += size ? size : sizeof size;
    }
    free(packed.bytes);
}

saved_context session_read(session *self, const eval_context *context, const char *what) {
    start_empty(self, context, ENGINE_KVSKIM);
    stats_restart(self->plugin->stats);
    self->audit.recording = true;
    read_prompt(self, context->tokens.ids, context->tokens.count, what);
    self->audit.recording = false;
    return (saved_context){.rows = engine_save(&self->model),
                           .observed = pack_observed(&self->audit, self->audit.layers)};
}

void session_set_context(session *self, const eval_context *context, saved_context saved) {
    free(self->state.bytes);
    free(self->transposed.bytes);
    self->context = context;
    self->state = saved.rows;
    self->transposed = (saved_state){0};
    self->audit.tokens = context ? context->tokens.count : 0;
    unpack_observed(saved.observed, &self->audit);
}

static bool restore(session *self) {
    const bool flash = self->model.kind != ENGINE_STOCK_NO_FLASH;
    self->fed.count = self->exact = 0;
    self->aged = false;
    if (self->policy_info.may_pack) self->plugin->stats->late_evictions = 0;
    if (!engine_restore(&self->model, flash ? self->state : self->transposed)) {
        if (flash) fail("llama.cpp could not restore a context");
        return false;
    }
    self->first_position = llama_memory_seq_pos_min(llama_get_memory(self->model.context), 0);
    return true;
}

static bool transpose(session *self) {
    if (self->transposed.bytes) return true;
    saved_state copy = self->state;
    copy.bytes = memcpy(allocate(copy.size, 1), copy.bytes, copy.size);
    if (kvskim_lay_out_values(copy.bytes, copy.size, true)) {
        self->transposed = copy;
    } else {
        free(copy.bytes);
    }
    return self->transposed.bytes;
}

bool session_start(session *self, engine_kind kind) {
    if (kind == ENGINE_STOCK_NO_FLASH && !transpose(self)) return false;
    start_empty(self, self->context, kind);
    /* The plug-in can evict only once it has seen each layer's shape. */
    if (kind == ENGINE_KVSKIM) read_prompt(self, self->context->tokens.ids, 1, NULL);
    return restore(self);
}

void session_use(session *self, const char *runner) {
    const bool ran_stock = self->model.kind != ENGINE_KVSKIM;
    if (!is_stock(runner)) {
        session_set_policy(self, policy_of(runner));
        if (ran_stock) session_start(self, ENGINE_KVSKIM);
    } else if (!ran_stock && !session_start(self, ENGINE_STOCK_NO_FLASH)) {
        session_start(self, ENGINE_STOCK_FLASH); /* much slower on short batches */
    }
}

static void feed_steps(session *self, const llama_token *tokens, int count, int outputs) {
    self->audit.first_sample = (AUDIT_INTERVAL - self->steps % AUDIT_INTERVAL) % AUDIT_INTERVAL;
    self->steps += count;
    self->aged |= self->policy_info.packs_evicted && !self->policy_info.archive;
    self->audit.stepwise = true;
    engine_feed(&self->model, tokens, count, outputs);
    self->audit.stepwise = false;
}

static void feed_many_steps(session *self, const llama_token *tokens, int count) {
    for (int done = 0; done < count; done += BATCH_TOKENS)
        feed_steps(self, tokens + done, count - done < BATCH_TOKENS ? count - done : BATCH_TOKENS,
                   0);
}

/* Recurrent layers cannot go back, and a sliding window may have lost the rows that it needs. */
static void rewind_to(session *self, int kept) {
    self->aged |= self->policy_info.may_pack && self->plugin->stats->late_evictions;
    if (kept == self->fed.count) return;
    const int exact = kept < self->exact ? kept : self->exact;
    llama_memory_t memory = llama_get_memory(self->model.context);
    if ((self->aged && kept <= self->exact) ||
        !llama_memory_seq_rm(memory, 0, self->context->tokens.count + kept, -1) ||
        llama_memory_seq_pos_min(memory, 0) != self->first_position) {
        restore(self);
        read_prompt(self, self->fed.ids, exact, NULL);
        feed_many_steps(self, self->fed.ids + exact, kept - exact);
    }
    self->fed.count = kept;
    self->exact = exact;
}

void session_begin_case(session *self, const token_list *prompt, int exact) {
    if (exact && exact == self->exact &&
        !memcmp(prompt->ids, self->fed.ids, exact * sizeof(llama_token))) {
        rewind_to(self, exact);
    } else {
        rewind_to(self, 0);
        read_prompt(self, prompt->ids, exact, NULL);
        tokens_append(&self->fed, prompt->ids, exact);
        self->exact = exact;
    }
    /* The oracle samples the same steps under every policy, and other steps in other cases. */
    self->steps = 0;
    for (int i = 0; i < prompt->count; i++) self->steps += prompt->ids[i] % AUDIT_INTERVAL;
    stats_restart(self->plugin->stats);
    memset(self->audit.by_layer, 0, self->audit.layers * sizeof *self->audit.by_layer);
    self->audit.oracle = (oracle_sums){0};
}

void session_step(session *self, const llama_token *tokens, int count, int outputs) {
    const int early = count > BATCH_TOKENS ? count - BATCH_TOKENS : 0;
    feed_many_steps(self, tokens, early);
    feed_steps(self, tokens + early, count - early, outputs);
    tokens_append(&self->fed, tokens, count);
}

const float *session_logits(const session *self, int output, int outputs) {
    return llama_get_logits_ith(self->model.context, output - outputs);
}

void session_take_back(session *self, int count) {
    const int kept = self->fed.count - count;
    /* These steps may have had a say in what is evicted, so the others are taken again. */
    if (count && !self->policy_info.may_pack &&
        (self->plugin->stats->late_evictions || self->policy_info.sums_attention) &&
        self->model.kind == ENGINE_KVSKIM) {
        rewind_to(self, self->exact);
        feed_many_steps(self, self->fed.ids + self->exact, kept - self->exact);
        self->fed.count = kept;
    }
    rewind_to(self, kept);
}

cJSON *session_work(const session *self) {
    if (self->model.kind != ENGINE_KVSKIM) return NULL;
    const plugin_stats *stats = self->plugin->stats;
    cJSON *work = cJSON_CreateObject();
    /* Summaries and scores are made once for a prompt, but here each time that the policy changes.
     */
    cJSON_AddNumberToObject(work, "bytes_read",
                            (double)(stats->bytes_read - stats->bytes_summarized));
    const double own_row = (double)ggml_row_size(self->model.options.cache_type, 256);
    cJSON_AddNumberToObject(work, "bytes_dense",
                            (double)stats->bytes_dense *
                                ((double)ggml_row_size(self->cache_type, 256) / own_row));
    cJSON_AddNumberToObject(work, "decode_steps", (double)stats->decode_steps);
    cJSON_AddNumberToObject(work, "sparse_steps", (double)stats->sparse_steps);
    cJSON *fallbacks = cJSON_AddArrayToObject(work, "fallbacks");
    for (int i = 0; kvs_fallback_name(i); i++)
        cJSON_AddItemToArray(fallbacks, cJSON_CreateNumber((double)stats->fallbacks[i]));

    cJSON *oracle = cJSON_AddObjectToObject(work, "oracle");
#define ADD(field) cJSON_AddNumberToObject(oracle, #field, self->audit.oracle.field)
    ADD(heads);
    ADD(rows_seen);
    ADD(rows_read);
    ADD(fewest_rows);
    ADD(fewest_page_rows);
    ADD(mass_left_out);
    ADD(most_left_out);
#undef ADD
    cJSON *layers = cJSON_AddArrayToObject(work, "layers");
    for (int i = 0; i < self->audit.layers; i++) {
        const struct audited_layer *audited = &self->audit.by_layer[i];
        cJSON *layer = add_object(layers);
        cJSON_AddNumberToObject(layer, "seen", audited->rows_seen);
        cJSON_AddItemToObject(layer, "read",
                              cJSON_CreateDoubleArray(audited->rows_read, audited->heads));
    }
    return work;
}
