#include "revealed.h"

#include <math.h>

void reveal_weights(scene *self) {
    float value[MOST_REVEALED] = {0};
    assert_in_range(self->view.value_width, self->shape.lengths[0], MOST_REVEALED);
    for (int position = 0; position < self->shape.lengths[0]; position++) {
        value[position] = 1;
        for (int head = 0; head < self->shape.heads; head++)
            scene_set_value(self, 0, position, head, value);
        value[position] = 0;
    }
}

const float *revealed_weights(const scene *self, int query, int head) {
    return self->out + ((size_t)query * self->batch.query_heads + head) * self->view.value_width;
}

void scale_queries(scene *self, float factor) {
    const int count = self->total_queries * self->batch.query_heads * self->view.key_width;
    for (int i = 0; i < count; i++) self->queries[i] *= factor;
}

void plant_needle(scene *self, int position, int query_head, float length) {
    const int width = self->view.key_width;
    const float *query = self->queries + (size_t)query_head * width;
    float key[MOST_KEY_WIDTH], squares = 0;
    for (int i = 0; i < width; i++) squares += query[i] * query[i];
    for (int i = 0; i < width; i++) key[i] = query[i] * length / sqrtf(squares);
    scene_set_key(self, 0, position, query_head / self->shape.group, key);
}
