/* Absorbed MLA decode. A row is too wide for one warp's registers and serves many query heads, so a
 * thread block loads each tile once, into shared memory, as both keys and values. Two warps take
 * each panel of heads, and half of the columns each. */
#include "cuda/flash.cuh"

namespace kvs {
namespace {

constexpr int HALVES = 2, HALF_DIM = KVS_CUDA_MAX_LATENT / HALVES;
constexpr int HALF_CHUNKS = KVS_LATENT_WIDTH / KVS_CHUNK_COLUMNS / HALVES;
constexpr int ROW_LOADS = KVS_LATENT_WIDTH / LOAD_COLUMNS, ROW_THREADS = WIDE_THREADS / TILE_ROWS;
constexpr int THREAD_LOADS = (ROW_LOADS + ROW_THREADS - 1) / ROW_THREADS;
static_assert(WIDE_WARPS == KVS_LATENT_PANELS * HALVES);

struct Tile {
    uint4 loads[TILE_ROWS][ROW_LOADS];

    /* QK reads two neighbouring rows at once, and PV four that lie two apart. This swizzle puts
     * either set in banks of its own. */
    __device__ uint4 &at(int row, int load) { return loads[row][load ^ (row & 6) ^ row % 2 * 4]; }
};

/* This thread's part of a tile, which is in flight while the one before it is attended. */
struct Staged {
    uint4 loads[THREAD_LOADS];

    __device__ void fetch(const kvs_gpu_step &step, unsigned long long found) {
        load_row<ROW_THREADS * LOAD_COLUMNS>(row_found_by(thread() / ROW_THREADS, found),
                                             thread() % ROW_THREADS * LOAD_COLUMNS,
                                             step.view.key_width, loads);
    }

    __device__ void put(Tile &tile) const {
#pragma unroll
        for (int i = 0; i < THREAD_LOADS; i++) {
            const int load = i * ROW_THREADS + thread() % ROW_THREADS;
            if (load < ROW_LOADS) tile.at(thread() / ROW_THREADS, load) = loads[i];
        }
    }
};

__device__ int half() { return warp() % HALVES; }
__device__ int panel_start() {
    return first_member() * KVS_LATENT_PANELS + warp() / HALVES * KVS_PANEL_HEADS;
}

template <kvs_type TYPE> struct Latent {
    using Sums = Accumulator<TYPE, HALF_DIM>;

    uint4 query[HALF_CHUNKS];
    Sums own;

    __device__ static int key_load(int chunk) { return (half() * HALF_CHUNKS + chunk) * QUAD; }

    __device__ Latent(const kvs_gpu_step &step, const Extent &extent) {
#pragma unroll
        for (int i = 0; i < HALF_CHUNKS; i++)
            query[i] = Dots<TYPE>::operand(
                load_query(step, extent, panel_start() + quad(), key_load(i) + quad_lane()));
    }

    /* Over this warp's half of the columns. */
    __device__ void qk(const kvs_gpu_step &step, Tile &tile, float (&products)[4][WARP]) const {
        Dots<TYPE> dots;
#pragma unroll
        for (int i = 0; i < HALF_CHUNKS; i++) {
            const int load = key_load(i) + quad_lane();
            if (key_load(i) * LOAD_COLUMNS < step.view.key_width)
                dots.add(query[i], tile.at(quad(), load), tile.at(8 + quad(), load));
        }
#pragma unroll
        for (int i = 0; i < 4; i++) products[i][lane()] = dots.get(i);
    }

    __device__ void pv(const kvs_gpu_step &step, Tile &tile, const float (*halves)[4][WARP],
                       int rows) {
        float logits[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float product = halves[0][i][lane()] + halves[1][i][lane()];
            logits[i] = own_row(i) < rows ? logit_of(step, step.batch.scale * product) : -INFINITY;
        }
        const uint2 weights = own.online_softmax(logits);
#pragma unroll
        for (int i = 0; i < Sums::VALUE_LOADS; i++) {
            const int column = half() * HALF_DIM + i * VALUE_CHUNK;
            const auto row = [&](int j) {
                return tile.at(own_row(j), column / LOAD_COLUMNS + quad());
            };
            if (column < step.view.value_width)
                own.pv(i, {row(0), row(1), row(2), row(3)}, weights);
        }
    }

    /* Tiles take turns, also from list to list, so no warp overwrites one that another still reads.
     */
    __device__ void run(const kvs_gpu_step &step, const List &list, int first_row, int end_row,
                        int &turn) {
        __shared__ Tile tiles[2];
        __shared__ float products[WIDE_WARPS][4][WARP];
        const bool has_heads = panel_start() < step.group;
        Cursor cursor(step, list, first_row);
        Staged staged;
        staged.fetch(step, cursor.find_tile(step, list, first_row));
        unsigned long long next = cursor.find_tile(step, list, first_row + TILE_ROWS);
        for (int row = first_row; row < end_row; row += TILE_ROWS, turn ^= 1) {
            staged.put(tiles[turn]);
            if (row + TILE_ROWS < end_row) staged.fetch(step, next);
            next = cursor.find_tile(step, list, row + 2 * TILE_ROWS);
            __syncthreads();
            if (has_heads) qk(step, tiles[turn], products[warp()]);
            __syncthreads();
            if (has_heads) pv(step, tiles[turn], &products[warp() - half()], end_row - row);
        }
    }

    __device__ void store(const kvs_gpu_step &step, size_t partial) const {
        const size_t first = partial * step.group + panel_start();
        const int members = step.group - panel_start(), dim = step.view.value_width;
        const float sum = across_lanes<1, QUAD>(own.mass.sum, Add());
        if (!half() && !quad_lane() && quad() < members)
            step.partial_masses[first + quad()] = {own.mass.top, sum};
#pragma unroll
        for (int i = 0; i < Sums::SUMS; i++) {
            const int member = Sums::member_of(i), column = half() * HALF_DIM + Sums::column_of(i);
            if (member < members && column < dim)
                step.partial_values[(first + member) * dim + column] = own.sum(i);
        }
    }
};

template <kvs_type TYPE>
__global__ __launch_bounds__(WIDE_THREADS, 1) void attend_latent(kvs_gpu_step step) {
    int turn = 0;
    for_share<WIDE_THREADS>(step, [&](const List &list, int stride, int strides) {
        Latent<TYPE> latent(step, list);
        latent.run(step, list, stride * STRIDE_ROWS,
                   min((stride + strides) * STRIDE_ROWS, list.rows()), turn);
        latent.store(step, blockIdx.x + list.list);
    });
}

} // namespace

kvs_outcome launch_latent(const kvs_gpu_step *step) {
    return launch(KVS_FOR_TYPE(step, attend_latent), dim3(step->thread_blocks, 1, step->panels),
                  WIDE_THREADS, *step);
}

} // namespace kvs
