/* vestige's two tiers, from an index that a store on the CPU made. The kept and open rows are
 * attended first. That gives each head the logit to beat, and becomes the tail of the recalled
 * rows. */
#include "select/selection.cuh"
#include "select/tiers_layout.h"

namespace kvs {
namespace {

constexpr int CODE_CHUNKS = KVS_CUDA_MAX_WIDTH / KVS_CHUNK_COLUMNS;

/* A row fires if projection . code + slope * residual is above the limit. */
struct alignas(LOAD_BYTES) Trigger {
    uint16_t projection[KVS_CUDA_MAX_WIDTH]; /* f16, and zeros past the code */
    float slope, limit;
};

__device__ Trigger *triggers(const kvs_gpu_step &step) {
    return reinterpret_cast<Trigger *>(step.piece_scratch);
}
__device__ uint64_t *fired_rows(const kvs_gpu_step &step) {
    return reinterpret_cast<uint64_t *>(step.page_scratch);
}

__device__ const kvs_tiers_header &header_of(const kvs_gpu_step &step) {
    return *static_cast<const kvs_tiers_header *>(step.buffers.index);
}

__device__ const kvs_tiers_entry &entry_of(const kvs_gpu_step &step, kvs_tiers_layout layout,
                                           int page) {
    const auto *first = static_cast<const uint8_t *>(step.buffers.index) + layout.header_bytes;
    return *reinterpret_cast<const kvs_tiers_entry *>(first + (size_t)page * layout.entry_bytes);
}

/* No page is pinned, so the first item is the first page's. */
template <typename Rows>
__device__ void list_rows(const kvs_gpu_step &step, const Extent &extent, Rows rows_of) {
    ListWriter writer = {step, extent, {-1, 0}};
    for (int first = 0; first < extent.optional; first += WIDE_THREADS) {
        const int page = first + thread();
        writer.append(page, page < extent.optional ? rows_of(page) : 0);
    }
    if (!thread()) step.listed[0] = {writer.earlier.items + 1, writer.earlier.rows};
}

__global__ __launch_bounds__(WIDE_THREADS, 1) void list_kept(kvs_gpu_step step,
                                                             kvs_tiers_layout layout) {
    if (!thread()) {
        const int closed = clamped(header_of(step).closed, 0, Window(step, 0).length);
        kvs_span span = {};
        span.optional = min(closed / KVS_PAGE_ROWS, step.view.blocks * step.pages_per_view_block);
        span.fallback = span.optional ? KVS_FALLBACK_FLAT : KVS_FALLBACK_SHORT;
        step.spans[0] = span;
    }
    __syncthreads();
    list_rows(step, Extent(step, 0), [&](int page) { return entry_of(step, layout, page).kept; });
}

/* Joins a head's partials into its tail, and returns its best logit. */
__device__ float write_tail(const kvs_gpu_step &step, const List &list, int member) {
    const Partials parts = Partials::of(step, list, member);
    const kvs_mass mass = parts.mass(step);
    const size_t tail = tail_at(step, list, 0, member);
    const int dim = step.view.value_width;
    for (int column = thread(); column < dim; column += WIDE_THREADS) {
        float sum = 0;
#pragma unroll 4
        for (int i = 0; i < parts.count; i++) {
            const size_t at = parts.first + i * step.group;
            sum += relative(step.partial_masses[at].top, mass.top) *
                   step.partial_values[at * dim + column];
        }
        step.partial_values[tail * dim + column] = sum;
    }
    if (!thread()) step.partial_masses[tail] = mass;
    return LN_2 * mass.top;
}

__device__ float sum_of_squares(const float *numbers, int count) {
    float sum = 0;
    for (int i = thread(); i < count; i += WIDE_THREADS) sum += numbers[i] * numbers[i];
    return prefix_sum(sum).total;
}

/* A thread block for each query head. sketch.h has the bound. */
template <kvs_type TYPE> __global__ __launch_bounds__(WIDE_THREADS, 1) void arm(kvs_gpu_step step) {
    __shared__ float query[KVS_LATENT_WIDTH], projection[KVS_CUDA_MAX_WIDTH];
    const List list(step, 0);
    if (!list.optional) return;
    const int member = (int)blockIdx.x, rank = step.policy.rank;
    const int content = step.view.value_width, branch = step.view.key_width - content;
    const float to_beat = write_tail(step, list, member) - step.policy.margin;
    const auto *given =
        static_cast<const uint8_t *>(step.batch.queries) + member * step.batch.query_head_stride;
    for (int i = thread(); i < content + branch; i += WIDE_THREADS)
        query[i] = step.batch.scale * from_pair<TYPE>(read_as<uint16_t>(given, i)).x;
    __syncthreads();

    const kvs_tiers_header &header = header_of(step);
    const auto *basis = reinterpret_cast<const float *>(&header + 1);
    for (int row = warp(); row < rank; row += WIDE_WARPS) {
        float sum = 0;
#pragma unroll 4
        for (int i = lane(); i < content; i += WARP) sum += basis[row * content + i] * query[i];
        sum = across_lanes(sum, Add());
        if (!lane()) projection[row] = sum;
    }
    if (thread() >= rank)
        projection[thread()] = thread() < rank + branch ? query[content + thread() - rank] : 0;
    __syncthreads();

    const float whole = sum_of_squares(query, content),
                projected = sum_of_squares(projection, rank);
    const float length = sqrtf(whole + sum_of_squares(query + content, branch));
    Trigger &trigger = triggers(step)[member];
    trigger.projection[thread()] = (uint16_t)to_pair<KVS_F16>(projection[thread()], 0);
    if (thread()) return;
    trigger.slope = header.trust * sqrtf(fmaxf(whole - projected, 0) + 2 * header.rounding * whole);
    trigger.limit = to_beat - header.slack * (length + 0x1p-10F); /* for f16's tiny numbers */
}

/* This lane's part of a bit for each of a tile's rows. Whatever is not finite fires. */
__device__ unsigned scan_tile(const kvs_gpu_step &step, const kvs_tiers_entry &entry, int stride,
                              int first) {
    const auto *codes = reinterpret_cast<const uint8_t *>(&entry + 1);
    uint4 rows[2][CODE_CHUNKS];
#pragma unroll
    for (int i = 0; i < 2; i++)
        load_row<KVS_CHUNK_COLUMNS>(codes + sizeof(uint16_t) * stride * (first + 8 * i + quad()),
                                    quad_lane() * LOAD_COLUMNS, stride, rows[i]);
    unsigned fired = 0;
    for (int panel = 0; panel < step.group; panel += KVS_PANEL_HEADS) {
        const Trigger &trigger = triggers(step)[min(panel + quad(), step.group - 1)];
        const auto *query = reinterpret_cast<const uint4 *>(trigger.projection) + quad_lane();
        Dots<KVS_F16> dots;
#pragma unroll
        for (int i = 0; i < CODE_CHUNKS; i++) {
            if (i * KVS_CHUNK_COLUMNS < stride)
                dots.add(Dots<KVS_F16>::operand(query[i * QUAD]), rows[0][i], rows[1][i]);
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float bound = dots.get(i) + trigger.slope * entry.residuals[first + own_row(i)];
            fired |= unsigned(!isfinite(bound) || !(bound <= trigger.limit)) << own_row(i);
        }
    }
    return fired;
}

/* A thread block takes a page at a time, and each of its warps a tile. */
__global__ __launch_bounds__(FLASH_THREADS,
                             KVS_RESIDENT_PIECES) void scan(kvs_gpu_step step,
                                                            kvs_tiers_layout layout) {
    static_assert(KVS_FLASH_WARPS * TILE_ROWS == KVS_PAGE_ROWS);
    for (int page = (int)blockIdx.x; page < step.spans[0].optional; page += (int)gridDim.x) {
        const unsigned own =
            scan_tile(step, entry_of(step, layout, page), layout.code_stride, warp() * TILE_ROWS);
        const unsigned fired = across_lanes(own, [](unsigned a, unsigned b) { return a | b; });
        if (!lane())
            reinterpret_cast<uint16_t *>(fired_rows(step) + page)[warp()] = (uint16_t)fired;
    }
}

/* If too many rows fire, every archived row is read. */
__global__ __launch_bounds__(WIDE_THREADS, 1) void list_recalled(kvs_gpu_step step,
                                                                 kvs_tiers_layout layout) {
    const List list(step, 0);
    if (!list.optional) return;
    const auto archived = [&](int page) { return ~entry_of(step, layout, page).kept; };
    int own = 0;
    for (int page = thread(); page < list.optional; page += WIDE_THREADS)
        own += __popcll(archived(page) & fired_rows(step)[page]);
    const int fired = prefix_sum(own).total;
    const bool overflows = fired > step.policy.limit;
    list_rows(step, list, [&](int page) {
        return archived(page) & (overflows ? UINT64_MAX : fired_rows(step)[page]);
    });
    if (thread()) return;
    step.spans[0].pieces = 1;
    step.spans[0].attended = list.rows();
    if (overflows) step.spans[0].fallback = KVS_FALLBACK_OVERFLOW;
    if (!overflows && step.buffers.counters) count(&step.buffers.counters->rows_recalled, fired);
}

kvs_tiers_layout layout_of(const kvs_gpu_step *step) {
    const kvs_view &view = step->view;
    return kvs_lay_out_tiers(view.value_width, view.key_width - view.value_width,
                             step->policy.rank);
}

kvs_gpu_sizes sizes(const kvs_gpu_step *step) {
    const kvs_tiers_layout layout = layout_of(step);
    /* There is at least one piece, and the triggers lie in the first. */
    return {layout.header_bytes, layout.entry_bytes, LOAD_BYTES, step->group * (int)sizeof(Trigger),
            true};
}

kvs_outcome select(const kvs_gpu_step *step) {
    const kvs_tiers_layout layout = layout_of(step);
    kvs_outcome outcome = launch(list_kept, dim3(1), WIDE_THREADS, *step, layout);
    if (!step->policy.rank) return outcome;
    const dim3 wave(step->device.processors * KVS_RESIDENT_PIECES);
    if (!outcome.status) outcome = kvs_launch_attend(step);
    if (!outcome.status)
        outcome = launch(KVS_FOR_TYPE(step, arm), dim3(step->group), WIDE_THREADS, *step);
    if (!outcome.status) outcome = launch(scan, wave, FLASH_THREADS, *step, layout);
    return outcome.status ? outcome : launch(list_recalled, dim3(1), WIDE_THREADS, *step, layout);
}

} // namespace

const kvs_gpu_selector vestige_selector = {sizes, nullptr, select};

} // namespace kvs
