#include "weights.h"

#include <math.h>
#include <string.h>

#include "numbers.h"

int block_weights(kvs_weight_type type) { return type < KVS_WEIGHTS_Q4_K ? 32 : 256; }

size_t block_bytes(kvs_weight_type type) {
    static const size_t bytes[WEIGHT_TYPES] = {34, 18, 17, 144, 176, 210, 136};
    return bytes[type];
}

bool can_interleave(kvs_weight_type type) {
    return type == KVS_WEIGHTS_Q4_0 || type == KVS_WEIGHTS_MXFP4 || type == KVS_WEIGHTS_Q4_K;
}

static bool has_minimums(kvs_weight_type type) {
    return type == KVS_WEIGHTS_Q4_K || type == KVS_WEIGHTS_Q5_K;
}

void tame_scales(kvs_weight_type type, uint8_t *block) {
    if (type == KVS_WEIGHTS_MXFP4) {
        *block = *block % 16 < 2 ? *block % 16 : 124 + *block % 8; /* 0 and 1 are subnormal */
        return;
    }
    uint8_t *top = block + (type == KVS_WEIGHTS_Q6_K ? 209 : 1);
    for (int i = 0; i <= has_minimums(type); i++) top[2 * i] = (top[2 * i] & 0x87) | 0x38;
}

static double half_at(const uint8_t *at) { return decode_number(KVS_F16, at, 0); }
static int nibble(const uint8_t *bytes, int run, int i) {
    return bytes[i % run] >> 4 * (i / run) & 15;
}

/* Scale `number` of 8 in 12 bytes, or with `second` its minimum. */
static int six_bits(const uint8_t *packed, int number, int second) {
    if (number < 4) return packed[number + 4 * second] & 63;
    return (packed[number + 4] >> 4 * second & 15) | packed[number - 4 + 4 * second] >> 6 << 4;
}

double decode_weight(kvs_weight_type type, const uint8_t *row, int column) {
    static const double e2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    static const int curve[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                1,    13,   25,  38,  53,  69,  89,  113};
    if (type == KVS_WEIGHTS_Q8_0) return decode_number(KVS_Q8_0, row, column);
    if (type == KVS_WEIGHTS_Q4_0) return decode_number(KVS_Q4_0, row, column);
    const uint8_t *block = row + column / block_weights(type) * block_bytes(type);
    const int i = column % block_weights(type), group = i / 32;
    if (type == KVS_WEIGHTS_MXFP4) {
        const int code = nibble(block + 1, 16, i);
        return ldexp(code < 8 ? e2m1[code] : -e2m1[code - 8], *block - 127);
    }
    if (type == KVS_WEIGHTS_Q6_K) {
        const int high = block[128 + i / 128 * 32 + i % 32] >> 2 * (group % 4) & 3;
        const int code = nibble(block + i / 128 * 64, 64, i % 128) | high << 4;
        return half_at(block + 208) * (int8_t)block[192 + i / 16] * (code - 32);
    }
    if (type == KVS_WEIGHTS_IQ4_XS) {
        const int high = block[2 + group / 4] >> 2 * (group % 4) & 3;
        const int scale = nibble(block + 4 + group / 2, 1, group % 2) | high << 4;
        return half_at(block) * (scale - 32) * curve[nibble(block + 8 + 16 * group, 16, i % 32)];
    }
    const bool five = type == KVS_WEIGHTS_Q5_K;
    const int code = nibble(block + (five ? 48 : 16) + i / 64 * 32, 32, i % 64) |
                     (five ? (block[16 + i % 32] >> group & 1) << 4 : 0);
    return half_at(block) * six_bits(block + 4, group, 0) * code -
           half_at(block + 2) * six_bits(block + 4, group, 1);
}

static void put_six_bits(uint8_t *packed, int number, int second, int value) {
    if (number < 4) {
        packed[number + 4 * second] |= value;
        return;
    }
    packed[number + 4] |= (value & 15) << 4 * second;
    packed[number - 4 + 4 * second] |= value >> 4 << 6;
}

void interleave_rows(kvs_weight_type type, const uint8_t *rows, size_t blocks, uint8_t *out) {
    const bool is_k = type == KVS_WEIGHTS_Q4_K;
    const size_t bytes = block_bytes(type), scale = type == KVS_WEIGHTS_MXFP4 ? 1 : 2,
                 head = is_k ? 16 : scale;
    memset(out, 0, 8 * blocks * bytes);
    for (size_t block = 0; block < blocks; block++, out += 8 * bytes) {
        for (int row = 0; row < 8; row++) {
            const uint8_t *from = rows + (row * blocks + block) * bytes;
            memcpy(out + row * scale, from, scale);
            if (is_k) memcpy(out + 16 + 2 * row, from + 2, 2);
            for (int i = 0; is_k && i < 16; i++)
                put_six_bits(out + 32 + i / 2 * 12, row, i % 2, six_bits(from + 4, i / 2, i % 2));
            for (size_t i = 0; i < bytes - head; i++)
                out[8 * head + i / 8 * 64 + 8 * row + i % 8] =
                    from[head + i] ^ (type == KVS_WEIGHTS_Q4_0 ? 0x88 : 0);
        }
    }
}
