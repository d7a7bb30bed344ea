/* Split-KV decode attention over ragged lists, which plans itself. The lists are laid end to end in
 * strides of 64 rows, and each thread block of a fixed grid takes an equal share of the strides. */
#pragma once

#include "cuda/launch.cuh"
#include "cuda/rows.cuh"

namespace kvs {

kvs_outcome launch_latent(const kvs_gpu_step *step);

constexpr int STRIDE_ROWS = KVS_FLASH_WARPS * TILE_ROWS;
constexpr int LEAST_SHARE = 2;
constexpr int VALUE_CHUNK = 64; /* the columns that a warp's quads load together */

__device__ inline int strides_of(const List &list) { return divide_up(list.rows(), STRIDE_ROWS); }

struct Share {
    int list, stride; /* where it begins */
    int strides;
};

/* The first thread block also tells the merge which ones take each list. */
template <int THREADS> __device__ inline Share plan_share(const kvs_gpu_step &step) {
    __shared__ Share found;
    const int each = divide_up(step.lists, THREADS);
    const int first = thread() * each, end = min(first + each, step.lists);
    int own = 0;
    for (int list = first; list < end; list++) own += strides_of({step, list});
    const Prefix<int> all = prefix_sum<THREADS>(own);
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
__device__ inline int place_of_bit(uint64_t bits, int above) {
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
            const bool passed = ends_of(step, list)[last] <= row;
            first += span * __popcll(__ballot_sync(ALL_LANES, passed));
        }
        if (list.listed.items) load(step, list);
    }

    __device__ void load(const kvs_gpu_step &step, const List &list) {
        const int own = min(first + lane(), list.listed.items - 1);
        item = items_of(step, list)[own];
        end = ends_of(step, list)[own];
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

__device__ inline const uint8_t *row_found_by(int finder, unsigned long long found) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): a shuffle takes no pointer
    return reinterpret_cast<const uint8_t *>(__shfl_sync(ALL_LANES, found, finder));
}

/* Calls attend(list, first stride, strides) for each list of this thread block's share. */
template <int THREADS, typename Attend>
__device__ inline void for_share(const kvs_gpu_step &step, Attend attend) {
    for (Share share = plan_share<THREADS>(step); share.strides; share.list++, share.stride = 0) {
        const List list(step, share.list);
        const int taken = min(strides_of(list) - share.stride, share.strides);
        if (!taken) continue;
        share.strides -= taken;
        attend(list, share.stride, taken);
    }
}

/* A warp's online softmax and PV, for a panel of query heads and DIM columns of the values. */
template <kvs_type TYPE, int DIM> struct Accumulator {
    static constexpr int VALUE_LOADS = DIM / VALUE_CHUNK, SUMS = VALUE_LOADS * 16;

    kvs_mass mass = no_mass(); /* of head quad(); the sum is over this lane's rows */
    /* Two columns of heads 2 * quad_lane() and the next, for each word of a value load. */
    float sums[VALUE_LOADS][4][4] = {};

    __device__ float sum(int i) const { return sums[i / 16][i / 4 % 4][i % 4]; }
    __device__ static int member_of(int i) { return 2 * quad_lane() + i % 2; }
    __device__ static int column_of(int i) {
        return i / 16 * VALUE_CHUNK + quad() * LOAD_COLUMNS + i % 16 / 2;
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
        for (int i = 0; i < SUMS; i++) sums[i / 16][i / 4 % 4][i % 4] *= rescales[i % 2];
        return {to_pair<TYPE>(logits[0], logits[1]), to_pair<TYPE>(logits[2], logits[3])};
    }

    /* For one chunk of columns, of the rows whose logits this lane got. */
    __device__ void pv(int chunk, const uint4 (&values)[4], uint2 weights) {
        constexpr unsigned FIRSTS = 0x5410, SECONDS = 0x7632; /* of two pairs */
#pragma unroll
        for (int word = 0; word < 4; word++) {
            unsigned pairs[4];
#pragma unroll
            for (int row = 0; row < 4; row++) pairs[row] = word_of(values[row], word);
            const uint4 transposed = {
                __byte_perm(pairs[0], pairs[1], FIRSTS), __byte_perm(pairs[0], pairs[1], SECONDS),
                __byte_perm(pairs[2], pairs[3], FIRSTS), __byte_perm(pairs[2], pairs[3], SECONDS)};
            add_product<TYPE>(sums[chunk][word], transposed, weights);
        }
    }
};

} // namespace kvs
