/* With a slot_map, what a sequence reads and returns does not depend on where its tokens lie. */
#include <math.h>
#include <string.h>

#include "revealed.h"

enum { HEADS = 2, GROUP = 3, ROWS = 48 * PAGE, CELLS = 4 * ROWS, MOST_QUERIES = 40 };

static int shifted(int token) { return token + 37; }
static int interleaved(int token) { return 4 * token + 1; }
static int in_runs(int token) { return token + token / 50 * 3; }
static int backwards(int token) { return CELLS - 1 - token; }

/* The other cells hold NaN. */
static void *scatter(const void *rows, size_t stride, const int32_t *slot_map) {
    char *cells = memset(test_malloc(CELLS * stride), 0xFF, CELLS * stride);
    for (size_t i = 0; i < ROWS; i++)
        memcpy(cells + slot_map[i] * stride, (const char *)rows + i * stride, stride);
    return cells;
}

static void compare(scene *alone, int (*cell_of)(int token), const char *policy) {
    static int32_t slot_map[ROWS], table[ROWS / PAGE];
    static float out[MOST_QUERIES * HEADS * GROUP * 64];
    for (int i = 0; i < ROWS; i++) slot_map[i] = cell_of(i), table[i / PAGE] = i / PAGE;
    scene moved = *alone;
    void *keys = scatter(alone->view.keys, alone->view.key_token_stride, slot_map),
         *values = scatter(alone->view.values, alone->view.value_token_stride, slot_map);
    moved.view.keys = keys;
    moved.view.values = values;
    moved.view.slot_map = slot_map;
    moved.view.blocks = moved.batch.table_width = ROWS / PAGE;
    moved.view.block_tokens = PAGE;
    moved.batch.block_table = table;
    moved.out = out;
    assert_int_equal(kvs_index_create(alone->context, ROWS / PAGE, PAGE, &moved.index), KVS_OK);

    kvs_index_invalidate(alone->context, alone->index, 0, ROWS); /* so both build summaries */
    const kvs_counters expected = scene_attend(alone, policy), found = scene_attend(&moved, policy);
    assert_int_equal(found.bytes_read, expected.bytes_read);
    assert_int_equal(found.sparse_steps, alone->total_queries == 1 && strcmp(policy, "dense") != 0);
    for (int i = 0; i < alone->total_queries * HEADS * GROUP * 64; i++)
        assert_true(fabsf(out[i] - alone->out[i]) < 1e-5F);
    kvs_index_free(moved.index);
    test_free(keys), test_free(values);
}

static void scattered_tokens_give_what_contiguous_ones_do(void **state) {
    (void)state;
    static const char *const policies[] = {"dense", "moira,gamma=0.5", "quest,budget=512", "skim",
                                           "skim,certify=0.5"};
    int (*const placements[])(int) = {shifted, interleaved, in_runs, backwards};
    for (int kind = 0; kind < 4; kind++) {
        const kvs_type type = kind % 2 ? KVS_Q8_0 : KVS_F16;
        scene *alone = scene_new((shape){.key_type = type,
                                         .value_type = type,
                                         .heads = HEADS,
                                         .group = GROUP,
                                         .lengths = {ROWS},
                                         .queries = {kind < 2 ? 1 : MOST_QUERIES}});
        scale_queries(alone, 4);
        for (size_t i = 0; i < sizeof policies / sizeof *policies; i++) {
            for (size_t j = 0; j < sizeof placements / sizeof *placements; j++)
                compare(alone, placements[j], policies[i]);
        }
        scene_free(alone);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scattered_tokens_give_what_contiguous_ones_do)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
