/* NEON with Armv8.2's dot product, which scans skim's codes in a quarter of the instructions. */
#include "common/system.h"
#include "kernels/neon.h"

enum { WIDE_BYTE_SUMS = true };

/* Codes are below 128, so they may be taken as signed. */
KVS_INLINE integers add_byte_products(integers sum, integers codes, integers factors) {
    return vdotq_s32(sum, (int8x16_t)codes, (int8x16_t)factors);
}

KVS_INLINE integers finish_byte_products(integers sum) { return sum; }

#include "kernels/vector_kernels.h"

const kvs_kernels kvs_kernels_dotprod = VECTOR_KERNELS("dotprod", kvs_cpu_has_dotprod, NULL);
