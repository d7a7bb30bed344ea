/* The memory behind ggml's CPU buffers. llama.cpp puts a cache in one whenever it is not on a GPU,
 * and as its owner we hear of each write, and can give pages back. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/system.h"
#include "plugin.h"

static ggml_allocate *hosts_allocate;
/* For a packed cache beside a GPU. ggml takes it for memory that it cannot address, so it asks us
 * for any rows that it uploads, and gets the packed ones too. */
static ggml_buffer_type packed_type;

static void recount(cache_buffer *buffer, size_t resident, size_t archived, size_t index) {
    cache_bytes *sum = buffer->process_bytes, *own = &buffer->counted;
    if (!sum) return; /* it holds no cache */
    sum->resident += resident - atomic_exchange(&own->resident, resident);
    sum->archived += archived - atomic_exchange(&own->archived, archived);
    sum->index += index - atomic_exchange(&own->index, index);
}

void buffer_count_bytes(cache_buffer *buffer) {
    const size_t archived = buffer->archive.bytes_out;
    const packed_bytes *packed = &buffer->packed;
    recount(buffer,
            buffer->bytes_written - archived - packed->of_cells + buffer->bytes_kept +
                packed->resident,
            archived + packed->archived, buffer->bytes_index);
    stats_sum_held(buffer->stats, &buffer->stats->latest);
}

static void forget_contents(cache_buffer *map) {
    for (cache_tensor *cache = map->caches; cache; cache = cache->next) cache_note_cleared(cache);
    map->packed = (packed_bytes){0};
    tracker_forget(&map->tracker);
    map->plan.mask = NULL;
    map->bytes_written = map->bytes_kept = 0;
    recount(map, 0, 0, map->bytes_index);
}

static void free_buffer(ggml_buffer *buffer) {
    cache_buffer *map = fields_of(buffer)->context;
    recount(map, 0, 0, 0);
    packing_close(map);
    for (cache_tensor *cache = map->caches, *next; cache; cache = next) {
        next = cache->next;
        cache_free(cache);
    }
    kvs_context_free(map->context);
    tracker_free(&map->tracker);
    plan_free(&map->plan);
    kvs_unmap(map->memory, map->bytes);
    if (map->archive.file >= 0) close(map->archive.file);
    free(map);
}

static void *get_base(ggml_buffer *buffer) {
    return ((cache_buffer *)fields_of(buffer)->context)->memory;
}

static void begin_cache(ggml_buffer *buffer, cache_buffer *map) {
    setup.has_cache = true;
    if (settings_info()->packs && host_has_gpu()) fields_of(buffer)->type = &packed_type;
    /* Or else scattered reads are bound by the TLB. */
    kvs_expect(map->memory, map->bytes, KVS_ACCESS_HUGE_PAGES);
    if (map->bytes > kvs_physical_memory())
        say("a full cache takes %zu MiB and this machine has %zu MiB; pass a smaller -c",
            map->bytes >> 20, kvs_physical_memory() >> 20);
    if (settings_info()->evicts && settings_info()->archive)
        archive_open(map, settings_info()->archive);
    map->stats = controls.stats;
    map->process_bytes = stats_own_bytes(map->stats);
    if (!map->process_bytes) refuse("at most %d processes can hold a cache", STATS_PROCESSES);
    map->context = settings_new_context();
}

/* The scheduler is about to place another graph's tensors here. */
static void reset(ggml_buffer *buffer) {
    ((cache_buffer *)fields_of(buffer)->context)->outputs = NULL;
}

static enum ggml_status init_tensor(ggml_buffer *buffer, ggml_tensor *tensor) {
    cache_buffer *map = fields_of(buffer)->context;
    if (tensor->type == GGML_TYPE_I32 && strcmp(tensor->name, "out_ids") == 0)
        map->outputs = tensor;
    if (tensor->view_src || !is_named_as_cache(tensor) || ggml_is_empty(tensor))
        return GGML_STATUS_SUCCESS;
    if (settings_info()->packs && fnmatch("cache_[kv]_l*", tensor->name, 0) == 0 &&
        tensor->type != GGML_TYPE_F16 && tensor->type != GGML_TYPE_BF16)
        refuse("pack takes an f16 or bf16 cache, and this one is %s; drop -ctk and -ctv",
               ggml_type_name(tensor->type));
    if (!map->context) begin_cache(buffer, map);
    cache_tensor *cache = map->context ? cache_create(tensor, map) : NULL;
    if (!cache) return GGML_STATUS_ALLOC_FAILED;
    cache->next = map->caches;
    tensor->extra = map->caches = cache;
    return GGML_STATUS_SUCCESS;
}

