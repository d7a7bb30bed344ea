#include "memory/cache.h"

#include <fnmatch.h>
#include <pthread.h>
#include <string.h>

#include "common/system.h"
#include "settings/settings.h"
#include "util/util.h"

static cache_buffer *cache_buffers;
static pthread_mutex_t buffers_lock = PTHREAD_MUTEX_INITIALIZER;

/* ---- Buffers ---- */

cache_buffer *buffer_create(size_t bytes) {
    cache_buffer *buffer = calloc(1, sizeof *buffer);
    if (!buffer) return NULL;
    buffer->bytes = bytes;
    buffer->archive.file = -1;
    buffer->memory = kvs_map_memory(bytes, KVS_ACCESS_USUAL);
    if (buffer->memory) return buffer;
    free(buffer);
    return NULL;
}

static void begin_cache(cache_buffer *buffer) {
    /* Or else scattered reads are bound by the TLB. */
    kvs_expect(buffer->memory, buffer->bytes, KVS_ACCESS_HUGE_PAGES);
    if (buffer->bytes > kvs_physical_memory())
        say("a full cache takes %zu MiB and this machine has %zu MiB; pass a smaller -c",
            buffer->bytes >> 20, kvs_physical_memory() >> 20);
    buffer->process_bytes = stats_own_bytes(controls.stats);
    if (!buffer->process_bytes) refuse("at most %d processes can hold a cache", STATS_PROCESSES);
    buffer->context = settings_new_context();
    pthread_mutex_lock(&buffers_lock);
    buffer->next = cache_buffers;
    cache_buffers = buffer;
    pthread_mutex_unlock(&buffers_lock);
}

static void recount(cache_buffer *buffer) {
    cache_bytes *sum = buffer->process_bytes, *own = &buffer->counted;
    const struct mode_bytes *mode = &buffer->of_mode;
    const size_t resident = buffer->bytes_written - mode->released + mode->resident;
    if (!sum) return; /* it holds no cache */
    sum->resident += resident - atomic_exchange(&own->resident, resident);
    sum->archived += mode->archived - atomic_exchange(&own->archived, mode->archived);
    sum->index += buffer->bytes_index - atomic_exchange(&own->index, buffer->bytes_index);
    sum->written += buffer->bytes_written - atomic_exchange(&own->written, buffer->bytes_written);
}

void buffer_free(cache_buffer *buffer) {
    pthread_mutex_lock(&buffers_lock);
    cache_buffer **link = &cache_buffers;
    while (*link && *link != buffer) link = &(*link)->next;
    *link = buffer->next;
    pthread_mutex_unlock(&buffers_lock);
    buffer->bytes_written = buffer->bytes_index = 0;
    recount(buffer);
    for (cache_tensor *cache = buffer->caches, *next; cache; cache = next) {
        next = cache->next;
        kvs_index_free(cache->index);
        free(cache->cells_used);
        free(cache);
    }
    kvs_context_free(buffer->context);
    tracker_free(&buffer->tracker);
    free(buffer->restoring.slots);
    free(buffer->plan.slots);
    free(buffer->plan.runs);
    free(buffer->plan.query_counts);
    free(buffer->plan.prefill);
    kvs_unmap(buffer->memory, buffer->bytes);
    if (buffer->archive.file >= 0) close(buffer->archive.file);
    free(buffer);
}

void *buffer_base(ggml_buffer *buffer) {
    return ((cache_buffer *)fields_of(buffer)->context)->memory;
}

cache_buffer *buffer_of(const ggml_tensor *tensor) {
    const ggml_buffer_calls *calls = (const ggml_buffer_calls *)tensor->buffer;
    return calls && calls->base == buffer_base ? fields_of(tensor->buffer)->context : NULL;
}

void buffer_count_bytes(cache_buffer *buffer) {
    recount(buffer);
    stats_sum_held(controls.stats, &controls.stats->latest);
}

void buffer_note_cleared(cache_buffer *buffer) {
    for (cache_tensor *cache = buffer->caches; cache; cache = cache->next) {
        memset(cache->cells_used, 0, cache->streams * sizeof *cache->cells_used);
        cache_note_moved(cache);
    }
    buffer->bytes_written = 0;
    buffer->restoring.follows_clear = true;
    recount(buffer);
}

/* ---- Tensors ---- */

/* Recurrent state is "cache_r_l0" or "cache_s_l0". Claiming its writes would only add splits. */
bool is_named_as_cache(const ggml_tensor *tensor) {
    return tensor->op == host.ops.none && fnmatch("cache_*[kv]_l[0-9]*", tensor->name, 0) == 0;
}

