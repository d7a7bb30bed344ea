/* Dense steps and kept lists, against the oracle. */
#include <math.h>

#include "device_scene.h"

static void check(scene *host) {
    device_scene *self = device_new(host, "dense");
    device_attend(self);
    REQUIRE(scene_matches(host, true));
    REQUIRE(self->counters.bytes_read == self->counters.bytes_dense);
    device_free(self);
}

static void every_shape_equals_the_oracle(void) {
    static const int widths[][2] = {{64, 64}, {128, 128}, {256, 256}, {8, 8},
                                    {40, 80}, {96, 24},   {192, 128}};
    static const int groups[] = {1, 3, 4, 5, 7, 8, 9, 16}, blocks[] = {0, 16, 64, 7, 128};
    for (int seed = 0; seed < 56; seed++)
        check(half_scene((shape){.key_type = seed / 7 % 2 ? KVS_F16 : KVS_BF16,
                                 .key_width = widths[seed % 7][0],
                                 .value_width = widths[seed % 7][1],
                                 .heads = 1 + seed % 2,
                                 .group = groups[seed % 8],
                                 .block_tokens = blocks[seed % 5],
                                 .layout = seed % 3,
                                 .sequences = 3,
                                 .lengths = {1 + seed, 150 + 3 * seed, seed % 4 * 64},
                                 .sinks = seed % 4 == 1,
                                 .softcap = seed % 5 == 2 ? 3 : 0,
                                 .sliding_window = seed % 6 == 3 ? 100 : 0,
                                 .seed = seed}));
}

static void shares_cross_long_empty_and_many_lists(void) {
    check(half_scene((shape){.heads = 2,
                             .group = 2,
                             .block_tokens = 64,
                             .sequences = 8,
                             .lengths = {0, 5000, 1, 0, 0, 129, 700, 0}}));
    check(half_scene(
        (shape){.key_width = 8, .heads = 50, .sequences = 6, .lengths = {70, 0, 3, 200, 0, 64}}));
    check(half_scene((shape){.sequences = 2}));
}

static void sums_are_f32_and_no_number_stands_for_infinity(void) {
    scene *many = half_scene((shape){.key_type = KVS_F16, .lengths = {4096}});
    for (int row = 0; row < 4096; row++) {
        scene_fill_key(many, 0, row, 0, 0);
        scene_fill_value(many, 0, row, 0, 100);
    }
    check(many);
    scene *low = half_scene((shape){.key_type = KVS_F16, .lengths = {2}});
    scene_fill_queries(low, 1);
    for (int row = 0; row < 2; row++) {
        scene_fill_key(low, 0, row, 0, -7500);
        scene_fill_value(low, 0, row, 0, (float)(1 + 2 * row));
    }
    device_scene *self = device_new(low, "dense");
    device_attend(self);
    REQUIRE(low->out[0] == 2 && fabsf(low->lse[0] + 60000) < 1);
    device_free(self);
}

static void wrong_lengths_and_blocks_stay_inside_the_cache(void) {
    scene *host =
        half_scene((shape){.block_tokens = 64, .sequences = 3, .lengths = {320, 320, 320}});
    device_scene *self = device_new(host, "moira");
    copy_to_device(self->batch.lengths, (int32_t[]){1 << 30, -5, 320}, 3 * sizeof(int32_t));
    copy_to_device(self->batch.block_table + 11, (int32_t[]){-9, 1 << 30}, 2 * sizeof(int32_t));
    device_attend(self);
    REQUIRE(isnan(host->out[0]) && isnan(host->out[64]) && isfinite(host->out[128]));
    device_free(self);
}

enum { KEPT_HEADS = 3, KEPT_ROWS = 700, EVICTED_AT = 650 };

static bool was_kept(const scene *self, int head, int position) {
    const kvs_store_info *info = self->user;
    for (int i = 0; i < info->lengths[head]; i++) {
        if (info->positions[head * info->rows->block_tokens + i] == position) return true;
    }
    return position >= EVICTED_AT;
}

static void it_attends_the_rows_that_a_store_kept(void) {
    scene *host = half_scene(
        (shape){.heads = KEPT_HEADS, .group = 2, .block_tokens = 16, .lengths = {KEPT_ROWS}});
    device_scene *self = device_new(host, "dense");
    kvs_context *context = host->context;
    kvs_policy_free(self->policy);
    REQUIRE(
        !kvs_policy_parse(context, "graphkv,base=knorm,budget=90,heads=adaptive", &self->policy));
    kvs_store *store;
    kvs_store_info info = {.size = sizeof info};
    REQUIRE(!kvs_store_create(context, self->policy, 1, &store));
    for (int row = 0; row < EVICTED_AT; row++)
        REQUIRE(!kvs_store_append(context, store, 0, &host->view,
                                  &(int64_t){scene_slot(host, 0, row)}, 1));
    REQUIRE(!kvs_store_evict(context, store, 0, NULL));
    REQUIRE(!kvs_store_describe(context, store, 0, &info));
    REQUIRE(info.lengths[0] != info.lengths[1] || info.lengths[0] != info.lengths[2]);
    REQUIRE(device_launch(self) == KVS_ERR_ARGUMENT);

    host->reads = was_kept;
    host->user = &info;
    for (int i = 0; i < KEPT_HEADS * KEPT_ROWS; i++) {
        if (!was_kept(host, i % KEPT_HEADS, i / KEPT_HEADS))
            scene_fill_value(host, 0, i / KEPT_HEADS, i % KEPT_HEADS, NAN);
    }
    device_refresh(self);
    kvs_cuda_batch *batch = &self->batch;
    batch->kept_width = info.rows->block_tokens;
    batch->kept =
        device_copy_of(self, info.positions, sizeof(int32_t) * KEPT_HEADS * batch->kept_width);
    batch->kept_lengths = device_copy_of(self, info.lengths, sizeof(int32_t) * KEPT_HEADS);
    batch->evicted_at = device_copy_of(self, &info.evicted_at, sizeof(int32_t));
    device_attend(self);
    REQUIRE(scene_matches(host, true));
    REQUIRE(self->rows_read[1] == info.lengths[1] + KEPT_ROWS - EVICTED_AT);
    REQUIRE(self->counters.sparse_steps == 1);
    kvs_store_free(store);
    device_free(self);
}

const device_test exact_tests[] = {TEST(every_shape_equals_the_oracle),
                                   TEST(shares_cross_long_empty_and_many_lists),
                                   TEST(sums_are_f32_and_no_number_stands_for_infinity),
                                   TEST(wrong_lengths_and_blocks_stay_inside_the_cache),
                                   TEST(it_attends_the_rows_that_a_store_kept),
                                   {0}};
