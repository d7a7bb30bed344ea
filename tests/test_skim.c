/* skim: its codes and their scan, the rows that it reads, and recall=skim behind a keeper. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cache/index.h"
#include "kernels/half.h"
#include "packed.h"
#include "random.h"
#include "revealed.h"
#include "unrounded.h"

enum { ROWS = 2048 };

static size_t out_bytes(const scene *self) {
    return sizeof(float) * self->total_queries * self->batch.query_heads * self->view.value_width;
}

static float *copy_of_out(const scene *self) {
    return memcpy(malloc(out_bytes(self)), self->out, out_bytes(self));
}

static double decoded_key(const kvs_code_shape *codes, const uint8_t *entry, int row, int column,
                          double *step) {
    const uint16_t *halves = (const uint16_t *)entry;
    const kvs_matrix keys = kvs_keys_of(codes);
    *step = kvs_from_half(halves[codes->dim + column]);
    return kvs_from_half(halves[column]) +
           *step * kvs_code_at(&keys, entry + codes->codes_at, column, row);
}

/* Checks page 1 of the first sequence against its keys, and returns the sum of its weights. */
static double check_weights(const scene *self, const kvs_code_shape *codes, const uint8_t *entry,
                            const float *query, uint64_t rows, const float *weights) {
    const int size = kvs_min(self->view.block_tokens, PAGE);
    double sum = 0;
    for (int row = 0; row < codes->rows; row++) {
        double estimate = 0, exact = 0, peak = 0, step;
        for (int i = 0; row < size && i < self->view.key_width; i++) {
            const double key = scene_key(self, 0, size + row, 0, i);
            const double decoded = decoded_key(codes, entry, row, i, &step);
            assert_true(fabs(key - decoded) <= step / 2 + 0.002);
            estimate += query[i] * decoded;
            exact += query[i] * key;
            peak = fmax(peak, fabs(query[i] * step));
        }
        const double logit = log((double)weights[row]), rounding = peak * sqrt(codes->dim) / 8;
        if (!(rows >> row & 1)) {
            assert_true(weights[row] == 0);
        } else if (!codes->certified) {
            assert_true(logit >= estimate - rounding && logit <= estimate + rounding + 0.06);
        } else {
            assert_true(logit >= exact && logit <= estimate + peak * codes->dim);
        }
        sum += weights[row];
    }
    return sum;
}

static void every_tier_weighs_rows_as_their_codes_say(void **state) {
    (void)state;
    static const int widths[] = {1, 20, 32, 64, 100, 160, 256}, blocks[] = {0, 16, 40};
    for (int seed = 0; seed < 84; seed++) {
        const int width = widths[seed % 7], lanes = 1 + seed / 21;
        scene *self = scene_new((shape){.key_type = seed % 5 * (width % 32 == 0),
                                        .key_width = width,
                                        .block_tokens = blocks[seed % 3],
                                        .lengths = {4 * PAGE},
                                        .seed = seed});
        const char *builder = kvs_kernels_name(seed / 2 % 3);
        if (builder) kvs_context_set_kernels(self->context, builder);
        scene_attend(self, seed % 2 ? "skim" : "skim,certify=0.1");
        const int size = kvs_min(self->view.block_tokens, PAGE);
        const uint8_t *entry = kvs_index_entry(
            self->index, 0, kvs_index_page(self->index, (int)scene_slot(self, 0, size)));
        const kvs_code_shape coded = kvs_code_shape_of(&self->view, seed % 2 == 0), *codes = &coded;
        const uint64_t rows =
            kvs_low_bits(size) & (seed % 4 ? UINT64_MAX : random_next(&self->random));
        /* Numbers of one sign and size come nearest to overflowing a 16-bit sum. */
        float queries[KVS_QUAD * MOST_KEY_WIDTH] = {0}, weights[KVS_QUAD][PAGE], mass[KVS_QUAD];
        for (int i = 0; i < lanes * width; i++)
            queries[i / width * codes->dim + i % width] =
                0.3F * (i < width ? 1 : random_signed(&self->random));
        for (const kvs_kernels *const *tier = kvs_tiers; *tier; tier++) {
            if (!(*tier)->runs_here()) continue;
            (*tier)->scan_codes(&(kvs_scan){codes, (const uint8_t *[]){entry, entry, entry}, &rows,
                                            queries, (float[KVS_QUAD]){0}, 0},
                                &(kvs_weights){weights[0], PAGE, lanes, 1, codes->rows}, mass);
            for (int lane = 0; lane < lanes; lane++) {
                const double sum = check_weights(
                    self, codes, entry, queries + (size_t)lane * codes->dim, rows, weights[lane]);
                assert_true(!codes->certified ? fabs(mass[lane] / sum - 1) < 1e-5
                                              : mass[lane] < sum);
            }
        }
        scene_free(self);
    }
}

