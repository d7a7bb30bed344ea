/* The row types, written from their definitions and sharing no code with the library. */
#ifndef KVSKIM_TESTS_NUMBERS_H
#define KVSKIM_TESTS_NUMBERS_H

#include <stdbool.h>

#include "kvskim.h"

static inline bool is_quantised(kvs_type type) { return type == KVS_Q8_0 || type == KVS_Q4_0; }

size_t row_bytes(kvs_type type, int width);
void encode_row(kvs_type type, const float *numbers, int width, uint8_t *row);
double decode_number(kvs_type type, const uint8_t *row, int column);

#endif
