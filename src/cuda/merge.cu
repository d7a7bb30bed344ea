/* Joins one query head's split-KV partials into its output, and counts what the step read. */
#include "cuda/launch.cuh"
#include "cuda/rows.cuh"

namespace kvs {
namespace {

constexpr int LANE_COLUMNS = KVS_CUDA_MAX_WIDTH / WARP;

/* Consecutive partials of one query head. */
struct Partials {
    size_t first;
    int count;

    __device__ kvs_mass mass(const kvs_gpu_step &step) const {
        return mass_of_array(step.partial_masses + first, count, step.group);
    }

    /* Adds this warp's share of them. */
    __device__ void add_values(const kvs_gpu_step &step, float top,
                               float (&sums)[LANE_COLUMNS]) const {
        const int dim = step.view.value_width;
#pragma unroll 2
        for (int i = warp(); i < count; i += WIDE_WARPS) {
            const size_t at = first + i * step.group;
            const float factor = relative(step.partial_masses[at].top, top);
            const float *values = step.partial_values + at * dim;
#pragma unroll
            for (int j = 0; j < LANE_COLUMNS; j++) {
                if (j * WARP + lane() < dim) sums[j] += factor * values[j * WARP + lane()];
            }
        }
    }
};

__device__ void count_step(const kvs_gpu_step &step, const Extent &extent) {
    const int heads = step.view.heads, list = extent.sequence * heads + thread();
    const int own = thread() < heads ? List(step, list).rows() : 0;
    if (thread() < heads && step.batch.rows_read) step.batch.rows_read[list] = own;
    kvs_counters *counters = step.buffers.counters;
    if (!counters || !extent.visible()) return;
    const auto rows = prefix_sum((unsigned long long)own).total;
    if (thread()) return;
    const size_t row_bytes = sizeof(uint16_t) * (step.view.key_width + step.view.value_width);
    const size_t visible = (size_t)extent.visible() * heads;
    count(&counters->bytes_read,
          rows * row_bytes + (size_t)extent.optional * heads * step.entry_bytes);
    count(&counters->bytes_dense, visible * row_bytes);
    count(&counters->decode_steps, 1);
    const int reason = extent.optional                       ? KVS_FALLBACK_FLAT
                       : step.entry_bytes || step.batch.kept ? KVS_FALLBACK_SHORT
                                                             : KVS_FALLBACK_NO_INDEX;
    if (rows < visible) {
        count(&counters->sparse_steps, 1);
    } else if (step.policy.lossy) {
        count(&counters->fallbacks[reason], 1);
    }
}

template <kvs_type TYPE> __global__ __launch_bounds__(WIDE_THREADS) void merge(kvs_gpu_step step) {
    __shared__ float of_warps[WIDE_WARPS][KVS_CUDA_MAX_WIDTH];
    const int row = (int)blockIdx.x, list = row / step.group, member = row % step.group;
    const List extent(step, list);
    const kvs_range range = extent.rows() ? step.ranges[list] : kvs_range{0, -1};
    const Partials parts = {(size_t)range.first * step.group + row, range.last + 1 - range.first};
    const Partials tails = {tail_at(step, list, 0, member), extent.optional ? step.tails : 0};

    kvs_mass read = joined(parts.mass(step), sink_mass(step, row % step.batch.query_heads));
    if (extent.length != step.batch.lengths[extent.sequence]) read.sum = NAN;
    const kvs_mass whole = tails.count ? joined(read, tails.mass(step)) : read;
    float sums[LANE_COLUMNS] = {};
    parts.add_values(step, whole.top, sums);
    tails.add_values(step, whole.top, sums);
#pragma unroll
    for (int j = 0; j < LANE_COLUMNS; j++) of_warps[warp()][j * WARP + lane()] = sums[j];
    __syncthreads();

    const int pairs = step.view.value_width / 2;
    if (thread() < pairs) {
        float2 total = {0, 0};
        for (const auto &own : of_warps)
            total = {total.x + own[2 * thread()], total.y + own[2 * thread() + 1]};
        const float factor = whole.sum == 0 ? 0 : 1 / whole.sum;
        static_cast<unsigned *>(step.out)[(size_t)row * pairs + thread()] =
            to_pair<TYPE>(total.x * factor, total.y * factor);
    }
    if (step.lse && thread() == 0) step.lse[row] = LN_2 * (read.top + log2f(read.sum));
    if (row % step.batch.query_heads == 0) count_step(step, extent);
}

} // namespace
} // namespace kvs

kvs_outcome kvs_launch_merge(const kvs_gpu_step *step) {
    return kvs::launch(KVS_FOR_TYPE(step, kvs::merge), dim3(step->lists * step->group),
                       kvs::WIDE_THREADS, *step);
}
