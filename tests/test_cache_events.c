/* Everything that llama.cpp does to its cache, on a model named on the command line.
 *
 * Each scenario runs on stock llama.cpp, under `dense`, and through a store that keeps every row;
 * their logits must agree. Then it runs under policies that always leave rows out.
 * KVSKIM_CHECK_INDEX is on, so a write that the plug-in missed makes the batch fail.
 * The last scenarios place one request alone, shifted and interleaved, and its logits must agree.
 */
#include <dlfcn.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#include "common/record.h"
#include "llama.h"
#include "random.h"
#include "util/controls.h"

enum { CONTEXT = 2048, BATCH = 512, SEQUENCES = 4, PROMPT = 400, MOST_STEPS = 16 };

/* The last is only for a model with an MLA cache. */
static const char *const sparse_policies[] = {"quest,keep=0.6", "graphkv,base=cake,budget=64",
                                              "vestige,block=128,recall=none"};
static bool is_latent;
static plugin_controls *plugin;
static void *plugin_library;
static struct llama_model *model;

typedef struct setup {
    enum ggml_type cache_type;
    bool separate_streams;
    bool shifts; /* llama.cpp cannot shift a sliding window's ring, so the cache is a full one */
} setup;

typedef struct session {
    struct llama_context *context;
    llama_memory_t memory;
    struct llama_batch_ext *batch;
    int kept[MOST_STEPS], kept_count; /* the batch's tokens whose logits are wanted below */
    int vocabulary, steps;
    float *logits;        /* [MOST_STEPS][vocabulary], of sequence 0's decode steps */
    uint64_t others_seed; /* picks the tokens of the other sequences */
} session;

static void add(session *run, int sequence, int position, uint64_t seed, bool logits) {
    uint64_t random = seed * CONTEXT + position;
    const int i =
        llama_batch_ext_add_token(run->batch, sequence, random_below(&random, run->vocabulary));
    assert_true(llama_batch_ext_set_pos(run->batch, i, &position));
    assert_true(llama_batch_ext_set_output_logits(run->batch, i, logits));
    if (logits && sequence == 0) run->kept[run->kept_count++] = i;
}

static int next_position(const session *run, int sequence) {
    return llama_memory_seq_pos_max(run->memory, sequence) + 1;
}

static void decode(session *run) {
    assert_int_equal(llama_process(run->context, LLAMA_PROCESS_TYPE_DECODE, run->batch), 0);
    for (int i = 0; i < run->kept_count; i++) {
        assert_true(run->steps < MOST_STEPS);
        memcpy(run->logits + (size_t)run->steps++ * run->vocabulary,
               llama_get_logits_ith(run->context, run->kept[i]), run->vocabulary * sizeof(float));
    }
    llama_batch_ext_clear(run->batch);
    run->kept_count = 0;
}

static void add_prompt(session *run, int sequence, int count, uint64_t seed) {
    const int first = next_position(run, sequence);
    for (int i = 0; i < count; i++) add(run, sequence, first + i, seed, false);
}

static void prompt(session *run, int sequence, int count, uint64_t seed) {
    add_prompt(run, sequence, count, seed);
    decode(run);
}

/* A decode step whose logits are not kept. Without logits it would be a prompt's token. */
static void unseen_step(session *run, uint64_t seed) {
    add(run, 0, next_position(run, 0), seed, true);
    decode(run);
    run->steps--;
}

static void step(session *run) {
    add(run, 0, next_position(run, 0), 0, true);
    decode(run);
}

