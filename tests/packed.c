#include "packed.h"

#include <math.h>
#include <string.h>
#include <sys/mman.h>

#include "api/store.h"
#include "common/system.h"
#include "numbers.h"

void scene_pack(scene *self, const char *policy) {
    kvs_policy *parsed;
    assert_ok(kvs_policy_parse(self->context, policy, &parsed));
    assert_ok(kvs_pack_create(self->context, parsed, 2, &self->view.pack));
    kvs_policy_free(parsed);
    self->view.pack_layer = 1;
    int64_t *slots = calloc(self->positions, sizeof *slots);
    for (int sequence = 0, first = 0; sequence < self->shape.sequences; sequence++) {
        const int length = self->shape.lengths[sequence];
        for (int i = 0; i < length; i++) slots[i] = scene_slot(self, sequence, i);
        kvs_batch own = self->batch;
        own.sequences = 1;
        own.query_counts = &self->batch.query_counts[sequence];
        own.queries = (const float *)((const uint8_t *)own.queries + first * own.query_stride);
        first += *own.query_counts;
        if (kvs_pack_age_for(self->context, &self->view, &own, slots, length, NULL))
            fail_msg("%s", kvs_context_error(self->context));
        for (int i = 0; i < length; i++) {
            if (kvs_pack_holds(self->view.pack, 1, (int)slots[i])) scene_poison(self, sequence, i);
        }
    }
    free(slots);
}

typedef struct peaks {
    float key, value;
    bool wide; /* some keys have more bits than a value takes */
} peaks;

static float raise_peak(float peak, const float *numbers, int count) {
    for (int i = 0; i < count; i++) peak = fmaxf(peak, fabsf(numbers[i]));
    return peak;
}

static void decode(scene *self, const kvs_packed *layer, int token, int sequence, int position,
                   int head, peaks *seen) {
    const kvs_home home = kvs_home_of(layer, token);
    const int page = kvs_page_of_home(home), row = (int)(home % KVS_PAGE);
    const kvs_entry entry = kvs_entry_of(layer, page, head);
    float numbers[KVS_MOST_PACKED_WIDTH];
    if (!self->shape.values_in_keys) {
        kvs_decode_value(&layer->codec, entry, row, numbers);
        scene_set_value(self, sequence, position, head, numbers);
        seen->value = raise_peak(seen->value, numbers, self->view.value_width);
    }
    kvs_decode_key(&layer->codec, entry, row, numbers);
    kvs_rotate(layer, &(kvs_rotor){0}, layer->pages[page].frame.shift,
               layer->pages[page].frame.gain, numbers);
    scene_set_key(self, sequence, position, head, numbers);
    const int bits = entry.shape->keys.bits;
    seen->wide |= bits > KVS_MOST_VALUE_BITS && bits != KVS_EXACT_KEYS;
    seen->key = raise_peak(seen->key, numbers, self->view.key_width);
}

/* A query's byte errs by 1 / (127 sqrt 12) of its largest number times a step, and meets keys that
 * lie up to their peak from the page's middle, 1 / sqrt 3 of it in the mean. A weight's byte errs
 * by as much of the page's largest, on each of 64 values of up to 1. Each is allowed six
 * deviations. An MLA value is also off by up to half a step of the bits that it takes. */
static void allow_rounding(scene *self, peaks seen) {
    const bool rounds = strcmp(kvs_context_kernels(self->context), "unrounded") != 0;
    const double byte = rounds * 6 / (127 * sqrt(12)) / sqrt(3);
    const float query_peak = raise_peak(
        0, self->queries, self->total_queries * self->batch.query_heads * self->view.key_width);
    /* The decoded rows have been rounded to the view's types, and to bf16 by truncation. */
    static const double of_type[] = {0x1p-20, 0x1p-11, 0x1p-7, 0x1p-7, 0x1p-3};
    self->logit_slack = (byte + of_type[self->view.key_type]) * query_peak * seen.key;
    self->value_slack =
        self->shape.values_in_keys
            ? (byte * 3 + rounds * seen.wide / 63.0 + of_type[self->view.key_type]) * seen.key
            : (seen.value > 0) * byte * 3 + of_type[self->view.value_type] * seen.value;
}

void scene_unpack(scene *self) {
    const kvs_packed *layer = &self->view.pack->layers[1];
    peaks seen = {0};
    for (int sequence = 0; sequence < self->shape.sequences; sequence++) {
        for (int i = 0; i < self->shape.lengths[sequence] * self->shape.heads; i++) {
            const int position = i / self->shape.heads, head = i % self->shape.heads;
            const int token = (int)scene_slot(self, sequence, position);
            if (!kvs_pack_holds(self->view.pack, 1, token)) continue;
            decode(self, layer, token, sequence, position, head, &seen);
        }
    }
    allow_rounding(self, seen);
}

bool stored_packs(const stored *self, int layer, int token) {
    return kvs_pack_holds(self->store->sequence.pack, layer, token);
}

void stored_with_packed_rows(stored *self, void (*check)(stored *self)) {
    scene *source = self->scene;
    const kvs_view *view = &source->view;
    uint8_t *keys = memcpy(malloc(view->key_block_stride), view->keys, view->key_block_stride);
    uint8_t *values =
        memcpy(malloc(view->value_block_stride), view->values, view->value_block_stride);
    peaks seen = {0};
    for (int i = 0; i < self->tokens * view->heads; i++) {
        const int token = i / view->heads, head = i % view->heads;
        if (!stored_packs(self, 0, token) || stored_holds(self, 0, head, token)) continue;
        decode(source, &self->store->sequence.pack->layers[0], token, 0, token, head, &seen);
    }
    allow_rounding(source, seen);
    check(self);
    source->logit_slack = source->value_slack = 0;
    memcpy((void *)view->keys, keys, view->key_block_stride);
    memcpy((void *)view->values, values, view->value_block_stride);
    free(keys);
    free(values);
}

void scene_free_packed(scene *self) {
    kvs_pack_free(self->view.pack);
    scene_free(self);
}

size_t resident_bytes(const void *start, size_t bytes) {
    const size_t page = kvs_whole_pages(1), pages = kvs_whole_pages(bytes) / page;
    unsigned char *present = calloc(pages + 1, 1);
    size_t total = 0;
    assert_true(!bytes || mincore((void *)start, bytes, present) == 0);
    for (size_t i = 0; i < pages; i++) total += present[i] & 1 ? page : 0;
    free(present);
    return total;
}

size_t segment_bytes(const kvs_packed *layer) {
    size_t bytes = 0;
    for (int i = 0; i < layer->segment_count; i++)
        bytes += resident_bytes(layer->segments[i], layer->rows.heads * layer->head_bytes);
    return bytes;
}