cache_tensor *cache_create(const ggml_tensor *tensor, cache_buffer *buffer) {
    if (!buffer->caches) begin_cache(buffer);
    cache_tensor *cache = reallocate(NULL, 1, sizeof *cache);
    *cache = (cache_tensor){buffer->caches,
                            buffer,
                            tensor->data,
                            .cell_bytes = tensor->nb[1],
                            .cells = (int)tensor->ne[1],
                            .streams = (int)tensor->ne[2],
                            .cells_used = allocate_zeros(tensor->ne[2], sizeof(int))};
    buffer->caches = cache;
    const cache_tensor *first = buffer->layer_count ? buffer->layers[0] : cache;
    if (fnmatch("cache_*k_l[0-9]*", tensor->name, 0) != 0 || cache->cells != first->cells ||
        cache->streams != first->streams || buffer->layer_count == KVS_MAX_LAYERS)
        return cache;
    cell_table *table = &buffer->tracker.table;
    if (!table->slots) cells_open(table, cache->streams * cache->cells);
    if (kvs_index_create(buffer->context, table->page_count, PAGE_CELLS, &cache->index))
        refuse("out of memory");
    return buffer->layers[cache->number = buffer->layer_count++] = cache;
}

/* ggml keeps repacked weights in our buffers too, and has its own use for their `extra`. */
cache_tensor *cache_of(const ggml_tensor *tensor) {
    const cache_buffer *buffer = buffer_of(root_of(tensor));
    return buffer && buffer->caches ? root_of(tensor)->extra : NULL;
}

cache_tensor *cache_at(const void *address) {
    pthread_mutex_lock(&buffers_lock);
    const cache_buffer *buffer = cache_buffers;
    while (buffer && (uintptr_t)address - (uintptr_t)buffer->memory >= buffer->bytes)
        buffer = buffer->next;
    pthread_mutex_unlock(&buffers_lock);
    cache_tensor *cache = buffer ? buffer->caches : NULL;
    while (cache && (uintptr_t)address - (uintptr_t)cache->data >=
                        cache->cell_bytes * cache->cells * cache->streams)
        cache = cache->next;
    return cache;
}

bool cache_slots(const cache_tensor *cache, const void *start, size_t bytes, slot_range *slots) {
    const size_t offset = (const uint8_t *)start - cache->data, size = cache->cell_bytes;
    *slots = (slot_range){(int)(offset / size), (int)((offset % size + bytes + size - 1) / size)};
    return bytes == slots->count * size;
}

/* ---- Events ---- */

void cache_note_used(cache_tensor *cache, slot_range slots) {
    for (int last = slots.first + slots.count - 1, end; last >= slots.first; last -= end) {
        int *used = &cache->cells_used[last / cache->cells];
        end = last % cache->cells + 1;
        if (end <= *used) continue;
        cache->buffer->bytes_written += (end - *used) * cache->cell_bytes;
        *used = end;
    }
}

bool cache_note_tokens(cache_tensor *cache, const int64_t *slots, size_t count, uint64_t graph) {
    cache_buffer *buffer = cache->buffer;
    graph_plan *plan = &buffer->plan;
    /* A graph writes each layer's keys once, and all to the same slots. */
    const bool first = cache->index && (cache->graph == buffer->tracker.table.graph ||
                                        graph != plan->host_graph || count != plan->slot_count ||
                                        memcmp(slots, plan->slots, count * sizeof *slots) != 0);
    if (first) {
        tracker_begin_graph(&buffer->tracker, slots, count);
        /* A copy, since the graph reuses the list's memory before its last attention. */
        plan->slots =
            memcpy(reallocate(plan->slots, count, sizeof *slots), slots, count * sizeof *slots);
        buffer->copies_made = controls.copies_asked;
        plan->slot_count = count;
        plan->host_graph = graph;
        plan->mask = NULL;
        buffer->restoring.follows_clear = false;
    }
    cache->graph = buffer->tracker.table.graph;
    cache->attentions = 0;
    return first;
}

/* The tracker hears of saves and restores from one tensor: the last keys, which depend most on the
 * context. llama.cpp takes the tensors in turn, so any other one marks a break. */
static cell_table *table_that_follows(const cache_tensor *cache) {
    cache_buffer *buffer = cache->buffer;
    if (cache->index && cache->number == buffer->layer_count - 1) return &buffer->tracker.table;
    buffer->tracker.table.last_position = -1;
    return NULL;
}

void cache_note_saved(cache_tensor *cache, slot_range slots, const uint8_t *copy) {
    cell_table *table = table_that_follows(cache);
    for (int i = 0; table && i < slots.count; i++)
        cells_note_saved(table, slots.first + i, copy + i * cache->cell_bytes, cache->cell_bytes);
}

void cache_note_restored(cache_tensor *cache, slot_range slots, const uint8_t *source) {
    cell_table *table = table_that_follows(cache);
    for (int i = 0; table && i < slots.count; i++) {
        const uint8_t *row = source ? source + i * cache->cell_bytes : NULL;
        const size_t from = ((uintptr_t)row - (uintptr_t)cache->data) / cache->cell_bytes;
        cells_note_restored(table, slots.first + i,
                            row && from < (size_t)table->slots ? (int)from : -1, row,
                            cache->cell_bytes);
    }
}

void cache_note_moved(cache_tensor *cache) {
    cache_buffer *buffer = cache->buffer;
    const size_t slots = (size_t)buffer->tracker.table.page_count * PAGE_CELLS;
    if (cache->index) kvs_index_invalidate(buffer->context, cache->index, 0, slots);
    tracker_forget(&buffer->tracker);
    buffer->plan.mask = NULL;
}
