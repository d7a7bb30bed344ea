/* kvs_multiply: rounds the inputs, groups them by matrix, and deals out panels. */
#include <string.h>

#include "base/phases.h"
#include "kernels/kernels.h"

/* More uses would take a task's partial sums out of the L2 cache, and fewer would not repay the
 * unpacking. */
enum { MOST_USES = 512, LEAST_USES = 64, TASKS_PER_THREAD = 4, INPUTS_PER_TASK = 8 };

/* Uses of one matrix, which each of its panels takes in a task. */
typedef struct batch {
    int matrix, first, count;
} batch;

typedef struct job {
    kvs_product product;
    const kvs_weight_kernels *kernels;
    int threads, panels, batch_uses, batch_count;
    int token_inputs, input_count;
    kvs_input_step *steps; /* [steps][input_count] */
    int *ends;             /* [matrices] of their uses */
    kvs_use *uses;
    batch *batches;
    float *partials;
    atomic_bool not_finite;
} job;

static int choice_of(const kvs_product *product, int token, int slot) {
    if (!product->choices) return 0;
    return ((const int32_t *)((const uint8_t *)product->choices +
                              token * product->choice_stride))[slot];
}

static float *output_of(const kvs_product *product, int token, int slot) {
    return (float *)((uint8_t *)product->outputs + token * product->output_stride +
                     slot * product->output_slot_stride);
}

static kvs_status check(kvs_context *context, const kvs_product *product) {
    KVS_REQUIRE(product->weights && product->inputs && product->outputs,
                "the weights, inputs or outputs are NULL");
    KVS_REQUIRE((unsigned)product->type < KVS_WEIGHT_TYPES, "unknown weight type %d",
                product->type);
    const kvs_weight_format *format = &kvs_weight_formats[product->type];
    KVS_REQUIRE_RANGE(product->matrices, 1, KVS_MAX_LENGTH);
    KVS_REQUIRE_RANGE(product->rows, 1, KVS_MAX_LENGTH / product->matrices);
    KVS_REQUIRE_RANGE(product->width, 1, KVS_MAX_LENGTH);
    KVS_REQUIRE_RANGE(product->slots, 1, KVS_MAX_LENGTH / product->rows);
    KVS_REQUIRE_RANGE(product->tokens, 1, KVS_MAX_LENGTH / product->rows / product->slots);
    KVS_REQUIRE(product->width % format->block == 0,
                "the width is %d; this type's is a multiple of %d", product->width, format->block);
    KVS_REQUIRE(!product->interleaved ||
                    (format->interleaves && product->rows % KVS_INTERLEAVE == 0 &&
                     product->row_stride == (size_t)product->width / format->block * format->bytes),
                "interleaved rows are Q4_0, MXFP4 or Q4_K, in whole eights with no gaps");
    for (int i = 0; product->choices && i < product->tokens * product->slots; i++) {
        const int choice = choice_of(product, i / product->slots, i % product->slots);
        KVS_REQUIRE_RANGE(choice, -1, product->matrices - 1);
    }
    KVS_REFUSE_IF(!context->kernels->weights, "the %s kernels have no product of weights",
                  context->kernels->name);
    return KVS_OK;
}

static size_t partial_floats(const job *self) {
    return (size_t)self->batch_uses * self->kernels->panel_rows;
}

static void lay_out(kvs_arena *arena, void *argument) {
    job *self = argument;
    const kvs_product *product = &self->product;
    const int uses = product->tokens * product->slots;
    KVS_TAKE(arena, self->steps,
             (size_t)kvs_divide_up(product->width, KVS_STEP) * self->input_count);
    KVS_TAKE(arena, self->ends, product->matrices);
    KVS_TAKE(arena, self->uses, uses);
    KVS_TAKE(arena, self->batches, uses / self->batch_uses + product->matrices);
    KVS_TAKE(arena, self->partials, self->threads * partial_floats(self));
}

