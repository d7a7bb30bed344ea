/* The plug-in's products of weights against those of ggml's own CPU backend, node by node. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#include "../src/ggml-backend-impl.h"
#include "ggml-alloc.h"
#include "random.h"
#include "util/controls.h"

enum { WIDTH = 512, ROWS = 56, TOKENS = 21 };

static const plugin_controls *plugin;
static ggml_backend_t stock, wrapped;
static ggml_backend_buffer_type_t plain, repacked;
static struct ggml_context *arena;
static ggml_backend_buffer_t weights_buffer;
static uint64_t seed;

static struct ggml_tensor *random_floats(int64_t a, int64_t b, int64_t c, int64_t d) {
    struct ggml_tensor *made = ggml_new_tensor_4d(arena, GGML_TYPE_F32, a, b, c, d);
    for (int64_t i = 0; i < ggml_nelements(made); i++)
        ((float *)made->data)[i] = random_signed(&seed);
    return made;
}

/* Starts a case. */
static struct ggml_tensor *random_weights(ggml_backend_buffer_type_t place, enum ggml_type type,
                                          int64_t width, int64_t rows, int64_t matrices) {
    ggml_free(arena);
    ggml_backend_buffer_free(weights_buffer);
    arena = ggml_init((struct ggml_init_params){.mem_size = 128 << 20, .no_alloc = true});
    struct ggml_tensor *made = ggml_new_tensor_3d(arena, type, width, rows, matrices);
    weights_buffer = ggml_backend_alloc_ctx_tensors_from_buft(arena, place);
    ggml_backend_buffer_set_usage(weights_buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_set_no_alloc(arena, false);
    void *codes = ggml_new_buffer(arena, ggml_nbytes(made));
    ggml_quantize_chunk(type, random_floats(width, rows, matrices, 1)->data, codes, 0,
                        rows * matrices, width, NULL);
    ggml_backend_tensor_set(made, codes, 0, ggml_nbytes(made));
    return made;
}

/* What is left to the host is the same bit for bit. Ours keeps the inputs' scales in f32, where
 * ggml rounds those of short blocks to f16, by up to 2^-11. */
static void check(struct ggml_tensor *node, bool ours) {
    struct ggml_cgraph *graph = ggml_new_graph(arena);
    ggml_build_forward_expand(graph, node);
    assert_int_equal(ggml_backend_graph_compute(stock, graph), GGML_STATUS_SUCCESS);
    const size_t bytes = ggml_nbytes(node);
    const float *wanted = memcpy(ggml_new_buffer(arena, bytes), node->data, bytes),
                *got = node->data;
    memset(node->data, 0x7F, bytes);
    const uint64_t before = plugin->stats->weights_nodes;
    assert_int_equal(ggml_backend_graph_compute(wrapped, graph), GGML_STATUS_SUCCESS);
    assert_int_equal(plugin->stats->weights_nodes - before, ours);
    if (!ours) assert_memory_equal(got, wanted, bytes);
    double error = 0, size = 0;
    for (int64_t i = 0; ours && i < ggml_nelements(node); i++) {
        error += pow(got[i] - wanted[i], 2);
        size += pow(wanted[i], 2);
    }
    assert_true(error <= pow(0x1p-11, 2) * size);
}

static struct ggml_tensor *by_experts(struct ggml_tensor *experts, int slots, int inputs,
                                      int tokens) {
    struct ggml_tensor *ranks = ggml_new_tensor_2d(arena, GGML_TYPE_I32, experts->ne[2], tokens);
    for (int i = 0; i < ggml_nelements(ranks); i++)
        ((int32_t *)ranks->data)[i] = (int32_t)((i + i / experts->ne[2] * 3) % experts->ne[2]);
    return ggml_mul_mat_id(arena, experts, random_floats(experts->ne[0], inputs, tokens, 1),
                           ggml_view_2d(arena, ranks, slots, tokens, ranks->nb[1], 0));
}

static void check_type(ggml_backend_buffer_type_t place, enum ggml_type type) {
    struct ggml_tensor *weights = random_weights(place, type, WIDTH, ROWS, 1);
    check(ggml_mul_mat(arena, weights, random_floats(WIDTH, TOKENS, 1, 1)), true);
    check(ggml_mul_mat(arena, weights, random_floats(WIDTH, 8, 3, 1)), true);
    for (int tokens = 1; tokens < 8; tokens += 6)
        check(ggml_mul_mat(arena, weights, random_floats(WIDTH, tokens, 1, 1)), false);
    weights = random_weights(place, type, WIDTH, ROWS, 10);
    check(by_experts(weights, 3, 1, TOKENS), true);
    check(by_experts(weights, 3, 3, TOKENS), true);
    check(by_experts(weights, 2, 1, 9), false);
}

static void each_type_in_each_layout(void **state) {
    (void)state;
    static const enum ggml_type types[] = {GGML_TYPE_Q4_0,  GGML_TYPE_Q4_K, GGML_TYPE_MXFP4,
                                           GGML_TYPE_Q8_0,  GGML_TYPE_Q5_K, GGML_TYPE_Q6_K,
                                           GGML_TYPE_IQ4_XS};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++) {
        check_type(plain, types[i]);
        if (i < 3) check_type(repacked, types[i]);
    }
}

