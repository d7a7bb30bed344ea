/* One KV head's byte tile: two pages, rounded for a prefill chunk's integer GEMMs.
 *
 * Both sides are taken from the tile's mean, which removes the channels' large offsets:
 *
 *     key[row][i]   = key mean[i]   + (code - KVS_KEY_ZERO) * key unit[row] / balance[i]
 *     value[row][i] = value mean[i] + code * value unit[i]
 *
 * A word is four codes that one byte dot product adds up. Keys are [channel / 4][row] words, and
 * values [row / 4][channel]. Codes have 7 bits, so that no tier's byte product can saturate. */
#ifndef KVS_BYTE_TILE_H
#define KVS_BYTE_TILE_H

#include "base/numbers.h"
#include "kernels/codes.h"

enum {
    KVS_TILE_PAGES = 2,
    KVS_TILE_ROWS = KVS_TILE_PAGES * KVS_PAGE,
    KVS_TILE_WORDS = KVS_TILE_ROWS / KVS_CODE_WORD,
    KVS_MOST_TILE_CODE = 63,
    KVS_KEY_ZERO = 64,
    KVS_LANE_BATCH = 32
};

typedef struct kvs_byte_tile {
    int key_dim, value_dim; /* padded to KVS_CHUNK */
    float *key_mean, *key_units, *value_mean, *value_units;
    uint8_t *keys;
    int8_t *values;
} kvs_byte_tile;

static inline size_t kvs_byte_tile_bytes(size_t key_dim, size_t value_dim) {
    return (key_dim + KVS_TILE_ROWS + 2 * value_dim) * sizeof(float) +
           (key_dim + value_dim) * KVS_TILE_ROWS;
}

static inline kvs_byte_tile kvs_byte_tile_at(uint8_t *memory, int key_dim, int value_dim) {
    kvs_byte_tile tile = {.key_dim = key_dim, .value_dim = value_dim};
    tile.key_mean = (float *)memory;
    tile.key_units = tile.key_mean + key_dim;
    tile.keys = (uint8_t *)(tile.key_units + KVS_TILE_ROWS);
    tile.value_mean = (float *)(tile.keys + (size_t)key_dim * KVS_TILE_ROWS);
    tile.value_units = tile.value_mean + value_dim;
    tile.values = (int8_t *)(tile.value_units + value_dim);
    return tile;
}

/* Queries in quads, and their online softmax. The four lanes of a quad skip rows together. */
typedef struct kvs_byte_lanes {
    int count;      /* a multiple of KVS_QUAD */
    float *queries; /* [lanes][key_dim], scaled */
    /* A query is codes * unit * balance. Its starts take KVS_KEY_ZERO back out of the sums. A tier
     * orders these two as it likes. */
    int8_t *codes;     /* key_dim for each lane */
    int32_t *starts;   /* one for each KVS_CHUNK of those */
    float *units;      /* [lanes] */
    float *max, *sum;  /* [lanes, padded to KVS_LANE_BATCH] */
    float *sums;       /* [lanes][value_dim] */
    float softcap;     /* or 0 */
    float light_share; /* a row is light for a lane if it weighs less than this share of `sum` */
} kvs_byte_lanes;

#endif
