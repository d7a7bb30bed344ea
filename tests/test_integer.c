/* Integer prefill on every tier, against dense, which check_kernels.c holds to the oracle. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/context.h"
#include "packed.h"
#include "tiers.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

enum { ROWS = 1120, CHUNK = 32, TILE = 2 * PAGE };

/* For a scene's rows and queries, rounding moves a logit by 0.02 and a weight by 2% more, and a
 * value by 1%. These bound the mean over query heads of |out - dense| / |dense|, and the worst. */
static const double mean_error = 0.04, worst_error = 0.15;

static size_t lanes_of(const scene *self) {
    return (size_t)self->total_queries * self->batch.query_heads;
}

/* The outputs, and then the lse. */
static float *copy_results(const scene *self) {
    const size_t lanes = lanes_of(self), floats = lanes * self->view.value_width;
    float *copy = malloc((floats + lanes) * sizeof *copy);
    memcpy(copy, self->out, floats * sizeof *copy);
    memcpy(copy + floats, self->lse, lanes * sizeof *copy);
    return copy;
}

/* `slack` multiplies the bounds on the output. Frees the results. */
static void assert_near_dense(scene *self, float *results, double slack, double most_lse_error) {
    const size_t lanes = lanes_of(self), width = self->view.value_width;
    double mean = 0;
    scene_attend(self, "dense");
    for (size_t lane = 0; lane < lanes; lane++) {
        double off = 0, size = 0;
        for (size_t i = lane * width; i < (lane + 1) * width; i++) {
            off += pow(results[i] - self->out[i], 2);
            size += pow(self->out[i], 2);
        }
        const double lse_error = fabs((double)results[lanes * width + lane] - self->lse[lane]);
        if (!(sqrt(off / size) <= slack * worst_error && lse_error <= most_lse_error))
            fail_msg("seed %d, lane %zu: off by %g, and %g in lse", (int)self->shape.seed, lane,
                     sqrt(off / size), lse_error);
        mean += sqrt(off / size) / (double)lanes;
    }
    if (mean > slack * mean_error)
        fail_msg("seed %d: off by %g in the mean", (int)self->shape.seed, mean);
    free(results);
}

static void check(scene *self, const char *policy, double most_lse_error) {
    assert_true(scene_attend(self, policy).logits_rounded > 0);
    assert_near_dense(self, copy_results(self), 1, most_lse_error);
}

static const shape shapes[] = {
    {.key_width = 32, .lengths = {1025}, .queries = {CHUNK}},
    {.key_type = KVS_F16,
     .value_type = KVS_F16,
     .heads = 3,
     .group = 3,
     .lengths = {1200},
     .queries = {37}},
    {.key_type = KVS_BF16,
     .key_width = 40,
     .value_width = 24,
     .lengths = {1100},
     .queries = {1100}},
    {.key_type = KVS_Q8_0,
     .value_type = KVS_Q4_0,
     .key_width = 96,
     .lengths = {1183},
     .queries = {50},
     .sinks = true},
    {.key_width = 128,
     .value_width = 96,
     .group = 2,
     .lengths = {ROWS},
     .queries = {33},
     .softcap = 3},
    {.key_width = 32, .group = 17, .block_tokens = 100, .lengths = {ROWS}, .queries = {CHUNK}},
    {.key_width = 32,
     .heads = 2,
     .layout = HEAD_MAJOR,
     .lengths = {1700},
     .queries = {200},
     .sliding_window = 1100},
    {.key_width = 32,
     .heads = 2,
     .block_tokens = 64,
     .sequences = 5,
     .lengths = {300, 1300, 1500, 1090, 900},
     .queries = {1, 40, 5, 64, 40}}};

static scene *open_shape(int number, int threads) {
    shape wanted = shapes[number];
    wanted.seed = number;
    scene *self = open_scene(wanted, threads);
    const int unseen =
        wanted.sliding_window ? wanted.lengths[0] - wanted.queries[0] - wanted.sliding_window : 0;
    for (int i = 0; i < unseen; i++) scene_poison(self, 0, i);
    return self;
}

