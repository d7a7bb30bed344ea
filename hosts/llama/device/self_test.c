#include "device/self_test.h"

#include <math.h>
#include <string.h>

#include "memory/cache.h"
#include "settings/settings.h"
#include "util/util.h"

enum { WIDTH = 32, CELLS = 16, STEPS = 3, GROUP = 2, OUTPUTS = WIDTH * STEPS * GROUP };
enum { MOST_NODES = 16, ARENA_BYTES = 1 << 16 };

typedef struct layer {
    ggml_context *arena;
    ggml_tensor *keys, *slots, *mask, *inputs[4], *out;
    ggml_cgraph *graph;
} layer;

static ggml_tensor *new_floats(const layer *self, int width, int rows, int heads) {
    return ggml_new_tensor_3d(self->arena, GGML_TYPE_F32, width, rows, heads);
}

static ggml_tensor *new_cache(const layer *self, const char *name) {
    return ggml_set_name(ggml_new_tensor_3d(self->arena, GGML_TYPE_F16, WIDTH, CELLS, 1), name);
}

static void build(layer *self) {
    self->keys = new_cache(self, "cache_k_l0");
    if (ggml_get_name(self->keys) != self->keys->name || self->keys->ne[1] != CELLS)
        host_refuse("its tensors are laid out in another way");
    self->slots = ggml_new_tensor_3d(self->arena, GGML_TYPE_I64, CELLS, 1, 1);
    self->mask = ggml_new_tensor_3d(self->arena, GGML_TYPE_F16, CELLS, STEPS, 1);
    ggml_tensor *queries = self->inputs[0] = new_floats(self, WIDTH, STEPS, GROUP);
    ggml_tensor *keys = self->inputs[1] = new_floats(self, WIDTH, CELLS, 1);
    ggml_tensor *values = self->inputs[2] = new_floats(self, WIDTH, CELLS, 1);
    ggml_tensor *sinks = self->inputs[3] = new_floats(self, GROUP, 1, 1);
    keys = ggml_set_rows(self->arena, self->keys, keys, self->slots);
    values = ggml_set_rows(self->arena, new_cache(self, "cache_v_l0"), values, self->slots);
    self->out = ggml_flash_attn_ext(self->arena, queries, keys, values, self->mask, 0.5F, 2, 3);
    ggml_flash_attn_ext_add_sinks(self->out, sinks);
    self->graph = ggml_new_graph_custom(self->arena, MOST_NODES, false);
    ggml_build_forward_expand(self->graph, self->out);
}

static void fill(const layer *self) {
    enum { MINUS_TWO = 0xC000 };
    int step = 0;
    for (size_t i = 0; i < sizeof self->inputs / sizeof(ggml_tensor *); i++) {
        for (int at = 0; at < ggml_nelements(self->inputs[i]); at++, step++)
            ((float *)self->inputs[i]->data)[at] = sinf((float)(step * step % 1009));
    }
    for (int i = 0; i < CELLS; i++) ((int64_t *)self->slots->data)[i] = i * 5 % CELLS;
    for (int i = 0; i < CELLS * STEPS; i++)
        ((uint16_t *)self->mask->data)[i] = i % 7 == 0 ? MASK_HIDDEN : i % 3 ? 0 : MINUS_TWO;
}

static bool run_on(ggml_device *device, const layer *self, ggml_buffer *buffer, float *out) {
    ggml_backend *backend = ggml_backend_dev_init(device, NULL);
    if (!backend) refuse("out of memory");
    host_set_threads(backend, 1);
    ggml_backend_buffer_clear(buffer, 0);
    fill(self);
    const bool ran = ggml_backend_graph_compute(backend, self->graph) == GGML_STATUS_SUCCESS;
    memcpy(out, self->out->data, OUTPUTS * sizeof *out);
    ggml_backend_free(backend);
    return ran;
}

void self_test(ggml_device *device) {
    layer own = {.arena = ggml_init((ggml_arena){ARENA_BYTES, .no_data = true})};
    if (!own.arena) refuse("out of memory");
    build(&own);
    ggml_buffer *buffer =
        ggml_backend_alloc_ctx_tensors_from_buft(own.arena, ggml_backend_cpu_buffer_type());
    if (!buffer || !cache_of(own.keys)) host_refuse("the plug-in cannot hold its cache");

    float theirs[OUTPUTS], ours[OUTPUTS];
    bool agree = run_on(host.cpu, &own, buffer, theirs) && run_on(device, &own, buffer, ours) &&
                 controls.stats->attention_nodes == 1;
    /* ggml sums in f16. */
    for (int i = 0; agree && i < OUTPUTS; i++) agree = fabsf(theirs[i] - ours[i]) < 5e-3F;
    if (!agree) host_refuse("its attention and ours differ in a self-test");
    ggml_backend_buffer_free(buffer);
    ggml_free(own.arena);
}
