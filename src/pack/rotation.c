/* A shift turns each pair of a key's channels, which would take the key off its page's grid. So a
 * page only notes how far it has moved, and whatever meets it is turned. */
#include <math.h>

#include "pack/pack.h"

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
