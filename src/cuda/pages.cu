/* moira and quest: scores every optional page from its summary, and lists those to read. */
#include "cuda/estimate.cuh"
#include "cuda/launch.cuh"

namespace kvs {
namespace {

constexpr int TILE_PAGES = 16, CHUNKS_AT_ONCE = 4;
constexpr float LOG2_PAGE_ROWS = 6;

__device__ void multiply_tile(const kvs_step &step, const Extent &extent, const QueryTerms &terms,
                              int first_page, Dots<KVS_F16> (&dots)[2]) {
    const int chunks = 2 * step.padded_dim / KVS_CHUNK_COLUMNS;
    const uint8_t *entries[2];
#pragma unroll
    for (int i = 0; i < 2; i++)
        entries[i] =
            optional_entry(step, extent, min(first_page + 8 * i + quad(), extent.optional - 1));
    for (int first = 0; first < chunks; first += CHUNKS_AT_ONCE) {
        uint4 loaded[CHUNKS_AT_ONCE][2];
#pragma unroll
        for (int i = 0; i < 2 * CHUNKS_AT_ONCE; i++) {
            const int load = min(first + i / 2, chunks - 1) * QUAD + quad_lane();
            loaded[i / 2][i % 2] = load_streamed(entries[i % 2] + load * LOAD_BYTES);
        }
#pragma unroll
        for (int i = 0; i < CHUNKS_AT_ONCE; i++) {
            if (first + i >= chunks) break;
            const uint4 term = Dots<KVS_F16>::operand(terms.own(first + i));
            dots[0].add(term, loaded[i][0]);
            dots[1].add(term, loaded[i][1]);
        }
    }
}

template <kvs_type TYPE>
__global__ __launch_bounds__(FLASH_THREADS, KVS_RESIDENT_PIECES) void estimate(kvs_step step) {
    __shared__ QueryTerms terms;
    const int list = (int)blockIdx.y, first_member = (int)blockIdx.z * KVS_PANEL_HEADS;
    const bool bounds = step.rule == KVS_RULE_QUEST;
    const Extent extent(step, list);
    if (!extent.optional) return;
    if (blockIdx.x == 0) {
        if (!bounds) weigh_fixed_rows<TYPE>(step, extent, list, first_member);
        return;
    }
    terms.fill<TYPE>(step, extent, first_member, 2, [&](float query, int array) {
        if (bounds) return array ? fminf(query, 0) : fmaxf(query, 0);
        return array ? query * query / 2 : query;
    });

    const int member = first_member + quad();
    kvs_mass mass = no_mass();
    for (int first = estimator() * TILE_PAGES; first < extent.optional;
         first += step.pieces * KVS_FLASH_WARPS * TILE_PAGES) {
        Dots<KVS_F16> dots[2];
        multiply_tile(step, extent, terms, first, dots);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int page = first + i / 2 * 8 + 2 * quad_lane() + i % 2;
            if (page >= extent.optional || member >= step.group) continue;
            const float product = dots[i / 2].get(i % 2);
            const float score = bounds ? product : logit_of(step, product) + LOG2_PAGE_ROWS;
            if (isfinite(product)) mass = joined(mass, {score, 1});
            scores_of(step, list, member)[page] = isfinite(product) ? score : UNBOUNDED;
        }
    }
    mass = mass_of_lanes<1, QUAD>(mass);
    if (quad_lane() == 0 && member < step.group)
        masses_of(step, list, member)[1 + estimator()] = mass;
}

/* As on the CPU: the group's mean share of the mass, or the nearest to any head's best bound. */
__device__ float weight_of(const kvs_step &step, const References &references, int list, int page) {
    float weight = 0;
    for (int member = 0; member < step.group; member++) {
        const float score = scores_of(step, list, member)[page];
        const float behind = references.of[member] - score;
        weight = score == UNBOUNDED            ? INFINITY
                 : step.rule == KVS_RULE_QUEST ? fmaxf(weight, 1 / (1 + behind))
                                               : weight + exp2f(-behind) / (float)step.group;
    }
    return weight;
}

__device__ int pages_past_budget(const kvs_step &step, const Extent &extent) {
    const int budget = step.keep > 0 ? (int)ceil(step.keep * extent.rows()) : step.budget;
    return min(divide_up(max(extent.rows() - budget, 0), KVS_PAGE_ROWS), extent.optional);
}

/* Pages whose weight has fewer bits than these are dropped, and so are the first `ties` equal ones.
 */
struct Cut {
    unsigned bits;
    int ties;
};

/* Weights order like their bits, with NaN past infinity, so the cut is found a bit at a time. */
__device__ Cut find_cut(const float *weights, int pages, float allowance, bool by_count) {
    const unsigned infinity = __float_as_uint(INFINITY);
    unsigned bits = 0;
    float spent = 0;
    for (unsigned bit = 1U << 30; bit; bit /= 2) {
        if ((bits | bit) > infinity) continue;
        float cost = 0;
#pragma unroll 4
        for (int page = thread(); page < pages; page += WIDE_THREADS) {
            const float weight = weights[page];
            if (__float_as_uint(weight) < (bits | bit)) cost += by_count ? 1 : weight;
        }
        cost = across_block<WIDE_THREADS>(cost, Add());
        if (cost > allowance) continue;
        bits |= bit;
        spent = cost;
    }
    const float ties = (allowance - spent) / (by_count ? 1 : __uint_as_float(bits));
    return {bits, bits < infinity ? (int)fminf(ties, (float)pages) : 0};
}

__global__ __launch_bounds__(WIDE_THREADS, 1) void choose(kvs_step step) {
    __shared__ References references;
    const int list = (int)blockIdx.x;
    const Extent extent(step, list);
    if (!extent.optional) return;
    references.fill(step, list);
    float *weights = step.page_weights + (size_t)list * step.pages;
#pragma unroll 4
    for (int page = thread(); page < extent.optional; page += WIDE_THREADS)
        weights[page] = weight_of(step, references, list, page);
    const bool by_count = step.rule == KVS_RULE_QUEST;
    const float allowance = by_count ? (float)pages_past_budget(step, extent) : step.allowance;
    const Cut cut = find_cut(weights, extent.optional, allowance, by_count);

    /* From here a thread has neighbouring pages, so that the list comes out in order. */
    const int each = divide_up(extent.optional, WIDE_THREADS);
    const int first = thread() * each, end = min(first + each, extent.optional);
    int ties = 0, heavier = 0;
    for (int page = first; page < end; page++) {
        ties += __float_as_uint(weights[page]) == cut.bits;
        heavier += __float_as_uint(weights[page]) > cut.bits;
    }
    int ties_to_drop = clamped(cut.ties - (prefix_sum<WIDE_THREADS>(ties).through - ties), 0, ties);
    const int own = heavier + ties - ties_to_drop;
    const Prefix<int> kept = prefix_sum<WIDE_THREADS>(own);
    int *chosen = step.chosen + list * step.chosen_stride;
    for (int page = first, at = 1 + kept.through - own; page < end; page++) {
        const unsigned bits = __float_as_uint(weights[page]);
        if (bits > cut.bits || (bits == cut.bits && ties_to_drop-- <= 0))
            chosen[at++] = extent.first_optional + page;
    }
    if (thread()) return;
    chosen[0] = extent.first_optional - 1;
    step.chosen_rows[list] = extent.oldest_rows() + kept.total * KVS_PAGE_ROWS;
}

} // namespace

cudaError_t choose_pages(const kvs_step &step, cudaStream_t stream) {
    const dim3 grid(1 + step.pieces, step.lists, panels_of(step));
    const cudaError_t error =
        launch(KVS_FOR_TYPE(step, estimate), grid, FLASH_THREADS, stream, step);
    return error ? error : launch(choose, dim3(step.lists), WIDE_THREADS, stream, step);
}

} // namespace kvs
