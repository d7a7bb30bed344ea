/* skim's choice of rows, which are too many for one block. Each piece of a list first counts its
 * rows by weight. From all the counts, each then finds the same cut and its own place in the list.
 */
#include "cuda/estimate.cuh"
#include "cuda/launch.cuh"

namespace kvs {
namespace {

constexpr int WARPS = WIDE_THREADS / WARP;
static_assert(WIDE_THREADS == KVS_WEIGHT_BINS && KVS_PAGE_ROWS == 2 * WARP);

/* A bin is a float's exponent and three more bits. The last takes all from the allowance up. */
constexpr int BIN_SHIFT = 20, LAST_BIN = KVS_WEIGHT_BINS - 1;
constexpr int FIRST_BIN_BITS = (0x3F800000 >> BIN_SHIFT) - LAST_BIN;

__device__ int bin_of(float over_allowance) {
    return clamped((int)(__float_as_uint(over_allowance) >> BIN_SHIFT) - FIRST_BIN_BITS, 0,
                   LAST_BIN);
}

__device__ float middle_of(int bin) {
    return __uint_as_float((2 * (bin + FIRST_BIN_BITS) + 1) << (BIN_SHIFT - 1));
}

/* A warp takes a page at a time, and a lane two of its rows. */
struct Piece {
    int list = (int)blockIdx.y, number = (int)blockIdx.x;
    Extent extent;
    int first, end;

    __device__ explicit Piece(const kvs_step &step) : extent(step, list) {
        const int each = divide_up(extent.optional, step.pieces);
        first = number * each;
        end = min(first + each, extent.optional);
    }

    __device__ uchar2 &bins(const kvs_step &step, int page) const {
        return reinterpret_cast<uchar2 *>(
            step.bins)[((size_t)list * step.pages + page) * WARP + lane()];
    }