static void round_inputs(void *argument, int task, int worker) {
    (void)worker;
    job *self = argument;
    const kvs_product *product = &self->product;
    const int end = kvs_min((task + 1) * INPUTS_PER_TASK, self->input_count);
    for (int i = task * INPUTS_PER_TASK; i < end; i++) {
        const uint8_t *input = (const uint8_t *)product->inputs +
                               i / self->token_inputs * product->input_stride +
                               i % self->token_inputs * product->input_slot_stride;
        if (!self->kernels->round((const float *)input, product->width, self->steps + i,
                                  self->input_count))
            self->not_finite = true;
    }
}

/* A counting sort. */
static void list_uses(job *self) {
    const kvs_product *product = &self->product;
    const int slots = product->slots, count = product->tokens * slots;
    memset(self->ends, 0, product->matrices * sizeof *self->ends);
    for (int i = 0; i < count; i++) {
        const int matrix = choice_of(product, i / slots, i % slots);
        if (matrix >= 0) self->ends[matrix]++;
    }
    for (int matrix = 0, first = 0; matrix < product->matrices; matrix++) {
        const int uses = self->ends[matrix];
        for (int done = 0; done < uses; done += self->batch_uses)
            self->batches[self->batch_count++] =
                (batch){matrix, first + done, kvs_min(uses - done, self->batch_uses)};
        self->ends[matrix] = first;
        first += uses;
    }
    for (int i = 0; i < count; i++) {
        const int matrix = choice_of(product, i / slots, i % slots);
        float *output = output_of(product, i / slots, i % slots);
        if (matrix < 0) {
            memset(output, 0, product->rows * sizeof *output);
        } else {
            self->uses[self->ends[matrix]++] =
                (kvs_use){self->steps + (self->token_inputs == 1 ? i / slots : i), output};
        }
    }
}

static void multiply_panel(void *argument, int task, int worker) {
    const job *self = argument;
    const batch own = self->batches[task / self->panels];
    const int panel = task % self->panels, rows = self->kernels->panel_rows;
    self->kernels->multiply(&(kvs_panel_task){
        .product = &self->product,
        .matrix = (const uint8_t *)self->product.weights + own.matrix * self->product.matrix_stride,
        .first_row = panel * rows,
        .next_row = kvs_min(panel + self->threads, self->panels) * rows, /* most likely */
        .uses = self->uses + own.first,
        .use_count = own.count,
        .step_stride = self->input_count,
        .partials = self->partials + worker * partial_floats(self)});
}

kvs_status kvs_multiply(kvs_context *context, const kvs_product *product) {
    if (!context) return KVS_ERR_ARGUMENT;
    job all = {.threads = context->threads};
    kvs_status status =
        kvs_copy_sized(context, "product", product, &all.product, sizeof all.product);
    product = &all.product;
    if (!status) status = check(context, product);
    if (status) return status;
    all.kernels = &context->kernels->weights[product->type];
    all.panels = kvs_divide_up(product->rows, all.kernels->panel_rows);
    all.token_inputs = product->input_slot_stride ? product->slots : 1;
    all.input_count = product->tokens * all.token_inputs;
    /* A matrix of few rows gives every thread work only if its uses are split too. */
    const int uses = product->tokens * product->slots;
    const int splits = kvs_divide_up(TASKS_PER_THREAD * all.threads, all.panels);
    all.batch_uses = kvs_round_up(
        kvs_max(kvs_min(kvs_divide_up(uses, splits), MOST_USES), LEAST_USES), KVS_USE_TILE);
    status = kvs_arena_lay_out(context, &context->product_scratch, lay_out, &all);
    if (status) return status;

    kvs_run_tasks(context, kvs_divide_up(all.input_count, INPUTS_PER_TASK), round_inputs, &all);
    KVS_REFUSE_IF(all.not_finite, "an input is infinite or NaN");
    list_uses(&all);
    kvs_run_tasks(context, all.batch_count * all.panels, multiply_panel, &all);
    return KVS_OK;
}
