#include "scenario.h"

#include <math.h>
#include <string.h>

#include "random.h"

plugin_controls *plugin;
struct llama_model *model;

void add(session *run, int sequence, int position, uint64_t seed, bool logits) {
    uint64_t random = seed * CONTEXT + position;
    const int i =
        llama_batch_ext_add_token(run->batch, sequence, random_below(&random, run->vocabulary));
    assert_true(llama_batch_ext_set_pos(run->batch, i, &position));
    assert_true(llama_batch_ext_set_output_logits(run->batch, i, logits));
    if (logits && sequence == 0) run->kept[run->kept_count++] = i;
}

int next_position(const session *run, int sequence) {
    return llama_memory_seq_pos_max(run->memory, sequence) + 1;
}

void decode(session *run) {
    assert_int_equal(llama_process(run->context, LLAMA_PROCESS_TYPE_DECODE, run->batch), 0);
    for (int i = 0; i < run->kept_count; i++) {
        assert_true(run->steps < MOST_STEPS);
        memcpy(run->logits + (size_t)run->steps++ * run->vocabulary,
               llama_get_logits_ith(run->context, run->kept[i]), run->vocabulary * sizeof(float));
    }
    llama_batch_ext_clear(run->batch);
    run->kept_count = 0;
}

void add_prompt(session *run, int sequence, int count, uint64_t seed) {
    const int first = next_position(run, sequence);
    for (int i = 0; i < count; i++) add(run, sequence, first + i, seed, false);
}

void prompt(session *run, int sequence, int count, uint64_t seed) {
    add_prompt(run, sequence, count, seed);
    decode(run);
}

void unseen_step(session *run, uint64_t seed) {
    add(run, 0, next_position(run, 0), seed, true);
    decode(run);
    run->steps--;
}

void step(session *run) {
    add(run, 0, next_position(run, 0), 0, true);
    decode(run);
}

session run_scenario(setup chosen, void (*scenario)(session *), uint64_t others_seed) {
    struct llama_context_params parameters = llama_context_default_params();
    parameters.n_ctx = chosen.separate_streams ? 2 * CONTEXT : CONTEXT;
    parameters.n_seq_max = SEQUENCES;
    parameters.kv_unified = !chosen.separate_streams;
    parameters.n_threads = parameters.n_threads_batch = 2;
    parameters.type_k = parameters.type_v = chosen.cache_type;
    parameters.swa_full = chosen.shifts;
    session run = {.context = llama_init_from_model(model, parameters),
                   .vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model)),
                   .others_seed = others_seed};
    assert_non_null(run.context);
    run.batch = llama_batch_ext_init(run.context);
    run.memory = llama_get_memory(run.context);
    run.logits = calloc((size_t)MOST_STEPS * run.vocabulary, sizeof(float));
    scenario(&run);
    llama_batch_ext_free(run.batch);
    llama_free(run.context);
    return run;
}

double difference(session a, session b) {
    assert_true(a.steps > 0 && a.steps == b.steps);
    double worst = 0;
    for (int i = 0; i < a.steps; i++) {
        double error = 0, size = 0;
        for (int token = i * a.vocabulary; token < (i + 1) * a.vocabulary; token++) {
            error += pow(a.logits[token] - b.logits[token], 2);
            size += pow(a.logits[token], 2);
        }
        if (!(error / size <= worst)) worst = error / size;
    }
    free(a.logits);
    free(b.logits);
    return worst;
}

session run_under(const char *policy, setup chosen, void (*scenario)(session *),
                  uint64_t others_seed) {
    plugin->set_policy(policy);
    return run_scenario(chosen, scenario, others_seed);
}

uint8_t *save(const session *run, size_t *size) {
    *size = llama_state_seq_get_size(run->context, 0);
    uint8_t *saved = malloc(*size);
    assert_int_equal(llama_state_seq_get_data(run->context, saved, *size, 0), *size);
    return saved;
}

void generate(session *run, int count, uint64_t seed) {
    for (int i = 0; i < count; i++) unseen_step(run, seed);
}
