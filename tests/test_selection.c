/* Which pages the lossy policies read, and how the index follows writes. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/cut.h"
#include "random.h"
#include "scene_asserts.h"

enum { MOST_PAGES = 64, MOST_HEADS = 3, WIDTH = 32 };

typedef struct pages {
    bool read[MOST_HEADS][MOST_PAGES];
} pages;

static bool reads_listed(const scene *self, int head, int position) {
    return ((const pages *)self->user)->read[head][position / PAGE];
}

static void expect_pages(scene *self, pages *expected) {
    self->reads = reads_listed;
    self->user = expected;
}

/* Gives each page of each head a centre and a spread of its own, so that their masses differ. */
static void vary_pages(scene *self) {
    float centre[WIDTH] = {0}, key[WIDTH], spread = 0;
    for (int head = 0; head < self->shape.heads; head++) {
        for (int row = 0; row < self->shape.lengths[0]; row++) {
            if (row % PAGE == 0) spread = 0.5F + 0.4F * random_signed(&self->random);
            for (int i = 0; i < WIDTH; i++) {
                if (row % PAGE == 0) centre[i] = 1.5F * random_signed(&self->random);
                key[i] = centre[i] + spread * random_signed(&self->random);
            }
            scene_set_key(self, 0, row, head, key);
        }
    }
}

static void fill_page(scene *self, int page, int head, float key) {
    for (int row = page * PAGE; row < (page + 1) * PAGE; row++)
        scene_fill_key(self, 0, row, head, key);
}

/* With queries of 1 and keys of 0, attention is flat until a test raises some keys. */
static scene *flat_scene(shape wanted) {
    wanted.key_width = WIDTH;
    scene *self = scene_new(wanted);
    scene_fill_queries(self, 1);
    for (int i = 0; i < self->shape.lengths[0] * self->shape.heads; i++)
        scene_fill_key(self, 0, i / self->shape.heads, i % self->shape.heads, 0);
    return self;
}

static int page_count(const scene *self) { return (self->shape.lengths[0] + PAGE - 1) / PAGE; }

/* MOIRA's log mass of a page, or Quest's bound, straight from the papers' formulas. */
static double estimate(const scene *self, int query_head, int page, bool quest) {
    double total = quest ? 0 : log(PAGE);
    for (int i = 0; i < WIDTH; i++) {
        const double query = (double)self->batch.scale * self->queries[query_head * WIDTH + i];
        double sum = 0, squares = 0, bound = -INFINITY;
        for (int row = page * PAGE; row < (page + 1) * PAGE; row++) {
            const double logit = query * scene_key(self, 0, row, query_head / self->shape.group, i);
            sum += logit;
            squares += logit * logit;
            bound = fmax(bound, logit);
        }
        total += quest ? bound : sum / PAGE + (squares / PAGE - sum * sum / PAGE / PAGE) / 2;
    }
    return total;
}

static void moira_weights(const scene *self, int head, double *weights) {
    const int last = page_count(self) - 1, group = self->shape.group;
    for (int query_head = head * group; query_head < (head + 1) * group; query_head++) {
        double rows[MOST_PAGES * PAGE], mass[MOST_PAGES] = {0}, total = 0;
        const double lse = oracle_weights(self, 0, query_head, rows);
        for (int row = 0; row < self->shape.lengths[0]; row++) mass[row / PAGE] += rows[row];
        for (int page = 1; page < last; page++)
            mass[page] = exp(estimate(self, query_head, page, false) - lse);
        for (int page = 0; page <= last; page++) total += mass[page];
        for (int page = 0; page <= last; page++) weights[page] += mass[page] / total / group;
    }
}

static int heaviest_unread(const double *weights, const bool *read, int count) {
    int best = -1;
    for (int page = 0; page < count; page++) {
        if (!read[page] && (best < 0 || weights[page] > weights[best])) best = page;
    }
    return best;
}

/* Rows that should be skipped get NaN values, so reading them at all would show. */
static uint64_t poison_unread(scene *self, const pages *expected) {
    uint64_t rows_read = 0;
    for (int head = 0; head < self->shape.heads; head++) {
        for (int row = 0; row < self->shape.lengths[0]; row++) {
            rows_read += expected->read[head][row / PAGE];
            if (!expected->read[head][row / PAGE]) scene_fill_value(self, 0, row, head, NAN);
        }
    }
    return rows_read;
}

