/* What the kernels that read the index share. Their grid is [1 + pieces][lists][panels]: a list's
 * first block takes the exact mass of its fixed rows, and the others estimate its optional pages.
 */
#pragma once

#include "cuda/rows.cuh"

namespace kvs {

/* A page score of this is no estimate, and its page is always read. */
constexpr float UNBOUNDED = INFINITY;

__device__ inline int mass_count(const kvs_step &step) { return 1 + step.pieces * KVS_FLASH_WARPS; }

__device__ inline kvs_mass *masses_of(const kvs_step &step, int list, int member) {
    return step.masses + ((size_t)list * step.group + member) * mass_count(step);
}

__device__ inline float *scores_of(const kvs_step &step, int list, int member) {
    return step.scores + ((size_t)list * step.group + member) * step.pages;
}

/* skim's weights for the page that has this score. */
__device__ inline uint16_t *row_weights_of(const kvs_step &step, const float *score) {
    return step.row_weights + (score - step.scores) * KVS_PAGE_ROWS;
}

/* Among the warps that estimate one list. */
__device__ inline int estimator() { return ((int)blockIdx.x - 1) * KVS_FLASH_WARPS + warp(); }

template <kvs_type TYPE>
__device__ inline float dot(const uint8_t *query, const uint8_t *key, int dim) {
    float sum = 0;
#pragma unroll 4
    for (int load = 0; load < dim / LOAD_COLUMNS; load++) {
        const uint4 a = read_as<uint4>(query, load), b = read_as<uint4>(key, load);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 x = from_pair<TYPE>(word_of(a, i)), y = from_pair<TYPE>(word_of(b, i));
            sum += x.x * y.x + x.y * y.y;
        }
    }
    return sum;
}

template <kvs_type TYPE>
__device__ inline void weigh_fixed_rows(const kvs_step &step, const Extent &extent, int list,
                                        int first_member) {
    const int oldest = extent.oldest_rows(), rows = oldest + extent.length - extent.newest_start();
    const int end = min(first_member + KVS_PANEL_HEADS, step.group);
    for (int member = first_member + warp(); member < end; member += KVS_FLASH_WARPS) {
        kvs_mass mass = lane() ? no_mass() : sink_mass(step, extent.head * step.group + member);
        for (int row = lane(); row < rows; row += WARP) {
            const int position = row < oldest ? extent.start + row : extent.length - rows + row;
            const uint8_t *key =
                key_at(step.view, slot_of(step, extent.sequence, position), extent.head);
            const float product =
                dot<TYPE>(query_at(step, extent, member), key, step.view.key_width);
            mass = joined(mass, {logit_of(step, step.batch.scale * product), 1});
        }
        mass = mass_of_lanes(mass);
        if (lane() == 0) masses_of(step, list, member)[0] = mass;
    }
}

/* A panel's factors for the f16 arrays of an entry. The padding spreads quads over the banks. */
struct QueryTerms {
    uint4 loads[KVS_PANEL_HEADS][2 * KVS_CUDA_MAX_WIDTH / LOAD_COLUMNS + QUAD];

    /* factor(scaled query, array) */
    template <kvs_type TYPE, typename Factor>
    __device__ void fill(const kvs_step &step, const Extent &extent, int first_member, int arrays,
                         Factor factor) {
        const int count = step.padded_dim / LOAD_COLUMNS;
        for (int i = thread(); i < KVS_PANEL_HEADS * count; i += FLASH_THREADS) {
            const int member = min(first_member + i / count, step.group - 1), load = i % count;
            const uint4 query = load * LOAD_COLUMNS < step.view.key_width
                                    ? read_as<uint4>(query_at(step, extent, member), load)
                                    : uint4{0, 0, 0, 0};
            for (int array = 0; array < arrays; array++) {
                const auto word = [&](unsigned pair) {
                    const float2 numbers = from_pair<TYPE>(pair);
                    return to_pair<KVS_F16>(factor(step.batch.scale * numbers.x, array),
                                            factor(step.batch.scale * numbers.y, array));
                };
                loads[i / count][array * count + load] = {word(query.x), word(query.y),
                                                          word(query.z), word(query.w)};
            }
        }
        __syncthreads();
    }

    __device__ uint4 own(int chunk) const { return loads[quad()][chunk * QUAD + quad_lane()]; }
};

/* For a later kernel: each query head's log2 of its whole mass, or under quest its best bound. */
struct References {
    float of[KVS_MAX_QUERY_HEADS];

    __device__ void fill(const kvs_step &step, int list) {
        const bool bounds = step.rule == KVS_RULE_QUEST;
        for (int member = warp(); member < step.group; member += WIDE_THREADS / WARP) {
            kvs_mass mass = no_mass();
            for (int i = lane() + bounds; i < mass_count(step); i += WARP)
                mass = joined(mass, masses_of(step, list, member)[i]);
            mass = mass_of_lanes(mass);
            if (lane() == 0) of[member] = bounds ? mass.top : mass.top + log2f(mass.sum);
        }
        __syncthreads();
    }
};

} // namespace kvs