static void chunks_of_every_shape_stay_near_dense(void **state) {
    (void)state;
    for (int i = 0; i < COUNT(shapes); i++) {
        scene *self = open_shape(i, 1 + i % 3);
        check(self, "auto,skip=0", worst_error);
        scene_free(self);
    }
}

/* Equal logits are not rounded, so one row more or less would show in the lse. */
static void each_visible_row_counts_once(void **state) {
    (void)state;
    for (int i = 0; i < COUNT(shapes); i++) {
        scene *self = open_shape(i, 3 - i % 3);
        scene_fill_queries(self, 0);
        check(self, "auto", 1e-4);
        scene_free(self);
    }
}

static void other_chunks_and_policies_stay_exact(void **state) {
    (void)state;
    static const struct {
        const char *policy;
        shape shape;
    } cases[] = {{"auto", {.lengths = {ROWS}, .queries = {CHUNK - 1}}},
                 {"auto", {.lengths = {1024}}},
                 {"auto", {.sliding_window = 1024}},
                 {"auto", {.masked = true}},
                 {"auto", {.alibi = true}},
                 {"auto", {.bidirectional = true}},
                 {"auto", {.block_tokens = 16}},
                 {"auto", {.value_width = 16, .values_in_keys = true}},
                 {"skim", {.seed = 0}},
                 {"moira", {.seed = 0}},
                 {"quest,budget=64", {.seed = 0}}};
    for (int i = 0; i < COUNT(cases); i++) {
        shape wanted = cases[i].shape;
        wanted.key_width = 32;
        if (!wanted.lengths[0]) wanted.lengths[0] = ROWS;
        if (!wanted.queries[0]) wanted.queries[0] = CHUNK;
        scene *self = open_scene(wanted, 2);
        assert_int_equal(scene_attend(self, cases[i].policy).logits_rounded, 0);
        float *results = copy_results(self);
        scene_attend(self, "dense");
        assert_memory_equal(results, self->out,
                            lanes_of(self) * self->view.value_width * sizeof(float));
        free(results);
        scene_free(self);
    }
}

static void the_chunk_size_matters_less_than_the_rounding(void **state) {
    (void)state;
    enum { QUERIES = 192, WIDTH = 32 };
    static const int sizes[] = {CHUNK, 51, QUERIES / 2};
    for (int number = 0; number < COUNT(sizes); number++) {
        const int size = sizes[number];
        scene *self = open_scene(
            (shape){.key_width = WIDTH, .lengths = {ROWS + QUERIES}, .queries = {QUERIES}}, 2);
        for (int i = 0; i < QUERIES * WIDTH; i++) self->queries[i] *= 2;
        scene_attend(self, "dense");
        float *dense = copy_results(self);
        assert_true(scene_attend(self, "auto").logits_skipped > 0);
        float *whole = copy_results(self);
        double errors[2] = {0};
        for (int first = 0; first < QUERIES; first += size) {
            self->batch.queries = self->queries + (size_t)first * WIDTH;
            self->shape.queries[0] = kvs_min(size, QUERIES - first);
            self->shape.lengths[0] = ROWS + first + self->shape.queries[0];
            scene_attend(self, "auto");
            for (int i = 0; i < self->shape.queries[0] * WIDTH; i++) {
                errors[0] += pow(self->out[i] - whole[first * WIDTH + i], 2);
                errors[1] += pow(dense[first * WIDTH + i] - whole[first * WIDTH + i], 2);
            }
        }
        assert_true(errors[0] < errors[1] / 4);
        free(dense);
        free(whole);
        scene_free(self);
    }
}

/* ---- Skipping ---- */

/* Half of the far rows have value 1 and a logit that falls, and the rest -1 and no weight. Skipped
 * rows count as their tile's mean, which is 0, so the output is the share that PV read. */
