/* Tracks writes to a cache, and keeps its pages' summaries current. */
#include "recall/index.h"

#include <stdatomic.h>
#include <string.h>

#include "attend/call.h"
#include "recall/encode.h"

static size_t slot_count(const kvs_index *index) {
    return (size_t)index->blocks * index->block_tokens;
}

static size_t tracking_bytes(const kvs_index *index) {
    return sizeof *index + kvs_index_pages(index) * sizeof *index->pages +
           slot_count(index) * sizeof *index->stamps;
}

kvs_status kvs_index_create(kvs_context *context, int32_t blocks, int32_t block_tokens,
                            kvs_index **index) {
    if (!context) return KVS_ERR_ARGUMENT;
    if (!index) return kvs_fail(context, KVS_ERR_ARGUMENT, "index is NULL");
    if (blocks < 1 || block_tokens < 1 || (int64_t)blocks * block_tokens > KVS_MAX_LENGTH)
        return kvs_fail(context, KVS_ERR_ARGUMENT,
                        "%d blocks of %d tokens: an index covers from 1 to %d slots", blocks,
                        block_tokens, KVS_MAX_LENGTH);
    const kvs_index shape = {.allocator = context->allocator,
                             .blocks = blocks,
                             .block_tokens = block_tokens,
                             .block_pages = kvs_divide_up(block_tokens, KVS_TILE)};
    kvs_index *made = kvs_allocate(context, &shape.allocator, tracking_bytes(&shape));
    if (!made) return KVS_ERR_MEMORY;
    memset(made, 0, tracking_bytes(&shape));
    *made = shape;
    made->pages = (kvs_page *)(made + 1);
    made->stamps = (uint32_t *)(made->pages + kvs_index_pages(made));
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

static int page_of_slot(const kvs_index *index, int64_t slot) {
    return kvs_index_page(index, (int)slot / index->block_tokens, (int)slot % index->block_tokens);
}

kvs_status kvs_index_update(kvs_context *context, kvs_index *index, const int64_t *slots,
                            size_t count) {
    if (!context) return KVS_ERR_ARGUMENT;
    if (!index || (count && !slots))
        return kvs_fail(context, KVS_ERR_ARGUMENT, "the index or the slots are NULL");
    for (size_t i = 0; i < count; i++) {
        if (slots[i] >= (int64_t)slot_count(index))
            return kvs_fail(context, KVS_ERR_ARGUMENT, "slot %lld is past the index's %zu slots",
                            (long long)slots[i], slot_count(index));
    }
    for (size_t i = 0; i < count; i++) {
        if (slots[i] < 0) continue;
        index->stamps[slots[i]] = ++index->clock;
        index->pages[page_of_slot(index, slots[i])].state = KVS_PAGE_STALE;
    }
    return KVS_OK;
}

kvs_status kvs_index_invalidate(kvs_context *context, kvs_index *index, int64_t first_slot,
                                size_t count) {
    if (!context) return KVS_ERR_ARGUMENT;
    if (!index) return kvs_fail(context, KVS_ERR_ARGUMENT, "index is NULL");
    const size_t slots = slot_count(index);
    if (first_slot < 0 || count > slots || (size_t)first_slot > slots - count)
        return kvs_fail(context, KVS_ERR_ARGUMENT,
                        "%zu slots from slot %lld are not within the index's %zu", count,
                        (long long)first_slot, slots);
    if (count == 0) return KVS_OK;
    const int last = page_of_slot(index, first_slot + (int64_t)count - 1);
    for (int page = page_of_slot(index, first_slot); page <= last; page++)
        index->pages[page].state = KVS_PAGE_STALE;
    return KVS_OK;
}

static bool same_keys(const kvs_view *a, const kvs_view *b) {
    return a->keys == b->keys && a->key_type == b->key_type && a->key_width == b->key_width &&
           a->heads == b->heads && a->key_block_stride == b->key_block_stride &&
           a->key_token_stride == b->key_token_stride && a->key_head_stride == b->key_head_stride;
}

static bool same_values(const kvs_view *a, const kvs_view *b) {
    return a->values == b->values && a->value_type == b->value_type &&
           a->value_width == b->value_width && a->value_block_stride == b->value_block_stride &&
           a->value_token_stride == b->value_token_stride &&
           a->value_head_stride == b->value_head_stride;
}

kvs_status kvs_index_bind(kvs_context *context, kvs_index *index, const kvs_view *view,
                          kvs_summary kind) {
    const bool coded = kind >= KVS_SUMMARY_CODES;
    if (index->summaries && index->kind == kind && same_keys(&index->view, view) &&
        (!coded || same_values(&index->view, view)))
        return KVS_OK;
    const kvs_code_shape codes =
        coded ? kvs_code_shape_of(view, kind != KVS_SUMMARY_CODES) : (kvs_code_shape){0};
    const size_t entry_bytes = coded ? codes.bytes : kvs_row_bytes(KVS_F16, 2 * view->key_width);
    const size_t bytes = kvs_index_pages(index) * view->heads * entry_bytes;
    if (bytes != index->summary_bytes) {
        uint8_t *summaries = kvs_allocate(context, &index->allocator, bytes);
        if (!summaries) return KVS_ERR_MEMORY;
        kvs_release(&index->allocator, index->summaries);
        index->summaries = summaries;
        index->summary_bytes = bytes;
        index->built_pages = 0;
        for (size_t i = 0; i < kvs_index_pages(index); i++) index->pages[i].built = false;
    }
    index->kind = kind;
    index->codes = codes;
    index->entry_bytes = entry_bytes;
    index->view = *view;
    return kvs_index_invalidate(context, index, 0, slot_count(index));
}

bool kvs_index_queue(const kvs_context *context, kvs_index *index, int page) {
    kvs_page *entry = &index->pages[page];
    if (entry->state == KVS_PAGE_QUEUED) return false;
    if (entry->state != KVS_PAGE_STALE && !context->options.check_index) return false;
    entry->queued_from = entry->state;
    entry->state = KVS_PAGE_QUEUED;
    index->built_pages += !entry->built;
    entry->built = true;
    return true;
}

typedef struct refresh_job {
    const kvs_kernels *kernels;
    kvs_index *index;
    const int *pages;
    atomic_uint_fast64_t rows_read;
    atomic_int changed_slot;
} refresh_job;

static void bound_stamps(const kvs_index *index, const uint32_t *stamps, int count,
                         kvs_page *page) {
    page->oldest = page->newest = stamps[0];
    for (int i = 1; i < count; i++) {
        const uint32_t age = kvs_index_age(index, stamps[i]);
        if (age > kvs_index_age(index, page->oldest)) page->oldest = stamps[i];
        if (age < kvs_index_age(index, page->newest)) page->newest = stamps[i];
    }
}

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
    const int number = job->pages[task], block = number / index->block_pages;
    const int token = number % index->block_pages * KVS_TILE;
    const int slot = block * index->block_tokens + token;
    kvs_page *page = &index->pages[number];

    const uint8_t *key_at[KVS_TILE], *value_at[KVS_TILE];
    const int count = kvs_min(KVS_TILE, index->block_tokens - token);
    kvs_rows keys = {
        .at = key_at, .count = count, .width = view->key_width, .type = view->key_type};
    kvs_rows values = {
        .at = value_at, .count = count, .width = view->value_width, .type = view->value_type};
    for (int i = 0; i < KVS_TILE; i++) {
        const int row = token + kvs_min(i, count - 1);
        key_at[i] = (const uint8_t *)view->keys + block * view->key_block_stride +
                    row * view->key_token_stride;
        value_at[i] = (const uint8_t *)view->values + block * view->value_block_stride +
                      row * view->value_token_stride;
    }

    const bool checks = page->queued_from == KVS_PAGE_READY;
    bool finite = true;
    for (int head = 0; head < view->heads; head++) {
        uint8_t *entry = kvs_index_entry(index, head, number);
        const uint64_t before = checks ? checksum(entry, index->entry_bytes) : 0;
        finite &= index->codes.bytes
                      ? kvs_encode_page(job->kernels, &index->codes, &keys, &values, entry)
                      : job->kernels->summarize(&keys, index->kind, (uint16_t *)entry);
        if (checks && checksum(entry, index->entry_bytes) != before) job->changed_slot = slot;
        keys.offset += view->key_head_stride;
        values.offset += view->value_head_stride;
    }
    if (page->queued_from == KVS_PAGE_STALE) job->rows_read += count;
    bound_stamps(index, index->stamps + slot, count, page);
    page->state = finite ? KVS_PAGE_READY : KVS_PAGE_UNBOUNDED;
}

kvs_status kvs_index_refresh(kvs_context *context, kvs_index *index, const int *pages, int count,
                             uint64_t *bytes_read) {
    refresh_job job = {
        .kernels = context->kernels, .index = index, .pages = pages, .changed_slot = -1};
    kvs_run_tasks(context, count, refresh_page, &job);
    if (job.changed_slot >= 0)
        return kvs_fail(context, KVS_ERR_STALE_INDEX,
                        "rows in the page at slot %d changed, and the index was not told",
                        (int)job.changed_slot);
    const kvs_view *view = &index->view;
    *bytes_read +=
        job.rows_read * view->heads *
        (index->kind == KVS_SUMMARY_CODES ? kvs_head_row_bytes(view)
                                          : kvs_row_bytes(view->key_type, view->key_width));
    return KVS_OK;
}
