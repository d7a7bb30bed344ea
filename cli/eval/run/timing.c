/* Time per token and resident memory, from real one-token steps in a cache of each policy's own. */
#include <math.h>
#include <stdlib.h>

#include "measure.h"
#include "progress.h"

/* Each depth is half the last. Rounds spread a change in the machine's speed over every policy. */
enum { DEPTHS = 4, LEAST_CUT_DEPTH = 400 };
enum { ROUNDS = 7, WARM_STEPS = 1, TIMED_STEPS = 3, STEPS = WARM_STEPS + TIMED_STEPS };
/* Read again before the steps, for the policies that score by a prompt's last queries. */
enum { PROMPT_TOKENS = 8 };

typedef struct samples {
    double seconds[DEPTHS][ROUNDS * TIMED_STEPS], attention_seconds[DEPTHS][ROUNDS * TIMED_STEPS];
    int depths;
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

/* At each depth, the faster of two settings. */
static void add_times(cJSON *results, int tokens, samples *one, samples *other) {
    cJSON *result = add_object(results), *times = cJSON_AddArrayToObject(result, "times");
    if (one->bytes_resident) cJSON_AddNumberToObject(result, "bytes_resident", one->bytes_resident);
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

cJSON *measure_times(session *self, const char *const *policies, int count) {
    samples *taken = allocate(count, sizeof *taken), flash = {0}, no_flash = {0};
    for (int round = 0; round < ROUNDS; round++) {
        progress_show("Timing", round, ROUNDS, "rounds", -1);
        for (int i = 0; i < count; i++) {
            session_set_policy(self, policies[i]); /* first, since it may name an archive */
            session_start(self, ENGINE_KVSKIM);
            time_round(self, round, &taken[i]);
        }
        session_start(self, ENGINE_STOCK_FLASH);
        time_round(self, round, &flash);
        if (session_start(self, ENGINE_STOCK_NO_FLASH)) time_round(self, round, &no_flash);
    }
    cJSON *results = cJSON_CreateArray();
    add_times(results, self->context->tokens.count, &flash, &no_flash);
    for (int i = 0; i < count; i++)
        add_times(results, self->context->tokens.count, &taken[i], NULL);
    free(taken);
    return results;
}
