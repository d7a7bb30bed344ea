/* Packed rows in a store: its memory, its rollbacks, and recall behind a keeper. */
#include <math.h>

#include "api/store.h"
#include "packed.h"

enum { ROWS = 1000 };

/* As the system sees it. */
static size_t store_bytes(const stored *self) {
    const kvs_pack *pack = self->store->sequence.pack;
    const kvs_view *rows = stored_info(self, 0).rows;
    const size_t row_bytes = rows->key_token_stride + rows->value_token_stride + 8;
    return resident_bytes(rows->keys, row_bytes * rows->heads * rows->block_tokens) +
           segment_bytes(pack->layers) +
           resident_bytes(pack->layers[0].homes, pack->layers[0].tokens * sizeof(kvs_home));
}

static void a_store_never_holds_a_full_cache_and_gives_memory_back(void **state) {
    (void)state;
    enum { TOKENS = 8192, CHUNK = 256, FULL = TOKENS * 4 * 256 };
    stored *self =
        stored_new((shape){KVS_F16, KVS_F16, .heads = 4, .lengths = {TOKENS}}, "pack", 1);
    while (self->tokens < TOKENS) { /* with no call to evict */
        stored_append(self, CHUNK - 1);
        stored_feed(self, 1);
        assert_true(store_bytes(self) < 0.36 * FULL);
    }
    stored_evict(self, NULL);
    assert_true(store_bytes(self) < 0.32 * FULL);
    const double reported = (double)stored_info(self, 0).bytes_resident;
    assert_true(fabs(reported / (double)store_bytes(self) - 1) < 0.02);
    stored_truncate(self, TOKENS / 8);
    assert_true(store_bytes(self) < 0.06 * FULL);
    stored_free(self);
}

/* A prefix grows by two tokens at a time, before a tail that is taken back. */
static void rollbacks_leave_no_slivers(void **state) {
    (void)state;
    static const char *const policies[] = {"pack", "streaming,budget=64,recall=skim"};
    for (int i = 0; i < 2; i++) {
        stored *self = stored_new((shape){.heads = 2, .lengths = {ROWS}}, policies[i], 1);
        for (int prefix = 200; prefix < 500; prefix += 2) {
            stored_truncate(self, prefix);
            stored_append(self, prefix + 250 - self->tokens);
            stored_feed(self, 1);
            stored_evict(self, NULL);
            const kvs_packed *layer = self->store->sequence.pack->layers;
            assert_int_equal(layer->pages_held, kvs_divide_up(layer->tokens_held, PAGE));
        }
        stored_free(self);
    }
}

static void a_sliding_window_is_not_packed(void **state) {
    (void)state;
    stored *self = stored_new((shape){.lengths = {ROWS}, .sliding_window = 400}, "pack", 1);
    stored_append(self, ROWS - 2);
    stored_feed(self, 1);
    stored_evict(self, NULL);
    stored_feed(self, 1);
    assert_true(stored_info(self, 0).bytes_packed == 0 && stored_info(self, 0).lengths[0] < 600);
    self->scene->reads = NULL;
    assert_matches_oracle(self->scene);
    stored_free(self);
}

static void a_keeper_keeps_the_rows_that_cannot_be_packed(void **state) {
    (void)state;
    stored *self =
        stored_new((shape){.heads = 2, .lengths = {ROWS}}, "streaming,budget=64,recall=skim", 1);
    scene_fill_value(self->scene, 0, 500, 1, 1e6F);
    stored_append(self, ROWS);
    stored_evict(self, NULL);
    assert_true(stored_holds(self, 0, 0, 500) && stored_holds(self, 0, 1, 500));
    const kvs_store_info info = stored_info(self, 0);
    assert_int_equal(info.lengths[0], 65);
    const double share =
        5.0 / 32 + 0.128; /* the codes, with no queries; then the kept rows, grids and homes */
    assert_true(info.bytes_resident < share * ROWS * 2 * 512 && !info.bytes_archived);
    stored_free(self);
}

static bool is_after_cut(const scene *self, int head, int position) {
    (void)head;
    return position >= *(const int *)self->user;
}

/* With gamma near 1, a step is attention over the kept rows and the others as they are coded. */
static void a_store_recalls_each_row_once_from_a_hosts_pack(void **state) {
    (void)state;
    static const char policy[] = "knorm,budget=100,recall=skim,gamma=0.999999";
    const shape rows = {KVS_F16, KVS_F16, .heads = 2, .group = 2, .lengths = {ROWS}};
    for (int cut = 0; cut <= 70; cut += 70) { /* the host has lost that many, into a packed page */
        scene *host = scene_new(rows), *coded = scene_new(rows);
        stored *self = stored_new(rows, policy, 1);
        scene_pack(host, policy);
        scene_pack(coded, policy);
        scene_unpack(coded);
        int32_t slots[ROWS];
        for (int i = cut; i < ROWS; i++) slots[i - cut] = i;
        kvs_view view = host->view;
        view.slot_map = slots;
        view.block_tokens = ROWS - cut;
        assert_ok(kvs_store_recall_from(self->context, self->store, 0, &view));
        assert_ok(kvs_store_append(self->context, self->store, 0, &view, NULL, ROWS - cut));
        assert_ok(kvs_store_evict(self->context, self->store, 0, NULL));
        const kvs_store_info info = stored_info(self, 0);
        assert_true(info.lengths[0] == 100 && !info.bytes_packed);
        assert_ok(
            kvs_store_attend(self->context, self->store, 0, &coded->batch, coded->out, coded->lse));
        coded->user = &cut;
        coded->reads = is_after_cut;
        assert_matches_oracle(coded);
        assert_int_equal(kvs_store_copy(self->context, self->store, &(kvs_store *){0}),
                         KVS_ERR_UNSUPPORTED);
        stored_free(self);
        scene_free_packed(host);
        scene_free_packed(coded);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_store_never_holds_a_full_cache_and_gives_memory_back),
        cmocka_unit_test(rollbacks_leave_no_slivers),
        cmocka_unit_test(a_sliding_window_is_not_packed),
        cmocka_unit_test(a_keeper_keeps_the_rows_that_cannot_be_packed),
        cmocka_unit_test(a_store_recalls_each_row_once_from_a_hosts_pack)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
