/* The tier that every 64-bit Arm CPU runs. */
#include "kernels/neon.h"

enum { WIDE_BYTE_SUMS = false };

KVS_INLINE integers add_byte_products(integers sum, integers codes, integers factors) {
    const int8x16_t a = (int8x16_t)codes, b = (int8x16_t)factors;
    return (integers)((int16x8_t)sum +
                      vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}

KVS_INLINE integers finish_byte_products(integers sum) { return vpaddlq_s16((int16x8_t)sum); }

#include "kernels/vector_kernels.h"

const kvs_kernels kvs_kernels_neon = VECTOR_KERNELS("neon", kvs_any_cpu, NULL, NULL);
