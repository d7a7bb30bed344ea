/* skim: top-p over single rows, which are weighed by 4-bit codes of their keys. */
#include "kernels/codes.h"
#include "select/coarse.h"
#include "select/selection.cuh"

namespace kvs {
namespace {

/* ---- A list's scratch ---- */

constexpr int BINS = 256;

struct PageBins {
    uchar2 of_lanes[WARP];
    uint8_t top;
};

__host__ __device__ int page_bytes(const kvs_gpu_step &step) {
    return step.group * (int)sizeof(unsigned[WARP]) +
           divide_up(sizeof(PageBins), LOAD_BYTES) * LOAD_BYTES;
}

/* A page's rows in f16 pairs, over the weight of its heaviest, whose logit is the page's score. */
__device__ unsigned *weights_of(const kvs_gpu_step &step, const Extent &extent, int member,
                                int page) {
    auto *first =
        reinterpret_cast<unsigned *>(step.page_scratch + extent.own_pages(step) * page_bytes(step));
    return first + ((size_t)member * extent.optional + page) * WARP;
}

__device__ PageBins *bins_of(const kvs_gpu_step &step, const Extent &extent) {
    return reinterpret_cast<PageBins *>(weights_of(step, extent, step.group, 0));
}

__device__ int *histogram_of(const kvs_gpu_step &step, const Extent &extent, int piece) {
    return reinterpret_cast<int *>(step.piece_scratch) + (extent.own_pieces(step) + piece) * BINS;
}

/* ---- An entry: zero points, scales, the CPU's codes in the order that a warp loads, mean value.
 * For each chunk of columns, a lane has 8 rows from 8 * quad() on, and 8 columns from
 * 8 * quad_lane() on. That is a word for each row, and two loads. ---- */

constexpr int LANE_ROWS = KVS_PAGE_ROWS / (WARP / QUAD);
constexpr int CHUNK_CODE_BYTES = KVS_PAGE_ROWS * KVS_CHUNK_COLUMNS * KVS_CODE_BITS / 8;

__host__ __device__ int mean_at(const kvs_gpu_step &step) {
    return array_bytes(&step) + step.padded_dim / KVS_CHUNK_COLUMNS * CHUNK_CODE_BYTES;
}

kvs_gpu_sizes sizes(const kvs_gpu_step *step) {
    constexpr int SECTOR = 32;
    const int entry = mean_at(*step) + (int)sizeof(uint16_t) * step->view.value_width;
    return {0, divide_up(entry, SECTOR) * SECTOR, page_bytes(*step), sizeof(int[BINS]), true};
}

/* The byte of an entry at which a lane's first or second load of a chunk starts. */
__device__ int codes_at(const kvs_gpu_step &step, int chunk, int half, int reader = lane()) {
    return array_bytes(&step) + chunk * CHUNK_CODE_BYTES + (half * WARP + reader) * LOAD_BYTES;
}

/* The two codes of a pair lie 16 bits apart, so one mask makes f16 numbers of both. */
__device__ int code_shift(int column) { return column / 2 * KVS_CODE_BITS + column % 2 * 16; }

__device__ unsigned dequantised_pair(unsigned word, int pair, uint4 zero_points, uint4 scales) {
    /* In f16, the last place of 1024 is 1. */
    constexpr unsigned ONES = 0x3C003C00, PLUS_1024 = 0x64006400, MINUS_1024 = 0xE400E400;
    const unsigned raised = (word >> code_shift(2 * pair) & KVS_MOST_CODE * 0x10001) | PLUS_1024;
    return fuse_pairs(fuse_pairs(raised, ONES, MINUS_1024), word_of(scales, pair),
                      word_of(zero_points, pair));
}

/* A warp holds a chunk of columns, and each 8 of its lanes make up a word. */
template <kvs_type TYPE>
__device__ void quantise(const kvs_gpu_step &step, const Column<TYPE> &keys, float zero_point,
                         float scale, uint8_t *entry) {
    const auto word = [&, inverse = 1 / scale](int row) {
        const float code =
            rintf(fminf(fmaxf((keys.at(row) - zero_point) * inverse, 0), KVS_MOST_CODE));
        const int shift = code_shift(lane() % LOAD_COLUMNS);
        return across_lanes<1, LOAD_COLUMNS>((unsigned)code << shift, Add());
    };
    for (int row = 0; row < KVS_PAGE_ROWS; row += 4) {
        const uint4 words = {word(row), word(row + 1), word(row + 2), word(row + 3)};
        const int reader = row / LANE_ROWS * QUAD + lane() / LOAD_COLUMNS;
        uint8_t *to = entry + codes_at(step, warp(), row / 4 % 2, reader);
        if (lane() % LOAD_COLUMNS == 0) *reinterpret_cast<uint4 *>(to) = words;
    }
}

/* ---- The scan: a warp dequantises a page's keys in registers, and weighs its 64 rows. ---- */

struct Chunk {
    uint4 zero_points, scales, codes[2];
};

/* [i][2 * r + h] is of the lane's row 2 * i + r and head 2 * quad_lane() + h. */
using Products = float[LANE_ROWS / 2][4];

__device__ uint4 load_array(const kvs_gpu_step &step, const uint8_t *entry, int array, int chunk) {
    const int load = array * (step.padded_dim / LOAD_COLUMNS) + chunk * QUAD + quad_lane();
    return load_streamed(entry + load * LOAD_BYTES);
}

__device__ Chunk load_chunk(const kvs_gpu_step &step, const uint8_t *entry, int chunk) {
    return {load_array(step, entry, 0, chunk),
            load_array(step, entry, 1, chunk),
            {load_streamed(entry + codes_at(step, chunk, 0)),
             load_streamed(entry + codes_at(step, chunk, 1))}};
}

__device__ void qk_chunk(const Chunk &chunk, uint4 query, Products &products) {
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

__device__ void qk_page(const kvs_gpu_step &step, const uint8_t *entry, const QueryTerms &terms,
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
            if (first + i < chunks) qk_chunk(loaded[i], terms.own(first + i), products);
        }
    }
}

/* For any head of the panel. Every warp of a list comes to the same answer. */
__device__ bool codes_are_coarse(const kvs_gpu_step &step, const Piece &piece,
                                 const QueryTerms &terms) {
    int coarse = 0;
    for (int i = 0; i < KVS_COARSE_SAMPLES; i++) {
        const uint8_t *entry =
            optional_entry(step, piece, (piece.optional - 1) * i / (KVS_COARSE_SAMPLES - 1));
        float squares = 0;
        for (int chunk = 0; chunk < step.padded_dim / KVS_CHUNK_COLUMNS; chunk++) {
            const uint4 scales = load_array(step, entry, 1, chunk), query = terms.own(chunk);
#pragma unroll
            for (int pair = 0; pair < LOAD_COLUMNS / 2; pair++) {
                const float2 steps =
                    from_pair<KVS_F16>(fuse_pairs(word_of(scales, pair), word_of(query, pair), 0));
                squares += steps.x * steps.x + steps.y * steps.y;
            }
        }
        coarse += across_lanes<1, QUAD>(squares, Add()) > KVS_COARSE_SQUARES;
    }
    return __ballot_sync(ALL_LANES, coarse > KVS_COARSE_SAMPLES / 2);
}

__device__ void want_every_row(const kvs_gpu_step &step, const Piece &piece, kvs_mass *of_panel) {
    const int end = min(first_member() + KVS_PANEL_HEADS, step.group);
    for (int page = piece.estimator(); page < piece.optional; page += piece.estimators()) {
        for (int member = first_member(); member < end; member++) {
            if (lane() == 0) scores_of(step, piece, member)[page] = UNBOUNDED;
            weights_of(step, piece, member, page)[lane()] = to_pair<KVS_F16>(1, 1);
        }
    }
    if (lane() < KVS_PANEL_HEADS) of_panel[lane()] = no_mass();
}

/* The mass's top is the page's heaviest row, and its sum is of this lane's rows. */
__device__ kvs_mass weigh(const kvs_gpu_step &step, const Products &products, int which,
                          uint4 &weights) {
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
    weights = {pair(0), pair(2), pair(4), pair(6)};
    return {top, sum};
}

struct Skim {
    static constexpr bool TOP_P = true, ENCODES_VALUES = true;
    static constexpr int TERMS = 1;

