/* Ordinary memory, in a buffer type of our own so that we hear of each write to the cache. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "plugin.h"

typedef struct mapping {
    void *memory;
    size_t bytes;
    kvs_context *context;
    cache_tensor *caches;
} mapping;

size_t physical_memory(void) { return (size_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }

static void free_buffer(ggml_backend_buffer_t buffer) {
    mapping *map = buffer->context;
    for (cache_tensor *cache = map->caches, *next; cache; cache = next) {
        next = cache->next;
        cache_free(cache);
    }
    kvs_context_free(map->context);
    munmap(map->memory, map->bytes);
    free(map);
}

static void *get_base(ggml_backend_buffer_t buffer) { return ((mapping *)buffer->context)->memory; }

static enum ggml_status init_tensor(ggml_backend_buffer_t buffer, struct ggml_tensor *tensor) {
    if (tensor->view_src || !cache_root(tensor) || ggml_is_empty(tensor))
        return GGML_STATUS_SUCCESS;
    mapping *map = buffer->context;
    /* llama.cpp's --fit does not count this buffer. */
    if (!map->context && map->bytes > physical_memory())
        say("a full cache takes %zu MiB and this machine has %zu MiB; pass a smaller -c",
            map->bytes >> 20, physical_memory() >> 20);
    if (!map->context) map->context = settings_new_context();
    cache_tensor *cache = map->context ? cache_create(tensor, map->context) : NULL;
    if (!cache) return GGML_STATUS_ALLOC_FAILED;
    cache->next = map->caches;
    tensor->extra = map->caches = cache;
    return GGML_STATUS_SUCCESS;
}

static void *about_to_write(const struct ggml_tensor *tensor, size_t offset, size_t size) {
    uint8_t *at = (uint8_t *)tensor->data + offset;
    cache_tensor *cache = cache_of(tensor);
    if (cache) cache_note_replaced(cache, at, size);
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
    (void)buffer;
    memcpy(data, (const uint8_t *)tensor->data + offset, size);
}

static void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    mapping *map = buffer->context;
    /* Dropped pages read as zeros, and cells that are never used then cost nothing. */
    if (value != 0 || madvise(map->memory, map->bytes, MADV_DONTNEED) != 0)
        memset(map->memory, value, map->bytes);
    for (cache_tensor *cache = map->caches; cache; cache = cache->next) cache_note_cleared(cache);
}

static ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t type, size_t size) {
    static const struct ggml_backend_buffer_i interface = {.free_buffer = free_buffer,
                                                           .get_base = get_base,
                                                           .init_tensor = init_tensor,
                                                           .memset_tensor = memset_tensor,
                                                           .set_tensor = set_tensor,
                                                           .get_tensor = get_tensor,
                                                           .clear = clear};
    mapping *map = calloc(1, sizeof *map);
    if (!map) return NULL;
    map->bytes = size;
    map->memory = mmap(NULL, size, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (map->memory == MAP_FAILED) {
        free(map);
        return NULL;
    }
    madvise(map->memory, size, MADV_HUGEPAGE); /* scattered reads are bound by the TLB without it */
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
