/* Rebuilds the index entry of each page that was written to. A page that is not yet full gives an
 * entry of no meaning, which no step reads: the write that fills it rebuilds it again. */
#pragma once

#include "cuda/launch.cuh"
#include "cuda/rows.cuh"

namespace kvs {

constexpr int ENCODE_THREADS = KVS_CUDA_MAX_WIDTH / 2; /* one for each pair of columns */

/* Every entry starts with two f16 arrays of padded_dim. */
__host__ __device__ inline int array_bytes(const kvs_step *step) {
    return 2 * (int)sizeof(uint16_t) * step->padded_dim;
}

__device__ inline uint8_t *entry_at(const kvs_step &step, Slot slot, int head) {
    const size_t page =
        (size_t)slot.view_block * step.pages_per_view_block + slot.token / KVS_PAGE_ROWS;
    return static_cast<uint8_t *>(step.buffers.index) +
           (page * step.view.heads + head) * step.entry_bytes;
}

struct Column {
    float low = INFINITY, high = -INFINITY, mean = 0;

    __device__ void add(float number) {
        low = fminf(low, number);
        high = fmaxf(high, number);
        mean += number / KVS_PAGE_ROWS;
    }

    /* 0, or NaN if a number was not finite. */
    __device__ float flaw() const { return mean * 0; }
};

/* Calls visit with this thread's pair of each of the page's rows, or with zeros past dim. */
template <kvs_type TYPE, typename Visit>
__device__ void for_rows(const uint8_t *first, size_t stride, int dim, Visit visit) {
#pragma unroll 16
    for (int row = 0; row < KVS_PAGE_ROWS; row++)
        visit(from_pair<TYPE>(2 * thread() < dim ? read_as<unsigned>(first + row * stride, thread())
                                                 : 0));
}

struct ColumnPair {
    Column x, y;
};

template <kvs_type TYPE>
__device__ ColumnPair survey(const uint8_t *first, size_t stride, int dim) {
    ColumnPair columns;
    for_rows<TYPE>(first, stride, dim, [&](float2 pair) {
        columns.x.add(pair.x);
        columns.y.add(pair.y);
    });
    return columns;
}

struct Page {
    const uint8_t *keys, *values;
    ColumnPair own; /* this thread's columns of the keys */
};

/* Writes this thread's pair of the entry's first or second array, and returns it as stored. */
__device__ inline float2 store_pair(const kvs_step &step, uint8_t *entry, int array, float x,
                                    float y) {
    const unsigned pair = to_pair<KVS_F16>(x, y);
    if (2 * thread() < step.padded_dim)
        reinterpret_cast<unsigned *>(entry)[array * step.padded_dim / 2 + thread()] = pair;
    return from_pair<KVS_F16>(pair);
}

/* The first slot of a slot's page, or view block -1 if that page can never be whole. */
__device__ inline Slot page_of(const kvs_view &view, int64_t slot) {
    if (slot < 0 || slot >= (int64_t)view.blocks * view.block_tokens) return {-1, 0};
    const int token = (int)slot % view.block_tokens / KVS_PAGE_ROWS * KVS_PAGE_ROWS;
    return {token + KVS_PAGE_ROWS <= view.block_tokens ? (int)slot / view.block_tokens : -1, token};
}

/* A run of slots in one page is left to its last. Two runs in one page write the same bytes. */
template <kvs_type TYPE, typename Method>
__global__ __launch_bounds__(ENCODE_THREADS) void update(kvs_step step, const int64_t *slots,
                                                         size_t slot_count) {
    const kvs_view &view = step.view;
    const int head = (int)blockIdx.y;
    for (size_t i = blockIdx.x; i < slot_count; i += gridDim.x) {
        const Slot page = page_of(view, slots[i]);
        const Slot next = page_of(view, i + 1 < slot_count ? slots[i + 1] : -1);
        if (page.view_block < 0 || (next.view_block == page.view_block && next.token == page.token))
            continue;
        const uint8_t *keys = key_at(view, page, head);
        const ColumnPair own = survey<TYPE>(keys, view.key_token_stride, view.key_width);
        Method::template encode<TYPE>(step, {keys, value_at(view, page, head), own},
                                      entry_at(step, page, head));
        kvs_counters *counters = step.buffers.counters;
        if (!counters || thread()) continue;
        const int dim = view.key_width + (Method::ENCODES_VALUES ? view.value_width : 0);
        count(&counters->bytes_read, sizeof(uint16_t) * KVS_PAGE_ROWS * dim);
        count(&counters->bytes_summarized, sizeof(uint16_t) * KVS_PAGE_ROWS * dim);
    }
}

template <typename Method>
kvs_outcome launch_update(const kvs_step *step, const int64_t *slots, size_t count) {
    constexpr int MOST_BLOCKS = 1021; /* odd, so that a long run's page ends fall on all of them */
    const dim3 grid(count < MOST_BLOCKS ? (unsigned)count : MOST_BLOCKS, step->view.heads);
    return launch(KVS_FOR_TYPE(step, update, Method), grid, ENCODE_THREADS, *step, slots, count);
}

} // namespace kvs