static double mean_left_out(const scene *self, int query) {
    double sum = 0, weights[ROWS];
    for (int head = 0; head < self->batch.query_heads; head++)
        sum -= expm1(self->lse[query * self->batch.query_heads + head] -
                     oracle_weights(self, query, head, weights));
    return sum / self->batch.query_heads;
}

static void it_leaves_out_about_the_mass_that_gamma_allows(void **state) {
    (void)state;
    static const shape shapes[] = {
        {.heads = 3, .group = 4, .key_type = KVS_F16, .value_type = KVS_F16},
        {.heads = 2, .group = 7, .key_type = KVS_Q8_0, .value_type = KVS_Q4_0, .masked = true},
        {.heads = 4, .key_width = 80, .value_width = 24, .block_tokens = 16, .sinks = true},
        {.heads = 4, .group = 2, .key_type = KVS_BF16, .softcap = 20, .sliding_window = 1500},
        {.group = 16, .key_width = 160, .value_width = 128, .values_in_keys = true}};
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
        shape wanted = shapes[i];
        wanted.lengths[0] = ROWS - 5;
        scene *self = scene_new(wanted);
        scale_queries(self, 2.5F);
        for (int tier = 0; kvs_kernels_name(tier); tier++) {
            kvs_context_set_kernels(self->context, kvs_kernels_name(tier));
            double left_out = 0;
            for (int threads = 1; threads <= 5; threads += 2) {
                kvs_context_set_threads(self->context, threads);
                const kvs_counters counters = scene_attend(self, "skim,gamma=0.95");
                assert_true(counters.bytes_read - counters.bytes_summarized <
                            counters.bytes_dense * 0.8);
                assert_true(threads == 1 || fabs(mean_left_out(self, 0) - left_out) < 1e-3);
                left_out = mean_left_out(self, 0);
                if (left_out < 0.025 || left_out > 0.1)
                    fail_msg("shape %zu left out %g", i, left_out);
            }
        }
        scene_free(self);
    }
}

static void one_key_is_found_in_a_page_of_others(void **state) {
    (void)state;
    scene *self =
        scene_new((shape){.value_width = ROWS, .heads = 2, .group = 4, .lengths = {ROWS}});
    reveal_weights(self);
    scale_queries(self, 1.7F);
    for (int head = 0; head < 8; head++) plant_needle(self, 100 + 211 * head, head, 4.5F);
    assert_int_equal(scene_attend(self, "skim,gamma=0.9").sparse_steps, 1);
    for (int head = 0; head < 8; head++)
        assert_true(revealed_weights(self, 0, head)[100 + 211 * head] > 0.9);
    scene_free(self);
}

/* The other rows alone would be flat, and the key is no longer than theirs. */
static void a_dominant_key_in_any_page_spares_the_other_rows(void **state) {
    (void)state;
    scene *self = scene_new((shape){.key_type = KVS_F16, .value_type = KVS_F16, .lengths = {ROWS}});
    int32_t rows_read;
    self->batch.rows_read = &rows_read;
    scale_queries(self, 0.85F);
    assert_int_equal(scene_attend(self, "skim").fallbacks[KVS_FALLBACK_FLAT], 1);
    for (int position = 7; position < ROWS; position += PAGE) {
        plant_needle(self, position, 0, 4.5F);
        kvs_index_invalidate(self->context, self->index, position, 1);
        scene_attend(self, "skim");
        if (rows_read > ROWS / 8) fail_msg("page %d: %d rows", position / PAGE, rows_read);
        scene_redraw(self, 0, position);
        kvs_index_invalidate(self->context, self->index, position, 1);
    }
    scene_free(self);
}