static void skipped_rows_hold_at_most_skip_and_keep_their_mass(void **state) {
    (void)state;
    enum { FAR_END = PAGE + 7 * TILE };
    const double skip = 0.2;
    scene *self = open_scene((shape){.key_width = 1, .lengths = {ROWS}, .queries = {CHUNK}}, 1);
    scene_fill_queries(self, 1);
    int wholly_skipped = 0;
    for (int step = 0; step < 12; step++) {
        for (int row = 0; row < ROWS; row++) {
            const bool far = row >= PAGE && row < FAR_END, weighs = row / 8 % 2;
            scene_fill_key(self, 0, row, 0, !far ? 0 : (weighs ? 0 : -20) - (float)step / 2);
            scene_fill_value(self, 0, row, 0, !far ? 0 : weighs ? 1 : -1);
        }
        scene_attend(self, "dense");
        const double share = self->out[0], lse = self->lse[0];
        const kvs_counters counters = scene_attend(self, "auto,skip=0.2");
        assert_true(self->out[0] >= share - skip && self->out[0] <= 1.05 * share);
        assert_true(fabs(self->lse[0] - lse) <= 0.05 * share);
        assert_true(2 * counters.logits_skipped >= counters.logits_rounded);
        if (share > skip / 4) continue;
        assert_int_equal(counters.logits_skipped, counters.logits_rounded);
        wholly_skipped++;
    }
    assert_true(wholly_skipped > 2);
    scene_free(self);
}

static void a_row_that_one_query_attends_is_read(void **state) {
    (void)state;
    enum { WIDTH = CHUNK, STRIDE = 29 };
    scene *self = open_scene((shape){.key_width = WIDTH, .lengths = {ROWS}, .queries = {CHUNK}}, 2);
    scene_fill_queries(self, 0);
    for (int query = 0; query < CHUNK; query++) {
        float key[WIDTH] = {0};
        key[query] = 4;
        self->queries[query * WIDTH + query] = 30;
        scene_set_key(self, 0, PAGE + query * STRIDE, 0, key);
        scene_fill_value(self, 0, PAGE + query * STRIDE, 0, 2 + (float)query / 8);
    }
    const kvs_counters counters = scene_attend(self, "auto,skip=1");
    assert_true(counters.logits_skipped > counters.logits_rounded / 3);
    for (int i = 0; i < CHUNK * WIDTH; i++)
        assert_true(fabs(self->out[i] - 2 - floor((double)i / WIDTH) / 8) < 0.06);
    scene_free(self);
}

/* ---- Extreme inputs ---- */

/* Every product has the same sign and the largest size, which fills a tier's 16-bit sums. */
static void sums_do_not_overflow(void **state) {
    (void)state;
    scene *self = open_scene((shape){.lengths = {ROWS}, .queries = {CHUNK}}, 1);
    for (int row = 0; row < ROWS; row++) {
        scene_fill_key(self, 0, row, 0, row / 16 % 2 ? 1 : -1);
        scene_fill_value(self, 0, row, 0, row / 16 % 2 ? 1 : -1);
    }
    for (int i = 0; i < CHUNK * 64; i++) self->queries[i] = i / 64 % 2 ? 0.25F : -0.25F;
    check(self, "auto,skip=0", 0.05);
    scene_free(self);
}

/* Models' keys have a few such channels, where their queries are small. */
static void large_channels_do_not_swamp_the_rest(void **state) {
    (void)state;
    enum { WIDTH = 64 };
    scene *self = open_scene((shape){.lengths = {ROWS}, .queries = {CHUNK}}, 1);
    for (int row = 0; row < ROWS; row++) {
        float key[WIDTH];
        for (int i = 0; i < WIDTH; i++) key[i] = (float)scene_key(self, 0, row, 0, i);
        key[3] += 200;
        key[40] *= 4;
        scene_set_key(self, 0, row, 0, key);
    }
    for (int query = 0; query < CHUNK; query++) self->queries[query * WIDTH + 40] /= 4;
    check(self, "auto,skip=0", worst_error);
    scene_free(self);
}

static void a_far_nan_reaches_its_own_head_alone(void **state) {
    (void)state;
    enum { WIDTH = 32 };
    for (int i = 0; i < 4; i++) {
        scene *self = open_scene(
            (shape){.key_width = WIDTH, .heads = 2, .lengths = {ROWS}, .queries = {CHUNK}}, 2);
        (i % 2 ? scene_fill_key : scene_fill_value)(self, 0, i < 2 ? 70 : 501, 1, NAN);
        scene_attend(self, "auto");
        for (int at = 0; at < CHUNK * 2 * WIDTH; at++)
            assert_int_equal(!isfinite(self->out[at]), at / WIDTH % 2);
        scene_free(self);
    }
}

