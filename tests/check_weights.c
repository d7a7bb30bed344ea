/* Checks every tier's product of weights against an oracle in double precision. */
#include <math.h>
#include <string.h>

#include "random.h"
#include "tiers.h"
#include "weights.h"

/* Its buffers belong to the scene, and each ends at an unmapped page. */
typedef struct trial {
    scene *scene;
    kvs_product product;
    uint8_t *rows; /* the weights, never interleaved */
    float *inputs;
    int32_t *choices;
} trial;

static float *input_of(const trial *self, int token, int slot) {
    const kvs_product *p = &self->product;
    return self->inputs + (token * p->input_stride + slot * p->input_slot_stride) / sizeof(float);
}

/* `fill` is every byte of the weights, or -1 for random ones. */
static void make_weights(trial *self, uint64_t *random, int fill) {
    kvs_product *p = &self->product;
    const size_t blocks = p->width / block_weights(p->type), bytes = block_bytes(p->type);
    const size_t rows = (size_t)p->matrices * p->rows,
                 gap = p->interleaved ? 0 : 2 * random_below(random, 3);
    p->row_stride = blocks * bytes + gap;
    p->matrix_stride = p->rows * p->row_stride;
    const size_t size = rows * p->row_stride - gap;
    p->weights = self->rows = scene_guarded(self->scene, size);
    for (size_t i = 0; i < size; i++)
        self->rows[i] = fill < 0 ? random_next(random) : (unsigned)fill;
    for (size_t i = 0; i < rows * blocks; i++)
        tame_scales(p->type, self->rows + i / blocks * p->row_stride + i % blocks * bytes);
    if (!p->interleaved) return;
    uint8_t *repacked = scene_guarded(self->scene, size);
    for (size_t at = 0; at < size; at += 8 * p->row_stride)
        interleave_rows(p->type, self->rows + at, blocks, repacked + at);
    p->weights = repacked;
}

/* The inputs lose nothing when they are rounded: a block is whole numbers up to 127, times a power
 * of two. So the oracle's tolerance is that of f32's sums. */
static trial open_trial(kvs_product wanted, int threads, uint64_t seed, int fill) {
    if (!tier->weights) skip();
    trial self = {open_scene((shape){.lengths = {1}}, threads), .product = wanted};
    kvs_product *p = &self.product;
    uint64_t random = seed;
    p->size = sizeof *p;
    p->matrices = kvs_max(p->matrices, 1);
    p->slots = kvs_max(p->slots, 1);
    make_weights(&self, &random, fill);
    const size_t uses = (size_t)p->tokens * p->slots,
                 gap = sizeof(float) * random_below(&random, 2);
    p->input_slot_stride = p->input_slot_stride ? p->width * sizeof(float) + gap : 0;
    p->input_stride =
        p->input_slot_stride ? p->slots * p->input_slot_stride : p->width * sizeof(float) + gap;
    p->inputs = self.inputs = scene_guarded(self.scene, p->tokens * p->input_stride - gap);
    p->output_slot_stride = p->rows * sizeof(float) + gap;
    p->output_stride = p->slots * p->output_slot_stride;
    const size_t output_bytes = p->tokens * p->output_stride - gap;
    p->outputs = memset(scene_guarded(self.scene, output_bytes), 0xFF, output_bytes);
    p->choice_stride = p->slots * sizeof(int32_t);
    if (p->matrices > 1)
        p->choices = self.choices = scene_guarded(self.scene, uses * sizeof(int32_t));
    for (size_t use = 0; use < uses; use++) {
        float *input = input_of(&self, (int)use / p->slots, (int)use % p->slots);
        for (int first = 0, size = block_weights(p->type); first < p->width; first += size) {
            const float unit = ldexpf(use % 2 ? 1 : -1, random_below(&random, 5));
            for (int i = 0; i < size; i++)
                input[first + i] =
                    unit * (float)(fill < 0 ? random_below(&random, 255) - 127 : 127);
            input[first + random_below(&random, size)] = 127 * unit;
        }
        if (self.choices) self.choices[use] = random_below(&random, p->matrices + 1) - 1;
    }
    return self;
}

static void check(trial self) {
    const kvs_product *p = &self.product;
    if (kvs_multiply(self.scene->context, p))
        fail_msg("%s", kvs_context_error(self.scene->context));
    double *weights = test_malloc(p->width * sizeof *weights);
    for (int i = 0; i < p->matrices * p->rows; i++) {
        for (int column = 0; column < p->width; column++)
            weights[column] = decode_weight(p->type, self.rows + i * p->row_stride, column);
        for (int use = 0; use < p->tokens * p->slots; use++) {
            const int choice = self.choices ? self.choices[use] : 0;
            if (choice >= 0 && choice != i / p->rows) continue;
            const float *input = input_of(&self, use / p->slots, use % p->slots);
            double sum = 0, size = 0;
            for (int column = 0; choice >= 0 && column < p->width; column++) {
                sum += weights[column] * input[column];
                size += fabs(weights[column] * input[column]);
            }
            const float got = p->outputs[use * p->output_slot_stride / sizeof(float) + i % p->rows];
            if (!(fabs(got - sum) <= 2e-6 * size))
                fail_msg("type %d, interleaved %d, %d rows of %d: row %d of use %d is %g, not %g",
                         p->type, p->interleaved, p->rows, p->width, i, use, got, sum);
        }
    }
    test_free(weights);
    scene_free(self.scene);
}

/* Steps through each type in each of its layouts. */
static void next_layout(kvs_product *p) {
    p->interleaved = !p->interleaved && can_interleave(p->type);
    p->type += !p->interleaved;
}

