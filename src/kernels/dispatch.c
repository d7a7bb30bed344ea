/* The tier list. This file is built for the baseline CPU, so the feature tests are safe on any. */
#include "kernels/kernels.h"

bool kvs_any_cpu(void) { return true; }

#ifdef __x86_64__
bool kvs_cpu_has_avx2(void) {
    /* Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about. */
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool kvs_cpu_has_avx512(void) {
    return kvs_cpu_has_avx2() && __builtin_cpu_supports("avx512f") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
}
#endif

const kvs_kernels *const kvs_tiers[] = {&kvs_kernels_ref,
#ifdef __x86_64__
                                        &kvs_kernels_avx2, &kvs_kernels_avx512,
#elif defined(__aarch64__)
                                        &kvs_kernels_neon, &kvs_kernels_dotprod,
#endif
                                        NULL};

const char *kvs_kernels_name(int32_t number) {
    for (const kvs_kernels *const *tier = kvs_tiers; *tier; tier++) {
        if ((*tier)->runs_here() && number-- == 0) return (*tier)->name;
    }
    return NULL;
}
