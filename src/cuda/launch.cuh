/* Each kernel file's way in. */
#pragma once

#include <cuda_runtime.h>

#include "cuda/step.h"

namespace kvs {

template <typename... Parameters>
cudaError_t launch(void (*kernel)(Parameters...), dim3 grid, int threads, cudaStream_t stream,
                   Parameters... arguments) {
    cudaLaunchConfig_t config = {};
    config.gridDim = grid;
    config.blockDim = dim3(threads);
    config.stream = stream;
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a template
#define KVS_FOR_TYPE(step, kernel)                                                                 \
    ((step).view.key_type == KVS_F16 ? kernel<KVS_F16> : kernel<KVS_BF16>)
// NOLINTEND(bugprone-macro-parentheses)

inline int panels_of(const kvs_step &step) {
    return (step.group + KVS_PANEL_HEADS - 1) / KVS_PANEL_HEADS;
}

cudaError_t update_index(const kvs_step &step, const int64_t *slots, size_t count,
                         cudaStream_t stream);
cudaError_t choose_pages(const kvs_step &step, cudaStream_t stream);
cudaError_t scan_codes(const kvs_step &step, cudaStream_t stream);
cudaError_t choose_rows(const kvs_step &step, cudaStream_t stream);
cudaError_t attend_lists(const kvs_step &step, cudaStream_t stream);
cudaError_t merge_partials(const kvs_step &step, cudaStream_t stream);

} // namespace kvs
