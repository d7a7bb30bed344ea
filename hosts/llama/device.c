/* The plug-in's entry point and its one device.
 *
 * The device calls itself an integrated GPU, because llama.cpp then gives it the KV cache and
 * leaves flash attention on. It takes no matrix product, so the weights stay with the CPU backend,
 * mapped and repacked as usual. */
#include <string.h>

#include "built_for.h"
#include "common/system.h"
#include "identity.h"
#include "plugin.h"

static const char *device_name(ggml_backend_dev_t device) {
    (void)device;
    return PLUGIN_DEVICE;
}

static const char *device_description(ggml_backend_dev_t device) {
    (void)device;
    return "kvskim " KVS_VERSION " attention on the CPU";
}

static void device_memory(ggml_backend_dev_t device, size_t *free, size_t *total) {
    (void)device;
    /* llama-server divides by zero if a device has less than its margin of 1 GiB. */
    const size_t least = (size_t)2 << 30;
    *free = *total = kvs_physical_memory() > least ? kvs_physical_memory() : least;
}

static enum ggml_backend_dev_type device_type(ggml_backend_dev_t device) {
    (void)device;
    return GGML_BACKEND_DEVICE_TYPE_IGPU;
}

static void device_properties(ggml_backend_dev_t device,
                              struct ggml_backend_dev_props *properties) {
    *properties =
        (struct ggml_backend_dev_props){.name = device_name(device),
                                        .description = device_description(device),
                                        .type = device_type(device),
                                        .caps = {.host_buffer = true, .mmap_support = true}};
    device_memory(device, &properties->memory_free, &properties->memory_total);
}

static ggml_backend_buffer_type_t device_buffer_type(ggml_backend_dev_t device) {
    (void)device;
    return &buffer_type;
}

/* llama.cpp turns each of these off for the whole model unless the layer's device runs it. */
static bool is_fused(enum ggml_op op) {
    const char *name = ggml_op_name(op);
    return op == GGML_OP_FLASH_ATTN_EXT || strcmp(name, "GATED_DELTA_NET") == 0 ||
           strcmp(name, "LIGHTNING_INDEXER") == 0 ||
           strncmp(name, "DSV4_HC_", strlen("DSV4_HC_")) == 0;
}

static bool supports_op(ggml_backend_dev_t device, const struct ggml_tensor *node) {
    (void)device;
    if (is_view_op(node->op)) return true;
    if (node->op == GGML_OP_FLASH_ATTN_EXT) {
        /* A newer llama.cpp offers lists of cells, and goes back to a mask if they are declined. */
        if (!attention_knows_inputs(node)) return false;
        attention_check_model(node);
    }
    for (int i = 0; node->op != GGML_OP_FLASH_ATTN_EXT && i < GGML_MAX_SRC; i++) {
        if (node->src[i] && cache_root(node->src[i]) != cache_root(node))
            packing_note_reader(node->src[i]);
    }
    /* A write to the cache that ran elsewhere would leave the index stale. */
    const bool claims =
        (is_fused(node->op) || cache_root(node)) &&
        ggml_backend_dev_supports_op(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), node);
    if (claims && node->op == GGML_OP_FLASH_ATTN_EXT) controls.attention_claims++;
    return claims;
}

static bool supports_buffer_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    (void)device;
    return ggml_backend_buft_is_host(type);
}

/* Being the host buffer type too puts the CPU's activations in our kind of buffer, which is what
 * lets the scheduler move fused nodes here. */
static struct ggml_backend_device the_device = {
    .iface = {.get_name = device_name,
              .get_description = device_description,
              .get_memory = device_memory,
              .get_type = device_type,
              .get_props = device_properties,
              .init_backend = backend_create,
              .get_buffer_type = device_buffer_type,
              .get_host_buffer_type = device_buffer_type,
              .supports_op = supports_op,
              .supports_buft = supports_buffer_type}};

static const char *registry_name(ggml_backend_reg_t registry) {
    (void)registry;
    return PLUGIN_DEVICE;
}

static size_t device_count(ggml_backend_reg_t registry) {
    (void)registry;
    return 1;
}

static ggml_backend_dev_t get_device(ggml_backend_reg_t registry, size_t number) {
    (void)registry;
    (void)number;
    return &the_device;
}

static void *get_proc_address(ggml_backend_reg_t registry, const char *name) {
    (void)registry;
    if (strcmp(name, "ggml_backend_set_n_threads") == 0) return (void *)backend_set_threads;
    return strcmp(name, PLUGIN_CONTROLS) == 0 ? &controls : NULL;
}

static void check_host(void) {
    char release[IDENTITY_BYTES];
    identify_release(release);
    const bool same_release = strcmp(release, BUILT_FOR_RELEASE) == 0;
    if (!same_release || identify_layout() != BUILT_FOR_LAYOUT)
        refuse("the plug-in was built for " BUILT_FOR_RELEASE
               ", and this program has %s%s. Build it "
               "for this llama.cpp with `make build LLAMA_DIR=PATH`.",
               same_release ? "another build of " : "", release);
    for (size_t i = 0; i < ggml_backend_dev_count(); i++) {
        ggml_backend_dev_t other = ggml_backend_dev_get(i);
        const enum ggml_backend_dev_type type = ggml_backend_dev_type(other);
        if (type == GGML_BACKEND_DEVICE_TYPE_GPU || type == GGML_BACKEND_DEVICE_TYPE_IGPU)
            refuse("the plug-in runs on the CPU, and using it would take the model off the GPU %s. "
                   "Use a llama.cpp built without GPU backends.",
                   ggml_backend_dev_name(other));
    }
}

__attribute__((visibility("default"))) ggml_backend_reg_t ggml_backend_init(void) {
    static struct ggml_backend_reg registry = {.api_version = GGML_BACKEND_API_VERSION,
                                               .iface = {.get_name = registry_name,
                                                         .get_device_count = device_count,
                                                         .get_device = get_device,
                                                         .get_proc_address = get_proc_address}};
    if (!the_device.reg) {
        check_host();
        settings_load();
        the_device.reg = &registry;
        buffer_type.device = &the_device;
    }
    return &registry;
}
