/* Split-KV decode attention over ragged lists, which plans itself. The lists are laid end to end in
 * strides of 64 rows, and each thread block of a fixed grid takes an equal share of the strides.
 * Rows go from memory straight into the matrix instruction's registers. */
#include "cuda/launch.cuh"
#include "cuda/rows.cuh"

namespace kvs {
namespace {

constexpr int STRIDE_ROWS = KVS_FLASH_WARPS * TILE_ROWS;
constexpr int LEAST_SHARE = 2;
constexpr int VALUE_CHUNK = 64; /* the columns that a warp's quads load together */

__device__ int strides_of(const List &list) { return divide_up(list.rows(), STRIDE_ROWS); }

struct Share {
    int list, stride; /* where it begins */
    int strides;
};

/* The first thread block also tells the merge which ones take each list. */
__device__ Share plan_share(const kvs_gpu_step &step) {
    __shared__ Share found;
    const int each = divide_up(step.lists, FLASH_THREADS);
    const int first = thread() * each, end = min(first + each, step.lists);
    int own = 0;
    for (int list = first; list < end; list++) own += strides_of({step, list});
    const Prefix<int> all = prefix_sum<FLASH_THREADS>(own);
    const int size = max(divide_up(all.total, step.thread_blocks), LEAST_SHARE);
    const int begin = (int)blockIdx.x * size;
    if (begin >= all.total) return {0, 0, 0};

    const bool tells = blockIdx.x == 0 && blockIdx.z == 0;
    int before = all.through - own;
    const bool finds = begin >= before && begin < all.through;
    for (int list = first; (tells || finds) && list < end; list++) {
        const int after = before + strides_of({step, list});
        if (tells) step.ranges[list] = {before / size, (after - 1) / size};
        if (begin >= before && begin < after)
            found = {list, begin - before, min(size, all.total - begin)};
        before = after;
    }
    __syncthreads();
    return found;
}

/* The place of the set bit that has `above` others above it. */
__device__ int place_of_bit(uint64_t bits, int above) {
    int place = 0;
#pragma unroll
    for (int half = KVS_PAGE_ROWS / 2; half; half /= 2)
        place += __popcll(bits >> (place + half)) > above ? half : 0;
    return place;
}

/* Finds a warp's consecutive tiles. Each lane holds one item of a window that is loaded a tile
 * ahead, so a row waits for no load. No item is empty, so the window always covers the tile. */
struct Cursor {
    int first = 0, end = 0;
    kvs_item item = {};

    /* A 32-way search, until `row` is in the window's first half. */
    __device__ Cursor(const kvs_gpu_step &step, const List &list, int row) {
        for (int span = list.listed.items; span > WARP - TILE_ROWS;) {
            span = divide_up(span, WARP);
            const int last = min(first + (lane() + 1) * span, list.listed.items) - 1;
            const bool passed = ends_of(step, list.list)[last] <= row;
            first += span * __popcll(__ballot_sync(ALL_LANES, passed));
        }
        if (list.listed.items) load(step, list);
    }

    __device__ void load(const kvs_gpu_step &step, const List &list) {
        const int own = min(first + lane(), list.listed.items - 1);
        item = items_of(step, list.list)[own];
        end = ends_of(step, list.list)[own];
    }

    /* Returns the row's slot, and moves the window on to the item of the last lane's row. */
    __device__ int advance(const kvs_gpu_step &step, const List &list, int row) {
        int holder = 0;
#pragma unroll
        for (int half = WARP / 2; half; half /= 2)
            holder += __shfl_sync(ALL_LANES, end, holder + half - 1) <= row ? half : 0;
        const int above = __shfl_sync(ALL_LANES, end, holder) - 1 - row;
        const int slot = __shfl_sync(ALL_LANES, (int)item.slot, holder) +
                         place_of_bit(__shfl_sync(ALL_LANES, item.rows, holder), above);
        first += __shfl_sync(ALL_LANES, holder, WARP - 1);
        load(step, list);
        return slot;
    }