static void unread_rows_count_as_their_pages_mean(void **state) {
    (void)state;
    scene *self = scene_new((shape){.value_width = ROWS, .group = 5, .lengths = {ROWS}});
    reveal_weights(self);
    for (int tier = 0; kvs_kernels_name(tier); tier++) {
        kvs_context_set_kernels(self->context, kvs_kernels_name(tier));
        scene_attend(self, "skim,gamma=0.6");
        assert_true(mean_left_out(self, 0) > 0.3);
        for (int head = 0; head < 5; head++) {
            double weights[ROWS], error = 0;
            oracle_weights(self, 0, head, weights);
            for (int first = 0; first < ROWS; first += PAGE) {
                double difference = 0;
                for (int row = first; row < first + PAGE; row++)
                    difference += revealed_weights(self, 0, head)[row] - weights[row];
                error += fabs(difference);
            }
            assert_true(error < 0.1);
        }
    }
    scene_free(self);
}

static void a_flat_head_reads_every_row_and_its_codes_once(void **state) {
    (void)state;
    scene *self = scene_new(
        (shape){.key_type = KVS_F16, .value_type = KVS_F16, .heads = 4, .lengths = {8192}});
    int32_t rows_read[4];
    self->batch.rows_read = rows_read;
    scale_queries(self, 0.1F);
    scene_attend(self, "skim");
    const kvs_counters flat = scene_attend(self, "skim");
    assert_matches_oracle(self);
    assert_int_equal(flat.fallbacks[KVS_FALLBACK_FLAT], 1);
    assert_in_range(flat.bytes_read, flat.bytes_dense + 1,
                    flat.bytes_dense + kvs_index_bytes(self->index));

    for (int i = 0; i < 3 * 64; i++) self->queries[i] *= 30;
    assert_int_equal(scene_attend(self, "skim").sparse_steps, 1);
    assert_true(rows_read[0] < 2000 && rows_read[3] == 8192);
    assert_true((double)kvs_index_bytes(self->index) < 0.16 * (double)flat.bytes_dense);
    scene_free(self);
}

/* As in granite-3.1-1b-a400m's first layer. One query head of the second KV head has such logits.
 */
static void a_head_whose_logits_are_too_large_for_the_codes_reads_every_row(void **state) {
    (void)state;
    scene *self = scene_new((shape){.heads = 2, .group = 5, .lengths = {ROWS}});
    int32_t rows_read[2];
    self->batch.rows_read = rows_read;
    scale_queries(self, 4);
    for (int i = 9 * 64; i < 10 * 64; i++) self->queries[i] *= 10;
    scene_attend(self, "skim");
    assert_true(rows_read[0] < ROWS / 2 && rows_read[1] == ROWS);
    scene_free(self);
}

/* Heads 1 and 2 are flat, and the others sharp to different degrees. */
static void a_head_chooses_alone_as_it_does_among_others(void **state) {
    (void)state;
    enum { HEADS = 5, GROUP = 2, FLOATS = GROUP * 64 };
    static const float sharpness[HEADS] = {4, 0.1F, 0.1F, 1.3F, 2.2F};
    static const char *const policies[] = {"skim", "skim,certify=0.05"};
    scene *self = scene_new((shape){.heads = HEADS, .group = GROUP, .lengths = {ROWS}});
    for (int i = 0; i < HEADS * FLOATS; i++) self->queries[i] *= sharpness[i / FLOATS];
    for (int i = 0; i < 2; i++) {
        int32_t together[HEADS], alone;
        self->batch.rows_read = together;
        scene_attend(self, policies[i]);
        assert_true(together[0] < ROWS / 2 && together[1] == ROWS && together[2] == ROWS);
        for (int head = 0; head < HEADS; head++) {
            scene rank = *self;
            float out[FLOATS];
            rank.view.heads = rank.shape.heads = 1;
            rank.view.keys = (const char *)self->view.keys + head * self->view.key_head_stride;
            rank.view.values =
                (const char *)self->view.values + head * self->view.value_head_stride;
            rank.batch.queries += (size_t)head * FLOATS;
            rank.batch.query_heads = GROUP;
            rank.batch.rows_read = &alone;
            rank.out = out;
            assert_ok(kvs_index_create(self->context, self->view.blocks, self->view.block_tokens,
                                       &rank.index));
            assert_ok(scene_try(&rank, policies[i]));
            kvs_index_free(rank.index);
            assert_int_equal(alone, together[head]);
            for (int j = 0; j < FLOATS; j++)
                assert_true(fabsf(out[j] - self->out[head * FLOATS + j]) < 1e-5F);
        }
    }
    scene_free(self);
}

