#include "cache/resident.h"

#include <string.h>

#include "base/phases.h"
#include "common/system.h"
#include "kernels/cut.h"

int kvs_tokens_before(const int32_t *tokens, int count, int token) {
    int low = 0;
    while (low < count) {
        const int middle = low + (count - low) / 2;
        if (tokens[middle] < token) {
            low = middle + 1;
        } else {
            count = middle;
        }
    }
    return low;
}

static size_t row_bytes(const kvs_resident *rows) {
    size_t bytes = 0;
    for (kvs_part part = 0; part < KVS_PARTS; part++) bytes += rows->item_bytes[part];
    return bytes;
}

static size_t mapping_bytes(const kvs_resident *rows) {
    return row_bytes(rows) * rows->view.heads * rows->view.block_tokens;
}

int kvs_resident_longest(const kvs_resident *rows) {
    int longest = 0;
    for (int head = 0; head < rows->view.heads; head++)
        longest = kvs_max(longest, rows->lengths[head]);
    return longest;
}

size_t kvs_resident_bytes(const kvs_resident *rows) {
    const size_t page = kvs_whole_pages(1);
    size_t bytes = 0;
    for (int head = 0; head < rows->view.heads; head++) {
        for (kvs_part part = 0; part < KVS_PARTS; part++)
            bytes += (rows->lengths[head] * rows->item_bytes[part] + page - 1) & ~(page - 1);
    }
    return bytes;
}

static kvs_resident shape_of(const kvs_view *source) {
    const size_t key_bytes = kvs_row_bytes(source->key_type, source->key_width);
    const size_t value_bytes = kvs_row_bytes(source->value_type, source->value_width);
    return (kvs_resident){
        .view = {.size = sizeof(kvs_view),
                 .key_token_stride = key_bytes,
                 .value_token_stride = kvs_value_is_in_key(source) ? key_bytes : value_bytes,
                 .key_type = source->key_type,
                 .value_type = source->value_type,
                 .key_width = source->key_width,
                 .value_width = source->value_width,
                 .blocks = 1,
                 .heads = source->heads},
        .item_bytes = {key_bytes, kvs_value_is_in_key(source) ? 0 : value_bytes, sizeof(int32_t),
                       sizeof(float)}};
}

static void place_parts(kvs_resident *rows, uint8_t *memory) {
    kvs_view *view = &rows->view;
    for (kvs_part part = 0; part < KVS_PARTS; part++) {
        rows->parts[part] = memory;
        memory += rows->item_bytes[part] * view->heads * view->block_tokens;
    }
    view->keys = rows->parts[KVS_PART_KEYS];
    view->values = rows->item_bytes[KVS_PART_VALUES] ? rows->parts[KVS_PART_VALUES] : view->keys;
    view->key_head_stride = view->key_token_stride * view->block_tokens;
    view->value_head_stride = view->value_token_stride * view->block_tokens;
}

typedef struct copy_job {
    const kvs_resident *rows;
    const kvs_resident *from; /* or NULL, and the other side is a stream's bytes */
    uint8_t *bytes;
    bool fills; /* the rows */
} copy_job;

static void copy_head(void *argument, int head, int worker) {
    (void)worker;
    const copy_job *job = argument;
    const kvs_resident *rows = job->rows;
    size_t at = 0;
    for (int i = 0; i < head; i++) at += rows->lengths[i] * row_bytes(rows);
    for (kvs_part part = 0; part < KVS_PARTS; part++) {
        void *own = kvs_resident_at(rows, part, head, 0);
        void *other = job->from ? kvs_resident_at(job->from, part, head, 0) : job->bytes + at;
        const size_t bytes = rows->lengths[head] * rows->item_bytes[part];
        if (job->fills) kvs_populate(own, bytes);
        memcpy(job->fills ? own : other, job->fills ? other : own, bytes);
        at += bytes;
    }
}