static session run_scenario(setup chosen, void (*scenario)(session *), uint64_t others_seed) {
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

/* The squared difference as a share of the squared logits, at its worst step. Frees both. */
static double difference(session a, session b) {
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

static session run_under(const char *policy, setup chosen, void (*scenario)(session *),
                         uint64_t others_seed) {
    plugin->set_policy(policy);
    return run_scenario(chosen, scenario, others_seed);
}

/* Six bits hold a row to 2%, so a row that was lost or not shifted stands far out. */
static void check_packing(setup chosen, void (*scenario)(session *)) {
    static const char *const policies[] = {
        "knorm,budget=64,recall=skim,value_bits=6,gamma=0.999999", "pack,window=16,value_bits=6",
        "pack,key_bits=8,value_bits=6,gamma=0.999999"};
    for (int i = 0; i < (chosen.cache_type == GGML_TYPE_Q8_0 ? 1 : 3); i++) {
        const uint64_t sparse_before = plugin->stats->sparse_steps;
        const double packed = difference(run_under("dense", chosen, scenario, 1),
                                         run_under(policies[i], chosen, scenario, 1));
        if (!(packed < 1e-2)) fail_msg("%s changes the logits by %g", policies[i], packed);
        assert_true(plugin->stats->sparse_steps > sparse_before);
    }
}

typedef struct comparison {
    const char *name;
    void (*scenario)(session *);
    setup chosen;
    session stock; /* from before the plug-in was loaded */
} comparison;

static void check_scenario(void **state) {
    const comparison *own = *state;
    const setup chosen = own->chosen;
    void (*scenario)(session *) = own->scenario;
    if (!own->stock.logits) skip();
    const double from_stock = difference(own->stock, run_under("dense", chosen, scenario, 1));
    /* Stock rounds queries to the cache's type, and sums f16 values in f16. */
    if (!(from_stock < 1e-3)) fail_msg("logits differ from stock's by %g", from_stock);

    const uint64_t stored_before = plugin->stats->fallbacks[KVS_FALLBACK_SHORT];
    const double from_dense = difference(run_under("dense", chosen, scenario, 1),
                                         run_under("knorm,archive=.", chosen, scenario, 1));
    if (!(from_dense < 1e-6)) fail_msg("a store's logits differ from dense's by %g", from_dense);
    assert_true(plugin->stats->fallbacks[KVS_FALLBACK_SHORT] > stored_before);

    if (is_latent) {
        const uint64_t overflows = plugin->stats->fallbacks[KVS_FALLBACK_OVERFLOW];
        const char *all_from_file = "vestige,block=128,limit=0,recall=sound,archive=.";
        const double recalled = difference(run_under("dense", chosen, scenario, 1),
                                           run_under(all_from_file, chosen, scenario, 1));
        if (!(recalled < 1e-6)) fail_msg("recalled rows change the logits by %g", recalled);
        assert_true(plugin->stats->fallbacks[KVS_FALLBACK_OVERFLOW] > overflows);
    }

    /* Random weights give flat attention, so this reads every row that it has coded. */
    const double skimmed = difference(run_under("dense", chosen, scenario, 1),
                                      run_under("skim,gamma=0.999999", chosen, scenario, 1));
    if (!(skimmed < 1e-6)) fail_msg("skim changes the logits by %g", skimmed);
    check_packing(chosen, scenario);

    for (int i = 0; i < 2 + is_latent; i++) {
        const uint64_t sparse_before = plugin->stats->sparse_steps;
        const double from_others = difference(run_under(sparse_policies[i], chosen, scenario, 1),
                                              run_under(sparse_policies[i], chosen, scenario, 2));
        if (from_others != 0)
            fail_msg("under %s, other sequences' tokens changed the logits by %g",
                     sparse_policies[i], from_others);
        assert_true(plugin->stats->sparse_steps > sparse_before);
    }
    assert_int_equal(plugin->stats->forwarded_nodes, 0);
}

static void rollback(session *run) {
    prompt(run, 0, PROMPT, run->others_seed);
    unseen_step(run, 0);
    assert_true(llama_memory_seq_rm(run->memory, 0, 0, -1));
    prompt(run, 0, PROMPT, 0);
    step(run);
    assert_true(llama_memory_seq_rm(run->memory, 0, PROMPT - 100, -1));
    prompt(run, 0, 150, 7);
    step(run);
    llama_memory_clear(run->memory, true);
    prompt(run, 0, PROMPT, 8);
    step(run);
}

static void prefix_reuse(session *run) {
    prompt(run, 0, PROMPT, run->others_seed);
    unseen_step(run, 0);
    assert_true(llama_memory_seq_rm(run->memory, 0, -1, -1));
    prompt(run, 1, PROMPT, 0);
    llama_memory_seq_cp(run->memory, 1, 0, -1, -1);
    prompt(run, 1, 100, run->others_seed);
    step(run);
    prompt(run, 0, 100, 7);
    step(run);
}

static void context_shift(session *run) {
    prompt(run, 0, BATCH, 0);
    step(run);
    assert_true(llama_memory_can_shift(run->memory));
    assert_true(llama_memory_seq_rm(run->memory, 0, 4, 104));
    llama_memory_seq_add(run->memory, 0, 104, -1, -100);
    step(run);
    prompt(run, 0, 150, 7);
    step(run);
}

static uint8_t *save(const session *run, size_t *size) {
    *size = llama_state_seq_get_size(run->context, 0);
    uint8_t *saved = malloc(*size);
    assert_int_equal(llama_state_seq_get_data(run->context, saved, *size, 0), *size);
    return saved;
}

static void save_and_restore(session *run) {
    prompt(run, 0, PROMPT, 0);
    step(run);
    size_t size;
    uint8_t *saved = save(run, &size);
    assert_true(llama_memory_seq_rm(run->memory, 0, -1, -1));
    prompt(run, 0, PROMPT + 50, run->others_seed);
    unseen_step(run, 0);
    assert_int_equal(llama_state_seq_set_data(run->context, saved, size, 0), size);
    free(saved);
    step(run);
}

/* Long enough to wrap a sliding window's ring. */
static void long_conversation(session *run) {
    for (int turn = 0; turn < 4; turn++) {
        prompt(run, 0, 250, 0);
        step(run);
    }
}

/* One batch holds three sequences' decode steps and a fourth's prompt chunk. */
static void mixed_batches(session *run) {
    for (int sequence = 0; sequence < 3; sequence++)
        prompt(run, sequence, PROMPT, sequence ? run->others_seed : 0);
    for (int round = 0; round < 3; round++) {
        add(run, 1, next_position(run, 1), run->others_seed, true);
        add(run, 0, next_position(run, 0), 0, true);
        add_prompt(run, 3, 70, run->others_seed);
        add(run, 2, next_position(run, 2), run->others_seed, true);
        decode(run);
    }
}

static void generate(session *run, int count, uint64_t seed) {
    for (int i = 0; i < count; i++) unseen_step(run, seed);
}

/* With others_seed 2, each part is first done with other tokens, and taken back. */
static void detours(session *run) {
    const bool strays = run->others_seed == 2;
    prompt(run, 0, 170, 0);
    generate(run, strays ? 140 : 0, 5); /* past an eviction, and within any sliding window */
    assert_true(llama_memory_seq_rm(run->memory, 0, 170, -1));
    step(run);
    generate(run, strays ? 3 : 0, 5);
    assert_true(llama_memory_seq_rm(run->memory, 0, 171, -1));
    step(run);
    prompt(run, 0, 40, 7);
    step(run);
}

static void rollbacks_and_new_prompts_choose_as_if_nothing_had_been_evicted(void **state) {
    (void)state;
    static const char *const policies[] = {"graphkv,budget=64,archive=.",
                                           "pyramidkv,keep=0.3,heads=adaptive"};
    const setup plain = {.cache_type = GGML_TYPE_F16};
    for (size_t i = 0; i < sizeof policies / sizeof *policies; i++) {
        assert_true(difference(run_under(policies[i], plain, detours, 1),
                               run_under(policies[i], plain, detours, 2)) == 0);
        assert_true(difference(run_under(policies[i], plain, detours, 1),
                               run_under("dense", plain, detours, 1)) > 1e-6);
    }
}

static void restored_then_generated(session *run) {
    save_and_restore(run);
    const uint64_t waits = plugin->stats->fallbacks[KVS_FALLBACK_NO_QUERIES];
    generate(run, 7, 0);
    assert_true(plugin->stats->fallbacks[KVS_FALLBACK_NO_QUERIES] > waits);
    const uint64_t sparse = plugin->stats->sparse_steps;
    generate(run, 1, 0);
    assert_true(plugin->stats->sparse_steps > sparse);
}

static void a_restored_cache_is_evicted_once_there_are_queries(void **state) {
    (void)state;
    free(run_under("snapkv,budget=64", (setup){.cache_type = GGML_TYPE_F16},
                   restored_then_generated, 1)
             .logits);
    free(
        run_under("h2o,budget=64", (setup){.cache_type = GGML_TYPE_F16}, restored_then_generated, 1)
            .logits);
}

static int rotations_checked;

/* This program's definition stands before the library's, and so sees what the plug-in found. */
EXPORTED kvs_status kvs_moments_add(kvs_context *context, const kvs_view *view,
                                    const kvs_batch *batch, void *moments) {
    const kvs_rotation *found = batch->rotation;
    const int dim = view->key_width;
    assert_int_equal(found->pairs, dim / 2);
    assert_int_equal(found->first_channel, 0);
    assert_int_equal(found->interleaved, llama_model_rope_type(model) == LLAMA_ROPE_TYPE_NORM);
    for (int i = 0; i < found->pairs; i++)
        assert_float_equal(found->frequencies[i] * pow(1e4, 2.0 * i / dim), 1, 1e-4);
    rotations_checked++;
    __typeof__(kvs_moments_add) *add_moments = dlsym(plugin_library, "kvs_moments_add");
    return add_moments(context, view, batch, moments);
}

static void expected_attention_gets_the_models_own_rotation(void **state) {
    (void)state;
    if (is_latent) skip();
    free(run_under("expected,budget=64", (setup){.cache_type = GGML_TYPE_F16},
                   restored_then_generated, 1)
             .logits);
    assert_true(rotations_checked > 0);
}

/* With others_seed 2, the state goes through a save and a restore after each detour. */
static void restored_often(session *run) {
    prompt(run, 0, PROMPT, 0);
    for (int turn = 0; turn < (run->others_seed == 2 ? 30 : 1); turn++) {
        size_t size;
        uint8_t *saved = save(run, &size);
        assert_int_equal(llama_state_seq_set_data(run->context, saved, size, 0), size);
        free(saved);
        unseen_step(run, 0);
        assert_true(llama_memory_seq_rm(run->memory, 0, PROMPT, -1));
    }
    step(run);
}

static void packed_rows_do_not_wear_out(void **state) {
    (void)state;
    const setup plain = {.cache_type = GGML_TYPE_F16};
    const double once = difference(run_under("dense", plain, restored_often, 1),
                                   run_under("pack,window=16", plain, restored_often, 1));
    const double often = difference(run_under("pack,window=16", plain, restored_often, 1),
                                    run_under("pack,window=16", plain, restored_often, 2));
    if (!(once > 0 && often < once / 10)) fail_msg("packing once: %g; often: %g more", once, often);
}

/* ---- The same request, wherever its cells lie. others_seed is the placement. ---- */

enum { ALONE, SHIFTED, INTERLEAVED };

static void neighbours(session *run, int count) {
    if (run->others_seed == INTERLEAVED) prompt(run, 2, count, 3);
}

/* Among neighbours, its later tokens fill the hole that one of them leaves before its first. */
static void placed_prompt(session *run, int sequence) {
    if (run->others_seed != ALONE) prompt(run, 3, 101, 3);
    for (int chunk = 0; chunk < 20; chunk++) {
        if (chunk == 12 && run->others_seed == INTERLEAVED)
            assert_true(llama_memory_seq_rm(run->memory, 3, -1, -1));
        prompt(run, sequence, 25, 0);
        neighbours(run, 7);
    }
}

static void placed_turns(session *run) {
    placed_prompt(run, 0);
    for (int i = 0; i < 70; i++) {
        unseen_step(run, 0);
        neighbours(run, 1);
    }
    step(run);
    assert_true(llama_memory_seq_rm(run->memory, 0, 530, -1));
    neighbours(run, 20);
    prompt(run, 0, 80, 7);
    step(run);
}

static void placed_prefix(session *run) {
    placed_prompt(run, 1);
    llama_memory_seq_cp(run->memory, 1, 0, -1, -1);
    for (int chunk = 0; chunk < 4; chunk++) {
        if (run->others_seed == INTERLEAVED) prompt(run, 1, 9, 3);
        prompt(run, 0, 30, 7);
    }
    step(run);
}

static void placed_shift(session *run) {
    placed_prompt(run, 0);
    assert_true(llama_memory_seq_rm(run->memory, 0, 4, 104));
    llama_memory_seq_add(run->memory, 0, 104, -1, -100);
    neighbours(run, 30);
    generate(run, 10, 0);
    step(run);
}

static void placed_restore(session *run) {
    placed_prompt(run, 0);
    size_t size;
    uint8_t *saved = save(run, &size);
    assert_true(llama_memory_seq_rm(run->memory, 0, -1, -1));
    neighbours(run, 30);
    assert_int_equal(llama_state_seq_set_data(run->context, saved, size, 0), size);
    free(saved);
    generate(run, 10, 0);
    step(run);
}

static size_t get_state(const host_state *self, uint8_t *bytes, size_t count) {
    return llama_state_seq_get_data(self->context, bytes, count, self->sequence);
}

static size_t set_state(const host_state *self, uint8_t *bytes, size_t count) {
    return llama_state_seq_set_data(self->context, bytes, count, self->sequence);
}

/* Shifted rows go through llama-server's prompt cache and into other cells, unless ALONE. */
static void through_prompt_cache(session *run) {
    placed_shift(run);
    if (run->others_seed != ALONE) {
        const host_state out = {get_state, run->context, 0}, in = {set_state, run->context, 0};
        const size_t full = llama_state_seq_get_size(run->context, 0);
        const size_t size = plugin->save(&out, full, NULL, 0);
        uint8_t *saved = malloc(size);
        assert_in_range(size, 1, full * 3 / 4); /* a sliding window's layers are not packed */
        assert_int_equal(plugin->save(&out, full, saved, size - 1), 0);
        assert_int_equal(plugin->restore(&in, saved, size), 0);
        assert_int_equal(plugin->save(&out, full, saved, size), size);
        if (run->others_seed == SHIFTED) llama_memory_clear(run->memory, true);
        assert_true(llama_memory_seq_rm(run->memory, 0, -1, -1));
        prompt(run, 2, 300, 3);
        assert_int_equal(plugin->restore(&in, saved, size), size);
        free(saved);
    }
    generate(run, 70, 0);
    step(run);
}

static void the_prompt_cache_keeps_packed_rows_as_they_are(void **state) {
    (void)state;
    const setup chosen = {GGML_TYPE_F16, false, true};
    for (int placement = SHIFTED; placement <= INTERLEAVED; placement++) {
        const char *policy = "pack,window=16,gamma=0.5";
        const double moved = difference(run_under(policy, chosen, through_prompt_cache, ALONE),
                                        run_under(policy, chosen, through_prompt_cache, placement));
        if (!(moved < 1e-9)) fail_msg("placement %d: %g", placement, moved);
    }
}

static void seal(uint8_t *record, size_t room) {
    kvs_record_header header;
    memcpy(&header, record, sizeof header);
    kvs_end_record(&(kvs_writer){record, room, sizeof header + header.bytes}, sizeof header,
                   header.kind);
}

/* One bit is flipped, mostly near a record's start, and then its checksum is made again. That
 * spares llama.cpp's own part of the first record, on which stock may abort. */
static void damaged_prompt_cache(session *run) {
    enum { CASES = 1500, FIRST_HOLE_END = 32, MOST_RECORDS = 64 };
    const host_state out = {get_state, run->context, 0}, in = {set_state, run->context, 0};
    prompt(run, 0, PROMPT, 0);
    const size_t full = llama_state_seq_get_size(run->context, 0);
    const size_t size = plugin->save(&out, full, NULL, 0);
    uint8_t *saved = malloc(size), *damaged = malloc(size);
    assert_int_equal(plugin->save(&out, full, saved, size), size);
    kvs_reader records[MOST_RECORDS], all = {saved, size};
    int count = 0, accepted = 0;
    while (all.left) records[count++] = kvs_take_record(&all);
    for (uint64_t random = 0, i = 0; i < CASES; i++) {
        const kvs_reader record = records[random_below(&random, count)];
        const size_t start = record.bytes - saved, header = sizeof(kvs_record_header);
        const size_t reach = !start ? header + FIRST_HOLE_END : i % 2 ? record.left : header + 256;
        const size_t at = random_next(&random) % (reach < record.left ? reach : record.left);
        if (!start && at < 4) continue; /* without the magic it is llama.cpp's to read */
        memcpy(damaged, saved, size);
        damaged[start + at] ^= 1 << random_below(&random, 8);
        assert_int_equal(plugin->restore(&in, damaged, size), 0);
        assert_int_equal(plugin->restore(&in, saved, 4 + random_next(&random) % (size - 4)), 0);
        if (at < header) continue;
        seal(damaged + start, size - start);
        if (plugin->restore(&in, damaged, size) && accepted++ % 8 == 0) unseen_step(run, 0);
    }
    assert_in_range(accepted, CASES / 20, CASES * 9 / 10);
    assert_int_equal(plugin->restore(&in, saved, size), size);
    free(saved);
    free(damaged);
    step(run);
}

static void prompt_and_step(session *run) {
    prompt(run, 0, PROMPT, 0);
    step(run);
}

static void damaged_packed_state_is_refused_or_harmless(void **state) {
    (void)state;
    const setup chosen = {GGML_TYPE_F16, false, true};
    assert_true(difference(run_under("pack,window=16", chosen, damaged_prompt_cache, 1),
                           run_under("pack,window=16", chosen, prompt_and_step, 1)) < 1e-9);
}

/* The whole cache is saved, with two requests' tokens in turns. */
static void placed_whole_restore(session *run) {
    neighbours(run, 77);
    for (int chunk = 0; chunk < 250; chunk++) {
        prompt(run, 0, 2, 0);
        neighbours(run, 1);
    }
    const size_t size = llama_state_get_size(run->context);
    uint8_t *saved = malloc(size);
    assert_int_equal(llama_state_get_data(run->context, saved, size), size);
    assert_int_equal(llama_state_set_data(run->context, saved, size), size);
    free(saved);
    generate(run, 10, 0);
    step(run);
}

/* Neighbours take 40 turns in one batch, for which the plug-in must add pages. */
static void placed_crowd(session *run) {
    placed_prompt(run, 0);
    step(run);
    for (int i = 0; run->others_seed == INTERLEAVED && i < 40; i++)
        add(run, 1 + i % 2, next_position(run, 1 + i % 2) + i / 2, 3, false);
    step(run);
    step(run);
}

static void a_request_gets_the_same_wherever_its_cells_lie(void **state) {
    (void)state;
    static const char *const policies[] = {"quest,keep=0.5", "moira,gamma=0.5", "skim,gamma=0.3",
                                           "snapkv,budget=64", "pack,gamma=0.5"};
    static void (*const scenarios[])(session *) = {placed_turns,         placed_prefix,
                                                   placed_shift,         placed_restore,
                                                   placed_whole_restore, placed_crowd};
    for (size_t i = 0; i < 5 * sizeof scenarios / sizeof *scenarios; i++) {
        const char *policy = policies[i % 5];
        const setup chosen = {GGML_TYPE_F16, false, scenarios[i / 5] == placed_shift};
        for (int placement = SHIFTED; placement <= INTERLEAVED; placement++) {
            const uint64_t sparse = plugin->stats->sparse_steps;
            const double moved = difference(run_under(policy, chosen, scenarios[i / 5], ALONE),
                                            run_under(policy, chosen, scenarios[i / 5], placement));
            if (!(moved < 1e-9))
                fail_msg("%s, scenario %zu, placement %d: %g", policy, i / 5, placement, moved);
            assert_true(plugin->stats->sparse_steps > sparse);
        }
    }
}

static comparison comparisons[] = {
    {"rollback_and_clear", rollback, .chosen = {GGML_TYPE_F16, false, false}},
    {"shared_prefix", prefix_reuse, .chosen = {GGML_TYPE_F16, false, false}},
    {"copied_stream", prefix_reuse, .chosen = {GGML_TYPE_F16, true, false}},
    {"shift", context_shift, .chosen = {GGML_TYPE_F16, false, true}},
    {"shift_quantised", context_shift, .chosen = {GGML_TYPE_Q8_0, false, true}},
    {"shift_streams", context_shift, .chosen = {GGML_TYPE_F16, true, true}},
    {"restore", save_and_restore, .chosen = {GGML_TYPE_F16, false, false}},
    {"restore_streams", save_and_restore, .chosen = {GGML_TYPE_Q8_0, true, false}},
    {"many_turns", long_conversation, .chosen = {GGML_TYPE_F16, false, false}},
    {"mixed", mixed_batches, .chosen = {GGML_TYPE_F16, false, false}},
    {"mixed_streams", mixed_batches, .chosen = {GGML_TYPE_BF16, true, false}},
};

static void each_row_of_a_mixed_batch_is_classified(void **state) {
    (void)state;
    const uint64_t steps = plugin->stats->decode_steps, prompts = plugin->stats->prompt_queries;
    free(run_under("snapkv,budget=64", (setup){.cache_type = GGML_TYPE_F16}, mixed_batches, 1)
             .logits);
    const uint64_t layers = llama_model_n_layer(model);
    assert_int_equal(plugin->stats->decode_steps - steps, layers * 3 * 3);
    assert_int_equal(plugin->stats->prompt_queries - prompts, layers * (3 * PROMPT + 3 * 70));
}

static void log_errors(enum ggml_log_level level, const char *text, void *user) {
    (void)user;
    if (level == GGML_LOG_LEVEL_ERROR) print_error("%s", text);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        print_error("usage: test_cache_events PLUG-IN GGUF\n");
        return EXIT_FAILURE;
    }
    setenv("KVSKIM_CHECK_INDEX", "1", 1);
    llama_log_set(log_errors, NULL);
    llama_backend_init();
    model = llama_model_load_from_file(argv[2], llama_model_default_params());
    if (!model) return EXIT_FAILURE;
    is_latent = llama_model_n_head_kv(model) == 1;
    struct CMUnitTest against_stock[sizeof comparisons / sizeof *comparisons];
    for (size_t i = 0; i < sizeof comparisons / sizeof *comparisons; i++) {
        comparison *own = &comparisons[i];
        against_stock[i] = (struct CMUnitTest){own->name, check_scenario, .initial_state = own};
        /* llama.cpp aborts, with or without the plug-in, if it must shift a quantised MLA cache. */
        if (!is_latent || !own->chosen.shifts || own->chosen.cache_type != GGML_TYPE_Q8_0)
            own->stock = run_scenario(own->chosen, own->scenario, 1);
    }
    ggml_backend_reg_t registry = ggml_backend_load(argv[1]);
    if (!registry) return EXIT_FAILURE;
    plugin = ggml_backend_reg_get_proc_address(registry, PLUGIN_CONTROLS);
    plugin_library = dlopen(argv[1], RTLD_LAZY | RTLD_NOLOAD);

    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_request_gets_the_same_wherever_its_cells_lie),
        cmocka_unit_test(rollbacks_and_new_prompts_choose_as_if_nothing_had_been_evicted),
        cmocka_unit_test(a_restored_cache_is_evicted_once_there_are_queries),
        cmocka_unit_test(expected_attention_gets_the_models_own_rotation),
        cmocka_unit_test(packed_rows_do_not_wear_out),
        cmocka_unit_test(the_prompt_cache_keeps_packed_rows_as_they_are),
        cmocka_unit_test(damaged_packed_state_is_refused_or_harmless),
        cmocka_unit_test(each_row_of_a_mixed_batch_is_classified)};
    const int failed = cmocka_run_group_tests(against_stock, NULL, NULL) +
                       cmocka_run_group_tests(tests, NULL, NULL);
    llama_model_free(model);
    return failed;
}