static void moira_reads_the_pages_of_the_papers_rule(void **state) {
    (void)state;
    static const int groups[] = {1, 4, 7};
    for (int seed = 0; seed < 12; seed++) {
        scene *self = scene_new((shape){.key_width = WIDTH,
                                        .heads = MOST_HEADS,
                                        .group = groups[seed % 3],
                                        .lengths = {30 * PAGE + seed * 5},
                                        .block_tokens = seed % 2 * 128,
                                        .masked = seed % 4 == 0,
                                        .seed = seed});
        vary_pages(self);
        pages expected = {0};
        const int count = page_count(self);
        for (int head = 0; head < MOST_HEADS; head++) {
            double weights[MOST_PAGES] = {0};
            bool *read = expected.read[head];
            moira_weights(self, head, weights);
            read[0] = read[count - 1] = true;
            for (double covered = weights[0] + weights[count - 1]; covered < 0.9;) {
                const int page = heaviest_unread(weights, read, count);
                read[page] = true;
                covered += weights[page];
            }
        }
        const uint64_t rows_read = poison_unread(self, &expected),
                       row_bytes = sizeof(float) * 2 * WIDTH;
        expect_pages(self, &expected);
        for (int tier = 0; kvs_kernels_name(tier); tier++) {
            kvs_context_set_kernels(self->context, kvs_kernels_name(tier));
            kvs_context_set_threads(self->context, 1 + seed % 4);
            const kvs_counters counters = scene_attend(self, "moira,gamma=0.9");
            assert_matches_oracle(self);
            assert_int_equal(counters.sparse_steps, 1);
        }
        /* By now the summaries are built, so a step reads only them and its rows. */
        int32_t by_head[MOST_HEADS];
        self->batch.rows_read = by_head;
        const kvs_counters counters = scene_attend(self, "moira,gamma=0.9");
        for (int head = 0; head < MOST_HEADS; head++) {
            for (int row = 0; row < self->shape.lengths[0]; row++)
                by_head[head] -= expected.read[head][row / PAGE];
            assert_int_equal(by_head[head], 0);
        }
        assert_int_equal(counters.bytes_summarized, 0);
        assert_int_equal(counters.bytes_read,
                         rows_read * row_bytes + (count - 2UL) * MOST_HEADS * 2 * WIDTH * 2);
        assert_int_equal(counters.bytes_dense, row_bytes * self->shape.lengths[0] * MOST_HEADS);
        scene_free(self);
    }
}

static void quest_reads_the_highest_bounds_within_its_budget(void **state) {
    (void)state;
    scene *self =
        scene_new((shape){.key_width = WIDTH, .heads = 2, .lengths = {40 * PAGE}, .seed = 5});
    vary_pages(self);
    pages expected = {0};
    for (int head = 0; head < 2; head++) {
        double bounds[MOST_PAGES];
        bool *read = expected.read[head];
        for (int page = 0; page < 40; page++) bounds[page] = estimate(self, head, page, true);
        read[0] = read[39] = true;
        for (int i = 0; i < 8; i++) read[heaviest_unread(bounds, read, 40)] = true;
    }
    /* This leaves the other kind of summary in the index. */
    assert_int_equal(scene_attend(self, "moira").bytes_summarized,
                     sizeof(float) * WIDTH * 2 * 40 * PAGE);
    poison_unread(self, &expected);
    expect_pages(self, &expected);
    static const char *const ten_pages[] = {"quest,budget=640", "quest,budget=703",
                                            "quest,keep=0.25"};
    for (int i = 0; i < 3; i++) {
        scene_attend(self, ten_pages[i]);
        assert_matches_oracle(self);
    }
    scene_free(self);
}

static void cut(const float *weights, int count, double allowance, bool by_count, uint8_t *chosen) {
    uint32_t *keys = calloc(count, sizeof *keys);
    for (int i = 0; i < count; i++) keys[i] = kvs_sort_key(weights[i]);
    if (by_count) {
        kvs_top_k(keys, count, count - (int)allowance);
    } else {
        kvs_top_p(keys, count, allowance);
    }
    for (int i = 0; i < count; i++) chosen[i] = keys[i] == KVS_KEPT;
    free(keys);
}

static void the_cut_matches_a_worked_example(void **state) {
    (void)state;
    /* With 0.6 in the fixed pages, covering 0.95 takes the three heaviest of these. */
    float weights[] = {0.02F, 0.25F, 0.01F, 0.04F, 0.08F};
    uint8_t chosen[5];
    cut(weights, 5, 0.05, false, chosen);
    assert_memory_equal(chosen, ((uint8_t[]){0, 1, 0, 1, 1}), 5);
}

