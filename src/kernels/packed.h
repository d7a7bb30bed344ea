/* One KV head's packed page, an entry: KVS_PAGE keys and values in a few bits a number.
 *
 * Channel i of a key is low[i] + code * step[i]. A value is turned by a Hadamard matrix, which
 * evens out its channels, and each of its numbers is then (code - middle code) * scale[row].
 *
 *     lows, steps   f16 for each channel
 *     keys' high bits
 *     mean value    f16, only if pages are to be skipped. A scan ends here
 *     keys' low bits
 *     scales        bf16 for each row
 *     values' high bits, values' low bits
 *
 * An MLA entry ends after its keys. */
#ifndef KVS_PACKED_H
#define KVS_PACKED_H

#include "base/numbers.h"
#include "kernels/codes.h"

enum {
    KVS_LEAST_KEY_BITS = 4,
    KVS_LEAST_VALUE_BITS = 2,
    KVS_MOST_PACKED_BITS = 6,
    KVS_MOST_PACKED_WIDTH = 1024,
    KVS_BLOCK_DEPTH = 32
};

/* Codes that are summed along `depth`: keys are [channels][rows], and values [rows][channels].
 *
 * They are split into two planes. A plane of b bits is [outputs / 16][depth / 32] blocks of b cache
 * lines. A line has four bytes for each of 16 outputs, and a byte holds 8 / b codes, four depths
 * apart, so that one byte dot product takes four depths of many outputs. */
typedef struct kvs_matrix {
    int bits, depth, outputs; /* both sizes are multiples of KVS_BLOCK_DEPTH */
    size_t high_at, low_at;   /* in the entry */
} kvs_matrix;

static inline int kvs_high_bits(int bits) { return bits < 4 ? 2 : 4; }
static inline float kvs_middle_code(int bits) { return (float)((1 << bits) - 1) / 2; }

/* The byte of a plane of `bits` that holds this code, from bit *shift on. */
static inline size_t kvs_plane_place(const kvs_matrix *codes, int bits, int depth, int output,
                                     int *shift) {
    const int place = depth % KVS_BLOCK_DEPTH / KVS_CODE_WORD * bits;
    const size_t block = (size_t)(output / KVS_CODE_STRIP) * (codes->depth / KVS_BLOCK_DEPTH) +
                         depth / KVS_BLOCK_DEPTH;
    *shift = place % 8;
    return (block * bits + place / 8) * KVS_CODE_LINE +
           (size_t)(output % KVS_CODE_STRIP) * KVS_CODE_WORD + depth % KVS_CODE_WORD;
}

typedef struct kvs_packed_shape {
    kvs_matrix keys, values;
    bool latent; /* there are no values, but their sizes are set */
    size_t steps_at, mean_at, scales_at, bytes;
} kvs_packed_shape;

/* Up to KVS_QUAD query heads on one entry. */
typedef struct kvs_page_lanes {
    const kvs_packed_shape *shape;
    const uint8_t *entry;
    const uint8_t *ahead; /* an entry, of which a kernel prefetches the part that it reads */
    int lanes;
} kvs_page_lanes;

#endif
