/* The store: attention over what it holds, memory given back, the archive, and failures. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/context.h"
#include "packed.h"
#include "random.h"
#include "stored.h"

static void a_store_that_evicts_nothing_is_exact(void **state) {
    (void)state;
    static const char *const policies[] = {"dense", "moira,gamma=1", "snapkv,budget=5000",
                                           "h2o,budget=5000"};
    for (int i = 0; i < 4; i++) {
        stored *self = stored_new((shape){.key_type = (kvs_type)i,
                                          .value_type = (kvs_type)i,
                                          .heads = 2,
                                          .group = 2,
                                          .key_width = 64,
                                          .value_width = 32,
                                          .values_in_keys = i == 1,
                                          .block_tokens = 16,
                                          .sinks = i == 2,
                                          .lengths = {4400},
                                          .queries = {9}},
                                  policies[i], 2);
        self->scene->reads = NULL;
        stored_feed(self, 1);
        assert_matches_oracle(self->scene);
        stored_append(self, 4300); /* past the first mapping's room */
        stored_feed(self, 9);
        assert_matches_oracle(self->scene);
        stored_evict(self, NULL);
        stored_truncate(self, 700);
        stored_feed(self, 1);
        assert_matches_oracle(self->scene);
        stored_free(self);
    }
}

static void a_store_also_runs_the_policies_that_recall(void **state) {
    (void)state;
    stored *self = stored_new((shape){.lengths = {2000}}, "quest,budget=512", 1);
    kvs_counters counters = {.size = sizeof counters};
    stored_append(self, 1999);
    stored_feed(self, 1);
    assert_ok(kvs_context_take_counters(self->context, &counters));
    float from_store[64];
    memcpy(from_store, self->scene->out, sizeof from_store);
    assert_int_equal(counters.sparse_steps, 1);
    scene_attend(self->scene, "quest,budget=512");
    assert_memory_equal(from_store, self->scene->out, sizeof from_store);
    stored_free(self);
}

/* Prompts, steps, evictions and rollbacks in a seeded order. The oracle is the full cache, masked.
 */
static void any_conversation_equals_attention_over_the_rows_held(void **state) {
    (void)state;
    static const char *const policies[] = {"snapkv,budget=40",
                                           "graphkv,base=cake,keep=0.3,heads=adaptive",
                                           "h2o,budget=50,archive=.",
                                           "pyramidkv,keep=0.2,archive=.",
                                           "graphkv,base=keydiff,budget=9,heads=adaptive,archive=.",
                                           "streaming,budget=20"};
    static const int windows[] = {0, 1, 30};
    enum { POLICIES = sizeof policies / sizeof *policies };
    for (uint64_t i = 0, seed = 1; i < POLICIES * sizeof windows / sizeof *windows; i++) {
        stored *self = stored_new((shape){.key_width = 8,
                                          .heads = 2,
                                          .group = 2,
                                          .lengths = {4000},
                                          .queries = {100},
                                          .sliding_window = windows[i / POLICIES],
                                          .seed = i},
                                  policies[i % POLICIES], 3);
        for (int turn = 0; turn < 24; turn++) {
            if (!random_below(&seed, 4))
                stored_truncate(self, self->tokens - random_below(&seed, self->tokens / 2 + 1));
            stored_feed(self, random_below(&seed, 2) ? 1 : 1 + random_below(&seed, 70));
            assert_matches_oracle(self->scene);
            if (random_below(&seed, 2)) stored_evict(self, NULL);
            if (!random_below(&seed, 8)) stored_swap_for_copy(self);
        }
        stored_free(self);
    }
}

static void a_copy_goes_on_as_the_store_would(void **state) {
    (void)state;
    static const char *const policies[] = {"moira,gamma=0.5", "cake,budget=60", "h2o,budget=60",
                                           "snapkv,budget=60,archive=."};
    for (size_t i = 0; i < sizeof policies / sizeof *policies; i++) {
        float answers[2][2 * 64];
        for (int copied = 0; copied < 2; copied++) {
            stored *self = stored_new((shape){.heads = 2, .lengths = {2000}, .queries = {500}},
                                      policies[i], 2);
            for (int turn = 0; turn < 3; turn++) {
                if (copied) stored_swap_for_copy(self);
                stored_feed(self, turn ? 5 : 500);
                if (copied) stored_swap_for_copy(self);
                stored_evict(self, NULL);
                stored_feed(self, 1);
            }
            memcpy(answers[copied], self->scene->out, sizeof *answers);
            stored_free(self);
        }
        assert_memory_equal(answers[0], answers[1], sizeof *answers);
    }
}

