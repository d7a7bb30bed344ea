/* Tracks writes to a cache, and keeps its pages' summaries current. */
#include "cache/index.h"

#include <string.h>

#include "base/phases.h"

static size_t slot_count(const kvs_index *index) {
    return (size_t)index->blocks * index->block_tokens;
}

static size_t tracking_bytes(const kvs_index *index) {
    return sizeof *index + kvs_index_pages(index) * (sizeof *index->pages + sizeof *index->queue) +
           slot_count(index) * sizeof *index->stamps;
}

kvs_status kvs_index_create(kvs_context *context, int32_t blocks, int32_t block_tokens,
                            kvs_index **index) {
    if (!context) return KVS_ERR_ARGUMENT;
    KVS_REQUIRE(index, "index is NULL");
    KVS_REQUIRE(blocks > 0 && block_tokens > 0 && (int64_t)blocks * block_tokens <= KVS_MAX_LENGTH,
                "%d blocks of %d tokens: an index covers from 1 to %d slots", blocks, block_tokens,
                KVS_MAX_LENGTH);
    const kvs_index shape = {.allocator = context->allocator,
                             .blocks = blocks,
                             .block_tokens = block_tokens,
                             .block_pages = kvs_divide_up(block_tokens, KVS_PAGE)};
    kvs_index *made = kvs_allocate(context, &shape.allocator, tracking_bytes(&shape));
    if (!made) return KVS_ERR_MEMORY;
    memset(made, 0, tracking_bytes(&shape));
    *made = shape;
    made->pages = (kvs_page *)(made + 1);
    made->queue = (int *)(made->pages + kvs_index_pages(made));
    made->stamps = (uint32_t *)(made->queue + kvs_index_pages(made));
    *index = made;
    return KVS_OK;
}

void kvs_index_free(kvs_index *index) {
    if (!index) return;
    kvs_release(&index->allocator, index->summaries);
    kvs_release(&index->allocator, index);
}

size_t kvs_index_bytes(const kvs_index *index) {
    if (!index) return 0;
    return tracking_bytes(index) + index->built_pages * index->view.heads * index->entry_bytes;
}

kvs_status kvs_index_update(kvs_context *context, kvs_index *index, const int64_t *slots,
                            size_t count) {
    if (!context) return KVS_ERR_ARGUMENT;
    KVS_REQUIRE(index && (slots || !count), "the index or the slots are NULL");
    for (size_t i = 0; i < count; i++)
        KVS_REQUIRE(slots[i] < (int64_t)slot_count(index),
                    "slot %lld is past the index's %zu slots", (long long)slots[i],
                    slot_count(index));
    for (size_t i = 0; i < count; i++) {
        if (slots[i] < 0) continue;
        index->stamps[slots[i]] = ++index->clock;
        index->pages[kvs_index_page(index, (int)slots[i])].state = KVS_PAGE_STALE;
    }
    return KVS_OK;
}

kvs_status kvs_index_invalidate(kvs_context *context, kvs_index *index, int64_t first_slot,
                                size_t count) {
    if (!context) return KVS_ERR_ARGUMENT;
    KVS_REQUIRE(index, "index is NULL");
    const size_t slots = slot_count(index);
    KVS_REQUIRE(first_slot >= 0 && count <= slots && (size_t)first_slot <= slots - count,
                "%zu slots from slot %lld are not within the index's %zu", count,
                (long long)first_slot, slots);
    if (count == 0) return KVS_OK;
    const int last = kvs_index_page(index, (int)first_slot + (int)count - 1);
    for (int page = kvs_index_page(index, (int)first_slot); page <= last; page++)
        index->pages[page].state = KVS_PAGE_STALE;
    return KVS_OK;
}

static bool same_keys(const kvs_view *a, const kvs_view *b) {
    return a->keys == b->keys && a->slot_map == b->slot_map && a->key_type == b->key_type &&
           a->key_width == b->key_width && a->heads == b->heads &&
           a->key_block_stride == b->key_block_stride &&
           a->key_token_stride == b->key_token_stride && a->key_head_stride == b->key_head_stride;
}

static bool same_values(const kvs_view *a, const kvs_view *b) {
    return a->values == b->values && a->value_type == b->value_type &&
           a->value_width == b->value_width && a->value_block_stride == b->value_block_stride &&
           a->value_token_stride == b->value_token_stride &&
           a->value_head_stride == b->value_head_stride;
}