static void *about_to_write(const ggml_tensor *tensor, const void *source, size_t offset,
                            size_t size) {
    uint8_t *at = (uint8_t *)tensor->data + offset;
    cache_tensor *cache = cache_of(tensor);
    if (!cache) return at;
    archive_wake(cache->buffer);
    if (!archive_prepare_write(cache->buffer, at, size)) _Exit(EXIT_FAILURE);
    cache_note_replaced(cache, at, source, size);
    return at;
}

static void memset_tensor(ggml_buffer *buffer, ggml_tensor *tensor, uint8_t value, size_t offset,
                          size_t size) {
    (void)buffer;
    memset(about_to_write(tensor, NULL, offset, size), value, size);
}

static void set_tensor(ggml_buffer *buffer, ggml_tensor *tensor, const void *data, size_t offset,
                       size_t size) {
    (void)buffer;
    cache_tensor *source = packing_owner(data);
    if (source && cache_of(tensor) && size == source->cells * source->cell_bytes) {
        /* A copy of a whole stream would take memory for the cells that were never used. */
        const size_t start = (const uint8_t *)data - source->data;
        if (start % size == 0) size = source->cells_used[start / size] * source->cell_bytes;
    }
    uint8_t *at = about_to_write(tensor, data, offset, size);
    if (!prompt_cache_set(cache_of(tensor), at, data, size)) packing_copy(source, data, at, size);
}

static void get_tensor(ggml_buffer *buffer, const ggml_tensor *tensor, void *data, size_t offset,
                       size_t size) {
    const uint8_t *at = (const uint8_t *)tensor->data + offset;
    archive_wake(fields_of(buffer)->context);
    if (prompt_cache_get(cache_of(tensor), at, data, size)) return;
    packing_copy(cache_of(tensor), at, data, size);
    if (cache_of(tensor)) cache_note_saved(cache_of(tensor), at, data, size);
}

static bool copy_tensor(ggml_buffer *buffer, const ggml_tensor *from, ggml_tensor *to) {
    if (cache_of(from)) set_tensor(buffer, to, from->data, 0, ggml_nbytes(from));
    return cache_of(from);
}

static void clear(ggml_buffer *buffer, uint8_t value) {
    cache_buffer *map = fields_of(buffer)->context;
    if (map->bytes_written) archive_clear(map);
    /* Dropped pages read as zeros, and cells that are never used then cost nothing. */
    if (value != 0 || !kvs_drop_pages(map->memory, map->bytes))
        memset(map->memory, value, map->bytes);
    forget_contents(map);
}

static ggml_buffer *allocate(ggml_buffer_type *type, size_t bytes) {
    static const ggml_buffer_calls calls = {.free = free_buffer,
                                            .base = get_base,
                                            .init_tensor = init_tensor,
                                            .fill = memset_tensor,
                                            .set = set_tensor,
                                            .get = get_tensor,
                                            .copy = copy_tensor,
                                            .clear = clear,
                                            .reset = reset};
    if (controls.bypassed) return hosts_allocate(type, bytes);
    cache_buffer *map = calloc(1, sizeof *map);
    if (!map) return NULL;
    map->bytes = bytes;
    map->archive.file = -1;
    map->memory = kvs_map_memory(bytes, KVS_ACCESS_USUAL);
    if (!map->memory) {
        free(map);
        return NULL;
    }
    return ggml_backend_buffer_init(type, calls, map, bytes);
}

/* ggml makes buffers of repacked weights from these, and replaces this call in them. */
cache_buffer *buffer_of(const ggml_tensor *tensor) {
    const ggml_buffer_calls *calls = (const ggml_buffer_calls *)tensor->buffer;
    return calls && calls->init_tensor == init_tensor ? fields_of(tensor->buffer)->context : NULL;
}

static const char *type_name(ggml_buffer_type *type) {
    (void)type;
    return PLUGIN_DEVICE;
}

static size_t alignment(ggml_buffer_type *type) {
    (void)type;
    return ggml_backend_buft_get_alignment(ggml_backend_cpu_buffer_type());
}

void buffer_take_over(ggml_device *device) {
    ggml_buffer_type *cpu = ggml_backend_cpu_buffer_type();
    hosts_allocate = cpu->any.allocate;
    cpu->any.allocate = packed_type.any.allocate = allocate;
    packed_type.any.name = type_name;
    *(host.interface == 2 ? &packed_type.v2.alignment : &packed_type.v3.alignment) = alignment;
    *(host.interface == 2 ? &packed_type.v2.device : &packed_type.v3.device) = device;
}