static void a_sliding_window_stays_exact_in_flat_memory(void **state) {
    (void)state;
    enum { WINDOW = 200, ROLLBACK = 128, SLACK = 128 };
    static const char *const policies[] = {"dense", "moira,gamma=1", "snapkv,budget=5000"};
    for (size_t i = 0; i < sizeof policies / sizeof *policies; i++) {
        stored *self = stored_new(
            (shape){.key_width = 8, .lengths = {1500}, .queries = {600}, .sliding_window = WINDOW},
            policies[i], 1);
        self->scene->reads = NULL;
        for (int count = 600; self->tokens < 1400; count = 1) {
            stored_feed(self, count);
            assert_matches_oracle(self->scene);
            if (stored_info(self, 0).eviction_due) stored_evict(self, NULL);
            assert_in_range(stored_info(self, 0).lengths[0], WINDOW, WINDOW + ROLLBACK + SLACK);
        }
        stored_evict(self, NULL);
        assert_int_equal(kvs_store_truncate(self->context, self->store, 1400 - ROLLBACK - 1),
                         KVS_ERR_UNSUPPORTED);
        assert_error_mentions(self->context, "back to 1272 tokens");
        stored_truncate(self, 1400 - ROLLBACK);
        stored_feed(self, 1);
        assert_matches_oracle(self->scene);
        stored_truncate(self, 0);
        stored_feed(self, 9);
        assert_matches_oracle(self->scene);
        stored_free(self);
    }
}

static void rows_that_left_the_window_take_none_of_the_budget(void **state) {
    (void)state;
    stored *self = stored_new((shape){.lengths = {100}, .queries = {100}, .sliding_window = 11},
                              "knorm,budget=2", 1);
    float scores[100] = {[3] = 9, [89] = 9, [90] = 2, [95] = 1};
    stored_feed(self, 100);
    stored_evict(self,
                 &(kvs_ranking){.size = sizeof(kvs_ranking), .scores = scores, .head_scores = 100});
    assert_holds_just(self, 0, (int[]){90, 95, -1});
    stored_free(self);
}

static size_t rows_resident(const stored *self) {
    const kvs_view *rows = stored_info(self, 0).rows;
    return resident_bytes(rows->keys,
                          rows->heads * (rows->key_head_stride + rows->value_head_stride));
}

static void evicted_memory_goes_back_and_stays_flat_while_generating(void **state) {
    (void)state;
    enum { PROMPT = 4096, ROW = 2 * 2 * 64 * 2, SLACK = 128 };
    stored *self = stored_new((shape){.key_type = KVS_F16,
                                      .value_type = KVS_F16,
                                      .heads = 2,
                                      .group = 4,
                                      .lengths = {2 * PROMPT},
                                      .queries = {32}},
                              "graphkv,budget=256", 1);
    const size_t rounding = 4 * sysconf(_SC_PAGESIZE);
    stored_append(self, PROMPT - 32);
    stored_feed(self, 32);
    assert_int_equal(rows_resident(self), PROMPT * ROW);
    stored_evict(self, NULL);
    assert_int_equal(stored_info(self, 0).bytes_rows, 131072);
    assert_in_range(rows_resident(self), 131072, 131072 + rounding);
    while (self->tokens < 2 * PROMPT) {
        stored_feed(self, 1);
        assert_in_range(rows_resident(self), 256 * ROW, (size_t)(256 + SLACK) * ROW + rounding);
        if (stored_info(self, 0).eviction_due) stored_evict(self, NULL);
    }
    kvs_counters counters = {.size = sizeof counters};
    assert_ok(kvs_context_take_counters(self->context, &counters));
    assert_int_equal(counters.evictions, 1 + PROMPT / SLACK);
    assert_int_equal(counters.sparse_steps, PROMPT);
    stored_free(self);
}

static void scratch_is_linear_in_the_length(void **state) {
    (void)state;
    stored *self = stored_new((shape){.key_width = 8, .lengths = {65536}, .queries = {32}},
                              "graphkv,budget=512", 1);
    assert_ok(kvs_context_set_threads(self->context, 2));
    stored_append(self, 65536 - 32);
    stored_feed(self, 32);
    stored_evict(self, NULL);
    assert_in_range(self->context->keep_scratch.capacity, 65536, 32 * 65536);
    stored_free(self);
}