/* ---- Packed pages ---- */

static void packed_pages_stay_near_dense_on_their_dequantised_rows(void **state) {
    (void)state;
    static const char *const policies[] = {"pack,skip=0,key_bits=6,value_bits=6",
                                           "pack,skip=0,key_bits=4,value_bits=2,window=0",
                                           "pack,skip=0,key_bits=6,value_bits=6,window=500"};
    static const float frequencies[] = {1, 0.3F, 0.1F, 0.03F};
    for (int i = 0; i < 6; i++) {
        const bool latent = i % 2;
        scene *self = open_scene((shape){.key_width = latent ? 72 : 64,
                                         .value_width = 64,
                                         .values_in_keys = latent,
                                         .heads = 2 - latent,
                                         .group = 1 + 2 * latent,
                                         .lengths = {ROWS + 9 * i},
                                         .queries = {CHUNK + i},
                                         .seed = i},
                                 1 + i % 2);
        self->shape.lengths[0] -= self->total_queries;
        scene_pack(self, policies[i % 3]);
        self->shape.lengths[0] += self->total_queries;
        int32_t shifts[2 * ROWS] = {0};
        for (int token = 300; token < COUNT(shifts); token++) shifts[token] = -77;
        const kvs_rotation rotation = {sizeof rotation, frequencies, latent ? 64 : 0,
                                       COUNT(frequencies), latent};
        if (i >= 3)
            assert_ok(
                kvs_pack_shift(self->context, &self->view, &rotation, shifts, self->positions));
        assert_true(scene_attend(self, policies[i % 3]).logits_rounded >=
                    lanes_of(self) * (ROWS - 4 * TILE));
        float *results = copy_results(self);
        scene_unpack(self);
        kvs_pack_free(self->view.pack);
        self->view.pack = NULL;
        assert_near_dense(self, results, 1, worst_error);
        scene_free(self);
    }
}

/* Against exact attention on the original rows, in steps, drafts, short chunks and long ones. Keys
 * span 2 in 63 steps and a scaled query's norm is sqrt 12, so a logit moves by 2 / 63. A value
 * moves by a step over sqrt 12, which is 1 / 63 of its size. */
static void packed_mla_rows_stay_near_exact_attention(void **state) {
    (void)state;
    static const int queries[] = {1, 4, 16, CHUNK};
    for (int i = 0; i < COUNT(queries); i++) {
        const shape wanted = {KVS_F16,
                              .key_width = 576,
                              .value_width = 512,
                              .values_in_keys = true,
                              .group = i < 2 ? 16 : 3,
                              .lengths = {ROWS},
                              .queries = {queries[i]},
                              .seed = i};
        scene *self = open_scene(wanted, 1 + i % 2), *original = open_scene(wanted, 1);
        scene_pack(self, "pack,skip=0,window=40");
        const kvs_counters counters = scene_attend(self, "pack,skip=0,window=40");
        assert_int_equal(counters.logits_rounded > 0, queries[i] == CHUNK);
        assert_true(2 * counters.bytes_read <= counters.bytes_dense);
        const double slack = hypot(1, hypot(2.0 / 63, 1.0 / 63) / mean_error);
        assert_near_dense(original, copy_results(self), slack, worst_error);
        kvs_pack_free(self->view.pack);
        scene_free(self);
        scene_free(original);
    }
}

/* The short chunk needs more KV heads at a time than the long one, to give each thread work. */
static void a_short_sequence_does_not_multiply_a_long_ones_tiles(void **state) {
    (void)state;
    size_t bytes[2];
    for (int i = 0; i < 2; i++) {
        scene *self = open_scene((shape){.key_width = 32,
                                         .heads = 2,
                                         .sequences = 1 + i,
                                         .lengths = {8000, ROWS},
                                         .queries = {2 * CHUNK, CHUNK}},
                                 4);
        scene_pack(self, "pack");
        scene_attend(self, "pack");
        bytes[i] = self->context->step_scratch.used;
        kvs_pack_free(self->view.pack);
        scene_free(self);
    }
    assert_true(bytes[1] < bytes[0] + bytes[0] / 8);
}

/* ---- Stores ---- */

