/* Which rows a list holds, and where they lie. Numbers from device memory are clamped, since the
 * host cannot check them. */
#pragma once

#include "cuda/threads.cuh"

namespace kvs {

/* The rows that a list's query sees. Its oldest and newest page are always read, and those between
 * are optional. */
struct Extent {
    int list, sequence, head;
    int start, length;
    int first_optional, optional; /* none, if the rows are too few to choose among */

    __device__ Extent(const kvs_step &step, int list)
        : list(list), sequence(list / step.view.heads), head(list % step.view.heads) {
        const int window = step.batch.sliding_window;
        length = clamped(step.batch.lengths[sequence], 0, step.capacity);
        start = window ? max(length - window, 0) : 0;
        first_optional = start / KVS_PAGE_ROWS + 1;
        const bool chooses =
            step.entry_bytes && visible() > max(2 * KVS_PAGE_ROWS, step.policy.budget);
        optional = chooses ? (length - 1) / KVS_PAGE_ROWS - first_optional : 0;
    }

    __device__ int visible() const { return length - start; }
    __device__ int oldest_rows() const { return first_optional * KVS_PAGE_ROWS - start; }
    __device__ int newest_start() const { return (first_optional + optional) * KVS_PAGE_ROWS; }
};

/* The rows to attend: those of a selector's items or of batch.kept, then a run to the end. */
struct List : Extent {
    kvs_listed listed = {0, 0};
    int run_start = start;

    __device__ List(const kvs_step &step, int list) : Extent(step, list) {
        const kvs_cuda_batch &batch = step.batch;
        if (batch.kept) {
            run_start = clamped(batch.evicted_at[sequence], 0, length);
            listed.rows = clamped(batch.kept_lengths[list], 0, min(batch.kept_width, run_start));
        } else if (optional) {
            run_start = newest_start();
            listed = step.listed[list];
        }
    }

    __device__ int rows() const { return listed.rows + length - run_start; }

    /* Of a row that is in no item. */
    __device__ int position(const kvs_step &step, int row) const {
        if (row >= listed.rows) return run_start + row - listed.rows;
        return clamped(step.batch.kept[(size_t)list * step.batch.kept_width + row], 0,
                       run_start - 1);
    }
};

__device__ inline kvs_item *items_of(const kvs_step &step, int list) {
    return step.items + list * step.item_stride;
}

__device__ inline int *ends_of(const kvs_step &step, int list) {
    return step.item_ends + (size_t)list * step.pages;
}

struct Slot {
    int view_block, token;
};

__device__ inline Slot split_slot(const kvs_view &view, unsigned slot) {
    return {(int)(slot / view.block_tokens), (int)(slot % view.block_tokens)};
}

__device__ inline Slot slot_of(const kvs_step &step, int sequence, int position) {
    if (!step.batch.block_table) return {sequence, position};
    const Slot own = split_slot(step.view, position);
    const int32_t *table = step.batch.block_table + (size_t)sequence * step.batch.table_width;
    return {clamped(table[own.view_block], 0, step.view.blocks - 1), own.token};
}

__device__ inline const uint8_t *key_at(const kvs_view &view, Slot slot, int head) {
    return static_cast<const uint8_t *>(view.keys) + slot.view_block * view.key_block_stride +
           slot.token * view.key_token_stride + head * view.key_head_stride;
}

__device__ inline const uint8_t *value_at(const kvs_view &view, Slot slot, int head) {
    return static_cast<const uint8_t *>(view.values) + slot.view_block * view.value_block_stride +
           slot.token * view.value_token_stride + head * view.value_head_stride;
}

template <typename T> __device__ inline T read_as(const uint8_t *at, int i = 0) {
    return reinterpret_cast<const T *>(at)[i];
}

/* 8 columns of every CHUNK, or zeros past dim. */
template <int CHUNK, int COUNT>
__device__ inline void load_row(const uint8_t *row, int column, int dim, uint4 (&words)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++, column += CHUNK)
        words[i] = column < dim ? load_streamed(row + 2 * column) : uint4{0, 0, 0, 0};
}

/* 8 columns of a member of the list's GQA group, or zeros past head_dim. The last pads a panel. */
__device__ inline uint4 load_query(const kvs_step &step, const Extent &extent, int member,
                                   int load) {
    const int head = extent.head * step.group + min(member, step.group - 1);
    const uint8_t *query = static_cast<const uint8_t *>(step.batch.queries) +
                           extent.sequence * step.batch.query_stride +
                           head * step.batch.query_head_stride;
    return load * LOAD_COLUMNS < step.view.key_width ? read_as<uint4>(query, load)
                                                     : uint4{0, 0, 0, 0};
}

/* From the product of a scaled query and a key. */
__device__ inline float logit_of(const kvs_step &step, float product) {
    const float cap = step.batch.softcap;
    return LOG2_E * (cap > 0 ? cap * tanhf(product / cap) : product);
}

__device__ inline kvs_mass sink_mass(const kvs_step &step, int query_head) {
    const float sink = step.batch.sinks ? step.batch.sinks[query_head] : -INFINITY;
    return {LOG2_E * sink, sink == -INFINITY ? 0.0F : 1.0F};
}

__device__ inline size_t tail_partial(const kvs_step &step, int list, int tail) {
    return step.thread_blocks + step.lists + (size_t)list * step.tails + tail;
}

__device__ inline void count(uint64_t *counter, unsigned long long amount) {
    atomicAdd(reinterpret_cast<unsigned long long *>(counter), amount);
}

} // namespace kvs