kvs_status kvs_index_bind(kvs_context *context, kvs_index *index, const kvs_view *view,
                          const kvs_format *format) {
    if (index->format == format && same_keys(&index->view, view) &&
        (!format->reads_values || same_values(&index->view, view)))
        return KVS_OK;
    const size_t entry_bytes = format->entry_bytes(view);
    if (view->heads * entry_bytes != index->view.heads * index->entry_bytes) {
        const size_t bytes = kvs_index_pages(index) * view->heads * entry_bytes;
        uint8_t *summaries = kvs_allocate(context, &index->allocator, bytes);
        if (!summaries) return KVS_ERR_MEMORY;
        kvs_release(&index->allocator, index->summaries);
        index->summaries = summaries;
        index->built_pages = 0;
        for (size_t i = 0; i < kvs_index_pages(index); i++) index->pages[i].built = false;
    }
    index->format = format;
    index->entry_bytes = entry_bytes;
    index->view = *view;
    return kvs_index_invalidate(context, index, 0, slot_count(index));
}

void kvs_index_queue(kvs_index *index, int slot, bool checks) {
    kvs_page *page = &index->pages[kvs_index_page(index, slot)];
    if (page->queued || (page->state != KVS_PAGE_STALE && !checks)) return;
    index->queue[index->queued++] = slot;
    index->built_pages += !page->built;
    page->built = page->queued = true;
}

static int page_rows(const kvs_index *index, int slot) {
    return kvs_min(KVS_PAGE, index->block_tokens - slot % index->block_tokens);
}

static kvs_ages ages_of(const kvs_index *index, int slot, uint64_t rows) {
    kvs_ages ages = {0, UINT32_MAX};
    for (; rows; rows &= rows - 1) {
        const uint32_t age = index->clock - index->stamps[slot + __builtin_ctzll(rows)];
        if (age > ages.oldest) ages.oldest = age;
        if (age < ages.newest) ages.newest = age;
    }
    return ages;
}

kvs_ages kvs_index_ages(const kvs_index *index, int slot, uint64_t rows) {
    const kvs_page *page = &index->pages[kvs_index_page(index, slot)];
    if (rows != UINT64_MAX || page->state == KVS_PAGE_STALE) return ages_of(index, slot, rows);
    return (kvs_ages){index->clock - page->oldest, index->clock - page->newest};
}

typedef struct refresh_job {
    const kvs_kernels *kernels;
    kvs_index *index;
    atomic_uint_fast64_t rows_read;
    atomic_int changed_slot;
} refresh_job;

/* FNV-1a, since an entry can be too large to copy to the stack. */
static uint64_t checksum(const uint8_t *bytes, size_t count) {
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) sum = (sum ^ bytes[i]) * UINT64_C(0x100000001B3);
    return sum;
}

static void refresh_page(void *argument, int task, int worker) {
    (void)worker;
    refresh_job *job = argument;
    kvs_index *index = job->index;
    const kvs_view *view = &index->view;
    const int slot = index->queue[task], count = page_rows(index, slot);
    const int number = kvs_index_page(index, slot);
    kvs_page *page = &index->pages[number];
    const bool checks = page->state == KVS_PAGE_READY;
    bool finite = true;
    for (int head = 0; head < view->heads; head++) {
        const uint8_t *at[2][KVS_PAGE];
        const kvs_rows keys = kvs_rows_of_slots(view, KVS_KEYS, head, slot, count, at[0]);
        const kvs_rows values = kvs_rows_of_slots(view, KVS_VALUES, head, slot, count, at[1]);
        uint8_t *entry = kvs_index_entry(index, head, number);
        const uint64_t before = checks ? checksum(entry, index->entry_bytes) : 0;
        finite &= index->format->encode(job->kernels, view, &keys,
                                        index->format->reads_values ? &values : NULL, entry);
        if (checks && checksum(entry, index->entry_bytes) != before) job->changed_slot = slot;
    }
    if (page->state == KVS_PAGE_STALE) job->rows_read += count;
    const kvs_ages ages = ages_of(index, slot, kvs_low_bits(count));
    *page = (kvs_page){index->clock - ages.oldest, index->clock - ages.newest,
                       finite ? KVS_PAGE_READY : KVS_PAGE_UNBOUNDED, .built = true};
}

kvs_status kvs_index_refresh(kvs_context *context, kvs_index *index) {
    refresh_job job = {.kernels = context->kernels, .index = index, .changed_slot = -1};
    kvs_run_tasks(context, index->queued, refresh_page, &job);
    index->queued = 0;
    if (job.changed_slot >= 0)
        return kvs_fail(context, KVS_ERR_STALE_INDEX,
                        "rows in the page at slot %d changed, and the index was not told",
                        (int)job.changed_slot);
    const kvs_view *view = &index->view;
    const uint64_t bytes =
        job.rows_read * view->heads *
        (index->format->reads_values ? kvs_head_row_bytes(view)
                                     : kvs_row_bytes(view->key_type, view->key_width));
    context->counters.bytes_read += bytes;
    context->counters.bytes_summarized += bytes;
    return KVS_OK;
}
