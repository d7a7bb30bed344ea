/* The plug-in's entry point and its one device. That is an accelerator, as a BLAS library is:
 * llama.cpp adds it to every context, and gives it no weights. */
#include <string.h>

#include "device/backend.h"
#include "device/buffer.h"
#include "device/claims.h"
#include "device/self_test.h"
#include "ggml/team.h"
#include "settings/settings.h"
#include "state/prompt_cache.h"
#include "state/removal.h"
#include "state/transfer.h"

static const char *device_name(ggml_device *device UNUSED) { return PLUGIN_DEVICE; }

static const char *device_description(ggml_device *device UNUSED) {
    return "kvskim " KVS_VERSION " attention on the CPU";
}

static void device_memory(ggml_device *device UNUSED, size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = *total_bytes = 0;
}

static enum ggml_device_type device_type(ggml_device *device UNUSED) { return GGML_DEVICE_ACCEL; }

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

static ggml_buffer_type *device_buffer_type(ggml_device *device UNUSED) {
    return ggml_backend_cpu_buffer_type();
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
                                 .supports_op = claims_alone,
                                 .supports_buffer_type = supports_buffer_type};

static const char *registry_name(ggml_registry *registry UNUSED) { return PLUGIN_DEVICE; }

static size_t device_count(ggml_registry *registry UNUSED) { return 1; }

static ggml_device *get_device(ggml_registry *registry UNUSED, size_t number UNUSED) {
    return &the_device;
}

static void *find(ggml_registry *registry UNUSED, const char *name) {
    if (strcmp(name, SET_THREADS) == 0) return (void *)backend_set_threads;
    return strcmp(name, PLUGIN_CONTROLS) == 0 ? &controls : NULL;
}

EXPORTED ggml_registry *ggml_backend_init(void);
ggml_registry *ggml_backend_init(void) {
    static ggml_registry registry = {
        .name = registry_name, .device_count = device_count, .device = get_device, .find = find};
    if (the_device.registry) return &registry;
    host_bind(__builtin_return_address(0));
    registry.interface = host.interface;
    the_device.registry = &registry;
    if (!team_prepare()) host_refuse("its graphs are laid out in another way");
    buffer_take_over(&the_device);
    host.cpu->new_backend = backend_create_cpu;
    host.cpu->supports_op = claims_of_cpu;
    controls.save = prompt_cache_save;
    controls.restore = prompt_cache_restore;
    controls.run_removal = removal_run;
    controls.transfers = &transfers;
    controls.set_policy("dense");
    self_test(&the_device);
    settings_load();
    return &registry;
}