static void drafts_get_what_single_steps_would(void **state) {
    (void)state;
    enum { DRAFTS = 8, LENGTH = 10 * PAGE + 3, FLOATS = 6 * 64 };
    scene *self = scene_new((shape){.heads = 2,
                                    .group = 3,
                                    .sequences = 2,
                                    .lengths = {LENGTH, LENGTH},
                                    .queries = {DRAFTS, DRAFTS + 1}});
    scale_queries(self, 2);
    kvs_context_set_threads(self->context, 1);
    const kvs_counters counters = scene_attend(self, "skim");
    assert_int_equal(counters.sparse_steps, DRAFTS);
    assert_int_equal(counters.prompt_queries, DRAFTS + 1);
    float *together = copy_of_out(self);
    assert_int_equal(scene_attend(self, "skim,drafts=0").decode_steps, 0);
    assert_matches_oracle(self);
    assert_memory_equal(together + (size_t)DRAFTS * FLOATS, self->out + (size_t)DRAFTS * FLOATS,
                        sizeof(float) * (DRAFTS + 1) * FLOATS);

    self->batch.sequences = self->shape.queries[0] = 1;
    for (size_t i = 0; i < DRAFTS; i++) {
        self->shape.lengths[0] = LENGTH - DRAFTS + 1 + (int)i;
        self->batch.queries = self->queries + i * FLOATS;
        scene_attend(self, "skim");
        assert_memory_equal(self->out, together + i * FLOATS, sizeof(float) * FLOATS);
    }
    free(together);
    scene_free(self);
}

static void numbers_that_the_codes_cannot_hold_are_read(void **state) {
    (void)state;
    static const char *const policies[] = {"skim", "skim,certify=0.1"};
    for (int i = 0; i < 2; i++) {
        scene *self = scene_new((shape){.lengths = {ROWS}});
        plant_needle(self, 1000, 0, 100); /* its weight is past the scan's range */
        scene_attend(self, policies[i]);
        assert_matches_oracle(self);
        plant_needle(self, 500, 0, 1e7F);
        kvs_index_invalidate(self->context, self->index, 500, 1);
        scene_attend(self, policies[i]);
        assert_matches_oracle(self);
        scene_poison(self, 0, 700);
        kvs_index_invalidate(self->context, self->index, 700, 1);
        scene_attend(self, policies[i]);
        assert_true(isnan(self->out[0]));
        scene_free(self);
    }
}

static void check_index_catches_an_unreported_value(void **state) {
    (void)state;
    scene *self = scene_new((shape){.lengths = {ROWS}});
    self->context->options.check_index = 1;
    scene_attend(self, "skim");
    scene_attend(self, "skim");
    scene_fill_value(self, 0, 700, 0, 5);
    assert_int_equal(scene_try(self, "skim"), KVS_ERR_STALE_INDEX);
    scene_free(self);
}

/* ---- auto ---- */

enum { AUTO_ROWS = 4096 };

static void auto_is_skim_on_long_steps_and_exact_on_the_rest(void **state) {
    (void)state;
    enum { FLOATS = 2 * 64 };
    scene *self = scene_new((shape){.key_type = KVS_F16,
                                    .group = 2,
                                    .sequences = 3,
                                    .lengths = {AUTO_ROWS, AUTO_ROWS - 1, AUTO_ROWS + 9},
                                    .queries = {1, 1, 2}});
    scale_queries(self, 2);
    kvs_context_set_threads(self->context, 1);
    const kvs_counters counters = scene_attend(self, "auto");
    assert_int_equal(counters.sparse_steps, 1);
    assert_int_equal(counters.fallbacks[KVS_FALLBACK_SHORT], 1);
    assert_int_equal(counters.prompt_queries, 2);
    float *chosen = copy_of_out(self);
    scene_attend(self, "skim");
    assert_memory_equal(chosen, self->out, sizeof(float) * FLOATS);
    scene_attend(self, "dense");
    assert_memory_equal(chosen + FLOATS, self->out + FLOATS, sizeof(float) * 3 * FLOATS);
    free(chosen);
    scene_free(self);
}

