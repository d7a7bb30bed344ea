/* auto is pack where the library may hold the rows, and skims the host's rows elsewhere. */
#include <string.h>

#include "numbers.h"
#include "packed.h"

enum { ROWS = 4400, CHUNK = 200, STEPS = 20 };

static size_t out_bytes(const scene *self) {
    return sizeof(float) * self->total_queries * self->batch.query_heads * self->view.value_width;
}

static stored *sharp_store(shape wanted, const char *policy) {
    wanted.lengths[0] = ROWS;
    wanted.queries[0] = CHUNK;
    stored *self = stored_new(wanted, policy, 1);
    const size_t count =
        (size_t)CHUNK * self->scene->batch.query_heads * self->scene->view.key_width;
    for (size_t i = 0; i < count; i++) self->scene->queries[i] *= 2;
    return self;
}

static kvs_counters take_counters(kvs_context *context) {
    kvs_counters counters = {.size = sizeof counters};
    assert_ok(kvs_context_take_counters(context, &counters));
    return counters;
}

static void a_store_gives_packs_results_and_memory(void **state) {
    (void)state;
    static const char *const pairs[][2] = {{"auto", "pack"}, {"auto,skip=0.1", "pack,skip=0.1"}};
    for (kvs_type type = KVS_F32; type <= KVS_BF16; type++) {
        const shape rows = {type, type, .heads = 2, .group = 2};
        stored *own = sharp_store(rows, pairs[type % 2][0]);
        stored *pack = sharp_store(rows, pairs[type % 2][1]);
        for (int step = 0; own->tokens < ROWS - STEPS; step++) { /* chunks, drafts and steps */
            const int count = own->tokens < ROWS - 2 * CHUNK ? CHUNK : 1 + step % 9;
            stored_feed(own, count);
            stored_feed(pack, count);
            assert_memory_equal(own->scene->out, pack->scene->out, out_bytes(own->scene));
            assert_int_equal(stored_info(own, 0).eviction_due, stored_info(pack, 0).eviction_due);
            assert_int_equal(stored_info(own, 0).bytes_resident,
                             stored_info(pack, 0).bytes_resident);
        }
        const kvs_counters counted = take_counters(own->context),
                           same = take_counters(pack->context);
        assert_memory_equal(&counted, &same, sizeof same);
        assert_true(counted.logits_rounded && stored_info(own, 0).lengths[0] < 5 * PAGE);
        stored_free(own);
        stored_free(pack);
    }
}

static void a_view_that_has_a_pack_gives_packs_results(void **state) {
    (void)state;
    static const char *const policies[] = {"auto", "pack"};
    scene *both[2];
    for (int i = 0; i < 2; i++) {
        both[i] = scene_new((shape){KVS_F16, KVS_F16, .sequences = 3, .lengths = {ROWS, 700, ROWS},
                                    .queries = {1, 4, CHUNK}});
        scene_pack(both[i], policies[i]);
        assert_int_equal(scene_attend(both[i], policies[i]).sparse_steps, 5);
    }
    assert_memory_equal(both[0]->out, both[1]->out, out_bytes(both[0]));
    assert_int_equal(kvs_index_bytes(both[0]->index), kvs_index_bytes(both[1]->index));
    for (int i = 0; i < 2; i++) {
        kvs_pack_free(both[i]->view.pack);
        scene_free(both[i]);
    }
}

