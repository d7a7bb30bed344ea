/* The plug-in's entry point and its one device.
 *
 * The device is an accelerator, as a BLAS library is: llama.cpp adds it to every context, and gives
 * it no weights. It claims the writes to a cache in RAM, and the attention that follows them. */
#include <string.h>

#include "plugin.h"

static const char *device_name(ggml_device *device) {
    (void)device;
    return PLUGIN_DEVICE;
}

static const char *device_description(ggml_device *device) {
    (void)device;
    return "kvskim " KVS_VERSION " attention on the CPU";
}

static void device_memory(ggml_device *device, size_t *free_bytes, size_t *total_bytes) {
    (void)device;
    *free_bytes = *total_bytes = 0;
}

static enum ggml_device_type device_type(ggml_device *device) {
    (void)device;
    return GGML_DEVICE_ACCEL;
}

static void device_properties(ggml_device *device, ggml_device_properties *properties) {
    *properties = (ggml_device_properties){.name = device_name(device),
                                           .description = device_description(device),
                                           .type = device_type(device),
                                           .maps_files = true};
}

static ggml_buffer_type *device_buffer_type(ggml_device *device) {
    (void)device;
    return ggml_backend_cpu_buffer_type();
}

/* The buffer of the nearest weights that the tensor is computed from, or NULL. */
// NOLINTNEXTLINE(misc-no-recursion): the depth is bounded
static ggml_buffer *weights_behind(const ggml_tensor *tensor, int depth) {
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        ggml_buffer *buffer = tensor->src[i] ? tensor->src[i]->buffer : NULL;
        if (buffer && fields_of(buffer)->usage == GGML_BUFFER_OF_WEIGHTS) return buffer;
    }
    ggml_buffer *found = NULL;
    for (int i = 0; depth && !found && i < GGML_MAX_SRC; i++) {
        if (tensor->src[i]) found = weights_behind(tensor->src[i], depth - 1);
    }
    return found;
}

/* One upload of the cache serves all of a batch's queries, and from this many on ggml itself finds
 * that worth it for weights. A policy that packs or evicts has to see the prompt. */
static bool is_prompt_for_gpu(const ggml_tensor *node) {
    enum { LEAST_QUERIES = 32, MOST_NODES = 16 };
    const ggml_tensor *queries = node->src[QUERIES];
    if (queries->ne[TOKENS] < LEAST_QUERIES || settings_info()->packs || settings_info()->evicts)
        return false;
    ggml_buffer *weights = weights_behind(queries, MOST_NODES);
    ggml_device *device = weights ? ggml_backend_buft_get_device(fields_of(weights)->type) : NULL;
    return host_is_gpu(device) && ggml_backend_dev_supports_op(device, node);
}

static bool claims_attention(const ggml_tensor *node) {
    const ggml_tensor *keys = node->src[KEYS];
    const bool others_cache = root_of(keys)->buffer && !buffer_of(root_of(keys));
    if (setup.probing || others_cache) return false;
    if (!attention_knows_inputs(node) || !ggml_backend_dev_supports_op(host.cpu, node)) {
        packing_note_reader(keys);
        packing_note_reader(node->src[VALUES]);
        return false;
    }
    attention_check_model(node);
    setup.has_attention = true;
    return !is_prompt_for_gpu(node);
}

static bool supports_op(ggml_device *device, const ggml_tensor *node) {
    (void)device;
    if (is_view_op(node->op)) return true;
    if (node->op == host.ops.attention) return claims_attention(node);
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        if (node->src[i] && cache_of(node->src[i]) != cache_of(node))
            packing_note_reader(node->src[i]);
    }
    /* A write to the cache that ran elsewhere would leave the index stale. */
    return cache_of(node) && ggml_backend_dev_supports_op(host.cpu, node);
}

static bool supports_buffer_type(ggml_device *device, ggml_buffer_type *type) {
    return ggml_backend_buft_is_host(type) || ggml_backend_buft_get_device(type) == device;
}

static ggml_device the_device = {.name = device_name,
                                 .description = device_description,
                                 .memory = device_memory,
                                 .type = device_type,
                                 .properties = device_properties,
                                 .new_backend = backend_create,
                                 .buffer_type = device_buffer_type,
                                 .supports_op = supports_op,
                                 .supports_buffer_type = supports_buffer_type};

static const char *registry_name(ggml_registry *registry) {
    (void)registry;
    return PLUGIN_DEVICE;
}

static size_t device_count(ggml_registry *registry) {
    (void)registry;
    return 1;
}

static ggml_device *get_device(ggml_registry *registry, size_t number) {
    (void)registry;
    (void)number;
    return &the_device;
}

static void *find(ggml_registry *registry, const char *name) {
    (void)registry;
    if (strcmp(name, SET_THREADS) == 0) return (void *)backend_set_threads;
    return strcmp(name, PLUGIN_CONTROLS) == 0 ? &controls : NULL;
}

__attribute__((visibility("default"))) ggml_registry *ggml_backend_init(void) {
    static ggml_registry registry = {
        .name = registry_name, .device_count = device_count, .device = get_device, .find = find};
    if (the_device.registry) return &registry;
    host_bind(__builtin_return_address(0));
    registry.interface = host.interface;
    the_device.registry = &registry;
    buffer_take_over(&the_device);
    settings_begin_test();
    self_test(&the_device);
    settings_load();
    return &registry;
}
