/* Which rows a list holds, and where they lie. Numbers from device memory are clamped, since the
 * host cannot check them. */
#pragma once

#include "cuda/threads.cuh"

namespace kvs {

/* The rows that a sequence's query sees. */
struct Window {
    int length, start;

    __device__ Window(const kvs_gpu_step &step, int sequence)
        : length(clamped(step.batch.lengths[sequence], 0, step.capacity)),
          start(step.batch.sliding_window ? max(length - step.batch.sliding_window, 0) : 0) {}

    __device__ int visible() const { return length - start; }
};

/* One KV head's share of them. A selector chooses among its optional pages, if it has any. */
struct Extent : Window, kvs_span {
    int list, sequence, head;

    __device__ Extent(const kvs_gpu_step &step, int list)
        : Window(step, list / step.view.heads),
          kvs_span(step.spans ? step.spans[list / step.view.heads] : kvs_span{}), list(list),
          sequence(list / step.view.heads), head(list % step.view.heads) {}

    __device__ int oldest_rows() const { return first_optional * KVS_PAGE_ROWS - start; }
    __device__ int start_of(int page) const { return (first_optional + page) * KVS_PAGE_ROWS; }

    /* Where its scratch starts. It has a page more, for the item of its oldest rows. */
    __device__ size_t own_pages(const kvs_gpu_step &step) const {
        return first_page * step.view.heads + head * (optional + 1);
    }
    __device__ size_t own_pieces(const kvs_gpu_step &step) const {
        return first_piece * step.view.heads + head * pieces;
    }
};

/* The rows to attend: those of a selector's items or of batch.kept, then a run to the end. */
struct List : Extent {
    kvs_listed listed = {0, 0};
    int run_start = start;

    __device__ List(const kvs_gpu_step &step, int list) : Extent(step, list) {
        const kvs_cuda_batch &batch = step.batch;
        if (batch.kept) {
            run_start = clamped(batch.evicted_at[sequence], 0, length);
            listed.rows = clamped(batch.kept_lengths[list], 0, min(batch.kept_width, run_start));
        } else if (optional) {
            run_start = start_of(optional);
            listed = step.listed[list];
        }
        if (attended) run_start = length;
    }

    __device__ int rows() const { return listed.rows + length - run_start; }
};

__device__ inline kvs_item *items_of(const kvs_gpu_step &step, const Extent &extent) {
    return step.items + extent.own_pages(step);
}

__device__ inline int *ends_of(const kvs_gpu_step &step, const Extent &extent) {
    return step.item_ends + extent.own_pages(step);
}

__device__ inline int slot_of(const kvs_gpu_step &step, const Extent &extent, unsigned position) {
    const int32_t *table = step.batch.block_table;
    const int tokens = step.view.block_tokens;
    if (!table) return extent.sequence * tokens + position;
    const int view_block =
        table[(size_t)extent.sequence * step.batch.table_width + position / tokens];
    return clamped(view_block, 0, step.view.blocks - 1) * tokens + position % tokens;
}

__device__ inline const uint8_t *key_at(const kvs_view &view, unsigned slot, int head) {
    return static_cast<const uint8_t *>(view.keys) + head * view.key_head_stride +
           slot / view.block_tokens * view.key_block_stride +
           slot % view.block_tokens * view.key_token_stride;
}

__device__ inline const uint8_t *value_at(const kvs_view &view, unsigned slot, int head) {
    return static_cast<const uint8_t *>(view.values) + head * view.value_head_stride +
           slot / view.block_tokens * view.value_block_stride +
           slot % view.block_tokens * view.value_token_stride;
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
__device__ inline uint4 load_query(const kvs_gpu_step &step, const Extent &extent, int member,
                                   int load) {
    const int head = extent.head * step.group + min(member, step.group - 1);
    const uint8_t *query = static_cast<const uint8_t *>(step.batch.queries) +
                           extent.sequence * step.batch.query_stride +
                           head * step.batch.query_head_stride;
    return load * LOAD_COLUMNS < step.view.key_width ? read_as<uint4>(query, load)
                                                     : uint4{0, 0, 0, 0};
}

/* From the product of a scaled query and a key. */
__device__ inline float logit_of(const kvs_gpu_step &step, float product) {
    const float cap = step.batch.softcap;
    return LOG2_E * (cap > 0 ? cap * tanhf(product / cap) : product);
}

__device__ inline kvs_mass sink_mass(const kvs_gpu_step &step, int query_head) {
    const float sink = step.batch.sinks ? step.batch.sinks[query_head] : -INFINITY;
    return {LOG2_E * sink, sink == -INFINITY ? 0.0F : 1.0F};
}

__device__ inline size_t tail_at(const kvs_gpu_step &step, const Extent &extent, int tail,
                                 int member) {
    const size_t partial = step.thread_blocks + step.lists + extent.own_pieces(step) + tail;
    return partial * step.group + member;
}

/* Consecutive partials of one query head. */
struct Partials {
    size_t first;
    int count;

    /* What the attend kernel left of a list. */
    __device__ static Partials of(const kvs_gpu_step &step, const List &list, int member) {
        const kvs_range range = list.rows() ? step.ranges[list.list] : kvs_range{0, -1};
        return {(size_t)(range.first + list.list) * step.group + member,
                range.last + 1 - range.first};
    }

    __device__ kvs_mass mass(const kvs_gpu_step &step) const {
        return mass_of_array(step.partial_masses + first, count, step.group);
    }
};

__device__ inline void count(uint64_t *counter, unsigned long long amount) {
    atomicAdd(reinterpret_cast<unsigned long long *>(counter), amount);
}

} // namespace kvs
