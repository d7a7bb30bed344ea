/* A shift turns each pair of a key's channels, which would take the key off its page's grid. So a
 * page only notes how far it has moved, and whatever meets it is turned. */
#include <math.h>
#include <string.h>

#include "pack/pack.h"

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
    float *frequencies = kvs_allocate(context, &layer->pack->allocator, bytes);
    if (!frequencies) return KVS_ERR_MEMORY;
    *known = own;
    known->frequencies = memcpy(frequencies, own.frequencies, bytes);
    return KVS_OK;
}

void kvs_rotate(const kvs_packed *layer, kvs_rotor *rotor, int shift, float *vector) {
    const kvs_rotation *rotation = &layer->rotation;
    if (!shift) return;
    for (int i = 0; rotor->shift != shift && i < rotation->pairs; i++) {
        rotor->cosines[i] = (float)cos((double)shift * rotation->frequencies[i]);
        rotor->sines[i] = (float)sin((double)shift * rotation->frequencies[i]);
    }
    rotor->shift = shift;
    const size_t stride = rotation->interleaved ? 2 : 1;
    float *first = vector + rotation->first_channel;
    float *second = first + (rotation->interleaved ? 1 : rotation->pairs);
    for (size_t i = 0; i < (size_t)rotation->pairs; i++) {
        const float x = first[i * stride], y = second[i * stride];
        first[i * stride] = x * rotor->cosines[i] - y * rotor->sines[i];
        second[i * stride] = x * rotor->sines[i] + y * rotor->cosines[i];
    }
}
