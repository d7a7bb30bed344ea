#include "modes/events.h"

#include <string.h>

#include "common/system.h"
#include "memory/archive.h"
#include "settings/settings.h"

static _Thread_local cache_buffer *changed;

static atomic_bool has_packed; /* any buffer */

static const cache_mode *mode_if(bool packable) {
    const kvs_policy_info *policy = settings_info();
    if (policy->packs || (policy->may_pack && packable)) return &packed_mode;
    if (policy->packs_evicted && !policy->archive && packable) return &recalling_mode;
    return policy->evicts ? &evicting_mode : &plain_mode;
}

const cache_mode *mode_of_policy(void) { return mode_if(has_packed); }

/* auto and recall=skim pack an f16 or bf16 cache. An MLA cache, which has no values, stays whole.
 * Beside a GPU the rows stay whole too, for it to read prompts far faster than we would. */
static const cache_mode *choose_mode(const cache_buffer *buffer) {
    if (!buffer->layer_count) return &plain_mode;
    const cache_tensor *values = buffer->caches;
    while (values && values->index) values = values->next;
    const cache_mode *mode = mode_if(values && !buffer->unpackable && !host_has_gpu());
    if (mode->save) has_packed = true;
    return mode;
}

static void expose(cache_tensor *cache) {
    const cache_mode *mode = cache->buffer->mode;
    if (mode && mode->expose) mode->expose(cache);
}

void events_close(cache_buffer *buffer) {
    if (buffer->mode && buffer->mode->close) buffer->mode->close(buffer);
    buffer->mode = NULL;
    buffer->of_mode = (struct mode_bytes){0};
}

const cache_mode *mode_of(cache_buffer *buffer) {
    if (!buffer->changed) buffer->next_changed = changed, changed = buffer;
    buffer->changed = true;
    if (buffer->mode) return buffer->mode;
    buffer->mode = choose_mode(buffer);
    if (buffer->mode->open) buffer->mode->open(buffer);
    return buffer->mode;
}

void events_count_bytes(void) {
    for (cache_buffer *buffer; (buffer = changed);) {
        changed = buffer->next_changed;
        buffer->changed = false;
        if (buffer->mode->count_bytes) buffer->mode->count_bytes(buffer);
        buffer_count_bytes(buffer);
    }
}

void events_clear(cache_buffer *buffer, uint8_t value) {
    events_close(buffer);
    if (buffer->bytes_written) archive_clear(buffer);
    /* Dropped pages read as zeros, and cells that are never used then cost nothing. */
    if (value != 0 || !kvs_drop_pages(buffer->memory, buffer->bytes))
        memset(buffer->memory, value, buffer->bytes);
    buffer_note_cleared(buffer);
}

static bool before_write(cache_tensor *cache, slot_range slots, bool restored) {
    const cache_mode *mode = mode_of(cache->buffer);
    cache_note_used(cache, slots);
    return !mode->before_write || mode->before_write(cache, slots, restored);
}

/* ---- Saved state, and copies between streams and devices ---- */

void events_before_restore(cache_tensor *cache, slot_range slots) {
    if (!before_write(cache, slots, true)) _Exit(EXIT_FAILURE);
}

void events_copy(uint8_t *to, const uint8_t *from, size_t bytes) {
    cache_tensor *source = cache_at(from), *target = cache_at(to);
    slot_range read = {0}, written = {0};
    const bool reads_cells = source && cache_slots(source, from, bytes, &read);
    const cache_mode *reader = reads_cells ? source->buffer->mode : NULL;
    const bool mode_reads = reader && reader->read;
    /* A copy of a whole stream would take memory for the cells that were never used. */
    if (mode_reads && target && read.count == source->cells && read.first % source->cells == 0) {
        read.count = source->cells_used[read.first / source->cells];
        bytes = read.count * source->cell_bytes;
    }
    const bool whole = target && cache_slots(target, to, bytes, &written) && from;
    if (target) {
        if (!whole) expose(target);
        events_before_restore(target, written);
        cache_note_restored(target, written, whole ? from : NULL);
    }
    if (mode_reads) {
        reader->read(source, read, to);
    } else if (from) {
        if (source) expose(source);
        memcpy(to, from, bytes);
    }
    if (whole && !source && target->buffer->mode->after_restore)
        target->buffer->mode->after_restore(target, written);
    if (reads_cells && !target) cache_note_saved(source, read, to);
    events_count_bytes();
}

/* ---- A graph's nodes ---- */

bool events_concern(const ggml_tensor *node) {
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        if (node->src[i] && cache_of(node->src[i])) return true;
    }
    return cache_of(node);
}

void events_before_reader(const ggml_tensor *node) {
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        cache_tensor *cache = node->src[i] ? cache_of(node->src[i]) : NULL;
        if (!cache || cache == cache_of(node)) continue;
        cache->has_other_reader = true;
        expose(cache);
    }
}

/* Whether the node stores whole cells, listed by slot. */
static bool appends_tokens(const cache_tensor *cache, const ggml_tensor *node) {
    const ggml_tensor *slots = node->src[1];
    return node->op == host.ops.set_rows && node->data == cache->data &&
           node->nb[1] == cache->cell_bytes && slots->type == GGML_TYPE_I64 &&
           ggml_is_vector(slots) && ggml_is_contiguous(slots) && ggml_is_matrix(node);
}

static bool before_tokens(cache_tensor *cache, const int64_t *slots, int count, uint64_t graph) {
    const cache_mode *mode = mode_of(cache->buffer);
    bool ready = !cache_note_tokens(cache, slots, count, graph) || !mode->before_tokens ||
                 mode->before_tokens(cache->buffer, count);
    for (int first = 0, end = 1; ready && first < count; first = end++) {
        while (end < count && slots[end] == slots[end - 1] + 1) end++;
        ready = before_write(cache, (slot_range){(int)slots[first], end - first}, false);
    }
    return ready;
}

/* A context shift, or something we do not know: the same tokens, with other keys. */
static node_outcome before_rewrite(cache_tensor *cache, const ggml_tensor *node) {
    const cache_mode *mode = mode_of(cache->buffer);
    cache_note_moved(cache);
    if (mode->shift && mode->shift(cache, node)) return NODE_DONE;
    /* A shift that is not in place has just read them. A lasting reader will show itself again.
     * auto packs them no more, since each such shift would add a rounding. */
    cache->has_other_reader &= settings_info()->may_pack && !settings_info()->packs;
    expose(cache);
    slot_range slots;
    cache_slots(cache, node->data, ggml_nbytes(node), &slots);
    return before_write(cache, slots, true) ? NODE_LEFT_TO_HOST : NODE_FAILED;
}

node_outcome events_before_node(const ggml_tensor *node, uint64_t graph) {
    cache_tensor *cache = cache_of(node);
    events_before_reader(node);
    if (!cache) return NODE_LEFT_TO_HOST;
    const ggml_tensor *slots = node->src[1];
    if (appends_tokens(cache, node))
        return before_tokens(cache, slots->data, (int)slots->ne[0], graph) ? NODE_LEFT_TO_HOST
                                                                           : NODE_FAILED;
    return before_rewrite(cache, node);
}