/* A store that has attended a chunk in integers, after a prompt that it could pack. */
static stored *prefilled_store(const char *policy, kvs_type type) {
    if (!tier->runs_here()) skip();
    stored *self = stored_new((shape){type, .key_width = 32, .lengths = {ROWS}, .queries = {CHUNK}},
                              policy, 1);
    assert_ok(kvs_context_set_kernels(self->context, tier->name));
    stored_append(self, ROWS - CHUNK - 1);
    stored_feed(self, 1); /* a layer is not packed before its first batch */
    stored_evict(self, NULL);
    stored_feed(self, CHUNK);
    kvs_counters counters = {.size = sizeof counters};
    assert_ok(kvs_context_take_counters(self->context, &counters));
    assert_true(counters.logits_rounded >= (uint64_t)CHUNK * (ROWS - 3 * TILE));
    self->scene->reads = NULL; /* the oracle attends packed rows too */
    return self;
}

/* Leaves the scene's results as they were. */
static void assert_near_oracle(scene *self, double slack) {
    scene reference = *self;
    reference.out = copy_results(self);
    reference.lse = reference.out + lanes_of(self) * self->view.value_width;
    reference.logit_slack = reference.value_slack = 0;
    assert_near_dense(&reference, copy_results(self), slack, slack * worst_error);
    assert_matches_oracle(&reference);
    free(reference.out);
}

static void assert_only_rounded(stored *self) { assert_near_oracle(self->scene, 1); }

static void a_store_rounds_its_prompts(void **state) {
    (void)state;
    stored *self = prefilled_store("auto,skip=0", KVS_Q8_0); /* which it does not pack */
    assert_only_rounded(self);
    stored_free(self);
}

/* On the dequantised rows, only integer prefill's rounding is left. On the original rows, a grid of
 * n steps adds an independent error of a step over sqrt 12. Keys span 2 and a scaled query's norm
 * is sqrt 12, so a logit moves by 2 / n. Hadamard-rotated values peak within 3 standard deviations,
 * so a value moves by sqrt 3 / n of its size. */
static void a_packed_store_adds_only_its_quantisation_error(void **state) {
    (void)state;
    static const struct { int key, value; } bits[] = {{6, 6}, {5, 4}, {4, 6}, {6, 3}};
    for (int i = 0; i < COUNT(bits); i++) {
        char policy[64];
        snprintf(policy, sizeof policy, "pack,skip=0,window=0,key_bits=%d,value_bits=%d",
                 bits[i].key, bits[i].value);
        stored *self = prefilled_store(policy, KVS_F32);
        assert_true(stored_packs(self, 0, ROWS - 2 * TILE));
        stored_with_packed_rows(self, assert_only_rounded);
        const double added =
            hypot(2.0 / ((1 << bits[i].key) - 1), sqrt(3) / ((1 << bits[i].value) - 1));
        assert_near_oracle(self->scene, hypot(1, added / mean_error));
        stored_free(self);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(chunks_of_every_shape_stay_near_dense),
        cmocka_unit_test(each_visible_row_counts_once),
        cmocka_unit_test(other_chunks_and_policies_stay_exact),
        cmocka_unit_test(the_chunk_size_matters_less_than_the_rounding),
        cmocka_unit_test(skipped_rows_hold_at_most_skip_and_keep_their_mass),
        cmocka_unit_test(a_row_that_one_query_attends_is_read),
        cmocka_unit_test(sums_do_not_overflow),
        cmocka_unit_test(large_channels_do_not_swamp_the_rest),
        cmocka_unit_test(a_far_nan_reaches_its_own_head_alone),
        cmocka_unit_test(packed_pages_stay_near_dense_on_their_dequantised_rows),
        cmocka_unit_test(packed_mla_rows_stay_near_exact_attention),
        cmocka_unit_test(a_short_sequence_does_not_multiply_a_long_ones_tiles),
        cmocka_unit_test(a_store_rounds_its_prompts),
        cmocka_unit_test(a_packed_store_adds_only_its_quantisation_error)};
    int failed = 0;
    while (next_tier()) {
        failed += cmocka_run_group_tests_name(tier->name, tests, NULL, NULL);
    }
    return failed != 0;
}
