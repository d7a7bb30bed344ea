/* Everything that llama.cpp does to its cache, on a model named on the command line.
 *
 * Each scenario runs on stock llama.cpp, under `dense`, and through a store that keeps every row;
 * their logits must agree. Then it runs under policies that always leave rows out.
 * KVSKIM_CHECK_INDEX is on, so a write that the plug-in missed makes the batch fail.
 */
#include <dlfcn.h>
#include <math.h>

#include "scenario.h"

/* The last is only for a model with an MLA cache. */
static const char *const sparse_policies[] = {"quest,keep=0.6", "graphkv,base=cake,budget=64",
                                              "vestige,block=128,recall=none"};
static bool is_latent;
static void *plugin_library;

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
        cmocka_unit_test(rollbacks_and_new_prompts_choose_as_if_nothing_had_been_evicted),
        cmocka_unit_test(a_restored_cache_is_evicted_once_there_are_queries),
        cmocka_unit_test(expected_attention_gets_the_models_own_rotation),
        cmocka_unit_test(each_row_of_a_mixed_batch_is_classified)};
    const int failed = cmocka_run_group_tests(against_stock, NULL, NULL) +
                       cmocka_run_group_tests(tests, NULL, NULL) + test_moved_rows();
    llama_model_free(model);
    return failed;
}