static void padding_is_neither_stored_nor_scored(void **state) {
    (void)state;
    stored *self = stored_new((shape){.lengths = {6}}, "knorm,budget=2", 1);
    for (int i = 0; i < 6; i++) scene_fill_key(self->scene, 0, i, 0, (float)i);
    assert_ok(kvs_store_append(self->context, self->store, 0, &self->scene->view,
                               (int64_t[]){-1, -1, 4, 2, 5, 3}, 6));
    stored_evict(self, NULL);
    assert_int_equal(stored_info(self, 0).tokens, 4);
    assert_holds_just(self, 0, (int[]){1, 3, -1});
    stored_free(self);
}

static void assert_whole(const stored *self) {
    const kvs_store_info info = stored_info(self, self->layers - 1);
    const kvs_view *own = info.rows, *source = &self->scene->view;
    for (int head = 0; head < own->heads; head++) {
        assert_int_equal(info.lengths[head], self->tokens);
        for (int i = 0; i < self->tokens; i++) {
            assert_memory_equal((const char *)own->keys + head * own->key_head_stride +
                                    i * own->key_token_stride,
                                (const char *)source->keys + head * source->key_head_stride +
                                    i * source->key_token_stride,
                                own->key_token_stride);
            assert_memory_equal((const char *)own->values + head * own->value_head_stride +
                                    i * own->value_token_stride,
                                (const char *)source->values + head * source->value_head_stride +
                                    i * source->value_token_stride,
                                own->value_token_stride);
        }
    }
}

static const shape archived_shape = {
    .key_type = KVS_Q8_0, .heads = 4, .key_width = 128, .lengths = {2000}};

static void the_archive_brings_every_row_back_bit_for_bit(void **state) {
    (void)state;
    stored *self = stored_new(archived_shape, "knorm,budget=50,heads=adaptive,archive=.", 2);
    stored_append(self, 1000);
    stored_evict(self, NULL);
    assert_int_equal(stored_info(self, 1).bytes_archived, 20 * stored_info(self, 1).bytes_rows);
    while (self->tokens < 1300) {
        stored_feed(self, 1);
        if (stored_info(self, 0).eviction_due) stored_evict(self, NULL);
    }
    stored_append(self, 2); /* the next turn */
    assert_whole(self);
    stored_evict(self, NULL);
    stored_truncate(self, 777);
    assert_whole(self);
    stored_free(self);
}

static void sums_of_attention_outlast_a_return_from_the_archive(void **state) {
    (void)state;
    stored *self = stored_new((shape){.lengths = {500}, .queries = {500}},
                              "h2o,budget=12,window=0,archive=.", 1);
    int kept[13] = {[12] = -1};
    stored_feed(self, 500);
    stored_evict(self, NULL);
    memcpy(kept, stored_info(self, 0).positions, 12 * sizeof *kept);
    stored_truncate(self, 499);
    assert_int_equal(stored_info(self, 0).lengths[0], 499);
    stored_evict(self, NULL);
    assert_holds_just(self, 0, kept);
    stored_free(self);
}

static void the_archive_has_no_name_and_is_private(void **state) {
    (void)state;
    char folder[] = "archive-XXXXXX", policy[64];
    snprintf(policy, sizeof policy, "knorm,budget=50,archive=%s", mkdtemp(folder));
    const int next_file = dup(0);
    close(next_file);
    stored *self = stored_new(archived_shape, policy, 1);
    stored_append(self, 100);
    stored_evict(self, NULL);
    struct stat status;
    assert_int_equal(fstat(next_file, &status), 0);
    assert_true(status.st_size > 0 && status.st_nlink == 0);
    assert_int_equal(status.st_mode & 0777, 0600);
    assert_int_equal(rmdir(folder), 0);

    kvs_policy *parsed;
    assert_int_equal(kvs_policy_parse(self->context, policy, &parsed), KVS_ERR_FILE);
    assert_error_mentions(self->context, folder);
    stored_free(self);
    assert_int_equal(fstat(next_file, &status), -1);
}

