/* Rows to the entries of kernels/packed.h, and back. */
#ifndef KVS_CODEC_H
#define KVS_CODEC_H

#include "cache/view.h"

typedef struct kvs_codec {
    kvs_packed_shape shape;
    int key_width, value_width;
    kvs_type key_type;
} kvs_codec;

kvs_codec kvs_codec_of(const kvs_view *view, int key_bits, int value_bits, bool has_mean);
/* Of the scratch that the calls below take. */
size_t kvs_codec_floats(const kvs_codec *codec);

/* One head's rows at each place of a page. A place that has none repeats another. */
typedef struct kvs_page_rows {
    kvs_rows keys, values;
    uint64_t wanted;
} kvs_page_rows;

/* Those of the wanted rows that can be coded together. */
uint64_t kvs_codable(const kvs_kernels *kernels, const kvs_codec *codec, const kvs_page_rows *rows,
                     float *scratch);
/* `again` if some rows may have been packed before: coding them then adds no error that grows. */
void kvs_encode(const kvs_kernels *kernels, const kvs_codec *codec, const kvs_page_rows *rows,
                bool again, float *scratch, uint8_t *entry);

/* grid[2][padded width] = the keys' lows and steps. */
void kvs_decode_grid(const kvs_codec *codec, const uint8_t *entry, float *grid);
/* grid[2][KVS_PAGE] = the same of the turned values, which have a grid for each row. */
void kvs_decode_value_grid(const kvs_codec *codec, const uint8_t *entry, float *grid);
/* These two also write the padding. */
void kvs_decode_key(const kvs_codec *codec, const uint8_t *entry, const float *grid, int row,
                    float *key);
void kvs_decode_value(const kvs_codec *codec, const uint8_t *entry, int row, float *value);
/* An f32, f16 or bf16 row as floats. */
void kvs_load_row(const uint8_t *row, kvs_type type, int width, float *numbers);
/* Undoes the turn of a value, or of a sum of them. */
void kvs_turn_back(float *value, int width);

#endif
