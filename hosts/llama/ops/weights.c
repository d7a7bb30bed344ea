/* A MUL_MAT is matrices [width, rows, ...] times inputs [width, tokens, ...]. A MUL_MAT_ID is
 * experts [width, rows, experts] times inputs [width, 1 or slots, tokens], by choices [slots,
 * tokens]. */
#include "ops/weights.h"

#include <math.h>
#include <string.h>

#include "settings/settings.h"
#include "util/clock.h"
#include "util/util.h"

enum { MATRICES, INPUTS, CHOICES };
/* With fewer, unpacking the weights takes most of our time, and the host can be as fast. */
enum { LEAST_TOKENS = 8, LEAST_USES_OF_AN_EXPERT = 2 };

/* Returns -1 for one that is left to the host. */
static int type_of(const ggml_tensor *matrices) {
    static const enum ggml_type types[] = {
        [KVS_WEIGHTS_Q8_0] = GGML_TYPE_Q8_0,    [KVS_WEIGHTS_Q4_0] = GGML_TYPE_Q4_0,
        [KVS_WEIGHTS_MXFP4] = GGML_TYPE_MXFP4,  [KVS_WEIGHTS_Q4_K] = GGML_TYPE_Q4_K,
        [KVS_WEIGHTS_Q5_K] = GGML_TYPE_Q5_K,    [KVS_WEIGHTS_Q6_K] = GGML_TYPE_Q6_K,
        [KVS_WEIGHTS_IQ4_XS] = GGML_TYPE_IQ4_XS};
    int type = sizeof types / sizeof *types - 1;
    while (type >= 0 && types[type] != matrices->type) type--;
    return type;
}

static bool is_repacked(const ggml_tensor *matrices) {
    ggml_buffer_type *type = fields_of(matrices->buffer)->type;
    return strcmp(type->any.name(type), "CPU_REPACK") == 0;
}

weights weights_open(kvs_context *context) {
    const char *wanted = getenv("KVSKIM_WEIGHTS"), *kernels = kvs_context_kernels(context);
    if (wanted && *wanted && strcmp(wanted, "0") != 0 && strcmp(wanted, "1") != 0)
        refuse("KVSKIM_WEIGHTS is '%s'; it must be 0 or 1", wanted);
    /* Arm's matrix instruction does twice the work of the dot product that we use. */
    const bool is_faster = strcmp(kernels, "ref") != 0 && strcmp(kernels, "neon") != 0 &&
                           !host_has_feature("MATMUL_INT8");
    return (weights){.context = is_faster && !(wanted && *wanted == '0') ? context : NULL};
}

bool weights_wants(const weights *self, const ggml_tensor *node) {
    const bool experts = node->op == host.ops.expert_product;
    if (!self->context || (node->op != host.ops.product && !experts) ||
        node->ne[1 + experts] < LEAST_TOKENS)
        return false;
    const ggml_tensor *matrices = node->src[MATRICES], *inputs = node->src[INPUTS];
    if (experts && node->ne[1] * node->ne[2] < LEAST_USES_OF_AN_EXPERT * matrices->ne[2])
        return false;
    /* AMX and KleidiAI have buffers of their own. */
    return type_of(matrices) >= 0 && matrices->buffer &&
           fields_of(matrices->buffer)->usage == GGML_BUFFER_OF_WEIGHTS &&
           (ggml_backend_buft_is_host(fields_of(matrices->buffer)->type) ||
            is_repacked(matrices)) &&
           matrices->nb[0] == ggml_type_size(matrices->type) && inputs->type == GGML_TYPE_F32 &&
           inputs->nb[0] == sizeof(float) && node->type == GGML_TYPE_F32 &&
           ggml_is_contiguous(node) &&
           (!experts || (node->src[CHOICES]->nb[0] == sizeof(int32_t) &&
                         (inputs->ne[1] == 1 || inputs->ne[1] == node->ne[1])));
}

/* For a MUL_MAT, that of its first matrix. */
static kvs_product product_of(const ggml_tensor *node) {
    const bool experts = node->src[CHOICES];
    const ggml_tensor *matrices = node->src[MATRICES], *inputs = node->src[INPUTS];
    return (kvs_product){.size = sizeof(kvs_product),
                         .weights = matrices->data,
                         .matrix_stride = matrices->nb[2],
                         .row_stride = matrices->nb[1],
                         .inputs = inputs->data,
                         .input_stride = inputs->nb[1 + experts],
                         .input_slot_stride = experts && inputs->ne[1] > 1 ? inputs->nb[1] : 0,
                         .outputs = node->data,
                         .output_stride = node->nb[1 + experts],
                         .output_slot_stride = node->nb[1],
                         .choices = experts ? node->src[CHOICES]->data : NULL,
                         .choice_stride = experts ? node->src[CHOICES]->nb[1] : 0,
                         .type = (kvs_weight_type)type_of(matrices),
                         .interleaved = is_repacked(matrices),
                         .matrices = experts ? (int32_t)matrices->ne[2] : 1,
                         .rows = (int32_t)matrices->ne[1],
                         .width = (int32_t)matrices->ne[0],
                         .tokens = (int32_t)node->ne[1 + experts],
                         .slots = experts ? (int32_t)node->ne[1] : 1};
}