static void odd_sizes_and_views_with_strides(void **state) {
    (void)state;
    struct ggml_tensor *weights = random_weights(plain, GGML_TYPE_Q8_0, 96, 49, 2);
    struct ggml_tensor *wide = random_floats(130, 4, TOKENS, 2);
    struct ggml_tensor *inputs =
        ggml_view_4d(arena, wide, 96, 4, TOKENS, 2, wide->nb[1], wide->nb[2], wide->nb[3], 12);
    check(ggml_mul_mat(arena, weights, ggml_permute(arena, inputs, 0, 2, 1, 3)), true);
    struct ggml_tensor *corner = ggml_view_2d(arena, weights, 64, 17, 2 * weights->nb[1], 34);
    corner->buffer = weights->buffer;
    check(ggml_mul_mat(arena, corner, random_floats(64, 9, 1, 1)), true);
}

static void more_inputs_than_the_scratch_holds(void **state) {
    (void)state;
    struct ggml_tensor *weights = random_weights(plain, GGML_TYPE_Q4_0, 8192, 16, 3);
    check(by_experts(weights, 2, 2, 801), true);
}

static void inputs_that_are_not_finite_are_the_hosts(void **state) {
    (void)state;
    for (int i = 0; i < 6; i++) {
        struct ggml_tensor *weights =
            random_weights(plain, i % 2 ? GGML_TYPE_Q6_K : GGML_TYPE_Q8_0, WIDTH, ROWS, 1);
        struct ggml_tensor *inputs = random_floats(WIDTH, TOKENS, 1, 1);
        ((float *)inputs->data)[random_below(&seed, WIDTH * TOKENS)] =
            (float[]){NAN, INFINITY, -INFINITY}[i / 2];
        check(ggml_mul_mat(arena, weights, inputs), false);
    }
}

static const char *given_name(ggml_backend_buffer_type_t type) { return type->context; }

static ggml_backend_t new_context(ggml_backend_t *own) {
    *own = ggml_backend_init_by_name(PLUGIN_DEVICE, NULL);
    return ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
}

/* Plain rows stand for a layout that we do not know. */
static void other_types_and_layouts_are_the_hosts(void **state) {
    (void)state;
    struct ggml_tensor *weights = random_weights(plain, GGML_TYPE_Q5_0, WIDTH, ROWS, 1);
    check(ggml_mul_mat(arena, weights, random_floats(WIDTH, TOKENS, 1, 1)), false);
    ggml_backend_t own, proved = wrapped;
    wrapped = new_context(&own);
    for (int i = 0; i < 4; i++) {
        struct ggml_backend_buffer_type other = {{.get_name = given_name},
                                                 .context = i < 2 ? "AMX" : "CPU_REPACK"};
        weights = random_weights(plain, i % 2 ? GGML_TYPE_Q4_K : GGML_TYPE_Q8_0, WIDTH, ROWS, 1);
        weights_buffer->buft = &other;
        check(ggml_mul_mat(arena, weights, random_floats(WIDTH, TOKENS, 1, 1)), false);
        weights_buffer->buft = plain;
    }
    ggml_backend_free(own);
    ggml_backend_free(wrapped);
    wrapped = proved;
}

int main(int argc, char **argv) {
    ggml_backend_reg_t registry = argc == 2 ? ggml_backend_load(argv[1]) : NULL;
    if (!registry) return fputs("usage: test_products PLUG-IN\n", stderr), EXIT_FAILURE;
    plugin = ggml_backend_reg_get_proc_address(registry, PLUGIN_CONTROLS);
    stock = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    ggml_backend_t own;
    wrapped = new_context(&own);
    plain = ggml_backend_cpu_buffer_type();
    const ggml_backend_dev_get_extra_bufts_t extras = ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(stock->device), "ggml_backend_dev_get_extra_bufts");
    for (ggml_backend_buffer_type_t *each = extras(stock->device); *each; each++) {
        if (strcmp(ggml_backend_buft_name(*each), "CPU_REPACK") == 0) repacked = *each;
    }
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_type_in_each_layout),
                                       cmocka_unit_test(odd_sizes_and_views_with_strides),
                                       cmocka_unit_test(more_inputs_than_the_scratch_holds),
                                       cmocka_unit_test(inputs_that_are_not_finite_are_the_hosts),
                                       cmocka_unit_test(other_types_and_layouts_are_the_hosts)};
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    ggml_free(arena);
    ggml_backend_buffer_free(weights_buffer);
    ggml_backend_free(own);
    ggml_backend_free(wrapped);
    ggml_backend_free(stock);
    return failed != 0;
}
