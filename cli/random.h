/* SplitMix64: the same seed gives the same numbers on every machine. */
#ifndef KVSKIM_RANDOM_H
#define KVSKIM_RANDOM_H

#include <stdint.h>

static inline uint64_t random_next(uint64_t *state) {
    uint64_t bits = *state += UINT64_C(0x9E3779B97F4A7C15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94D049BB133111EB);
    return bits ^ bits >> 31;
}

static inline int random_below(uint64_t *state, int limit) {
    return (int)(random_next(state) % (uint64_t)limit);
}

/* From -1 up to 1. */
static inline float random_signed(uint64_t *state) {
    return (float)(random_next(state) >> 40) * 0x1p-23F - 1;
}

#endif