kvs_status kvs_resident_reserve(kvs_context *context, kvs_resident *rows, const kvs_view *source,
                                int length) {
    if (length <= rows->view.block_tokens) return KVS_OK;
    kvs_resident grown = rows->view.heads ? *rows : shape_of(source);
    /* Unused room costs no memory. As many items as a page has bytes fill whole pages. */
    grown.view.block_tokens =
        (int)kvs_whole_pages(length > KVS_MAX_LENGTH / 2 ? KVS_MAX_LENGTH : 2 * length);
    uint8_t *memory = kvs_map_memory(mapping_bytes(&grown), KVS_ACCESS_SMALL_PAGES);
    if (!memory)
        return kvs_fail(context, KVS_ERR_MEMORY, "could not map %zu bytes", mapping_bytes(&grown));
    place_parts(&grown, memory);
    kvs_run_tasks(context, rows->view.heads, copy_head, &(copy_job){&grown, rows, .fills = true});
    kvs_resident_free(rows);
    *rows = grown;
    return KVS_OK;
}

kvs_status kvs_resident_transfer(kvs_stream *io, kvs_resident *rows, const kvs_view *shape,
                                 int least) {
    kvs_context *context = io->context;
    kvs_resident listed = shape_of(shape);
    size_t count = 0;
    for (int head = 0; head < shape->heads; head++)
        count += listed.lengths[head] =
            kvs_transfer_int(io, &(int){rows->lengths[head]}, KVS_MAX_LENGTH);
    uint8_t *bytes = kvs_transfer(io, NULL, count * row_bytes(&listed));
    KVS_REQUIRE_SOUND(kvs_stream_holds(io, 0));
    if (io->reads) {
        const int room = kvs_max(kvs_resident_longest(&listed), kvs_max(least, 1));
        if (kvs_resident_reserve(context, rows, shape, room)) return KVS_ERR_MEMORY;
        memcpy(rows->lengths, listed.lengths, sizeof rows->lengths);
    }
    if (bytes)
        kvs_run_tasks(context, shape->heads, copy_head, &(copy_job){rows, NULL, bytes, io->reads});
    return KVS_OK;
}

void kvs_resident_free(kvs_resident *rows) { kvs_unmap(rows->parts[0], mapping_bytes(rows)); }

typedef struct append_job {
    kvs_resident *rows;
    const kvs_view *source;
    const int64_t *slots;
    size_t slot_count;
    int count, first_position;
} append_job;

static void append_head(void *argument, int head, int worker) {
    (void)worker;
    const append_job *job = argument;
    const kvs_view *source = job->source;
    kvs_resident *rows = job->rows;
    const size_t key_bytes = rows->item_bytes[KVS_PART_KEYS];
    const size_t value_bytes = rows->item_bytes[KVS_PART_VALUES];
    const int length = rows->lengths[head];
    uint8_t *key = kvs_resident_at(rows, KVS_PART_KEYS, head, length);
    uint8_t *value = kvs_resident_at(rows, KVS_PART_VALUES, head, length);
    kvs_populate(key, job->count * key_bytes);
    kvs_populate(value, job->count * value_bytes);
    for (size_t i = 0; i < job->slot_count; i++) {
        if (job->slots && job->slots[i] < 0) continue;
        const kvs_place place =
            kvs_place_of(source, (int)(job->slots ? job->slots[i] : (int64_t)i));
        memcpy(key, kvs_row_at(source, place, KVS_KEYS, 0) + head * source->key_head_stride,
               key_bytes);
        memcpy(value, kvs_row_at(source, place, KVS_VALUES, 0) + head * source->value_head_stride,
               value_bytes);
        key += key_bytes;
        value += value_bytes;
    }
    int32_t *positions = kvs_resident_at(rows, KVS_PART_POSITIONS, head, length);
    for (int i = 0; i < job->count; i++) positions[i] = job->first_position + i;
    memset(kvs_resident_at(rows, KVS_PART_SCORES, head, length), 0, job->count * sizeof(float));
    rows->lengths[head] += job->count;
}