static void the_cut_drops_the_lightest_and_no_more_than_allowed(void **state) {
    (void)state;
    enum { COUNT = 300 };
    for (uint64_t seed = 0; seed < 300; seed++) {
        uint64_t random = seed;
        float weights[COUNT];
        uint8_t chosen[COUNT];
        const int count = 1 + random_below(&random, COUNT);
        const bool by_count = seed % 2;
        double total = 0;
        for (int i = 0; i < count; i++) {
            /* Weights far apart, weights that differ in their last bits, and ties with zeros. */
            const float kinds[] = {expf(30 * random_signed(&random)),
                                   1 + 1e-5F * random_signed(&random),
                                   (float)random_below(&random, 3)};
            weights[i] = kinds[seed % 3];
            total += by_count ? 1 : weights[i];
        }
        const double allowance = total * (1 + random_signed(&random)) / 2;
        cut(weights, count, allowance, by_count, chosen);
        double dropped = 0, heaviest_dropped = 0, lightest_kept = INFINITY;
        for (int i = 0; i < count; i++) {
            if (chosen[i]) lightest_kept = fmin(lightest_kept, weights[i]);
            if (!chosen[i]) heaviest_dropped = fmax(heaviest_dropped, weights[i]);
            if (!chosen[i]) dropped += by_count ? 1 : weights[i];
        }
        assert_true(heaviest_dropped <= lightest_kept);
        assert_true(dropped <= allowance);
        assert_true(dropped + (by_count ? 1 : lightest_kept) > allowance);
    }
}

static void histograms_of_any_split_cut_within_a_bin_of_the_allowance(void **state) {
    (void)state;
    enum { PAGES = 70, COUNT = PAGES * PAGE };
    for (uint64_t seed = 0; seed < 60; seed++) {
        uint64_t random = seed;
        static float weights[COUNT];
        double total = 0, dropped = 0, with_next_bin = 0, above;
        for (int i = 0; i < COUNT; i++)
            total += weights[i] = i % 9 ? expf((float)(1 + seed % 12) * random_signed(&random)) : 0;
        const kvs_bins bins = {(float)(total * (0.2 + 0.19 * random_signed(&random))), COUNT};
        const int split = random_below(&random, PAGES);
        const kvs_kernels *tier = kvs_tiers[seed % 2 && kvs_tiers[1] && kvs_tiers[1]->runs_here()];
        kvs_histogram sum, other;
        kvs_tally(tier, bins, weights, split, PAGE, &sum);
        kvs_tally(tier, bins, weights + split * PAGE, PAGES - split, PAGE, &other);
        for (int bin = 0; bin < KVS_BINS; bin++) sum.masses[bin] += other.masses[bin];
        const float limit = kvs_histogram_limit(bins, &sum, &above);
        int kept = 0;
        for (int i = 0; i < COUNT; i++) {
            dropped += weights[i] < limit ? weights[i] : 0;
            with_next_bin += weights[i] <= limit * 1.125F ? weights[i] : 0;
            kept += weights[i] >= limit;
        }
        assert_true(dropped <= bins.allowance * (1 + 1e-5) && with_next_bin > bins.allowance);
        assert_true(fabs(above / kept - 1) < 0.07);
    }
}

static void each_head_gets_the_pages_that_it_needs(void **state) {
    (void)state;
    scene *self = flat_scene((shape){.heads = 2, .lengths = {64 * PAGE}});
    fill_page(self, 20, 0, 2);
    pages expected = {0};
    expected.read[0][0] = expected.read[0][20] = expected.read[0][63] = true;
    for (int page = 0; page < 64; page++) expected.read[1][page] = page < 1 || page > 3;
    expect_pages(self, &expected);
    scene_attend(self, "moira,gamma=0.95");
    const kvs_counters counters = scene_attend(self, "moira,gamma=0.95");
    assert_matches_oracle(self);
    assert_int_equal(counters.bytes_read, (3 + 61) * PAGE * 2 * WIDTH * 4 + 2 * 62 * 2 * WIDTH * 2);
    scene_free(self);
}