static void a_file_that_cannot_grow_is_an_error_and_loses_no_row(void **state) {
    (void)state;
    stored *self = stored_new(archived_shape, "knorm,budget=50,archive=.", 1);
    struct rlimit usual;
    getrlimit(RLIMIT_FSIZE, &usual);
    stored_append(self, 2000);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){3 << 20, usual.rlim_max});
    const kvs_status status = kvs_store_evict(self->context, self->store, 0, NULL);
    setrlimit(RLIMIT_FSIZE, &usual);
    assert_int_equal(status, KVS_ERR_FILE);
    assert_error_mentions(self->context, "cannot write the archive");
    assert_whole(self);
    stored_evict(self, NULL);
    stored_truncate(self, 1999);
    assert_whole(self);
    stored_free(self);
}

#define ASSERT_REFUSED(call, status, words)                                                        \
    do {                                                                                           \
        assert_int_equal(call, status);                                                            \
        assert_error_mentions(context, words);                                                     \
        assert_whole(self);                                                                        \
    } while (0)

static void wrong_calls_are_refused_and_change_nothing(void **state) {
    (void)state;
    stored *self = stored_new((shape){.heads = 2, .lengths = {100}}, "snapkv,budget=40", 1);
    kvs_context *context = self->context;
    kvs_store *store = self->store;
    scene *source = self->scene;
    kvs_view narrow = source->view;
    kvs_batch unusual = source->batch;
    float scores[200] = {[150] = NAN};
    kvs_ranking ranking = {.size = sizeof ranking, .scores = scores, .head_scores = 100};
    narrow.key_width = 32;
    unusual.alibi_slopes = scores;
    stored_append(self, 100);
    ASSERT_REFUSED(kvs_store_append(context, store, 1, &source->view, NULL, 1), KVS_ERR_ARGUMENT,
                   "layer is 1");
    ASSERT_REFUSED(kvs_store_append(context, store, 0, &narrow, NULL, 1), KVS_ERR_ARGUMENT,
                   "differ");
    ASSERT_REFUSED(kvs_store_append(context, store, 0, &source->view, (int64_t[]){0, 100}, 2),
                   KVS_ERR_ARGUMENT, "slot 100");
    ASSERT_REFUSED(kvs_store_attend(context, store, 0, &unusual, source->out, NULL),
                   KVS_ERR_UNSUPPORTED, "ALiBi");
    ASSERT_REFUSED(kvs_store_evict(context, store, 0, NULL), KVS_ERR_ARGUMENT, "attend them first");
    ASSERT_REFUSED(kvs_store_evict(context, store, 0, &ranking), KVS_ERR_ARGUMENT,
                   "row 50 of head 1");
    ranking.head_scores = 99;
    ASSERT_REFUSED(kvs_store_evict(context, store, 0, &ranking), KVS_ERR_ARGUMENT,
                   "head_scores is 99");
    unusual.bidirectional = 1;
    unusual.query_counts = &(int32_t){101};
    ranking = (kvs_ranking){.size = sizeof ranking, .window = &unusual, .lse = scores};
    ASSERT_REFUSED(kvs_store_evict(context, store, 0, &ranking), KVS_ERR_ARGUMENT, "101 queries");
    ASSERT_REFUSED(kvs_store_truncate(context, store, -1), KVS_ERR_ARGUMENT, "tokens is -1");
    ASSERT_REFUSED(scene_try(source, "snapkv"), KVS_ERR_UNSUPPORTED, "needs a kvs_store");
    stored_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_store_that_evicts_nothing_is_exact),
        cmocka_unit_test(a_store_also_runs_the_policies_that_recall),
        cmocka_unit_test(any_conversation_equals_attention_over_the_rows_held),
        cmocka_unit_test(a_copy_goes_on_as_the_store_would),
        cmocka_unit_test(a_sliding_window_stays_exact_in_flat_memory),
        cmocka_unit_test(rows_that_left_the_window_take_none_of_the_budget),
        cmocka_unit_test(evicted_memory_goes_back_and_stays_flat_while_generating),
        cmocka_unit_test(scratch_is_linear_in_the_length),
        cmocka_unit_test(padding_is_neither_stored_nor_scored),
        cmocka_unit_test(the_archive_brings_every_row_back_bit_for_bit),
        cmocka_unit_test(sums_of_attention_outlast_a_return_from_the_archive),
        cmocka_unit_test(the_archive_has_no_name_and_is_private),
        cmocka_unit_test(a_file_that_cannot_grow_is_an_error_and_loses_no_row),
        cmocka_unit_test(wrong_calls_are_refused_and_change_nothing)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