void kvs_resident_append(const kvs_context *context, kvs_resident *rows, const kvs_view *source,
                         const int64_t *slots, size_t slot_count, int count, int first_position) {
    append_job job = {rows, source, slots, slot_count, count, first_position};
    if (count >= KVS_PAGE) {
        kvs_run_tasks(context, rows->view.heads, append_head, &job);
    } else {
        for (int head = 0; head < rows->view.heads; head++) append_head(&job, head, 0);
    }
}

static void shorten(kvs_resident *rows, int head, int length) {
    for (kvs_part part = 0; part < KVS_PARTS; part++) {
        const size_t kept = kvs_whole_pages(length * rows->item_bytes[part]);
        kvs_drop_pages((uint8_t *)kvs_resident_at(rows, part, head, 0) + kept,
                       kvs_whole_pages(rows->lengths[head] * rows->item_bytes[part]) - kept);
    }
    rows->lengths[head] = length;
}

typedef struct compact_job {
    kvs_resident *rows;
    const uint32_t *sort_keys;
    size_t stride;
    bool (*goes)(const void *user, int token); /* if there are no keys */
    const void *user;
} compact_job;

static bool stays(const compact_job *job, int head, int row) {
    if (job->sort_keys) return job->sort_keys[head * job->stride + row] == KVS_KEPT;
    const int32_t *token = kvs_resident_at(job->rows, KVS_PART_POSITIONS, head, row);
    return !job->goes(job->user, *token);
}

static void compact_head(void *argument, int head, int worker) {
    (void)worker;
    const compact_job *job = argument;
    kvs_resident *rows = job->rows;
    int kept = 0;
    for (int first = 0, end = 0; first < rows->lengths[head]; first = ++end) {
        while (end < rows->lengths[head] && stays(job, head, end)) end++;
        for (kvs_part part = 0; first > kept && end > first && part < KVS_PARTS; part++)
            memmove(kvs_resident_at(rows, part, head, kept),
                    kvs_resident_at(rows, part, head, first),
                    (end - first) * rows->item_bytes[part]);
        kept += end - first;
    }
    shorten(rows, head, kept);
}

void kvs_resident_compact(const kvs_context *context, kvs_resident *rows, const uint32_t *sort_keys,
                          size_t stride) {
    kvs_run_tasks(context, rows->view.heads, compact_head,
                  &(compact_job){rows, sort_keys, .stride = stride});
}

void kvs_resident_drop_tokens(const kvs_context *context, kvs_resident *rows,
                              bool (*goes)(const void *user, int token), const void *user) {
    kvs_run_tasks(context, rows->view.heads, compact_head,
                  &(compact_job){rows, .goes = goes, .user = user});
}

void kvs_resident_spread(kvs_resident *rows, int tokens) {
    for (int head = 0; head < rows->view.heads; head++) {
        int32_t *positions = kvs_resident_at(rows, KVS_PART_POSITIONS, head, 0);
        for (int row = rows->lengths[head] - 1; row >= 0 && positions[row] != row; row--) {
            for (kvs_part part = KVS_PART_KEYS; part <= KVS_PART_VALUES; part++)
                memcpy(kvs_resident_at(rows, part, head, positions[row]),
                       kvs_resident_at(rows, part, head, row), rows->item_bytes[part]);
        }
        for (int token = 0; token < tokens; token++) positions[token] = token;
        rows->lengths[head] = tokens;
    }
}

void kvs_resident_truncate(kvs_resident *rows, int tokens) {
    for (int head = 0; head < rows->view.heads; head++) {
        const int32_t *positions = kvs_resident_at(rows, KVS_PART_POSITIONS, head, 0);
        shorten(rows, head, kvs_tokens_before(positions, rows->lengths[head], tokens));
    }
}