static void nothing_is_dropped_when_everything_fits(void **state) {
    (void)state;
    for (int length = 1; length <= 64; length++) {
        scene *self = scene_new((shape){.lengths = {length}, .block_tokens = 4});
        assert_int_equal(scene_attend(self, "quest,budget=64").fallbacks[KVS_FALLBACK_SHORT], 1);
        assert_matches_oracle(self);
        scene_free(self);
    }
    scene *self = flat_scene((shape){.lengths = {1000}});
    fill_page(self, 3, 0, 1);
    assert_int_equal(scene_attend(self, "moira,gamma=1").sparse_steps, 0);
    assert_matches_oracle(self);
    scene_free(self);
}

static void a_tiny_budget_still_reads_the_first_and_newest_pages(void **state) {
    (void)state;
    scene *self = scene_new((shape){.lengths = {10 * PAGE + 1}});
    pages expected = {.read = {{[0] = true, [10] = true}}};
    expect_pages(self, &expected);
    scene_attend(self, "quest,keep=0.0001");
    assert_matches_oracle(self);
    scene_free(self);
}

static void dense_steps_are_counted_by_reason(void **state) {
    (void)state;
    scene *self = flat_scene((shape){.lengths = {20 * PAGE}, .masked = true});
    assert_int_equal(scene_attend(self, "quest,budget=1280").fallbacks[KVS_FALLBACK_SHORT], 1);
    assert_int_equal(scene_attend(self, "moira").fallbacks[KVS_FALLBACK_FLAT], 1);
    assert_matches_oracle(self);
    for (int page = 0; page < 20; page++)
        scene_set_mask(self, 0, page * PAGE, page % 2 ? -1 : -INFINITY);
    assert_int_equal(scene_attend(self, "moira,gamma=0.5").fallbacks[KVS_FALLBACK_NO_PAGES], 1);
    assert_matches_oracle(self);
    kvs_index_free(self->index);
    self->index = NULL;
    assert_int_equal(scene_attend(self, "moira,gamma=0.5").fallbacks[KVS_FALLBACK_NO_INDEX], 1);
    assert_matches_oracle(self);
    scene_free(self);
}

static void prompt_chunks_are_exact_beside_sparse_steps(void **state) {
    (void)state;
    scene *self =
        flat_scene((shape){.sequences = 3, .lengths = {20 * PAGE, 700, 90}, .queries = {1, 9, 1}});
    fill_page(self, 7, 0, 10); /* so far ahead that the skipped rows weigh less than rounding */
    const kvs_counters counters = scene_attend(self, "moira,gamma=0.5");
    assert_matches_oracle(self);
    assert_int_equal(counters.prompt_queries, 9);
    assert_int_equal(counters.decode_steps, 2);
    assert_int_equal(counters.sparse_steps, 1);
    scene_free(self);
}

static void another_sequences_rows_change_nothing(void **state) {
    (void)state;
    scene *self = flat_scene((shape){.lengths = {256 * PAGE}, .masked = true});
    for (int row = 0; row < 256 * PAGE; row++) {
        if (row % 256 == 9) continue;
        scene_fill_key(self, 0, row, 0, row % 2 ? 9 : NAN);
        scene_set_mask(self, 0, row, -INFINITY);
    }
    const kvs_counters counters = scene_attend(self, "moira");
    assert_matches_oracle(self);
    assert_int_equal(counters.bytes_read, 64 * 2 * WIDTH * 4);
    scene_free(self);
}

static void under_a_mask_the_order_of_writes_finds_the_first_and_newest_rows(void **state) {
    (void)state;
    enum { ROWS = 12 * PAGE };
    scene *self = flat_scene((shape){.lengths = {ROWS}, .masked = true});
    /* A ring: the oldest row is late in page 7, whose other rows are among the newest. */
    for (int i = 0; i < ROWS; i++) {
        const int64_t slot = (8 * PAGE - 1 + i) % ROWS;
        assert_int_equal(kvs_index_update(self->context, self->index, &slot, 1), KVS_OK);
    }
    assert_int_equal(kvs_index_update(self->context, self->index, (int64_t[]){-1, 3 * PAGE + 5}, 2),
                     KVS_OK);
    pages expected = {.read = {{[3] = true, [7] = true}}};
    expect_pages(self, &expected);
    for (int shifted = 0; shifted < 2; shifted++) {
        scene_attend(self, "quest,budget=1");
        assert_matches_oracle(self);
        assert_int_equal(kvs_index_invalidate(self->context, self->index, 0, ROWS), KVS_OK);
    }
    scene_free(self);
}

