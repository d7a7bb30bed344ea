/* skim's 4-bit codes as the device holds them: the CPU's bins, in the order that a warp loads.
 *
 * For each chunk of columns, a lane has 8 rows from 8 * quad() on, and 8 columns from
 * 8 * quad_lane() on. That is a word for each row, and two loads. */
#pragma once

#include "cuda/rows.cuh"

namespace kvs {

constexpr int MOST_CODE = 15, CODE_BITS = 4, LANE_ROWS = KVS_PAGE_ROWS / (WARP / QUAD);
constexpr int CHUNK_CODE_BYTES = KVS_PAGE_ROWS * KVS_CHUNK_COLUMNS * CODE_BITS / 8;

/* The byte of an entry at which a lane's first or second load of a chunk starts. */
__device__ inline int codes_at(const kvs_step &step, int chunk, int half) {
    return 2 * (int)sizeof(uint16_t) * step.padded_dim + chunk * CHUNK_CODE_BYTES +
           (half * WARP + lane()) * LOAD_BYTES;
}

/* The two codes of a pair lie 16 bits apart, so one mask makes f16 numbers of both. */
__device__ inline unsigned placed_codes(int pair, unsigned first, unsigned second) {
    return (first | second << 16) << pair * CODE_BITS;
}

__device__ inline unsigned dequantised_pair(unsigned word, int pair, uint4 zero_points,
                                            uint4 scales) {
    /* In f16, the last place of 1024 is 1. */
    constexpr unsigned ONES = 0x3C003C00, PLUS_1024 = 0x64006400, MINUS_1024 = 0xE400E400;
    const unsigned raised =
        (word >> pair * CODE_BITS & placed_codes(0, MOST_CODE, MOST_CODE)) | PLUS_1024;
    return fuse_pairs(fuse_pairs(raised, ONES, MINUS_1024), word_of(scales, pair),
                      word_of(zero_points, pair));
}

} // namespace kvs
