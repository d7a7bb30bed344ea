/* What a ROPE node does, found by having ggml run it. So whatever scaling a model uses, the angles
 * are the host's own. */
#ifndef KVSKIM_ROPE_H
#define KVSKIM_ROPE_H

#include "ggml/host.h"
#include "kvskim.h"

enum { MOST_ROPE_CHANNELS = 1024 };
enum { ROTATED, POSITIONS }; /* the node's inputs */

/* The rotation points into it, so it stays where it was found. */
typedef struct rope {
    kvs_rotation rotation;
    float frequencies[MOST_ROPE_CHANNELS / 2];
    float scale; /* of every pair's length, as under YaRN */
} rope;

/* Each is false if it cannot tell. */
bool rope_probe(const ggml_tensor *node, rope *found);
bool rope_of_queries(const ggml_tensor *queries, rope *found);

#endif
