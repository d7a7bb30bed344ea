/* Conversions between f32, f16, bf16 and f8 in plain C. */
#ifndef KVS_HALF_H
#define KVS_HALF_H

#include <math.h>
#include <stdint.h>
#include <string.h>

enum { KVS_HALF_SIGN = 0x8000, KVS_HALF_INFINITY = 0x7C00 };

static inline float kvs_float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t kvs_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline uint16_t kvs_load_u16(const uint8_t *at) {
    uint16_t bits;
    memcpy(&bits, at, sizeof bits);
    return bits;
}

static inline float kvs_from_half(uint16_t half) {
    const uint32_t body = half & 0x7FFFU;
    float magnitude = kvs_float_from_bits((body << 13) + (112U << 23));
    if (body < 0x400) magnitude = (float)body * 0x1p-24F;
    if (body >= KVS_HALF_INFINITY) magnitude = body == KVS_HALF_INFINITY ? INFINITY : NAN;
    return kvs_float_from_bits(kvs_float_bits(magnitude) | (uint32_t)(half & KVS_HALF_SIGN) << 16);
}

/* Rounds to nearest, ties to even. */
static inline uint16_t kvs_to_half(float value) {
    const uint32_t sign = (kvs_float_bits(value) >> 16) & KVS_HALF_SIGN;
    const float magnitude = fabsf(value);
    if (isnan(value)) return KVS_HALF_INFINITY | 0x200;
    if (magnitude >= 65520.0F) return (uint16_t)(sign | KVS_HALF_INFINITY);
    if (magnitude < 0x1p-14F) return (uint16_t)(sign | (uint32_t)rintf(magnitude * 0x1p24F));
    const uint32_t bits = kvs_float_bits(magnitude) - (112U << 23);
    return (uint16_t)(sign | (bits + 0xFFF + ((bits >> 13) & 1)) >> 13);
}

/* Takes f8_e4m3 numbers that have been sign-extended to 16 bits, alone or as a vector, and gives
 * the f16 of each over KVS_F8_FACTOR. Only a NaN's seven ones carry into the exponent's top bit. */
#define KVS_F8_TO_HALVES(x) ((((x) << 7) & 0xBF80) | (((((x) << 7) & 0x3F80) + 0x80) & 0x4000))
enum { KVS_F8_FACTOR = 256 };

static inline float kvs_from_bfloat(uint16_t bits) {
    return kvs_float_from_bits((uint32_t)bits << 16);
}

/* The same, for a finite number. */
static inline uint16_t kvs_to_bfloat(float value) {
    const uint32_t bits = kvs_float_bits(value);
    return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

#endif
