/* skim,certify=EPS never leaves out more than it says, by the double-precision oracle. */
#include <math.h>
#include <stdio.h>

#include "random.h"
#include "revealed.h"

enum { ROWS = 640 };

typedef enum keys_kind {
    RANDOM,
    NEEDLES,
    HIDDEN_BY_ROUNDING, /* all in one bin of the code, and the heavy ones at its very edge */
    DECOYS,             /* the other way round: light rows that the code makes look heavy */
    FAR_FROM_ZERO,      /* so that the f16 base and the f32 sums lose most */
    ONE_WILD_CHANNEL,   /* it takes the whole range of the 8-bit query */
    TINY,
    KINDS
} keys_kind;

/* Rows 0 and 1 of a page set each channel's range to [-8, 8], which makes the bins 1 wide. They
 * alternate in the query's signs, so that they weigh little themselves. */
static float in_a_bin(keys_kind kind, int row, int column, float query, uint64_t *random) {
    const float sign = query > 0 ? 1 : -1;
    if (row % PAGE < 2) return (row + column) % 2 ? 8 * sign : -8 * sign;
    const bool chosen = row % 7 == 0;
    if (kind == HIDDEN_BY_ROUNDING)
        return sign * (chosen ? 0.99F : 0.01F + 0.005F * random_signed(random));
    return row < PAGE ? sign * 0.8F : sign * (chosen ? 1.01F : -3.5F);
}

static float key_number(keys_kind kind, int row, int column, float query, uint64_t *random) {
    switch (kind) {
    case HIDDEN_BY_ROUNDING:
    case DECOYS: return in_a_bin(kind, row, column, query, random);
    case FAR_FROM_ZERO: return (column % 2 ? 300.0F : -200.0F) + random_signed(random);
    case ONE_WILD_CHANNEL:
        return column ? random_signed(random) : row % 3 ? 0 : query > 0 ? -500 : 500;
    case TINY: return 1e-4F * random_signed(random);
    default: return random_signed(random);
    }
}

static scene *make_scene(int seed) {
    static const kvs_type types[] = {KVS_F32, KVS_F16, KVS_Q8_0, KVS_BF16, KVS_Q4_0};
    static const int groups[] = {1, 1, 2, 3, 4, 6}, blocks[] = {0, 0, 16, 40, 128};
    uint64_t random = seed;
    const keys_kind kind = seed % KINDS;
    const kvs_type type = types[random_below(&random, 5)];
    const int width = type >= KVS_Q8_0 ? 32 << seed % 3 : 1 + random_below(&random, 100);
    scene *self = scene_new((shape){.key_type = type,
                                    .value_type = KVS_F16,
                                    .key_width = width,
                                    .value_width = ROWS,
                                    .heads = 1 + seed % 2,
                                    .group = groups[random_below(&random, 6)],
                                    .block_tokens = blocks[random_below(&random, 5)],
                                    .lengths = {ROWS - random_below(&random, 70)},
                                    .masked = seed % 5 == 0,
                                    .sinks = seed % 11 == 0,
                                    .softcap = seed % 13 == 0 ? 10 : 0,
                                    .seed = seed});
    const bool binned = kind == HIDDEN_BY_ROUNDING || kind == DECOYS;
    scale_queries(self, (kind == TINY ? 1e4F
                         : binned     ? 0.15F
                                      : 1) *
                            (1.5F + random_signed(&random)));
    for (int head = 0; head < self->shape.heads; head++) {
        const float *query = self->queries + (size_t)head * self->shape.group * width;
        for (int row = 0; row < self->shape.lengths[0]; row++) {
            float key[MOST_KEY_WIDTH];
            for (int i = 0; i < width; i++) key[i] = key_number(kind, row, i, query[i], &random);
            scene_set_key(self, 0, row, head, key);
        }
    }
    for (int i = 0; kind == NEEDLES && i < 8; i++)
        plant_needle(self, random_below(&random, self->shape.lengths[0]),
                     random_below(&random, self->batch.query_heads), 3 + random_signed(&random));
    reveal_weights(self);
    return self;
}

static double most_left_out(const scene *self) {
    double most = 0, weights[ROWS];
    for (int head = 0; head < self->batch.query_heads; head++) {
        double left_out = 0;
        oracle_weights(self, 0, head, weights);
        for (int row = 0; row < self->shape.lengths[0]; row++)
            left_out += revealed_weights(self, 0, head)[row] == 0 ? weights[row] : 0;
        most = fmax(most, left_out);
    }
    return most;
}

