#include "numbers.h"

#include <math.h>
#include <string.h>

size_t row_bytes(kvs_type type, int width) {
    if (type == KVS_Q8_0) return (size_t)width / 32 * 34;
    if (type == KVS_Q4_0) return (size_t)width / 32 * 18;
    return (size_t)width * (type == KVS_F32 ? 4 : type == KVS_F8_E4M3 ? 1 : 2);
}

static double read_half(const uint8_t *at) {
    const int exponent = at[1] >> 2 & 31, fraction = (at[1] & 3) << 8 | at[0];
    double magnitude = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
    if (exponent == 31) magnitude = fraction ? NAN : INFINITY;
    return at[1] & 128 ? -magnitude : magnitude;
}

static void write_half(double number, uint8_t *at) {
    const double magnitude = fabs(number);
    long bits = isnan(number) ? 0x7E00 : 0x7C00;
    if (magnitude < 65520) {
        const int exponent = magnitude < 0x1p-14 ? -14 : ilogb(magnitude);
        bits = (exponent + 14L) * 1024 + lrint(ldexp(magnitude, 10 - exponent));
    }
    at[0] = (uint8_t)bits;
    at[1] = (uint8_t)(bits >> 8 | (signbit(number) ? 128 : 0));
}

static double read_f8(uint8_t bits) {
    const int exponent = bits >> 3 & 15, fraction = bits & 7;
    double magnitude = exponent ? ldexp(8 + fraction, exponent - 10) : ldexp(fraction, -9);
    if ((bits & 127) == 127) magnitude = NAN;
    return bits & 128 ? -magnitude : magnitude;
}

/* It has no infinity, and saturates. */
static uint8_t to_f8(double number) {
    if (!isfinite(number)) return 127;
    const double magnitude = fmin(fabs(number), 448);
    const int exponent = magnitude < 0x1p-6 ? -6 : ilogb(magnitude);
    const long bits = (exponent + 6L) * 8 + lrint(ldexp(magnitude, 3 - exponent));
    return (uint8_t)(bits | (signbit(number) ? 128 : 0));
}

static void encode_block(kvs_type type, const float *numbers, uint8_t *block) {
    double peak = 0;
    for (int i = 0; i < 32; i++) {
        if (!(fabsf(numbers[i]) <= fabs(peak))) peak = numbers[i];
    }
    /* The peak takes the most negative code, so that whole range gets used. */
    const int limit = type == KVS_Q8_0 ? 128 : 8;
    write_half(-peak / limit, block);
    const double scale = read_half(block);
    memset(block + 2, 0, row_bytes(type, 32) - 2);
    for (int i = 0; i < 32; i++) {
        const int code =
            fabs(scale) > 0 ? (int)fmax(-limit, fmin(limit - 1, rint(numbers[i] / scale))) : 0;
        if (type == KVS_Q8_0) block[2 + i] = (uint8_t)code;
        if (type == KVS_Q4_0) block[2 + i % 16] |= (code + 8) << (i / 16 * 4);
    }
}

void encode_row(kvs_type type, const float *numbers, int width, uint8_t *row) {
    for (int i = 0; i < width; i++) {
        uint8_t *at = row + row_bytes(type, i);
        if (type == KVS_F32) memcpy(at, &numbers[i], 4);
        if (type == KVS_F16) write_half(numbers[i], at);
        if (type == KVS_BF16) memcpy(at, (const uint8_t *)&numbers[i] + 2, 2);
        if (type == KVS_F8_E4M3) *at = to_f8(numbers[i]);
        if (is_quantised(type) && i % 32 == 0) encode_block(type, numbers + i, at);
    }
}

double decode_number(kvs_type type, const uint8_t *row, int column) {
    const uint8_t *at = row + row_bytes(type, column);
    float number = 0;
    switch (type) {
    case KVS_F32: memcpy(&number, at, 4); return number;
    case KVS_BF16: memcpy((uint8_t *)&number + 2, at, 2); return number;
    case KVS_F16: return read_half(at);
    case KVS_F8_E4M3: return read_f8(*at);
    case KVS_Q8_0: return read_half(at) * (int8_t)at[2 + column % 32];
    default: return read_half(at) * ((at[2 + column % 16] >> (column % 32 / 16 * 4) & 15) - 8);
    }
}
