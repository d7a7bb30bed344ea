/* The weights' types, written from their definitions and sharing no code with the library. */
#ifndef KVSKIM_TESTS_WEIGHTS_H
#define KVSKIM_TESTS_WEIGHTS_H

#include <stdbool.h>

#include "kvskim_weights.h"

enum { WEIGHT_TYPES = KVS_WEIGHTS_IQ4_XS + 1 };

int block_weights(kvs_weight_type type);
size_t block_bytes(kvs_weight_type type);
bool can_interleave(kvs_weight_type type);
/* Gives a block of any bytes a finite scale near 1, of either sign. */
void tame_scales(kvs_weight_type type, uint8_t *block);
double decode_weight(kvs_weight_type type, const uint8_t *row, int column);
/* Eight rows of `blocks` each, as llama.cpp repacks them. */
void interleave_rows(kvs_weight_type type, const uint8_t *rows, size_t blocks, uint8_t *out);

#endif