static void keys_too_large_to_summarise_are_read(void **state) {
    (void)state;
    scene *self = flat_scene((shape){.lengths = {12 * PAGE}});
    scene_fill_key(self, 0, 5 * PAGE + 1, 0, -1e9F);
    pages expected = {.read = {{[0] = true, [5] = true, [11] = true}}};
    expect_pages(self, &expected);
    scene_attend(self, "moira,gamma=0.01");
    assert_true(fabs(self->lse[0] - log(3 * PAGE - 1)) < 1e-5);
    scene_free(self);
}

static void a_soft_cap_flattens_the_estimate_too(void **state) {
    (void)state;
    scene *self = flat_scene((shape){.lengths = {12 * PAGE}, .softcap = 1});
    fill_page(self, 4, 0, 10);
    assert_int_equal(scene_attend(self, "moira").fallbacks[KVS_FALLBACK_FLAT], 1);
    scene_free(self);
}

static void a_reported_rewrite_equals_a_fresh_index(void **state) {
    (void)state;
    for (int by_update = 0; by_update < 2; by_update++) {
        scene *self = flat_scene((shape){.lengths = {12 * PAGE}, .block_tokens = 128});
        fill_page(self, 4, 0, 2);
        scene_attend(self, "moira");
        scene_fill_key(self, 0, 9 * PAGE + 63, 0, 100);
        const int64_t slot = scene_slot(self, 0, 9 * PAGE + 63);
        assert_int_equal(by_update ? kvs_index_update(self->context, self->index, &slot, 1)
                                   : kvs_index_invalidate(self->context, self->index, slot, 1),
                         KVS_OK);
        assert_int_equal(scene_attend(self, "moira").sparse_steps, 1);
        assert_matches_oracle(self);
        scene_free(self);
    }
}

static void check_index_catches_an_unreported_write(void **state) {
    (void)state;
    scene *self = flat_scene((shape){.lengths = {12 * PAGE}});
    kvs_context_free(self->context);
    const kvs_context_options options = {.size = sizeof options, .check_index = 1};
    assert_int_equal(kvs_context_create(&options, &self->context), KVS_OK);
    scene_attend(self, "moira");
    scene_attend(self, "moira");
    scene_fill_key(self, 0, 5 * PAGE, 0, 1);
    assert_int_equal(scene_try(self, "moira"), KVS_ERR_STALE_INDEX);
    assert_non_null(strstr(kvs_context_error(self->context), "slot 320"));
    assert_true(isnan(self->out[0]));
    scene_free(self);
}

static void the_index_is_under_two_percent_of_an_f16_cache(void **state) {
    (void)state;
    scene *self = scene_new((shape){.key_type = KVS_F16,
                                    .value_type = KVS_F16,
                                    .key_width = 128,
                                    .heads = 8,
                                    .lengths = {2048}});
    scene_attend(self, "moira");
    const double share = (double)kvs_index_bytes(self->index) / (2048.0 * 8 * 128 * 2 * 2);
    assert_true(share > 1.0 / 64 && share <= 0.02);
    scene_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(moira_reads_the_pages_of_the_papers_rule),
        cmocka_unit_test(quest_reads_the_highest_bounds_within_its_budget),
        cmocka_unit_test(the_cut_matches_a_worked_example),
        cmocka_unit_test(the_cut_drops_the_lightest_and_no_more_than_allowed),
        cmocka_unit_test(histograms_of_any_split_cut_within_a_bin_of_the_allowance),
        cmocka_unit_test(each_head_gets_the_pages_that_it_needs),
        cmocka_unit_test(nothing_is_dropped_when_everything_fits),
        cmocka_unit_test(a_tiny_budget_still_reads_the_first_and_newest_pages),
        cmocka_unit_test(dense_steps_are_counted_by_reason),
        cmocka_unit_test(prompt_chunks_are_exact_beside_sparse_steps),
        cmocka_unit_test(another_sequences_rows_change_nothing),
        cmocka_unit_test(under_a_mask_the_order_of_writes_finds_the_first_and_newest_rows),
        cmocka_unit_test(keys_too_large_to_summarise_are_read),
        cmocka_unit_test(a_soft_cap_flattens_the_estimate_too),
        cmocka_unit_test(a_reported_rewrite_equals_a_fresh_index),
        cmocka_unit_test(check_index_catches_an_unreported_write),
        cmocka_unit_test(the_index_is_under_two_percent_of_an_f16_cache)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
