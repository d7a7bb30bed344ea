/* The plug-in's entry point and its one device.
 *
 * The device is an accelerator, as a BLAS library is: llama.cpp adds it to every context, and gives
 * it no weights. What the scheduler gives the CPU reaches us anyway, so there the device claims
 * only attention that it takes from a GPU. */
#include <string.h>

#include "plugin.h"
#include "team.h"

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

/* One device without events would end the GPUs' pipeline parallelism. Our work is over when its
 * call returns, and the scheduler takes the lack of an event for that. */
static void device_properties(ggml_device *device, ggml_device_properties *properties) {
    *properties = (ggml_device_properties){.name = device_name(device),
                                           .description = device_description(device),
                                           .type = device_type(device),
                                           .asynchronous = true,
                                           .has_events = true,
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

/* Where the weights of the node's layer are. */
static enum ggml_device_type place_of(const ggml_tensor *node) {
    enum { MOST_NODES = 16 };
    ggml_buffer *weights = weights_behind(node, MOST_NODES);
    ggml_buffer_type *type = weights ? fields_of(weights)->type : NULL;
    ggml_device *device = type ? ggml_backend_buft_get_device(type) : NULL;
    return !device || ggml_backend_buft_is_host(type) ? GGML_DEVICE_CPU
                                                      : ggml_backend_dev_type(device);
}

/* Its heads are shared among GPUs, and llama.cpp aborts if they come from elsewhere. */
static bool decline_split_layer(void) {
    static const char cause[] =
        "under `-sm tensor` llama.cpp keeps the attention of layers on GPUs";
    static atomic_flag said = ATOMIC_FLAG_INIT;
    if (settings_info()->packs) refuse("pack cannot run: %s", cause);
    setup.has_attention = true; /* or it would be stopped for want of any */
    if (!atomic_flag_test_and_set(&said)) say("%s, so no policy applies to those", cause);
    return false;
}

/* Notes that the context has such a node. */
static bool is_attention_in_ram(const ggml_tensor *node) {
    if (node->op != host.ops.attention || setup.probing) return false;
    const ggml_tensor *keys = root_of(node->src[KEYS]);
    if (keys->buffer && !buffer_of(keys)) return false;
    setup.has_attention = true;
    return true;
}

static bool supports_op(ggml_device *device, const ggml_tensor *node) {
    (void)device;
    if (is_view_op(node->op)) return true;
    if (node->op != host.ops.attention) {
        for (int i = 0; i < GGML_MAX_SRC; i++) {
            if (node->src[i] && cache_of(node->src[i]) != cache_of(node))
                packing_note_reader(node->src[i]);
        }
        return cache_of(node) && host.stock_cpu.supports_op(host.cpu, node);
    }
    if (!is_attention_in_ram(node)) return false;
    attention_check_model(node);
    return host.stock_cpu.supports_op(host.cpu, node);
}

/* The scheduler offers us attention before a GPU only if we took the writes just before it.
 *
 * One upload of the cache serves all of a batch's queries, and from LEAST_QUERIES on ggml itself
 * finds that worth it for weights. So a prompt goes where stock sends it, unless the policy packs
 * or evicts, and has to see it. */
bool device_supports_beside_cpu(ggml_device *device, const ggml_tensor *node) {
    enum { LEAST_QUERIES = 32 };
    const kvs_policy_info *policy = settings_info();
    if (!supports_op(device, node)) return false;
    if (is_view_op(node->op)) return true;
    if (!host_has_gpu()) return false;
    const enum ggml_device_type place = place_of(node);
    if (place == GGML_DEVICE_META) return decline_split_layer();
    if (policy->packs || policy->evicts) return true;
    if (node->op == host.ops.attention && node->src[QUERIES]->ne[TOKENS] >= LEAST_QUERIES)
        return false;
    return policy->lossy || place != GGML_DEVICE_CPU;
}

bool device_supports_nothing(ggml_device *device, const ggml_tensor *node) {
    (void)device;
    (void)node;
    return false;
}

/* Beside a GPU, the scheduler may give attention to the CPU and never ask us. */
static bool cpu_supports_op(ggml_device *cpu, const ggml_tensor *node) {
    is_attention_in_ram(node);
    return host.stock_cpu.supports_op(cpu, node);
}

static bool supports_buffer_type(ggml_device *device, ggml_buffer_type *type) {
    const ggml_device *owner = ggml_backend_buft_get_device(type);
    return ggml_backend_buft_is_host(type) || (owner && owner->registry == device->registry);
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

EXPORTED ggml_registry *ggml_backend_init(void) {
    static ggml_registry registry = {
        .name = registry_name, .device_count = device_count, .device = get_device, .find = find};
    if (the_device.registry) return &registry;
    host_bind(__builtin_return_address(0));
    registry.interface = host.interface;
    the_device.registry = &registry;
    if (!team_prepare()) host_refuse("its graphs are laid out in another way");
    buffer_take_over(&the_device);
    host.cpu->new_backend = backend_create_cpu;
    host.cpu->supports_op = cpu_supports_op;
    settings_begin_test();
    self_test(&the_device);
    settings_load();
    return &registry;
}
