/* Launches a kernel on its step's stream. */
#pragma once

#include <cuda_runtime.h>

#include "cuda/step.h"

namespace kvs {

kvs_outcome outcome_of(cudaError_t error);

template <typename... Rest>
kvs_outcome launch(void (*kernel)(kvs_gpu_step, Rest...), dim3 grid, int threads,
                   const kvs_gpu_step &step, Rest... rest) {
    cudaLaunchConfig_t config = {};
    config.gridDim = grid;
    config.blockDim = dim3(threads);
    config.stream = static_cast<cudaStream_t>(step.buffers.stream);
    return outcome_of(cudaLaunchKernelEx(&config, kernel, step, rest...));
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a template
#define KVS_FOR_TYPE(step, kernel, ...)                                                            \
    ((step)->view.key_type == KVS_F16 ? kernel<KVS_F16, ##__VA_ARGS__>                             \
                                      : kernel<KVS_BF16, ##__VA_ARGS__>)
// NOLINTEND(bugprone-macro-parentheses)

} // namespace kvs