/* ---- The proof ---- */

static ggml_tensor matrix_like(const ggml_tensor *like, int64_t width, int64_t rows, void *data) {
    ggml_tensor matrix = *like;
    matrix.data = data;
    matrix.ne[0] = width, matrix.ne[1] = rows, matrix.ne[2] = matrix.ne[3] = 1;
    if (matrix.type == GGML_TYPE_F32) matrix.nb[1] = width * sizeof(float);
    matrix.nb[2] = matrix.nb[3] = rows * matrix.nb[1];
    return matrix;
}

/* The repacked layouts are llama.cpp's private ones, and differ between CPUs. So the first rows of
 * the model's own weights go through both products, on inputs that neither has to round. */
static proof prove(const weights *self, const ggml_tensor *node) {
    enum { ROWS = 16, TOKENS_TRIED = 8 };
    const ggml_tensor *given = node->src[MATRICES];
    const int64_t width = given->ne[0];
    if (given->ne[1] < ROWS) return UNTRIED;
    float *numbers = reallocate(NULL, width * TOKENS_TRIED, sizeof *numbers);
    float theirs[ROWS * TOKENS_TRIED], ours[ROWS * TOKENS_TRIED];
    for (int64_t i = 0; i < width * TOKENS_TRIED; i++)
        numbers[i] = (float)(i % 32 ? i * i % 1009 % 255 - 127 : 127);
    ggml_tensor matrix = matrix_like(given, width, ROWS, given->data);
    ggml_tensor inputs = matrix_like(node->src[INPUTS], width, TOKENS_TRIED, numbers);
    ggml_tensor trial = matrix_like(node, ROWS, TOKENS_TRIED, theirs);
    trial.op = host.ops.product;
    trial.src[MATRICES] = &matrix, trial.src[INPUTS] = &inputs, trial.src[CHOICES] = NULL;
    kvs_product product = product_of(&trial);
    product.outputs = ours;
    const bool ran = host_run_node(&trial) && !kvs_multiply(self->context, &product);
    free(numbers);
    if (!ran) return DIFFERS;
    double error = 0, size = 0;
    for (int i = 0; i < ROWS * TOKENS_TRIED; i++) {
        error += pow(ours[i] - theirs[i], 2);
        size += pow(theirs[i], 2);
    }
    return !(size > 0) ? UNTRIED : error < 1e-9 * size ? AGREES : DIFFERS;
}

/* ---- A node ---- */

/* In slices of tokens, which bound the scratch. */
static bool multiply(kvs_context *context, kvs_product product) {
    enum { MOST_INPUTS = 12 << 20 };
    const int64_t each = (int64_t)product.width * (product.input_slot_stride ? product.slots : 1);
    const int slices = (int)(product.tokens * each / MOST_INPUTS) + 1;
    for (int left = product.tokens, most = left / slices + 1; left; left -= product.tokens) {
        product.tokens = left < most ? left : most;
        if (kvs_multiply(context, &product)) return false;
        product.inputs += product.tokens * product.input_stride / sizeof(float);
        product.outputs += product.tokens * product.output_stride / sizeof(float);
        if (product.choices)
            product.choices += product.tokens * product.choice_stride / sizeof(int32_t);
    }
    return true;
}

static bool multiply_node(weights *self, const ggml_tensor *node) {
    const kvs_product first = product_of(node);
    proof *known = &self->proofs[first.type][first.interleaved];
    if (*known == UNTRIED) *known = prove(self, node);
    if (*known != AGREES) return false;
    if (first.choices) return multiply(self->context, first);
    for (int64_t i = 0; i < node->ne[2] * node->ne[3]; i++) {
        const int64_t at[] = {0, 0, i % node->ne[2], i / node->ne[2]};
        const ggml_tensor *matrices = node->src[MATRICES];
        kvs_product own = first;
        for (int axis = 2; axis < 4; axis++) {
            const int64_t sharing = node->ne[axis] / matrices->ne[axis];
            own.weights = (const uint8_t *)own.weights + at[axis] / sharing * matrices->nb[axis];
            own.inputs += at[axis] * node->src[INPUTS]->nb[axis] / sizeof(float);
            own.outputs += at[axis] * node->nb[axis] / sizeof(float);
        }
        if (!multiply(self->context, own)) return false;
    }
    return true;
}

node_outcome weights_run(weights *self, const ggml_tensor *node) {
    const uint64_t start = nanoseconds_now();
    if (!multiply_node(self, node)) return NODE_LEFT_TO_HOST;
    controls.stats->weights_nodes++;
    controls.stats->weights_nanoseconds += nanoseconds_now() - start;
    return NODE_DONE;
}
