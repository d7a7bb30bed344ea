/* skim's scan: a warp decodes a page's codes to f16 keys in registers, and weighs its 64 rows. */
#include "cuda/codes.cuh"
#include "cuda/estimate.cuh"
#include "cuda/launch.cuh"

namespace kvs {
namespace {

constexpr int CHUNKS_AT_ONCE = 4;

struct Chunk {
    uint4 zero_points, scales, codes[2];
};

/* [i][2 * r + h] is of the lane's row 2 * i + r and head 2 * quad_lane() + h. */
using Products = float[LANE_ROWS / 2][4];

__device__ Chunk load_chunk(const kvs_step &step, const uint8_t *entry, int chunk) {
    const int load = chunk * QUAD + quad_lane();
    return {load_streamed(entry + load * LOAD_BYTES),
            load_streamed(entry + (step.padded_dim / LOAD_COLUMNS + load) * LOAD_BYTES),
            {load_streamed(entry + codes_at(step, chunk, 0)),
             load_streamed(entry + codes_at(step, chunk, 1))}};
}

__device__ void multiply_chunk(const Chunk &chunk, uint4 query, Products &products) {
#pragma unroll
    for (int row = 0; row < LANE_ROWS; row += 2) {
        const auto key = [&](int later, int pair) {
            return dequantised_pair(word_of(chunk.codes[row / 4], row % 4 + later), pair,
                                    chunk.zero_points, chunk.scales);
        };
        add_product<KVS_F16>(products[row / 2], {key(0, 0), key(1, 0), key(0, 1), key(1, 1)},
                             {query.x, query.y});
        add_product<KVS_F16>(products[row / 2], {key(0, 2), key(1, 2), key(0, 3), key(1, 3)},
                             {query.z, query.w});
    }
}

__device__ void multiply_page(const kvs_step &step, const uint8_t *entry, const QueryTerms &terms,
                              Products &products) {
    const int chunks = step.padded_dim / KVS_CHUNK_COLUMNS;
    for (int first = 0; first < chunks; first += CHUNKS_AT_ONCE) {
        Chunk loaded[CHUNKS_AT_ONCE] = {};
#pragma unroll
        for (int i = 0; i < CHUNKS_AT_ONCE; i++) {
            if (first + i < chunks) loaded[i] = load_chunk(step, entry, first + i);
        }
#pragma unroll
        for (int i = 0; i < CHUNKS_AT_ONCE; i++) {
            if (first + i < chunks) multiply_chunk(loaded[i], terms.own(first + i), products);
        }
    }
}

struct Weights {
    kvs_mass mass; /* its top is the page's heaviest row, and its sum is of this lane's rows */
    uint4 rows;
};

__device__ Weights weigh(const kvs_step &step, const Products &products, int which) {
    float logits[LANE_ROWS], top = -INFINITY;
#pragma unroll
    for (int row = 0; row < LANE_ROWS; row++) {
        const float product = products[row / 2][row % 2 * 2 + which];
        logits[row] = isfinite(product) ? logit_of(step, product) : UNBOUNDED;
        top = fmaxf(top, logits[row]);
    }
    top = across_lanes<QUAD>(top, Larger());
    float sum = 0;
#pragma unroll
    for (float &logit : logits) {
        logit = top == UNBOUNDED ? 1 : exp2f(logit - top);
        sum += logit;
    }
    const auto pair = [&](int row) { return to_pair<KVS_F16>(logits[row], logits[row + 1]); };
    return {{top, sum}, {pair(0), pair(2), pair(4), pair(6)}};
}

template <kvs_type TYPE>
__global__ __launch_bounds__(FLASH_THREADS, KVS_RESIDENT_PIECES) void scan(kvs_step step) {
    __shared__ QueryTerms terms;
    const int list = (int)blockIdx.y, first_member = (int)blockIdx.z * KVS_PANEL_HEADS;
    const Extent extent(step, list);
    if (!extent.optional) return;
    if (blockIdx.x == 0) {
        weigh_fixed_rows<TYPE>(step, extent, list, first_member);
        return;
    }
    terms.fill<TYPE>(step, extent, first_member, 1, [](float query, int) { return query; });

    const int own_first = first_member + 2 * quad_lane();
    kvs_mass masses[2] = {no_mass(), no_mass()};
    for (int page = estimator(); page < extent.optional; page += step.pieces * KVS_FLASH_WARPS) {
        Products products = {};
        multiply_page(step, optional_entry(step, extent, page), terms, products);
#pragma unroll
        for (int which = 0; which < 2; which++) {
            const Weights weights = weigh(step, products, which);
            if (own_first + which >= step.group) continue;
            float *score = scores_of(step, list, own_first + which) + page;
            if (quad() == 0) *score = weights.mass.top;
            reinterpret_cast<uint4 *>(row_weights_of(step, score))[quad()] = weights.rows;
            if (weights.mass.top != UNBOUNDED) masses[which] = joined(masses[which], weights.mass);
        }
    }
#pragma unroll
    for (int which = 0; which < 2; which++) {
        const kvs_mass mass = mass_of_lanes<QUAD>(masses[which]);
        if (quad() == 0 && own_first + which < step.group)
            masses_of(step, list, own_first + which)[1 + estimator()] = mass;
    }
}

} // namespace

cudaError_t scan_codes(const kvs_step &step, cudaStream_t stream) {
    return launch(KVS_FOR_TYPE(step, scan), dim3(1 + step.pieces, step.lists, panels_of(step)),
                  FLASH_THREADS, stream, step);
}

} // namespace kvs
