/* Small integer arithmetic that every folder uses. */
#ifndef KVS_NUMBERS_H
#define KVS_NUMBERS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    KVS_CACHE_LINE = 64,
    KVS_PAGE = 64 /* most rows in a page or a tile: one bit each in a uint64_t */
};

static inline int kvs_min(int a, int b) { return a < b ? a : b; }
static inline int kvs_max(int a, int b) { return a > b ? a : b; }
static inline int kvs_divide_up(int n, int step) { return n / step + (n % step != 0); }
static inline int kvs_round_up(int n, int step) { return kvs_divide_up(n, step) * step; }

static inline uint64_t kvs_low_bits(int count) {
    return count >= 64 ? UINT64_MAX : (UINT64_C(1) << count) - 1;
}

static inline int kvs_count_bits(uint64_t bits) {
    /* The baseline CPU has no popcount instruction, and most pages are whole. */
    return bits == UINT64_MAX ? 64 : __builtin_popcountll(bits);
}

#endif