static void a_store_keeps_the_rows_that_pack_refuses_or_leaves(void **state) {
    (void)state;
    static const struct {
        shape rows;
        const char *steps;
    } cases[] = {
        {{.key_type = KVS_Q8_0}, "skim"},   {{.key_width = 1056, .value_width = 32}, "skim"},
        {{.sliding_window = 4200}, "skim"}, {{.masked = true}, "skim"},
        {{.bidirectional = true}, "skim"},  {{.alibi = true}, "dense"},
        {{.key_type = KVS_Q4_0}, "dense"},  {{.value_width = 32, .values_in_keys = true}, "dense"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        stored *both[] = {sharp_store(cases[i].rows, "auto"),
                          sharp_store(cases[i].rows, cases[i].steps)};
        for (int j = 0; j < 2; j++) {
            stored_append(both[j], ROWS - 2);
            stored_feed(both[j], 1);
            stored_evict(both[j], NULL);
            stored_feed(both[j], 1);
        }
        assert_memory_equal(both[0]->scene->out, both[1]->scene->out, out_bytes(both[0]->scene));
        assert_int_equal(take_counters(both[0]->context).sparse_steps,
                         strcmp(cases[i].steps, "skim") == 0 ? 2 : 0);
        assert_int_equal(stored_info(both[0], 0).bytes_packed, 0);
        assert_int_equal(stored_info(both[0], 0).bytes_rows, stored_info(both[1], 0).bytes_rows);
        for (int j = 0; j < 2; j++) stored_free(both[j]);
    }
}

static void attend(stored *self) {
    scene *source = self->scene;
    if (kvs_store_attend(self->context, self->store, 0, &source->batch, source->out, source->lse))
        fail_msg("%s", kvs_context_error(self->context));
}

static void attend_bidirectionally(stored *self) {
    self->scene->batch.bidirectional = self->scene->shape.bidirectional = true;
    attend(self);
    assert_matches_oracle(self->scene);
}

static void attend_packed_tokens_again(stored *self) {
    self->scene->total_queries = self->scene->shape.queries[0] = 5 * PAGE;
    attend(self);
    assert_matches_oracle(self->scene);
}

/* The oracle has the rows as their codes stood for them. */
static void a_batch_that_pack_refuses_unpacks_the_layer(void **state) {
    (void)state;
    void (*const batches[])(stored *) = {attend_bidirectionally, attend_packed_tokens_again};
    for (int i = 0; i < 2; i++) {
        stored *self =
            stored_new((shape){.heads = 2, .lengths = {1000}, .queries = {5 * PAGE}}, "auto", 1);
        scene_fill_value(self->scene, 0, 300, 1, 1e6F); /* it stays exact, among packed rows */
        stored_append(self, 900);
        stored_feed(self, 2);
        stored_evict(self, NULL);
        assert_true(stored_packs(self, 0, 299) && !stored_packs(self, 0, 300));
        kvs_batch bad = self->scene->batch;
        bad.bidirectional = 1;
        bad.scale = 0;
        assert_int_equal(
            kvs_store_attend(self->context, self->store, 0, &bad, self->scene->out, NULL),
            KVS_ERR_ARGUMENT);
        assert_true(stored_packs(self, 0, 299));
        stored_with_packed_rows(self, batches[i]);
        stored_evict(self, NULL);
        stored_append(self, 90);
        const kvs_store_info info = stored_info(self, 0);
        assert_true(info.lengths[1] == info.tokens && !info.bytes_packed && !info.eviction_due);
        stored_free(self);
    }
}

static void mla_rows_are_not_packed_in_a_view(void **state) {
    (void)state;
    scene *self = scene_new((shape){.value_width = 32, .values_in_keys = true, .lengths = {700}});
    kvs_policy *policy;
    assert_ok(kvs_policy_parse(self->context, "auto", &policy));
    assert_false(kvs_pack_suits(policy, &self->view));
    assert_ok(kvs_pack_create(self->context, policy, 1, &self->view.pack));
    assert_int_equal(scene_try(self, "auto"), KVS_ERR_UNSUPPORTED);
    assert_error_mentions(self->context, "auto packs no MLA rows");
    kvs_pack_free(self->view.pack);
    kvs_policy_free(policy);
    scene_free(self);
}

/* Packs a scene's rows as restored ones, which may wait for their queries, and returns the bytes
 * before those. */
static size_t pack_restored(scene *self, bool waits) {
    kvs_policy *policy;
    kvs_view *view = &self->view;
    kvs_pack_info info = {.size = sizeof info};
    assert_ok(kvs_policy_parse(self->context, "auto", &policy));
    assert_ok(kvs_pack_create(self->context, policy, 1, &view->pack));
    kvs_policy_free(policy);
    assert_ok(kvs_pack_forget(self->context, view->pack, 0, 0, ROWS, true));
    if (waits) assert_ok(kvs_pack_restored(self->context, view, NULL, ROWS, NULL));
    assert_ok(kvs_pack_describe(self->context, view->pack, 0, &info));
    for (int token = 0; token < ROWS; token++) {
        if (kvs_pack_holds(view->pack, 0, token)) scene_poison(self, 0, token);
    }
    assert_ok(kvs_pack_age_for(self->context, view, &self->batch, NULL, ROWS, NULL));
    return info.bytes_resident;
}

static void restored_keys_wait_for_their_queries(void **state) {
    (void)state;
    enum { HEADS = 2, WIDTH = 64, NUMBERS = ROWS * HEADS * WIDTH };
    static uint16_t keys[2][NUMBERS];
    kvs_pack_info info[2] = {{.size = sizeof *info}, {.size = sizeof *info}};
    for (int waits = 0; waits < 2; waits++) {
        scene *self = scene_new((shape){KVS_F16, KVS_F16, .heads = HEADS, .lengths = {ROWS}});
        for (int i = 0; i < WIDTH; i++) self->queries[i] *= 1000; /* no bits serve head 0 */
        const double share = (double)pack_restored(self, waits) / (2.0 * sizeof *keys);
        assert_true(waits ? share > 0.6 && share < 0.65 : share == 0);
        kvs_pack *pack = self->view.pack;
        assert_ok(kvs_pack_read(self->context, pack, 0, 0, ROWS, keys[waits], NULL));
        assert_ok(kvs_pack_describe(self->context, pack, 0, &info[waits]));
        int32_t first;
        assert_ok(kvs_pack_age_for(self->context, &self->view, &self->batch, NULL, ROWS, &first));
        assert_int_equal(first, ROWS);
        kvs_pack_free(pack);
        scene_free(self);
    }
    assert_memory_equal(keys[0], keys[1], sizeof *keys);
    assert_true(info[1].tokens == info[0].tokens && info[0].tokens > ROWS - 5 * PAGE);
    assert_true(info[1].bytes_resident < 1.01 * (double)info[0].bytes_resident);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_store_gives_packs_results_and_memory),
        cmocka_unit_test(a_view_that_has_a_pack_gives_packs_results),
        cmocka_unit_test(a_store_keeps_the_rows_that_pack_refuses_or_leaves),
        cmocka_unit_test(a_batch_that_pack_refuses_unpacks_the_layer),
        cmocka_unit_test(mla_rows_are_not_packed_in_a_view),
        cmocka_unit_test(restored_keys_wait_for_their_queries)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
