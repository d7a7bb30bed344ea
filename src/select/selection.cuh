/* What selectors share. A Method is a struct of constants and device functions:
 *     TOP_P            whether it cuts by softmax mass, or else by rank
 *     ENCODES_VALUES   whether encode reads the values too
 *     encode           builds a page's entry
 *     TERMS            how many of an entry's arrays the query multiplies
 *     query_term       the factor for one of them, from a number of the scaled query
 *     estimate         scores one warp's share of a list's optional pages */
#pragma once

#include "select/update.cuh"

namespace kvs {

extern const kvs_gpu_selector moira_selector, quest_selector, skim_selector;

/* A page score of this is no estimate, and its page is always read. */
constexpr float UNBOUNDED = INFINITY;

/* A step, and a selector's scratch. */
struct Selection : kvs_step {
    size_t taken = 0;
    int mass_count = 1 + pieces * KVS_FLASH_WARPS; /* the fixed rows', and each estimator's */
    kvs_mass *masses = take<kvs_mass>(group * mass_count);
    float *scores = nullptr; /* [lists][score_stride]: in log2, for each query head and page */
    size_t score_stride = (size_t)group * pages;

    explicit Selection(const kvs_step &step) : kvs_step(step) {}

    template <typename T> T *take(size_t per_list) {
        const size_t start = taken;
        taken += (lists * per_list * sizeof(T) + LOAD_BYTES - 1) / LOAD_BYTES * LOAD_BYTES;
        return selector_scratch ? reinterpret_cast<T *>(selector_scratch + start) : nullptr;
    }

    __device__ kvs_mass *masses_of(int list, int member) const {
        return masses + ((size_t)list * group + member) * mass_count;
    }

    __device__ float *scores_of(int list, int member) const {
        return scores + list * score_stride + (size_t)member * pages;
    }
};

__device__ inline const uint8_t *optional_entry(const kvs_step &step, const Extent &extent,
                                                int page) {
    const int position = (extent.first_optional + page) * KVS_PAGE_ROWS;
    return entry_at(step, slot_of(step, extent.sequence, position), extent.head);
}

/* Among the warps that estimate one list. */
__device__ inline int estimator() { return ((int)blockIdx.x - 1) * KVS_FLASH_WARPS + warp(); }

template <kvs_type TYPE>
__device__ inline float qk(const kvs_step &step, const Extent &extent, int member, int position) {
    const uint8_t *key = key_at(step.view, slot_of(step, extent.sequence, position), extent.head);
    float sum = 0;
#pragma unroll 4
    for (int load = 0; load < step.view.key_width / LOAD_COLUMNS; load++) {
        const uint4 a = load_query(step, extent, member, load), b = read_as<uint4>(key, load);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 x = from_pair<TYPE>(word_of(a, i)), y = from_pair<TYPE>(word_of(b, i));
            sum += x.x * y.x + x.y * y.y;
        }
    }
    return step.batch.scale * sum;
}

template <kvs_type TYPE>
__device__ inline void weigh_fixed_rows(const Selection &step, const Extent &extent,
                                        int first_member) {
    const int oldest = extent.oldest_rows(), rows = oldest + extent.length - extent.newest_start();
    const int end = min(first_member + KVS_PANEL_HEADS, step.group);
    for (int member = first_member + warp(); member < end; member += KVS_FLASH_WARPS) {
        kvs_mass mass = lane() ? no_mass() : sink_mass(step, extent.head * step.group + member);
        for (int row = lane(); row < rows; row += WARP) {
            const int position = row < oldest ? extent.start + row : extent.length - rows + row;
            mass = joined(mass, {logit_of(step, qk<TYPE>(step, extent, member, position)), 1});
        }
        mass = mass_of_lanes(mass);
        if (lane() == 0) step.masses_of(extent.list, member)[0] = mass;
    }
}

/* A panel's factors for the f16 arrays of an entry. The padding spreads quads over the banks. */
struct QueryTerms {
    uint4 loads[KVS_PANEL_HEADS][2 * KVS_CUDA_MAX_WIDTH / LOAD_COLUMNS + QUAD];

    template <kvs_type TYPE, typename Method>
    __device__ void fill(const kvs_step &step, const Extent &extent, int first_member) {
        const int count = step.padded_dim / LOAD_COLUMNS;
        for (int i = thread(); i < KVS_PANEL_HEADS * count; i += FLASH_THREADS) {
            const int load = i % count;
            const uint4 query = load_query(step, extent, first_member + i / count, load);
            for (int array = 0; array < Method::TERMS; array++) {
                const auto word = [&](unsigned pair) {
                    const float2 numbers = from_pair<TYPE>(pair);
                    return to_pair<KVS_F16>(
                        Method::query_term(step.batch.scale * numbers.x, array),
                        Method::query_term(step.batch.scale * numbers.y, array));
                };
                loads[i / count][array * count + load] = {word(query.x), word(query.y),
                                                          word(query.z), word(query.w)};
            }
        }
        __syncthreads();
    }

    __device__ uint4 own(int chunk) const { return loads[quad()][chunk * QUAD + quad_lane()]; }
};

/* A list's first thread block takes the exact mass of its fixed rows, and each other a piece. */
template <kvs_type TYPE, typename Method, typename Step>
__global__ __launch_bounds__(FLASH_THREADS, KVS_RESIDENT_PIECES) void estimate(Step step) {
    __shared__ QueryTerms terms;
    const int first_member = (int)blockIdx.z * KVS_PANEL_HEADS;
    const Extent extent(step, (int)blockIdx.y);
    if (!extent.optional) return;
    if (blockIdx.x) {
        terms.fill<TYPE, Method>(step, extent, first_member);
        Method::estimate(step, extent, terms, first_member);
    } else if (Method::TOP_P) {
        weigh_fixed_rows<TYPE>(step, extent, first_member);
    }
}

template <typename Method, typename Step> kvs_outcome launch_estimate(const Step &step) {
    return launch(KVS_FOR_TYPE(&step, estimate, Method, Step),
                  dim3(1 + step.pieces, step.lists, step.panels), FLASH_THREADS, step);
}

/* For a later kernel: each query head's log2 of its whole mass for top-p, or its best score. */
struct References {
    float of[KVS_MAX_QUERY_HEADS];

    __device__ void fill(const Selection &step, int list, bool top_p) {
        for (int member = warp(); member < step.group; member += WIDE_THREADS / WARP) {
            kvs_mass mass = no_mass();
            for (int i = lane() + !top_p; i < step.mass_count; i += WARP)
                mass = joined(mass, step.masses_of(list, member)[i]);
            mass = mass_of_lanes(mass);
            if (lane() == 0) of[member] = top_p ? mass.top + log2f(mass.sum) : mass.top;
        }
        __syncthreads();
    }
};

} // namespace kvs