static void sizes_around_a_panel_a_step_and_a_tile(void **state) {
    (void)state;
    static const int rows[] = {1, 8, 15, 16, 47, 48, 49, 104}, widths[] = {32, 256, 288, 736};
    for (kvs_product p = {0}; (int)p.type < WEIGHT_TYPES; next_layout(&p)) {
        for (int i = 0; i < 16; i++) {
            p.rows = kvs_round_up(rows[i % 8], p.interleaved ? 8 : 1);
            p.width = kvs_round_up(widths[(i + i / 8) % 4], block_weights(p.type));
            p.tokens = 1 + i % 9;
            check(open_trial(p, 1 + i % 3, i, -1));
        }
    }
}

static void the_largest_codes_saturate_no_sum(void **state) {
    (void)state;
    static const int fills[] = {0x00, 0x77, 0x7F, 0x80, 0xFF};
    for (kvs_product p = {0}; (int)p.type < WEIGHT_TYPES; next_layout(&p)) {
        p.rows = 8, p.width = 256, p.tokens = 2;
        for (int i = 0; i < 5; i++) check(open_trial(p, 1, i, fills[i]));
    }
}

static void experts_and_batches_that_are_split(void **state) {
    (void)state;
    for (kvs_product p = {0}; (int)p.type < WEIGHT_TYPES; next_layout(&p)) {
        p.rows = 56, p.width = 256, p.tokens = 23, p.matrices = 7, p.slots = 3;
        for (size_t shared = 0; shared < 2; shared++) {
            p.input_slot_stride = shared;
            check(open_trial(p, 2, shared, -1));
        }
    }
    for (int threads = 1; threads <= 8; threads *= 8)
        check(open_trial((kvs_product){.rows = 200, .width = 64, .tokens = 1030}, threads, 0, -1));
}

/* Each row of these weights picks out one input. */
static void inputs_are_rounded_to_the_nearest_of_127_steps(void **state) {
    (void)state;
    enum { WIDTH = 64 };
    trial self = open_trial((kvs_product){.rows = WIDTH, .width = WIDTH, .tokens = 1}, 1, 0, 0);
    uint64_t random = 0;
    for (int i = 0; i < WIDTH; i++) {
        uint8_t *block =
            self.rows + i * self.product.row_stride + i / 32 * block_bytes(KVS_WEIGHTS_Q8_0);
        block[1] = 0x3C;
        block[2 + i % 32] = 1;
        self.inputs[i] = (i < 32 ? 1e-9F : 1e9F) * (i % 32 ? random_signed(&random) : 1);
    }
    assert_int_equal(kvs_multiply(self.scene->context, &self.product), KVS_OK);
    for (int i = 0; i < WIDTH; i++)
        assert_true(fabsf(self.product.outputs[i] - self.inputs[i]) <=
                    0.5001F / 127 * self.inputs[i / 32 * 32]);
    memset(self.inputs, 0, WIDTH * sizeof(float));
    check(self);
}

static void refuse(trial self, kvs_product changed, kvs_status status, const char *words) {
    assert_int_equal(kvs_multiply(self.scene->context, &changed), status);
    assert_error_mentions(self.scene->context, words);
    assert_true(isnan(*self.product.outputs));
}

static void *allocate_once(void *calls, size_t bytes) {
    return (*(int *)calls)++ ? NULL : aligned_alloc(64, kvs_round_up((int)bytes, 64));
}

static void release(void *calls, void *memory) { (void)calls, free(memory); }

static void a_refusal_writes_nothing(void **state) {
    (void)state;
    const trial self =
        open_trial((kvs_product){.rows = 8, .width = 288, .tokens = 9, .matrices = 2}, 2, 0, -1);
    for (int i = 0; i < 288; i++) {
        float *input = input_of(&self, 8, 0) + i, was = *input;
        *input = i % 3 ? NAN : i % 2 ? INFINITY : -INFINITY;
        refuse(self, self.product, KVS_ERR_UNSUPPORTED, "infinite or NaN");
        *input = was;
    }
    kvs_product wrong[] = {self.product, self.product, self.product, self.product, self.product};
    wrong[0].width = 40, wrong[1].interleaved = 1, wrong[2].type = (kvs_weight_type)WEIGHT_TYPES;
    wrong[3].tokens = 0, wrong[4].matrices = 1, self.choices[3] = 1;
    static const char *const causes[] = {"multiple of 32", "whole eights", "weight type", "tokens",
                                         "choice is 1"};
    for (int i = 0; i < 5; i++) refuse(self, wrong[i], KVS_ERR_ARGUMENT, causes[i]);
    kvs_context *context;
    int calls = 0;
    const kvs_context_options options = {sizeof options, &calls, .allocate = allocate_once,
                                         release};
    assert_int_equal(kvs_context_create(&options, &context), KVS_OK);
    assert_int_equal(kvs_multiply(context, &self.product), KVS_ERR_MEMORY);
    kvs_context_free(context);
    kvs_context_set_kernels(self.scene->context, "ref");
    refuse(self, self.product, KVS_ERR_UNSUPPORTED, "ref kernels");
    scene_free(self.scene);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_around_a_panel_a_step_and_a_tile),
        cmocka_unit_test(the_largest_codes_saturate_no_sum),
        cmocka_unit_test(experts_and_batches_that_are_split),
        cmocka_unit_test(inputs_are_rounded_to_the_nearest_of_127_steps),
        cmocka_unit_test(a_refusal_writes_nothing)};
    int failed = 0;
    while (next_tier()) failed += cmocka_run_group_tests_name(tier->name, tests, NULL, NULL);
    return failed != 0;
}