static void auto_scans_no_head_whose_sample_is_flat(void **state) {
    (void)state;
    enum { GROUP = 6 };
    scene *self =
        scene_new((shape){KVS_Q8_0, KVS_Q8_0, .heads = 2, .group = GROUP, .lengths = {AUTO_ROWS}});
    scene_fill_queries(self, 0);
    const kvs_counters skimmed = scene_attend(self, "skim"), sampled = scene_attend(self, "auto");
    assert_true(skimmed.bytes_read > skimmed.bytes_dense);
    assert_int_equal(sampled.bytes_read, sampled.bytes_dense);
    assert_int_equal(sampled.fallbacks[KVS_FALLBACK_FLAT], 1);
    assert_matches_oracle(self);

    for (int i = 0; i < GROUP * 64; i++) self->queries[i] = 12 * random_signed(&self->random);
    int32_t rows_read[2];
    self->batch.rows_read = rows_read;
    scene_attend(self, "auto");
    assert_true(rows_read[0] < AUTO_ROWS / 2 && rows_read[1] == AUTO_ROWS);
    scene_free(self);
}

static void auto_builds_no_codes_that_it_will_not_use(void **state) {
    (void)state;
    static const shape shapes[] = {{.sliding_window = 2048},
                                   {.key_type = KVS_Q4_0},
                                   {.value_type = KVS_Q4_0},
                                   {.block_tokens = 16},
                                   {.value_width = 32, .values_in_keys = true}};
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
        shape wanted = shapes[i];
        wanted.lengths[0] = AUTO_ROWS;
        scene *self = scene_new(wanted);
        scale_queries(self, 2);
        const size_t bytes = kvs_index_bytes(self->index);
        const kvs_counters counters = scene_attend(self, "auto");
        assert_int_equal(counters.fallbacks[i ? KVS_FALLBACK_NO_INDEX : KVS_FALLBACK_SHORT], 1);
        assert_int_equal(kvs_index_bytes(self->index), bytes);
        assert_matches_oracle(self);
        assert_int_equal(scene_attend(self, "skim").sparse_steps, 1);
        scene_free(self);
    }
}

/* ---- recall=skim ---- */

static void assert_scored_all(stored *self) {
    const scene *source = self->scene;
    for (int head = 0; head < source->batch.query_heads; head++) {
        const double left_out =
            -expm1(source->lse[head] - oracle_weights(source, 0, head, (double[ROWS]){0}));
        if (fabs(left_out) > 1e-5 + source->logit_slack)
            fail_msg("head %d left out %g", head, left_out);
    }
}

static void assert_read_all(stored *self) { assert_matches_oracle(self->scene); }

/* No row counts twice, and none is left out of the softmax. */
static void assert_recalls(stored *self) {
    scene *source = self->scene;
    int32_t rows_read[KVS_MAX_KV_HEADS] = {0};
    kvs_counters counters = {.size = sizeof counters};
    kvs_context_take_counters(self->context, &counters);
    source->batch.rows_read = rows_read;
    stored_feed(self, 1);
    source->batch.rows_read = NULL;
    kvs_context_take_counters(self->context, &counters);
    assert_int_equal(counters.sparse_steps, self->layers);
    int64_t recalled = 0;
    for (int head = 0; head < source->shape.heads; head++)
        recalled += rows_read[head] - stored_info(self, 0).lengths[head];
    if (!source->shape.sliding_window)
        assert_int_equal(counters.rows_recalled, recalled * self->layers);
    stored_with_packed_rows(self, assert_scored_all);
}

