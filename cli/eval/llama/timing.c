/* Time per token and resident memory, from real steps and chunks in a cache of each policy's own.
 */
#include <math.h>
#include <stdlib.h>

#include "llama_session.h"
#include "progress.h"

/* Each depth is half the last. Rounds spread a change in the machine's speed over every policy. */
enum { DEPTHS = 4, LEAST_CUT_DEPTH = 400 };
enum { ROUNDS = 7, WARM_STEPS = 1, TIMED_STEPS = 3, STEPS = WARM_STEPS + TIMED_STEPS };
/* Read again before the steps, for the policies that score by a prompt's last queries. */
enum { PROMPT_TOKENS = 8 };
/* A chunk takes as long as hundreds of steps, so only every few rounds time one. */
enum { CHUNK_INTERVAL = 3, CHUNK_ROUNDS = (ROUNDS + CHUNK_INTERVAL - 1) / CHUNK_INTERVAL };

typedef struct samples {
    double seconds[DEPTHS][ROUNDS * TIMED_STEPS], attention_seconds[DEPTHS][ROUNDS * TIMED_STEPS];
    int depths;
    double chunk_seconds[CHUNK_ROUNDS], chunk_attention_seconds[CHUNK_ROUNDS];
    int chunk_tokens; /* 0 if none was timed */
    double bytes_resident;
} samples;

/* The context is cut short, and its own next tokens are fed. A cache that cannot be cut is timed at
 * its full length only. */
static void time_round(const session *self, int round, samples *taken) {
    const token_list *tokens = &self->context->tokens;
    const plugin_stats *stats = self->plugin->stats;
    const bool evicts = self->model.kind == ENGINE_KVSKIM && self->policy_info.evicts;
    for (int depth = 0; depth < DEPTHS; depth++) {
        if (tokens->count >> depth <= (depth ? LEAST_CUT_DEPTH : STEPS)) break;
        const int first = (tokens->count >> depth) - STEPS;
        const int prompt = first > PROMPT_TOKENS && evicts ? PROMPT_TOKENS : 0;
        if (llama_memory_seq_rm(llama_get_memory(self->model.context), 0, first - prompt, -1)) {
            if (prompt) engine_feed(&self->model, tokens->ids + first - prompt, prompt, 0);
        } else if (depth) {
            break;
        }
        for (int step = 0; step < STEPS; step++) {
            const uint64_t attended = stats->attention_nanoseconds;
            const double start = seconds_now();
            engine_feed(&self->model, tokens->ids + first + step, 1, 1);
            if (step < WARM_STEPS) continue;
            const int sample = round * TIMED_STEPS + step - WARM_STEPS;
            taken->seconds[depth][sample] = seconds_now() - start;
            taken->attention_seconds[depth][sample] =
                1e-9 * (double)(stats->attention_nanoseconds - attended);
        }
        taken->depths = depth + 1;
        if (!depth && self->model.kind == ENGINE_KVSKIM)
            taken->bytes_resident = (double)(stats->latest.resident + stats->latest.index);
    }
}

/* The context's last tokens are read again. Those before them take what a restored cache still
 * needs, such as summaries and packing. */
static void time_chunk(const session *self, int round, samples *taken) {
    const token_list *tokens = &self->context->tokens;
    const plugin_stats *stats = self->plugin->stats;
    const int count = tokens->count / 4 < BATCH_TOKENS ? tokens->count / 4 : BATCH_TOKENS;
    const int first = tokens->count - count;
    if (count < PROMPT_TOKENS ||
        !llama_memory_seq_rm(llama_get_memory(self->model.context), 0, first - PROMPT_TOKENS, -1))
        return;
    engine_feed(&self->model, tokens->ids + first - PROMPT_TOKENS, PROMPT_TOKENS, 0);
    const uint64_t attended = stats->attention_nanoseconds;
    const double start = seconds_now();
    engine_feed(&self->model, tokens->ids + first, count, 0);
    taken->chunk_seconds[round / CHUNK_INTERVAL] = seconds_now() - start;
    taken->chunk_attention_seconds[round / CHUNK_INTERVAL] =
        1e-9 * (double)(stats->attention_nanoseconds - attended);
    taken->chunk_tokens = count;
}

static void time_setting(session *self, engine_kind kind, int round, samples *taken) {
    if (!session_start(self, kind)) return;
    time_round(self, round, taken);
    if (round % CHUNK_INTERVAL == 0 && session_start(self, kind)) time_chunk(self, round, taken);
}

static void add_prefill(cJSON *result, samples *one, samples *other) {
    if (!one->chunk_tokens) return;
    const double to_ms = 1e3 / one->chunk_tokens;
    double seconds = median(one->chunk_seconds, CHUNK_ROUNDS);
    if (other && other->chunk_tokens)
        seconds = fmin(seconds, median(other->chunk_seconds, CHUNK_ROUNDS));
    cJSON *prefill = cJSON_AddObjectToObject(result, "prefill");
    cJSON_AddNumberToObject(prefill, "tokens", one->chunk_tokens);
    cJSON_AddNumberToObject(prefill, "ms_per_token", seconds * to_ms);
    if (!other)
        cJSON_AddNumberToObject(prefill, "attention_ms",
                                median(one->chunk_attention_seconds, CHUNK_ROUNDS) * to_ms);
}

/* At each depth, the faster of two settings. */
static void add_times(cJSON *results, int tokens, samples *one, samples *other) {
    cJSON *result = add_object(results), *times = cJSON_AddArrayToObject(result, "times");
    if (one->bytes_resident) cJSON_AddNumberToObject(result, "bytes_resident", one->bytes_resident);
    add_prefill(result, one, other);
    for (int depth = 0; depth < one->depths; depth++) {
        double seconds = median(one->seconds[depth], ROUNDS * TIMED_STEPS);
        if (other && depth < other->depths)
            seconds = fmin(seconds, median(other->seconds[depth], ROUNDS * TIMED_STEPS));
        cJSON *point = add_object(times);
        cJSON_AddNumberToObject(point, "tokens", tokens >> depth);
        cJSON_AddNumberToObject(point, "ms_per_token", seconds * 1e3);
        if (!other)
            cJSON_AddNumberToObject(
                point, "attention_ms",
                1e3 * median(one->attention_seconds[depth], ROUNDS * TIMED_STEPS));
    }
}

cJSON *session_times(session *self, const eval_context *context, const char *const *runners,
                     int count) {
    if (self->context != context || self->reading)
        cJSON_Delete(session_load(self, context, "dense", false, "Reading context 1 under dense"));
    samples *taken = allocate(count, sizeof *taken), flash = {0}, no_flash = {0};
    for (int round = 0; round < ROUNDS; round++) {
        progress_show("Timing", round, ROUNDS, "rounds", -1);
        for (int i = 0; i < count; i++) {
            if (is_cache_type(runners[i])) continue; /* it is here for its quality alone */
            session_set_policy(self, runners[i]);    /* first, since it may name an archive */
            time_setting(self, ENGINE_KVSKIM, round, &taken[i]);
        }
        time_setting(self, ENGINE_STOCK_FLASH, round, &flash);
        time_setting(self, ENGINE_STOCK_NO_FLASH, round, &no_flash);
    }
    cJSON *results = cJSON_CreateArray();
    add_times(results, self->context->tokens.count, &flash, &no_flash);
    for (int i = 0; i < count; i++)
        add_times(results, self->context->tokens.count, &taken[i], NULL);
    free(taken);
    return results;
}
