/* Joins one query head's split-KV partials into its output, and counts what the step read. */
#include "cuda/launch.cuh"
#include "cuda/rows.cuh"

namespace kvs {
namespace {

/* Adds this warp's share of them. */
template <int LANE_COLUMNS>
__device__ void add_values(const kvs_gpu_step &step, Partials parts, float top,
                           float (&sums)[LANE_COLUMNS]) {
    const int dim = step.view.value_width;
#pragma unroll 2
    for (int i = warp(); i < parts.count; i += WIDE_WARPS) {
        const size_t at = parts.first + i * step.group;
        const float factor = relative(step.partial_masses[at].top, top);
        const float *values = step.partial_values + at * dim;
#pragma unroll
        for (int j = 0; j < LANE_COLUMNS; j++) {
            if (j * WARP + lane() < dim) sums[j] += factor * values[j * WARP + lane()];
        }
    }
}

__device__ void count_step(const kvs_gpu_step &step, const Extent &extent) {
    const int heads = step.view.heads, list = extent.sequence * heads + thread();
    const int own = thread() < heads ? List(step, list).rows() + extent.attended : 0;
    if (thread() < heads && step.batch.rows_read) step.batch.rows_read[list] = own;
    kvs_counters *counters = step.buffers.counters;
    if (!counters || !extent.visible()) return;
    const auto rows = prefix_sum((unsigned long long)own).total;
    if (thread()) return;
    const size_t row_bytes =
        sizeof(uint16_t) * (step.view.key_width + (step.latent ? 0 : step.view.value_width));
    const size_t visible = (size_t)extent.visible() * heads;
    count(&counters->bytes_read,
          rows * row_bytes + (size_t)extent.optional * heads * step.entry_bytes);
    count(&counters->bytes_dense, visible * row_bytes);
    count(&counters->decode_steps, 1);
    const int reason = step.spans        ? extent.fallback
                       : step.batch.kept ? KVS_FALLBACK_SHORT
                                         : KVS_FALLBACK_NO_INDEX;
    if (rows < visible) {
        count(&counters->sparse_steps, 1);
    } else if (step.policy.lossy) {
        count(&counters->fallbacks[reason], 1);
    }
}

template <kvs_type TYPE, int DIM>
__global__ __launch_bounds__(WIDE_THREADS, 2) void merge(kvs_gpu_step step) {
    constexpr int LANE_COLUMNS = DIM / WARP;
    __shared__ float of_warps[WIDE_WARPS][DIM];
    const int row = (int)blockIdx.x, list = row / step.group, member = row % step.group;
    const List extent(step, list);
    const Partials parts = Partials::of(step, extent, member);
    const Partials tails = {tail_at(step, extent, 0, member), step.has_tails ? extent.pieces : 0};

    kvs_mass read = joined(parts.mass(step), sink_mass(step, row % step.batch.query_heads));
    if (extent.length != step.batch.lengths[extent.sequence]) read.sum = NAN;
    const kvs_mass whole = tails.count ? joined(read, tails.mass(step)) : read;
    float sums[LANE_COLUMNS] = {};
    add_values(step, parts, whole.top, sums);
    add_values(step, tails, whole.top, sums);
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
    if (extent.attended) read = whole;
    if (step.lse && thread() == 0) step.lse[row] = LN_2 * (read.top + log2f(read.sum));
    if (row % step.batch.query_heads == 0) count_step(step, extent);
}

} // namespace
} // namespace kvs

kvs_outcome kvs_launch_merge(const kvs_gpu_step *step) {
    const auto kernel = step->latent ? KVS_FOR_TYPE(step, kvs::merge, KVS_CUDA_MAX_LATENT)
                                     : KVS_FOR_TYPE(step, kvs::merge, KVS_CUDA_MAX_WIDTH);
    return kvs::launch(kernel, dim3(step->lists * step->group), kvs::WIDE_THREADS, *step);
}
