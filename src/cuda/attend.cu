/* Decode attention in which each warp takes rows of its own. They go from memory straight into the
 * matrix instruction's registers. */
#include "cuda/flash.cuh"

namespace kvs {
namespace {

/* One warp's flash attention for a panel of its GQA group. */
template <kvs_type TYPE, int DIM> struct Flash {
    static constexpr int KEY_LOADS = DIM / KVS_CHUNK_COLUMNS, VALUE_LOADS = DIM / VALUE_CHUNK;
    using Sums = Accumulator<TYPE, DIM>;
    using Keys = uint4[2][KEY_LOADS];     /* rows quad() and quad() + 8 */
    using Values = uint4[4][VALUE_LOADS]; /* the rows whose logits this lane gets */

    uint4 query[KEY_LOADS];
    Sums own;

    __device__ Flash(const kvs_gpu_step &step, const Extent &extent) {
#pragma unroll
        for (int i = 0; i < KEY_LOADS; i++)
            query[i] = Dots<TYPE>::operand(
                load_query(step, extent, first_member() + quad(), i * QUAD + quad_lane()));
    }

    __device__ static void load_values(const kvs_gpu_step &step, unsigned long long found,
                                       Values &values) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            load_row<VALUE_CHUNK>(row_found_by(TILE_ROWS + own_row(i), found),
                                  quad() * LOAD_COLUMNS, step.view.value_width, values[i]);
    }

    __device__ void qk(const kvs_gpu_step &step, const Keys &keys, int rows,
                       float (&logits)[4]) const {
        Dots<TYPE> dots;
#pragma unroll
        for (int i = 0; i < KEY_LOADS; i++) dots.add(query[i], keys[0][i], keys[1][i]);
#pragma unroll
        for (int i = 0; i < 4; i++)
            logits[i] =
                own_row(i) < rows ? logit_of(step, step.batch.scale * dots.get(i)) : -INFINITY;
    }

    __device__ void run(const kvs_gpu_step &step, const List &list, int first_row, int end_row) {
        constexpr bool HOLDS_BOTH = DIM <= 128; /* wider keys and values would spill */
        Cursor cursor(step, list, first_row);
        unsigned long long next = cursor.find_tile(step, list, first_row);
        for (int row = first_row; row < end_row; row += TILE_ROWS) {
            const unsigned long long found = next;
            Keys keys;
            Values values;
            float logits[4];
#pragma unroll
            for (int i = 0; i < 2; i++)
                load_row<KVS_CHUNK_COLUMNS>(row_found_by(8 * i + quad(), found),
                                            quad_lane() * LOAD_COLUMNS, step.view.key_width,
                                            keys[i]);
            if constexpr (HOLDS_BOTH) load_values(step, found, values);
            next = cursor.find_tile(step, list, row + TILE_ROWS);
            qk(step, keys, end_row - row, logits);
            if constexpr (!HOLDS_BOTH) load_values(step, found, values);
            const uint2 weights = own.online_softmax(logits);
#pragma unroll
            for (int i = 0; i < VALUE_LOADS; i++)
                own.pv(i, {values[0][i], values[1][i], values[2][i], values[3][i]}, weights);
        }
    }

    /* Joins the thread block's warps. */
    __device__ void store(const kvs_gpu_step &step, size_t partial) const {
        __shared__ float all_sums[KVS_FLASH_WARPS][KVS_PANEL_HEADS][DIM + 1];
        __shared__ kvs_mass masses[KVS_FLASH_WARPS][KVS_PANEL_HEADS];
        const float sum = across_lanes<1, QUAD>(own.mass.sum, Add());
        __syncthreads(); /* the last list's readers are done */
        if (quad_lane() == 0) masses[warp()][quad()] = {own.mass.top, sum};
#pragma unroll
        for (int i = 0; i < Sums::SUMS; i++)
            all_sums[warp()][Sums::member_of(i)][Sums::column_of(i)] = own.sum(i);
        __syncthreads();
        const int members = min(KVS_PANEL_HEADS, step.group - first_member());
        for (int member = warp(); member < members; member += KVS_FLASH_WARPS) {
            const size_t at = partial * step.group + first_member() + member;
            kvs_mass whole = no_mass();
            for (const auto &of_warp : masses) whole = joined(whole, of_warp[member]);
            if (lane() == 0) step.partial_masses[at] = whole;
            for (int column = lane(); column < step.view.value_width; column += WARP) {
                float total = 0;
                for (int i = 0; i < KVS_FLASH_WARPS; i++)
                    total +=
                        all_sums[i][member][column] * relative(masses[i][member].top, whole.top);
                step.partial_values[at * step.view.value_width + column] = total;
            }
        }
    }
};

template <kvs_type TYPE, int DIM>
__global__ __launch_bounds__(FLASH_THREADS,
                             KVS_RESIDENT_BLOCKS(DIM)) void attend(kvs_gpu_step step) {
    for_share<FLASH_THREADS>(step, [&](const List &list, int stride, int strides) {
        Flash<TYPE, DIM> flash(step, list);
        const int first_row = stride * STRIDE_ROWS + warp() * strides * TILE_ROWS;
        flash.run(step, list, first_row, min(first_row + strides * TILE_ROWS, list.rows()));
        flash.store(step, blockIdx.x + list.list);
    });
}

template <kvs_type TYPE> auto attend_for(int dim) {
    return dim == 64 ? attend<TYPE, 64> : dim == 128 ? attend<TYPE, 128> : attend<TYPE, 256>;
}

} // namespace
} // namespace kvs

kvs_outcome kvs_launch_attend(const kvs_gpu_step *step) {
    if (step->latent) return kvs::launch_latent(step);
    return kvs::launch(KVS_FOR_TYPE(step, kvs::attend_for)(step->head_dim),
                       dim3(step->thread_blocks, 1, step->panels), kvs::FLASH_THREADS, *step);
}