static void the_bound_holds_on_adversarial_keys(void **state) {
    (void)state;
    static const double limits[] = {0.001, 0.01, 0.05, 0.2, 0.5};
    int sparse[KINDS] = {0};
    double tightest = 0;
    for (int seed = 0; seed < 30 * KINDS; seed++) {
        scene *self = make_scene(seed);
        const double limit = limits[seed / KINDS % 5];
        char policy[40];
        snprintf(policy, sizeof policy, "skim,certify=%g", limit);
        kvs_context_set_threads(self->context, 1 + seed % 3);
        for (int tier = 0; kvs_kernels_name(tier); tier++) {
            kvs_context_set_kernels(self->context, kvs_kernels_name(tier));
            const kvs_counters counters = scene_attend(self, policy);
            const double left_out = most_left_out(self);
            /* A row that is read also shows as 0 if its weight is below e^-80. */
            if (left_out > counters.certified_bound + 1e-30 || counters.certified_bound > limit)
                fail_msg("seed %d, %s: left out %g, and claims %g of %g", seed,
                         kvs_kernels_name(tier), left_out, counters.certified_bound, limit);
            sparse[seed % KINDS] += (int)counters.sparse_steps;
            if (counters.sparse_steps)
                tightest = fmax(tightest, left_out / counters.certified_bound);
        }
        scene_free(self);
    }
    /* Reading every row, or a bound far above the truth, would pass too. */
    for (int kind = 0; kind < KINDS; kind++) assert_in_range(sparse[kind], 3, INT32_MAX);
    assert_true(tightest > 0.8);
}

static bool was_read(const scene *self, int head, int position) {
    return revealed_weights(self, 0, head * self->shape.group)[position] != 0;
}

static void the_output_is_the_softmax_over_the_rows_that_it_counts(void **state) {
    (void)state;
    scene *self =
        scene_new((shape){.value_width = ROWS, .heads = 3, .group = 2, .lengths = {ROWS}});
    scale_queries(self, 2);
    reveal_weights(self);
    int32_t rows_read[3];
    self->batch.rows_read = rows_read;
    self->reads = was_read;
    assert_int_equal(scene_attend(self, "skim,certify=0.05").sparse_steps, 1);
    assert_matches_oracle(self);
    for (int head = 0; head < 3; head++) {
        for (int row = 0; row < ROWS; row++) rows_read[head] -= was_read(self, head, row);
        assert_int_equal(rows_read[head], 0);
    }
    scene_free(self);
}

/* The heavy rows' codes promise e^2 times the mass that they have. */
static void a_failed_certificate_reads_more_rows(void **state) {
    (void)state;
    enum { WIDTH = 32, ENTRY_BYTES = 4 * WIDTH + PAGE * WIDTH / 2 + 64 };
    scene *self = scene_new((shape){.key_width = WIDTH, .value_width = ROWS, .lengths = {ROWS}});
    scene_fill_queries(self, 4 / sqrtf(WIDTH));
    for (int row = 0; row < ROWS; row++) {
        const bool fixed = row < PAGE || row >= ROWS - PAGE;
        float key[WIDTH];
        for (int i = 0; i < WIDTH; i++) {
            const float light = i < row % WIDTH ? -0.5F : -1.5F;
            key[i] = row % PAGE < 2              ? (row + i) % 2 * 16.0F - 8
                     : !fixed && row % PAGE == 9 ? 1.01F
                                                 : light;
        }
        scene_set_key(self, 0, row, 0, key);
    }
    reveal_weights(self);
    int32_t rows_read;
    self->batch.rows_read = &rows_read;
    const kvs_counters counters = scene_attend(self, "skim,certify=0.2");
    const uint64_t scanned = counters.bytes_read - counters.bytes_summarized -
                             sizeof(float) * rows_read * (WIDTH + ROWS);
    assert_int_equal(scanned, 2 * (ROWS / PAGE - 2) * ENTRY_BYTES);
    assert_int_equal(counters.sparse_steps, 1);
    assert_true(most_left_out(self) <= counters.certified_bound && counters.certified_bound <= 0.2);
    scene_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_bound_holds_on_adversarial_keys),
        cmocka_unit_test(the_output_is_the_softmax_over_the_rows_that_it_counts),
        cmocka_unit_test(a_failed_certificate_reads_more_rows)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
