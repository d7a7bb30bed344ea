/* A shift rotates each pair of a key's channels, which would take the key off its page's grid. So a
 * page only notes how far it has moved, and whatever meets it is rotated. */
#include <string.h>

#include "pack/pack.h"

enum { NOTES = 4096 };

typedef struct kvs_frame_note {
    uint32_t hash; /* never 0 */
    kvs_frame frame;
} kvs_frame_note;

kvs_status kvs_packed_take_rotation(kvs_context *context, kvs_packed *layer, const kvs_view *view,
                                    const kvs_rotation *given) {
    kvs_rotation own, *known = &layer->rotation;
    const kvs_status status = kvs_read_rotation(context, view, given, &own);
    if (status) return status;
    KVS_REQUIRE_RANGE(own.pairs, 1, view->key_width / 2);
    const size_t bytes = own.pairs * sizeof *own.frequencies;
    if (known->frequencies) {
        KVS_REFUSE_IF(own.first_channel != known->first_channel || own.pairs != known->pairs ||
                          !own.interleaved != !known->interleaved ||
                          memcmp(own.frequencies, known->frequencies, bytes) != 0,
                      "this rotation differs from the layer's earlier one");
        return KVS_OK;
    }
    kvs_frame_note *notes =
        kvs_allocate(context, &layer->pack->allocator, NOTES * sizeof *notes + bytes);
    if (!notes) return KVS_ERR_MEMORY;
    layer->notes = memset(notes, 0, NOTES * sizeof *notes);
    *known = own;
    known->frequencies = memcpy(notes + NOTES, own.frequencies, bytes);
    return KVS_OK;
}

void kvs_rotate(const kvs_packed *layer, kvs_rotor *rotor, int64_t shift, float gain,
                float *vector) {
    if (!shift && gain == 1) return;
    if (rotor->shift != shift || !shift) kvs_set_rotor(&layer->rotation, shift, rotor);
    kvs_apply_rotor(&layer->rotation, rotor, gain, vector);
}

static uint32_t hash_of(const kvs_packed *layer, const uint8_t *key) {
    uint32_t hash = 2166136261U; /* FNV-1a */
    for (size_t i = 0; i < kvs_row_bytes(layer->rows.key_type, layer->rows.key_width); i++)
        hash = (hash ^ key[i]) * 16777619U;
    return hash | 1U << 31;
}

/* The few notes of parted rows have half of the table, so that a save does not push them out. */
static kvs_frame_note *note_at(const kvs_packed *layer, uint32_t hash, bool parted) {
    return &layer->notes[hash % (NOTES / 2) * 2 + parted];
}

void kvs_note_frame(const kvs_packed *layer, const uint8_t *key, const kvs_frame *frame) {
    const uint32_t hash = hash_of(layer, key);
    *note_at(layer, hash, !frame) = (kvs_frame_note){hash, frame ? *frame : kvs_unshifted};
}

bool kvs_find_frame(const kvs_packed *layer, const uint8_t *key, kvs_frame *frame) {
    const uint32_t hash = hash_of(layer, key);
    if (note_at(layer, hash, true)->hash == hash) return false;
    if (note_at(layer, hash, false)->hash == hash) *frame = note_at(layer, hash, false)->frame;
    return true;
}
