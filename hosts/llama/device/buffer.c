#include "device/buffer.h"

#include <fnmatch.h>
#include <string.h>

#include "device/claims.h"
#include "memory/archive.h"
#include "modes/events.h"
#include "settings/settings.h"
#include "state/transfer.h"
#include "util/util.h"

/* For a packed cache beside a GPU. ggml takes it for memory that it cannot address, so it asks us
 * for any rows that it uploads, and gets the packed ones too. */
static ggml_buffer_type packed_type;

static cache_buffer *state_of(ggml_buffer *buffer) { return fields_of(buffer)->context; }

static void free_buffer(ggml_buffer *buffer) {
    events_close(state_of(buffer));
    buffer_free(state_of(buffer));
}

/* The scheduler is about to place another graph's tensors here. */
static void reset(ggml_buffer *buffer) { state_of(buffer)->outputs = NULL; }

static enum ggml_status init_tensor(ggml_buffer *buffer, ggml_tensor *tensor) {
    const kvs_policy_info *policy = settings_info();
    cache_buffer *own = state_of(buffer);
    if (tensor->type == GGML_TYPE_I32 && strcmp(tensor->name, "out_ids") == 0)
        own->outputs = tensor;
    /* A BLAS backend may run it, out of our sight. */
    if (tensor->op == host.ops.product) events_before_reader(tensor);
    if (tensor->view_src || !is_named_as_cache(tensor) || ggml_is_empty(tensor))
        return GGML_STATUS_SUCCESS;
    own->unpackable |= fnmatch("cache_[kv]_l*", tensor->name, 0) == 0 &&
                       tensor->type != GGML_TYPE_F16 && tensor->type != GGML_TYPE_BF16;
    if (policy->packs && own->unpackable)
        refuse("pack takes an f16 or bf16 cache, and this one is %s; drop -ctk and -ctv",
               ggml_type_name(tensor->type));
    setup.has_cache = true;
    if (policy->packs && host_has_gpu()) fields_of(buffer)->type = &packed_type;
    tensor->extra = cache_create(tensor, own);
    /* Only now, or the file would get the advice for huge pages, and be read ahead whole. */
    if (!own->caches->next && policy->evicts && policy->archive) archive_open(own, policy->archive);
    return GGML_STATUS_SUCCESS;
}

static void memset_tensor(ggml_buffer *buffer UNUSED, ggml_tensor *tensor, uint8_t value,
                          size_t offset, size_t size) {
    events_copy((uint8_t *)tensor->data + offset, NULL, size);
    memset((uint8_t *)tensor->data + offset, value, size);
}

static void set_tensor(ggml_buffer *buffer UNUSED, ggml_tensor *tensor, const void *data,
                       size_t offset, size_t size) {
    if (!transfers.takes(tensor, offset, data, size))
        events_copy((uint8_t *)tensor->data + offset, data, size);
}

static void get_tensor(ggml_buffer *buffer UNUSED, const ggml_tensor *tensor, void *data,
                       size_t offset, size_t size) {
    if (!transfers.takes(tensor, offset, data, size))
        events_copy(data, (const uint8_t *)tensor->data + offset, size);
}

static bool copy_tensor(ggml_buffer *buffer, const ggml_tensor *from, ggml_tensor *to) {
    if (cache_of(from)) set_tensor(buffer, to, from->data, 0, ggml_nbytes(from));
    return cache_of(from);
}

static void clear(ggml_buffer *buffer, uint8_t value) { events_clear(state_of(buffer), value); }

static ggml_buffer *allocate(ggml_buffer_type *type, size_t bytes) {
    static const ggml_buffer_calls calls = {.free = free_buffer,
                                            .base = buffer_base,
                                            .init_tensor = init_tensor,
                                            .fill = memset_tensor,
                                            .set = set_tensor,
                                            .get = get_tensor,
                                            .copy = copy_tensor,
                                            .clear = clear,
                                            .reset = reset};
    cache_buffer *own = buffer_create(bytes);
    return own ? ggml_backend_buffer_init(type, calls, own, bytes) : NULL;
}

static const char *type_name(ggml_buffer_type *type UNUSED) { return PLUGIN_DEVICE; }

static size_t alignment(ggml_buffer_type *type UNUSED) {
    return ggml_backend_buft_get_alignment(ggml_backend_cpu_buffer_type());
}

void buffer_take_over(ggml_device *device) {
    ggml_buffer_type *cpu = ggml_backend_cpu_buffer_type();
    cpu->any.allocate = packed_type.any.allocate = allocate;
    packed_type.any.name = type_name;
    *(host.interface == 2 ? &packed_type.v2.alignment : &packed_type.v3.alignment) = alignment;
    *(host.interface == 2 ? &packed_type.v2.device : &packed_type.v3.device) = device;
}
