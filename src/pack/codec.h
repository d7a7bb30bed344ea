/* Rows to the entries of kernels/packed.h, and back. */
#ifndef KVS_CODEC_H
#define KVS_CODEC_H

#include "cache/view.h"

typedef struct kvs_codec {
    kvs_packed_shape shapes[KVS_EXACT_KEYS + 1]; /* by key bits */
    int least_bits, most_bits;
    int key_width, value_width;
    kvs_type exact_type; /* of the keys that no bits serve */
    bool latent;         /* values are the front of keys */
} kvs_codec;

/* With 0 key bits, each entry gets those that it needs. */
kvs_codec kvs_codec_of(const kvs_view *view, int key_bits, int value_bits);
/* Of the scratch that the calls below take. */
size_t kvs_codec_floats(const kvs_codec *codec);

/* Of the values' codes in an entry. */
static inline size_t kvs_value_bytes(const kvs_codec *codec) {
    return KVS_RUNS * codec->shapes[codec->least_bits].run_bytes;
}

/* One head's rows at each place of a page. A place that has none repeats another. */
typedef struct kvs_page_rows {
    kvs_rows keys, values;
    uint64_t wanted;
    bool again; /* some may have been packed before: coding them must add no error that grows */
    bool waits; /* for queries: keys whose bits those would choose stay exact for now */
} kvs_page_rows;

/* How an entry is coded. */
typedef struct kvs_form {
    uint8_t key_bits;
    uint8_t nested;  /* its keys' steps are powers of two; exact keys are provisional */
    uint8_t centred; /* or else its mean is zeros, and cannot stand for its values */
} kvs_form;

/* Its keys are exact only until there are queries to choose their bits by. */
static inline bool kvs_is_provisional(kvs_form form) {
    return form.key_bits == KVS_EXACT_KEYS && form.nested;
}

/* Those of the wanted rows that can be coded together. */
uint64_t kvs_codable(const kvs_kernels *kernels, const kvs_codec *codec, const kvs_page_rows *rows,
                     float *scratch);
/* `squares` is each channel's mean square in the scaled queries, or NULL if there are none. */
kvs_form kvs_choose_form(const kvs_kernels *kernels, const kvs_codec *codec,
                         const kvs_page_rows *rows, const float *squares, float *scratch);
/* Sets form->centred. */
void kvs_encode(const kvs_kernels *kernels, const kvs_codec *codec, const kvs_page_rows *rows,
                kvs_form *form, float *scratch, kvs_entry entry);

/* The keys of an entry that has them exactly. They point into `at`. */
kvs_rows kvs_exact_keys(const kvs_codec *codec, kvs_entry entry, const uint8_t *at[KVS_PAGE]);
/* keys[padded width][KVS_PAGE] */
void kvs_unpack_keys(const kvs_kernels *kernels, const kvs_codec *codec, kvs_entry entry,
                     float *keys);
/* values[KVS_PAGE][padded width], still rotated. */
void kvs_unpack_values(const kvs_kernels *kernels, kvs_entry entry, float *values);
/* One row. A key needs room for its padding. */
void kvs_decode_key(const kvs_codec *codec, kvs_entry entry, int row, float *key);
void kvs_decode_value(const kvs_codec *codec, kvs_entry entry, int row, float *value);
/* To an f32, f16 or bf16 row. */
void kvs_store_row(const kvs_kernels *kernels, const float *numbers, kvs_type type, int width,
                   uint8_t *to);
/* Undoes the Hadamard rotation of a value, or of a sum of them. */
void kvs_rotate_back(float *value, int width);

#endif
