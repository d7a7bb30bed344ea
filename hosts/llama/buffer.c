/* Memory in a buffer type of our own, so that we hear of each write to the cache. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/system.h"
#include "plugin.h"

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

const struct ggml_tensor *buffer_outputs_of(const struct ggml_tensor *node) {
    if (!node->buffer || node->buffer->buft != &buffer_type) return NULL;
    return ((const cache_buffer *)node->buffer->context)->outputs;
}

static void forget_contents(cache_buffer *map) {
    for (cache_tensor *cache = map->caches; cache; cache = cache->next) cache_note_cleared(cache);
    map->packed = (packed_bytes){0};
    tracker_forget(&map->tracker);
    map->plan.mask = NULL;
    map->bytes_written = map->bytes_kept = 0;
    recount(map, 0, 0, map->bytes_index);
}

static void free_buffer(ggml_backend_buffer_t buffer) {
    cache_buffer *map = buffer->context;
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

static void *get_base(ggml_backend_buffer_t buffer) {
    return ((cache_buffer *)buffer->context)->memory;
}

static void begin_cache(cache_buffer *map) {
    /* llama.cpp's --fit does not count this buffer. */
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
static void reset(ggml_backend_buffer_t buffer) {
    ((cache_buffer *)buffer->context)->outputs = NULL;
}

static enum ggml_status init_tensor(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor) {
    cache_buffer *map = buffer->context;
    if (tensor->type == GGML_TYPE_I32 && strcmp(tensor->name, "out_ids") == 0)
        map->outputs = tensor;
    if (tensor->view_src || !cache_root(tensor) || ggml_is_empty(tensor))
        return GGML_STATUS_SUCCESS;
    if (settings_info()->packs && fnmatch("cache_[kv]_l*", tensor->name, 0) == 0 &&
        tensor->type != GGML_TYPE_F16 && tensor->type != GGML_TYPE_BF16)
        refuse("pack takes an f16 or bf16 cache, and this one is %s; drop -ctk and -ctv",
               ggml_type_name(tensor->type));
    if (!map->context) begin_cache(map);
    cache_tensor *cache = map->context ? cache_create(tensor, map) : NULL;
    if (!cache) return GGML_STATUS_ALLOC_FAILED;
    cache->next = map->caches;
    tensor->extra = map->caches = cache;
    return GGML_STATUS_SUCCESS;
}

static void *about_to_write(const struct ggml_tensor *tensor, const void *source, size_t offset,
                            size_t size) {
    uint8_t *at = (uint8_t *)tensor->data + offset;
    cache_tensor *cache = cache_of(tensor);
    if (!cache) return at;
    archive_wake(cache->buffer);
    if (!archive_prepare_write(cache->buffer, at, size)) _Exit(EXIT_FAILURE);
    cache_note_replaced(cache, at, source, size);
    return at;
}

static void memset_tensor(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, uint8_t value,
                          size_t offset, size_t size) {
    (void)buffer;
    memset(about_to_write(tensor, NULL, offset, size), value, size);
}

static void set_tensor(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, const void *data,
                       size_t offset, size_t size) {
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

static void get_tensor(ggml_backend_buffer_t buffer, const struct ggml_tensor *tensor, void *data,
                       size_t offset, size_t size) {
    const uint8_t *at = (const uint8_t *)tensor->data + offset;
    archive_wake(buffer->context);
    if (prompt_cache_get(cache_of(tensor), at, data, size)) return;
    packing_copy(cache_of(tensor), at, data, size);
    if (cache_of(tensor)) cache_note_saved(cache_of(tensor), at, data, size);
}

static void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    cache_buffer *map = buffer->context;
    if (map->bytes_written) archive_clear(map);
    /* Dropped pages read as zeros, and cells that are never used then cost nothing. */
    if (value != 0 || !kvs_drop_pages(map->memory, map->bytes))
        memset(map->memory, value, map->bytes);
    forget_contents(map);
}

static ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, size_t size) {
    static const struct ggml_backend_buffer_i interface = {.free_buffer = free_buffer,
                                                           .get_base = get_base,
                                                           .init_tensor = init_tensor,
                                                           .memset_tensor = memset_tensor,
                                                           .set_tensor = set_tensor,
                                                           .get_tensor = get_tensor,
                                                           .clear = clear,
                                                           .reset = reset};
    cache_buffer *map = calloc(1, sizeof *map);
    if (!map) return NULL;
    map->bytes = size;
    map->archive.file = -1;
    map->memory = kvs_map_memory(size);
    if (!map->memory) {
        free(map);
        return NULL;
    }
    /* Or else scattered reads are bound by the TLB. */
    kvs_expect(map->memory, size, KVS_ACCESS_HUGE_PAGES);
    return ggml_backend_buffer_init(type, interface, map, size);
}

static const char *get_name(ggml_backend_buffer_type_t type) {
    (void)type;
    return PLUGIN_DEVICE;
}

static size_t get_alignment(ggml_backend_buffer_type_t type) {
    (void)type;
    return 64;
}

static bool is_host(ggml_backend_buffer_type_t type) {
    (void)type;
    return true;
}

struct ggml_backend_buffer_type buffer_type = {.iface = {.get_name = get_name,
                                                         .alloc_buffer = alloc_buffer,
                                                         .get_alignment = get_alignment,
                                                         .is_host = is_host}};
