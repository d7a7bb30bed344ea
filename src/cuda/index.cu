/* Rebuilds the index entry of each page that was written to. A page that is not yet full gives an
 * entry of no meaning, which no step reads: the write that fills it rebuilds it again. */
#include "cuda/codes.cuh"
#include "cuda/launch.cuh"

namespace kvs {
namespace {

constexpr int THREADS = KVS_CUDA_MAX_WIDTH / 2; /* one for each pair of columns */
constexpr int MOST_BLOCKS = 1021; /* odd, so that a long run's page ends fall on all of them */

struct Column {
    float low = INFINITY, high = -INFINITY, mean = 0;

    __device__ void add(float number) {
        low = fminf(low, number);
        high = fmaxf(high, number);
        mean += number / KVS_PAGE_ROWS;
    }

    /* 0, or NaN if a number was not finite. */
    __device__ float flaw() const { return mean * 0; }
};

/* Calls visit with this thread's pair of each of the page's rows, or with zeros past their dim.
 */
template <kvs_type TYPE, typename Visit>
__device__ void for_rows(const uint8_t *first, size_t stride, int dim, Visit visit) {
#pragma unroll 16
    for (int row = 0; row < KVS_PAGE_ROWS; row++)
        visit(from_pair<TYPE>(2 * thread() < dim ? read_as<unsigned>(first + row * stride, thread())
                                                 : 0));
}

struct ColumnPair {
    Column x, y;
};

template <kvs_type TYPE>
__device__ ColumnPair survey(const uint8_t *first, size_t stride, int dim) {
    ColumnPair columns;
    for_rows<TYPE>(first, stride, dim, [&](float2 pair) {
        columns.x.add(pair.x);
        columns.y.add(pair.y);
    });
    return columns;
}

/* Writes this thread's pair of the entry's first or second array, and returns it as stored. */
__device__ float2 store_pair(const kvs_step &step, uint8_t *entry, int array, float x, float y) {
    const unsigned pair = to_pair<KVS_F16>(x, y);
    if (2 * thread() < step.padded_dim)
        reinterpret_cast<unsigned *>(entry)[array * step.padded_dim / 2 + thread()] = pair;
    return from_pair<KVS_F16>(pair);
}

template <kvs_type TYPE> __device__ void summarize(const kvs_step &step, Slot page, int head) {
    const kvs_view &view = step.view;
    const uint8_t *keys = key_at(view, page, head);
    uint8_t *entry = entry_at(step, page, head);
    const ColumnPair own = survey<TYPE>(keys, view.key_token_stride, view.key_width);
    if (step.rule == KVS_RULE_QUEST) {
        store_pair(step, entry, 0, own.x.high + own.x.flaw(), own.y.high + own.y.flaw());
        store_pair(step, entry, 1, own.x.low, own.y.low);
        return;
    }
    float2 squares = {0, 0};
    for_rows<TYPE>(keys, view.key_token_stride, view.key_width, [&](float2 pair) {
        squares.x += (pair.x - own.x.mean) * (pair.x - own.x.mean);
        squares.y += (pair.y - own.y.mean) * (pair.y - own.y.mean);
    });
    store_pair(step, entry, 0, own.x.mean, own.y.mean);
    store_pair(step, entry, 1, squares.x / KVS_PAGE_ROWS, squares.y / KVS_PAGE_ROWS);
}

__device__ float bin_width(const Column &column) {
    return (column.high - column.low) / (MOST_CODE + 1);
}

/* A smaller scale would be lost in the rounding of the zero point. */
__device__ float scale_of(const Column &column) {
    return fmaxf(bin_width(column), fmaxf(fmaxf(-column.low, column.high) * 0x1p-10F, 0x1p-14F));
}

__device__ unsigned code_of(float key, float zero_point, float inverse_scale) {
    return (unsigned)rintf(fminf(fmaxf((key - zero_point) * inverse_scale, 0), MOST_CODE));
}

template <kvs_type TYPE>
__device__ unsigned code_word(const kvs_view &view, const uint8_t *key, int load,
                              const float2 *zero_points, const float2 *inverse_scales) {
    if (load * LOAD_COLUMNS >= view.key_width) return 0;
    const uint4 words = read_as<uint4>(key, load);
    unsigned word = 0;
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
        const float2 numbers = from_pair<TYPE>(word_of(words, pair));
        const float2 zero_point = zero_points[4 * load + pair],
                     inverse = inverse_scales[4 * load + pair];
        word |= placed_codes(pair, code_of(numbers.x, zero_point.x, inverse.x),
                             code_of(numbers.y, zero_point.y, inverse.y));
    }
    return word;
}

template <kvs_type TYPE> __device__ void encode(const kvs_step &step, Slot page, int head) {
    __shared__ float2 zero_points[THREADS], inverse_scales[THREADS];
    const kvs_view &view = step.view;
    const uint8_t *keys = key_at(view, page, head);
    uint8_t *entry = entry_at(step, page, head);
    const ColumnPair own = survey<TYPE>(keys, view.key_token_stride, view.key_width);
    const ColumnPair values =
        survey<TYPE>(value_at(view, page, head), view.value_token_stride, view.value_width);
    const unsigned mean = to_pair<KVS_F16>(values.x.mean, values.y.mean);
    if (2 * thread() < view.value_width)
        reinterpret_cast<unsigned *>(entry + step.mean_at)[thread()] = mean;

    /* A zero point of NaN has the scan read the whole page. */
    const float2 stored_mean = from_pair<KVS_F16>(mean);
    const float flaw = across_block<THREADS>(
        own.x.flaw() + own.y.flaw() + stored_mean.x * 0 + stored_mean.y * 0, Add());
    zero_points[thread()] = store_pair(step, entry, 0, own.x.low + bin_width(own.x) / 2 + flaw,
                                       own.y.low + bin_width(own.y) / 2);
    const float2 scales = store_pair(step, entry, 1, scale_of(own.x), scale_of(own.y));
    inverse_scales[thread()] = {1 / scales.x, 1 / scales.y};
    __syncthreads();

    for (int part = warp(); part < 2 * step.padded_dim / KVS_CHUNK_COLUMNS;
         part += THREADS / WARP) {
        const int chunk = part / 2, half = part % 2;
        const auto word = [&](int i) {
            const int row = quad() * LANE_ROWS + half * LANE_ROWS / 2 + i;
            return code_word<TYPE>(view, keys + row * view.key_token_stride,
                                   chunk * QUAD + quad_lane(), zero_points, inverse_scales);
        };
        *reinterpret_cast<uint4 *>(entry + codes_at(step, chunk, half)) = {word(0), word(1),
                                                                           word(2), word(3)};
    }
}

/* The first slot of a slot's page, or block -1 if that page can never be whole. */
__device__ Slot page_of(const kvs_view &view, int64_t slot) {
    if (slot < 0 || slot >= (int64_t)view.blocks * view.block_tokens) return {-1, 0};
    const int token = (int)slot % view.block_tokens / KVS_PAGE_ROWS * KVS_PAGE_ROWS;
    return {token + KVS_PAGE_ROWS <= view.block_tokens ? (int)slot / view.block_tokens : -1, token};
}

/* A run of slots in one page is left to its last. Two runs in one page write the same bytes. */
template <kvs_type TYPE>
__global__ __launch_bounds__(THREADS) void update(kvs_step step, const int64_t *slots,
                                                  size_t slot_count) {
    const kvs_view &view = step.view;
    const bool skims = step.rule == KVS_RULE_SKIM;
    for (size_t i = blockIdx.x; i < slot_count; i += gridDim.x) {
        const Slot page = page_of(view, slots[i]);
        const Slot next = page_of(view, i + 1 < slot_count ? slots[i + 1] : -1);
        if (page.view_block < 0 || (next.view_block == page.view_block && next.token == page.token))
            continue;
        if (skims) {
            encode<TYPE>(step, page, (int)blockIdx.y);
        } else {
            summarize<TYPE>(step, page, (int)blockIdx.y);
        }
        if (!step.counters || thread()) continue;
        const size_t bytes =
            sizeof(uint16_t) * KVS_PAGE_ROWS * (view.key_width + (skims ? view.value_width : 0));
        count(&step.counters->bytes_read, bytes);
        count(&step.counters->bytes_summarized, bytes);
    }
}

} // namespace

cudaError_t update_index(const kvs_step &step, const int64_t *slots, size_t count,
                         cudaStream_t stream) {
    const dim3 grid(count < MOST_BLOCKS ? (unsigned)count : MOST_BLOCKS, step.view.heads);
    return launch(KVS_FOR_TYPE(step, update), grid, THREADS, stream, step, slots, count);
}

} // namespace kvs
