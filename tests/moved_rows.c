/* A request gets the same logits wherever its cells lie, and after its rows have been saved and
 * restored. Where a scenario is placed, others_seed is the placement. */
#include <string.h>

#include "common/record.h"
#include "random.h"
#include "scenario.h"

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

/* ---- Packed rows in saved state ---- */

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

int test_moved_rows(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_request_gets_the_same_wherever_its_cells_lie),
        cmocka_unit_test(packed_rows_do_not_wear_out),
        cmocka_unit_test(the_prompt_cache_keeps_packed_rows_as_they_are),
        cmocka_unit_test(damaged_packed_state_is_refused_or_harmless)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
