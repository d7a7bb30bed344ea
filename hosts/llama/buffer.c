/* Memory in a buffer type of our own, so that we hear of each write to the cache. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/system.h"
#include "plugin.h"

/* What the caches that are alive add up to. */
static _Atomic uint64_t live_resident, live_archived;

void buffer_count_bytes(cache_buffer *buffer) {
    const size_t archived = buffer->archive.bytes_out;
    const size_t resident = buffer->bytes_written - archived + buffer->bytes_kept;
    controls.stats->bytes_resident = live_resident += resident - buffer->counted_resident;
    controls.stats->bytes_archived = live_archived += archived - buffer->counted_archived;
    buffer->counted_resident = resident;
    buffer->counted_archived = archived;
}

static void forget_contents(cache_buffer *map) {
    for (cache_tensor *cache = map->caches; cache; cache = cache->next) cache_note_cleared(cache);
    tracker_forget(&map->tracker);
    live_resident -= map->counted_resident;
    live_archived -= map->counted_archived;
    map->bytes_written = map->bytes_kept = map->counted_resident = map->counted_archived = 0;
}

static void free_buffer(ggml_backend_buffer_t buffer) {
    cache_buffer *map = buffer->context;
    forget_contents(map);
    for (cache_tensor *cache = map->caches, *next; cache; cache = next) {
        next = cache->next;
        cache_free(cache);
    }
    kvs_context_free(map->context);
    tracker_free(&map->tracker);
    kvs_unmap(map->memory, map->bytes);
    if (map->archive.file >= 0) close(map->archive.file);
    free(map);
}

static void *get_base(ggml_backend_buffer_t buffer) {
    return ((cache_buffer *)buffer->context)->memory;
}

static enum ggml_status init_tensor(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor) {
    if (tensor->view_src || !cache_root(tensor) || ggml_is_empty(tensor))
        return GGML_STATUS_SUCCESS;
    cache_buffer *map = buffer->context;
    /* llama.cpp's --fit does not count this buffer. */
    if (!map->context && map->bytes > kvs_physical_memory())
        say("a full cache takes %zu MiB and this machine has %zu MiB; pass a smaller -c",
            map->bytes >> 20, kvs_physical_memory() >> 20);
    if (!map->context && settings_info()->archive) archive_open(map, settings_info()->archive);
    if (!map->context) map->context = settings_new_context();
    cache_tensor *cache = map->context ? cache_create(tensor, map) : NULL;
    if (!cache) return GGML_STATUS_ALLOC_FAILED;
    cache->next = map->caches;
    tensor->extra = map->caches = cache;
    return GGML_STATUS_SUCCESS;
}

static void *about_to_write(const struct ggml_tensor *tensor, size_t offset, size_t size) {
    uint8_t *at = (uint8_t *)tensor->data + offset;
    cache_tensor *cache = cache_of(tensor);
    if (!cache) return at;
    archive_wake(cache->buffer);
    if (!archive_prepare_write(cache->buffer, at, size)) _Exit(EXIT_FAILURE);
    cache_note_replaced(cache, at, size);
    return at;
}

static void memset_tensor(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, uint8_t value,
                          size_t offset, size_t size) {
    (void)buffer;
    memset(about_to_write(tensor, offset, size), value, size);
}

static void set_tensor(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor, const void *data,
                       size_t offset, size_t size) {
    (void)buffer;
    memcpy(about_to_write(tensor, offset, size), data, size);
}

static void get_tensor(ggml_backend_buffer_t buffer, const struct ggml_tensor *tensor, void *data,
                       size_t offset, size_t size) {
    archive_wake(buffer->context);
    memcpy(data, (const uint8_t *)tensor->data + offset, size);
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
                                                           .clear = clear};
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