    template <kvs_type TYPE>
    __device__ static void encode(const kvs_gpu_step &step, const Column<TYPE> &keys,
                                  const uint8_t *value_rows, uint8_t *entry) {
        const kvs_view &view = step.view;
        const Column<TYPE> values(value_rows, view.value_token_stride, view.value_width);
        const float mean = store_half(entry + mean_at(step), 0, view.value_width, values.mean);
        /* A zero point of NaN has the scan read the whole page. */
        const float flaw = prefix_sum(keys.flaw() + mean * 0).total;
        const float spacing = (keys.high - keys.low) / (KVS_MOST_CODE + 1);
        /* A smaller scale would be lost in the rounding of the zero point. */
        const float least = fmaxf(fmaxf(-keys.low, keys.high) * 0x1p-10F, 0x1p-14F);
        const int dim = step.padded_dim;
        const float zero_point = store_half(entry, 0, dim, keys.low + spacing / 2 + flaw);
        const float scale = store_half(entry, 1, dim, fmaxf(spacing, least));
        if (thread() < dim) quantise(step, keys, zero_point, scale, entry);
    }

    __device__ static float query_term(float q, int) { return q; }

    __device__ static void estimate(const kvs_gpu_step &step, const Piece &piece,
                                    const QueryTerms &terms, kvs_mass *of_panel) {
        if (codes_are_coarse(step, piece, terms)) return want_every_row(step, piece, of_panel);
        kvs_mass masses[2] = {no_mass(), no_mass()};
        for (int page = piece.estimator(); page < piece.optional; page += piece.estimators()) {
            Products products = {};
            qk_page(step, optional_entry(step, piece, page), terms, products);
#pragma unroll
            for (int which = 0; which < 2; which++) {
                uint4 weights;
                const kvs_mass mass = weigh(step, products, which, weights);
                const int member = first_member() + 2 * quad_lane() + which;
                if (member >= step.group) continue;
                if (quad() == 0) scores_of(step, piece, member)[page] = mass.top;
                reinterpret_cast<uint4 *>(weights_of(step, piece, member, page))[quad()] = weights;
                if (mass.top != UNBOUNDED) masses[which] = joined(masses[which], mass);
            }
        }
#pragma unroll
        for (int which = 0; which < 2; which++) {
            const kvs_mass mass = mass_of_lanes<QUAD>(masses[which]);
            if (quad() == 0) of_panel[2 * quad_lane() + which] = mass;
        }
    }
};

/* ---- The choice. Rows are too many for one thread block, so each piece counts its own by weight.
 * From all the counts, each then finds the same cut and its own place in the list. ---- */

static_assert(WIDE_THREADS == BINS && KVS_PAGE_ROWS == 2 * WARP);

/* A bin is a float's exponent and three more bits. The last takes all from the allowance up. */
constexpr int BIN_SHIFT = 20, LAST_BIN = BINS - 1;
constexpr int FIRST_BIN_BITS = (0x3F800000 >> BIN_SHIFT) - LAST_BIN;

__device__ int bin_of(float over_allowance) {
    return clamped((int)(__float_as_uint(over_allowance) >> BIN_SHIFT) - FIRST_BIN_BITS, 0,
                   LAST_BIN);
}

__device__ float middle_of(int bin) {
    return __uint_as_float((2 * (bin + FIRST_BIN_BITS) + 1) << (BIN_SHIFT - 1));
}

/* A warp takes a page at a time, and a lane two of its rows. */
__device__ void tally(const kvs_gpu_step &step, const Piece &piece) {
    __shared__ int histogram[BINS];
    histogram[thread()] = 0;
    __syncthreads();
    const float unit = 1 / (step.policy.allowance * (float)step.group);
    for (int page = piece.first + warp(); page < piece.end; page += WIDE_WARPS) {
        float2 shares = {0, 0};
#pragma unroll 4
        for (int member = 0; member < step.group; member++) {
            const float score = scores_of(step, piece, member)[page];
            const float factor = unit * exp2f(score - piece.references[member]);
            const float2 weights =
                from_pair<KVS_F16>(weights_of(step, piece, member, page)[lane()]);
            shares = {shares.x + factor * weights.x, shares.y + factor * weights.y};
        }
        const uchar2 bins = {(uint8_t)bin_of(shares.x), (uint8_t)bin_of(shares.y)};
        bins_of(step, piece)[page].of_lanes[lane()] = bins;
        const float top = across_lanes((float)max(bins.x, bins.y), Larger());
        if (lane() == 0) bins_of(step, piece)[page].top = (uint8_t)top;
        atomicAdd(&histogram[bins.x], 1);
        atomicAdd(&histogram[bins.y], 1);
    }
    __syncthreads();
    histogram_of(step, piece, piece.number)[thread()] = histogram[thread()];
}

/* Returns the lightest bin that is read, and counts what the earlier pieces list. */
__device__ int find_cut(const kvs_gpu_step &step, const Piece &piece, kvs_listed &before) {
    int rows = 0, earlier = 0;
#pragma unroll 8
    for (int i = 0; i < piece.pieces; i++) {
        if (i == piece.number) earlier = rows;
        rows += histogram_of(step, piece, i)[thread()];
    }
    const float spent = prefix_sum((float)rows * middle_of(thread())).through;
    const int bin = prefix_sum(int(spent <= 1 && thread() < LAST_BIN)).total;
    int items = 0;
    for (int page = thread(); page < piece.first; page += WIDE_THREADS)
        items += bins_of(step, piece)[page].top >= bin;
    before.items = prefix_sum(items).total;
    before.rows = prefix_sum(thread() < bin ? 0 : earlier).total;
    return bin;
}

/* Overwrites the page's scores with each head's share of the mass in its unread rows. */
__device__ void weigh_unread(const kvs_gpu_step &step, const Piece &piece, int page,
                             bool reads_first, bool reads_second) {
    for (int member = 0; member < step.group; member++) {
        float *score = scores_of(step, piece, member) + page;
        const float2 weights = from_pair<KVS_F16>(weights_of(step, piece, member, page)[lane()]);
        const float unread =
            across_lanes((reads_first ? 0 : weights.x) + (reads_second ? 0 : weights.y), Add());
        if (lane() == 0)
            *score = unread > 0 ? unread * exp2f(*score - piece.references[member]) : 0;
    }
}

/* Each page's mean value stands for its unread rows. */
__device__ void write_tails(const kvs_gpu_step &step, const Piece &piece) {
    const int pairs = step.view.value_width / 2;
    for (int i = thread(); i < step.group * pairs; i += WIDE_THREADS) {
        const int member = i / pairs, pair = i % pairs;
        float2 values = {0, 0};
        float sum = 0;
#pragma unroll 4
        for (int page = piece.first; page < piece.end; page++) {
            const float share = scores_of(step, piece, member)[page];
            const float2 mean = from_pair<KVS_F16>(
                read_as<unsigned>(optional_entry(step, piece, page) + mean_at(step), pair));
            if (share > 0) values = {values.x + share * mean.x, values.y + share * mean.y};
            sum += share;
        }
        const size_t at = tail_at(step, piece, piece.number, member);
        reinterpret_cast<float2 *>(step.partial_values)[at * pairs + pair] = values;
        if (pair == 0)
            step.partial_masses[at] = sum > 0 ? kvs_mass{piece.references[member], sum} : no_mass();
    }
}

__device__ void choose_rows(const kvs_gpu_step &step, const Piece &piece) {
    ListWriter writer = {step, piece};
    const int cut = find_cut(step, piece, writer.earlier);
    for (int first = piece.first; first < piece.end; first += WIDE_WARPS) {
        const int page = first + warp();
        uint64_t rows = 0;
        if (page < piece.end) {
            const uchar2 bins = bins_of(step, piece)[page].of_lanes[lane()];
            const bool reads_first = bins.x >= cut, reads_second = bins.y >= cut;
            weigh_unread(step, piece, page, reads_first, reads_second);
            rows = across_lanes(uint64_t(reads_first + 2 * reads_second) << 2 * lane(), Add());
        }
        writer.append(page, lane() ? 0 : rows);
    }
    if (piece.number == piece.pieces - 1) writer.close();
    write_tails(step, piece); /* the prefix sums' barriers have published the shares */
}

} // namespace

const kvs_gpu_selector skim_selector = {sizes, launch_update<Skim>,
                                        launch_select<Skim, true, tally, choose_rows>};

} // namespace kvs