static void recall_brings_back_what_a_keeper_dropped(void **state) {
    (void)state;
    static const shape shapes[] = {
        {.heads = 3, .group = 2},
        {.heads = 2, .key_width = 96, .key_type = KVS_Q8_0, .sliding_window = 900},
        {.group = 4, .key_width = 160, .value_width = 128, .values_in_keys = true}};
    static const char *const policies[] = {"graphkv,budget=100,heads=adaptive,recall=skim",
                                           "knorm,keep=0.1,recall=skim,archive=.",
                                           "streaming,budget=64,recall=skim,gamma=0.99"};
    for (int i = 0; i < 9; i++) {
        shape wanted = shapes[i % 3];
        wanted.lengths[0] = ROWS;
        wanted.queries[0] = 32;
        stored *self = stored_new(wanted, policies[i / 3], 2);
        self->scene->reads = NULL;
        self->context->kernels = unrounded_tier();
        scale_queries(self->scene, 3);
        stored_append(self, 1300);
        stored_feed(self, 32);
        stored_evict(self, NULL);
        assert_true(stored_info(self, 0).lengths[0] < 400);
        assert_recalls(self);
        while (!stored_info(self, 0).eviction_due) stored_feed(self, 1);
        stored_evict(self, NULL);
        stored_swap_for_copy(self);
        assert_recalls(self);

        /* Other rows take the place of archived ones, and one of them draws all the attention. */
        stored_truncate(self, 1000);
        plant_needle(self->scene, 1100, 0, 3.5F);
        stored_append(self, 400);
        stored_feed(self, 32);
        stored_with_packed_rows(self, assert_read_all);
        stored_evict(self, NULL);
        assert_recalls(self);
        stored_free(self);
    }
}

static void recall_takes_nothing_from_outside_the_window(void **state) {
    (void)state;
    stored *self = stored_new((shape){.lengths = {ROWS}, .queries = {2}, .sliding_window = 1000},
                              "knorm,budget=64,recall=skim,gamma=0.8", 1);
    scene *source = self->scene;
    scene_fill_value(source, 0, 990, 0, 3e4F);
    stored_append(self, 1999);
    stored_feed(self, 1);
    stored_evict(self, NULL);
    stored_feed(self, 1);
    assert_true(fabsf(source->out[0]) < 1);
    stored_truncate(self, 1990);
    stored_feed(self, 2);
    assert_true(fabsf(source->out[0]) < 1);
    stored_free(self);
}

static void wrong_settings_are_refused(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"skim,certify=0.01,gamma=0.9", "not both"},    {"skim,certify=0.99", "may be left out"},
        {"snapkv,gamma=0.9", "needs recall=skim"},      {"snapkv,recall=sketch", "none, skim"},
        {"vestige,recall=skim", "sketch, sound, none"}, {"moira,recall=skim", "no key 'recall'"}};
    scene *self = scene_new((shape){.lengths = {1}});
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        kvs_policy *policy;
        assert_int_equal(kvs_policy_parse(self->context, cases[i][0], &policy), KVS_ERR_ARGUMENT);
        assert_error_mentions(self->context, cases[i][1]);
    }
    scene_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_tier_weighs_rows_as_their_codes_say),
        cmocka_unit_test(it_leaves_out_about_the_mass_that_gamma_allows),
        cmocka_unit_test(one_key_is_found_in_a_page_of_others),
        cmocka_unit_test(a_dominant_key_in_any_page_spares_the_other_rows),
        cmocka_unit_test(unread_rows_count_as_their_pages_mean),
        cmocka_unit_test(a_flat_head_reads_every_row_and_its_codes_once),
        cmocka_unit_test(a_head_whose_logits_are_too_large_for_the_codes_reads_every_row),
        cmocka_unit_test(a_head_chooses_alone_as_it_does_among_others),
        cmocka_unit_test(drafts_get_what_single_steps_would),
        cmocka_unit_test(numbers_that_the_codes_cannot_hold_are_read),
        cmocka_unit_test(check_index_catches_an_unreported_value),
        cmocka_unit_test(auto_is_skim_on_long_steps_and_exact_on_the_rest),
        cmocka_unit_test(auto_scans_no_head_whose_sample_is_flat),
        cmocka_unit_test(auto_builds_no_codes_that_it_will_not_use),
        cmocka_unit_test(recall_brings_back_what_a_keeper_dropped),
        cmocka_unit_test(recall_takes_nothing_from_outside_the_window),
        cmocka_unit_test(wrong_settings_are_refused)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