    /* The first 16 lanes find the tile's keys, and the others its values. Past the end of the list
     * they repeat its last row, so nothing that is not listed is read. */
    __device__ unsigned long long find_tile(const kvs_gpu_step &step, const List &list,
                                            int first_row) {
        const int row = min(first_row + lane() % TILE_ROWS, list.rows() - 1);
        const auto [items, listed] = list.listed;
        int slot = items && first_row < listed ? advance(step, list, min(row, listed - 1)) : 0;
        if (row >= listed) {
            slot = slot_of(step, list, list.run_start + row - listed);
        } else if (!items) {
            const int kept = step.batch.kept[(size_t)list.list * step.batch.kept_width + row];
            slot = slot_of(step, list, clamped(kept, 0, list.run_start - 1));
        }
        return reinterpret_cast<uintptr_t>(lane() < TILE_ROWS
                                               ? key_at(step.view, slot, list.head)
                                               : value_at(step.view, slot, list.head));
    }
};

__device__ const uint8_t *row_found_by(int finder, unsigned long long found) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle takes no pointer
    return reinterpret_cast<const uint8_t *>(__shfl_sync(ALL_LANES, found, finder));
}

/* One warp's flash attention for a panel of its GQA group. */
template <kvs_type TYPE, int DIM> struct Flash {
    static constexpr int KEY_LOADS = DIM / KVS_CHUNK_COLUMNS, VALUE_LOADS = DIM / VALUE_CHUNK;
    using Keys = uint4[2][KEY_LOADS];     /* rows quad() and quad() + 8 */
    using Values = uint4[4][VALUE_LOADS]; /* the rows whose logits this lane gets */

    uint4 query[KEY_LOADS];
    kvs_mass mass = no_mass(); /* of head quad(); the sum is over this lane's rows */
    /* Two columns of heads 2 * quad_lane() and the next, for each word of a value load. */
    float sums[VALUE_LOADS][4][4] = {};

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

    /* The weights come out as the operand that the transposed values take, with no shuffle. */
    __device__ uint2 online_softmax(float (&logits)[4]) {
        const float own_top = fmaxf(fmaxf(logits[0], logits[1]), fmaxf(logits[2], logits[3]));
        const float top = across_lanes<1, QUAD>(fmaxf(own_top, mass.top), Larger());
        const float rescale = relative(mass.top, top);
        mass = {top, mass.sum * rescale};
#pragma unroll
        for (float &logit : logits) {
            logit = exp2f(logit - top);
            mass.sum += logit;
        }
        const float rescales[2] = {__shfl_sync(ALL_LANES, rescale, 2 * quad_lane() * QUAD),
                                   __shfl_sync(ALL_LANES, rescale, (2 * quad_lane() + 1) * QUAD)};
#pragma unroll
        for (int i = 0; i < VALUE_LOADS * 16; i++)
            sums[i / 16][i / 4 % 4][i % 4] *= rescales[i % 2];
        return {to_pair<TYPE>(logits[0], logits[1]), to_pair<TYPE>(logits[2], logits[3])};
    }

    __device__ void pv(const Values &values, uint2 weights) {
        constexpr unsigned FIRSTS = 0x5410, SECONDS = 0x7632; /* of two pairs */
#pragma unroll
        for (int i = 0; i < VALUE_LOADS * 4; i++) {
            unsigned pairs[4];
#pragma unroll
            for (int row = 0; row < 4; row++) pairs[row] = word_of(values[row][i / 4], i % 4);
            const uint4 transposed = {
                __byte_perm(pairs[0], pairs[1], FIRSTS), __byte_perm(pairs[0], pairs[1], SECONDS),
                __byte_perm(pairs[2], pairs[3], FIRSTS), __byte_perm(pairs[2], pairs[3], SECONDS)};
            add_product<TYPE>(sums[i / 4][i % 4], transposed, weights);
        }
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
            pv(values, online_softmax(logits));
        }
    }

    /* Joins the thread block's warps. */
    __device__ void store(const kvs_gpu_step &step, size_t partial) const {
        __shared__ float all_sums[KVS_FLASH_WARPS][KVS_PANEL_HEADS][DIM + 1];
        __shared__ kvs_mass masses[KVS_FLASH_WARPS][KVS_PANEL_HEADS];
        const float sum = across_lanes<1, QUAD>(mass.sum, Add());
        __syncthreads(); /* the last list's readers are done */
        if (quad_lane() == 0) masses[warp()][quad()] = {mass.top, sum};
#pragma unroll
        for (int i = 0; i < VALUE_LOADS * 16; i++) {
            const int column = i / 16 * VALUE_CHUNK + quad() * LOAD_COLUMNS + i % 16 / 2;
            all_sums[warp()][2 * quad_lane() + i % 2][column] = sums[i / 16][i / 4 % 4][i % 4];
        }
        __syncthreads();
        const int members = min(KVS_PANEL_HEADS, step.group - first_member());
        for (int member = warp(); member < members; member += KVS_FLASH_WARPS) {
            const size_t at = partial * step.group + first_member() + member;
            kvs_mass whole = no_mass();
            for (const auto &own : masses) whole = joined(whole, own[member]);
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
    for (Share share = plan_share(step); share.strides; share.list++, share.stride = 0) {
        const List list(step, share.list);
        const int taken = min(strides_of(list) - share.stride, share.strides);
        if (!taken) continue;
        share.strides -= taken;
        Flash<TYPE, DIM> flash(step, list);
        const int first_row = share.stride * STRIDE_ROWS + warp() * taken * TILE_ROWS;
        flash.run(step, list, first_row, min(first_row + taken * TILE_ROWS, list.rows()));
        flash.store(step, blockIdx.x + share.list);
    }
}

template <kvs_type TYPE> auto attend_for(int dim) {
    return dim == 64 ? attend<TYPE, 64> : dim == 128 ? attend<TYPE, 128> : attend<TYPE, 256>;
}

} // namespace
} // namespace kvs

kvs_outcome kvs_launch_attend(const kvs_gpu_step *step) {
    return kvs::launch(KVS_FOR_TYPE(step, kvs::attend_for)(step->head_dim),
                       dim3(step->thread_blocks, 1, step->panels), kvs::FLASH_THREADS, *step);
}
