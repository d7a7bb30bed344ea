/* Rebuilds the index entry of each page that was written to, or for appended tokens of each that
 * was filled. No step reads the entry of a page that is not full. */
#pragma once

#include "cuda/launch.cuh"
#include "cuda/rows.cuh"

namespace kvs {

static_assert(WIDE_THREADS == KVS_CUDA_MAX_WIDTH, "an encoder has a thread for each column");

/* Every entry starts with two f16 arrays of padded_dim. */
__host__ __device__ inline int array_bytes(const kvs_gpu_step *step) {
    return 2 * (int)sizeof(uint16_t) * step->padded_dim;
}

__device__ inline uint8_t *entry_at(const kvs_gpu_step &step, unsigned slot, int head) {
    const int tokens = step.view.block_tokens;
    const size_t page = slot / tokens * step.pages_per_view_block + slot % tokens / KVS_PAGE_ROWS;
    auto *index = static_cast<uint8_t *>(step.buffers.index);
    return index + (page * step.view.heads + head) * step.entry_bytes;
}

/* This thread's column of a page's rows, or zeros past their dim. */
template <kvs_type TYPE> struct Column {
    const uint8_t *rows;
    size_t stride;
    bool inside;
    float low = INFINITY, high = -INFINITY, mean = 0;

    __device__ Column(const uint8_t *rows, size_t stride, int dim)
        : rows(rows), stride(stride), inside(thread() < dim) {
#pragma unroll 16
        for (int row = 0; row < KVS_PAGE_ROWS; row++) {
            low = fminf(low, at(row));
            high = fmaxf(high, at(row));
            mean += at(row) / KVS_PAGE_ROWS;
        }
    }

    __device__ float at(int row) const {
        return from_pair<TYPE>(inside ? read_as<uint16_t>(rows + row * stride, thread()) : 0).x;
    }

    /* 0, or NaN if a number was not finite. */
    __device__ float flaw() const { return mean * 0; }
};

/* Writes this thread's number of one of the f16 arrays from `to` on, and returns it as stored. */
__device__ inline float store_half(uint8_t *to, int array, int dim, float number) {
    const unsigned pair = to_pair<KVS_F16>(number, 0);
    if (thread() < dim) reinterpret_cast<uint16_t *>(to)[array * dim + thread()] = (uint16_t)pair;
    return from_pair<KVS_F16>(pair).x;
}

/* The first slot of a slot's page, or -1 if that page can never be whole. */
__device__ inline int page_of(const kvs_view &view, int64_t slot) {
    if (slot < 0 || slot >= (int64_t)view.blocks * view.block_tokens) return -1;
    const int token = (int)slot % view.block_tokens, row = token % KVS_PAGE_ROWS;
    return token - row + KVS_PAGE_ROWS <= view.block_tokens ? (int)slot - row : -1;
}

/* A run of slots in one page is left to its last. Two runs in one page write the same bytes. */
template <kvs_type TYPE, typename Method>
__global__ __launch_bounds__(WIDE_THREADS) void update(kvs_gpu_step step, const int64_t *slots,
                                                       size_t slot_count, bool appended) {
    const kvs_view &view = step.view;
    const int head = (int)blockIdx.y;
    for (size_t i = blockIdx.x; i < slot_count; i += gridDim.x) {
        const int page = page_of(view, slots[i]);
        const bool waits = appended ? slots[i] != page + KVS_PAGE_ROWS - 1
                                    : i + 1 < slot_count && page_of(view, slots[i + 1]) == page;
        if (page < 0 || waits) continue;
        const Column<TYPE> keys(key_at(view, page, head), view.key_token_stride, view.key_width);
        Method::encode(step, keys, value_at(view, page, head), entry_at(step, page, head));
        kvs_counters *counters = step.buffers.counters;
        if (!counters || thread()) continue;
        const int dim = view.key_width + (Method::ENCODES_VALUES ? view.value_width : 0);
        count(&counters->bytes_read, sizeof(uint16_t) * KVS_PAGE_ROWS * dim);
        count(&counters->bytes_summarized, sizeof(uint16_t) * KVS_PAGE_ROWS * dim);
    }
}

template <typename Method>
kvs_outcome launch_update(const kvs_gpu_step *step, const int64_t *slots, size_t count,
                          bool appended) {
    constexpr int MOST_GRID = 1021; /* odd, so that a long run's page ends fall on all of them */
    const dim3 grid(count < MOST_GRID ? (unsigned)count : MOST_GRID, step->view.heads);
    return launch(KVS_FOR_TYPE(step, update, Method), grid, WIDE_THREADS, *step, slots, count,
                  appended);
}

} // namespace kvs