    __device__ int &counted(const kvs_step &step, int piece) const {
        return step.histograms[((size_t)list * step.pieces + piece) * KVS_WEIGHT_BINS + thread()];
    }
};

__device__ float2 own_weights(const kvs_step &step, const float *score) {
    return from_pair<KVS_F16>(
        reinterpret_cast<const unsigned *>(row_weights_of(step, score))[lane()]);
}

__global__ __launch_bounds__(WIDE_THREADS, KVS_RESIDENT_PIECES) void tally(kvs_step step) {
    __shared__ References references;
    __shared__ int histogram[KVS_WEIGHT_BINS];
    const Piece piece(step);
    if (!piece.extent.optional) return;
    histogram[thread()] = 0;
    references.fill(step, piece.list);
    const float unit = 1 / (step.allowance * (float)step.group);
    for (int page = piece.first + warp(); page < piece.end; page += WARPS) {
        float2 shares = {0, 0};
#pragma unroll 4
        for (int member = 0; member < step.group; member++) {
            const float *score = scores_of(step, piece.list, member) + page;
            const float factor = unit * exp2f(*score - references.of[member]);
            const float2 weights = own_weights(step, score);
            shares = {shares.x + factor * weights.x, shares.y + factor * weights.y};
        }
        const uchar2 bins = {(uint8_t)bin_of(shares.x), (uint8_t)bin_of(shares.y)};
        piece.bins(step, page) = bins;
        atomicAdd(&histogram[bins.x], 1);
        atomicAdd(&histogram[bins.y], 1);
    }
    __syncthreads();
    piece.counted(step, piece.number) = histogram[thread()];
}

struct Cut {
    int bin;           /* the lightest that is read */
    int earlier, rows; /* that are read: in earlier pieces, and in all */
};

__device__ Cut find_cut(const kvs_step &step, const Piece &piece) {
    int rows = 0, earlier = 0;
#pragma unroll 8
    for (int i = 0; i < step.pieces; i++) {
        if (i == piece.number) earlier = rows;
        rows += piece.counted(step, i);
    }
    const float spent = prefix_sum<WIDE_THREADS>((float)rows * middle_of(thread())).through;
    const int bin = across_block<WIDE_THREADS>(int(spent <= 1 && thread() < LAST_BIN), Add());
    return {bin, across_block<WIDE_THREADS>(thread() < bin ? 0 : earlier, Add()),
            across_block<WIDE_THREADS>(thread() < bin ? 0 : rows, Add())};
}

/* Overwrites the page's scores with each head's share of the mass in its unread rows. */
__device__ void weigh_unread(const kvs_step &step, const References &references, int list, int page,
                             bool reads_first, bool reads_second) {
    for (int member = 0; member < step.group; member++) {
        float *score = scores_of(step, list, member) + page;
        const float2 weights = own_weights(step, score);
        const float unread =
            across_lanes((reads_first ? 0 : weights.x) + (reads_second ? 0 : weights.y), Add());
        if (lane() == 0) *score = unread > 0 ? unread * exp2f(*score - references.of[member]) : 0;
    }
}

/* Each page's mean value stands for its unread rows. */
__device__ void write_tails(const kvs_step &step, const References &references,
                            const Piece &piece) {
    const int pairs = step.view.value_width / 2;
    for (int i = thread(); i < step.group * pairs; i += WIDE_THREADS) {
        const int member = i / pairs, pair = i % pairs;
        float2 values = {0, 0};
        float sum = 0;
#pragma unroll 8
        for (int page = piece.first; page < piece.end; page++) {
            const float share = scores_of(step, piece.list, member)[page];
            const float2 mean = from_pair<KVS_F16>(
                read_as<unsigned>(optional_entry(step, piece.extent, page) + step.mean_at, pair));
            if (share > 0) values = {values.x + share * mean.x, values.y + share * mean.y};
            sum += share;
        }
        const size_t at = tail_partial(step, piece.list, piece.number) * step.group + member;
        reinterpret_cast<float2 *>(step.partial_values)[at * pairs + pair] = values;
        if (pair == 0)
            step.partial_masses[at] = sum > 0 ? kvs_mass{references.of[member], sum} : no_mass();
    }
}

__global__ __launch_bounds__(WIDE_THREADS, KVS_RESIDENT_PIECES) void choose(kvs_step step) {
    __shared__ References references;
    const Piece piece(step);
    const Extent &extent = piece.extent;
    if (!extent.optional) return;
    references.fill(step, piece.list);
    const Cut cut = find_cut(step, piece);
    int *chosen = step.chosen + piece.list * step.chosen_stride;
    if (piece.number == 0 && thread() < extent.oldest_rows())
        chosen[thread()] = extent.start + thread();
    if (piece.number == 0 && thread() == 0)
        step.chosen_rows[piece.list] = extent.oldest_rows() + cut.rows;

    chosen += extent.oldest_rows() + cut.earlier;
    for (int first = piece.first; first < piece.end; first += WARPS) {
        const int page = first + warp();
        const bool inside = page < piece.end;
        const uchar2 bins = inside ? piece.bins(step, page) : uchar2{0, 0};
        const bool reads_first = inside && bins.x >= cut.bin;
        const bool reads_second = inside && bins.y >= cut.bin;
        if (inside) weigh_unread(step, references, piece.list, page, reads_first, reads_second);
        const Prefix<int> read = prefix_sum<WIDE_THREADS>(reads_first + reads_second);
        const int position = (extent.first_optional + page) * KVS_PAGE_ROWS + 2 * lane();
        if (reads_first) chosen[read.through - reads_second - 1] = position;
        if (reads_second) chosen[read.through - 1] = position + 1;
        chosen += read.total;
    }
    write_tails(step, references, piece); /* the prefix sums' barriers have published the shares */
}

} // namespace

cudaError_t choose_rows(const kvs_step &step, cudaStream_t stream) {
    const dim3 grid(step.pieces, step.lists);
    const cudaError_t error = launch(tally, grid, WIDE_THREADS, stream, step);
    return error ? error : launch(choose, grid, WIDE_THREADS, stream, step);
}

} // namespace kvs
