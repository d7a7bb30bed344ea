/* A scene whose value at position p is 1 in column p, so that an output is the weight that each row
 * got. It has one sequence. */
#ifndef KVSKIM_TESTS_REVEALED_H
#define KVSKIM_TESTS_REVEALED_H

#include "scene_asserts.h"

enum { MOST_REVEALED = 2048, MOST_KEY_WIDTH = 256 };

void reveal_weights(scene *self);
const float *revealed_weights(const scene *self, int query, int head);
/* Multiplies each query's numbers, which makes attention sharper or flatter. */
void scale_queries(scene *self, float factor);
/* Gives the row a key of this length in the direction of the query head. */
void plant_needle(scene *self, int position, int query_head, float length);

#endif
