/* Selectors that score whole pages from a summary of two arrays. Their Method also has
 *     score        of a page, from the product of its summary and the query terms
 *     add_weight   folds in one query head, whose score is `behind` its reference
 *     allowance    the weight that top-p may drop, or else the number of pages */
#pragma once

#include "select/selection.cuh"

namespace kvs {

template <typename Method> struct PageMethod {
    static constexpr bool ENCODES_VALUES = false;
    static constexpr int TERMS = 2;

    __device__ static void estimate(const kvs_gpu_step &step, const Piece &piece,
                                    const QueryTerms &terms, kvs_mass *of_panel) {
        const int member = first_member() + quad();
        const auto entry = [&](int page) { return optional_entry(step, piece, page); };
        const auto query = [&](int chunk) { return terms.own(chunk); };
        const auto mass = [&](int page, float qk) {
            const float score = isfinite(qk) ? Method::score(step, qk) : UNBOUNDED;
            if (member < step.group) scores_of(step, piece, member)[page] = score;
            return isfinite(qk) ? kvs_mass{score, 1} : no_mass();
        };
        qk_tiles<KVS_F16>(piece.estimator(), piece.estimators(), piece.optional,
                          TERMS * step.padded_dim, of_panel, entry, query, mass);
    }
};

/* A page is dropped if its weight has fewer bits, or is among the first `ties` with as many. */
struct Cut {
    unsigned bits;
    int ties;
};

/* Weights order like their bits, with NaN past infinity, so the cut is found a bit at a time. */
__device__ inline Cut find_cut(const float *weights, int pages, float allowance, bool by_count) {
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
        cost = prefix_sum(cost).total;
        if (cost > allowance) continue;
        bits |= bit;
        spent = cost;
    }
    const float ties = (allowance - spent) / (by_count ? 1 : __uint_as_float(bits));
    return {bits, bits < infinity ? (int)fminf(ties, (float)pages) : 0};
}

template <typename Method>
__device__ void choose_pages(const kvs_gpu_step &step, const Piece &piece) {
    /* A page's weight lies where its item's end would, and has been read when that is written. */
    float *weights = reinterpret_cast<float *>(ends_of(step, piece) + 1);
#pragma unroll 4
    for (int page = thread(); page < piece.optional; page += WIDE_THREADS) {
        float weight = 0;
        for (int member = 0; member < step.group; member++) {
            const float score = scores_of(step, piece, member)[page];
            weight = score == UNBOUNDED
                         ? INFINITY
                         : Method::add_weight(step, weight, piece.references[member] - score);
        }
        weights[page] = weight;
    }
    const Cut cut =
        find_cut(weights, piece.optional, Method::allowance(step, piece), !Method::TOP_P);
    ListWriter writer = {step, piece};
    for (int first = 0, ties = cut.ties; first < piece.optional; first += WIDE_THREADS) {
        const int page = first + thread();
        const bool inside = page < piece.optional;
        const unsigned bits = inside ? __float_as_uint(weights[page]) : 0;
        const Prefix<int> tied = prefix_sum(int(bits == cut.bits));
        const bool reads = inside && (bits > cut.bits || (bits == cut.bits && tied.through > ties));
        writer.append(page, reads ? UINT64_MAX : 0);
        ties -= tied.total;
    }
    writer.close();
}

inline kvs_gpu_sizes page_sizes(const kvs_gpu_step *step) {
    return {0, array_bytes(step), 0, 0, false};
}

template <typename Method>
constexpr kvs_gpu_selector PAGE_SELECTOR = {page_sizes, launch_update<Method>,
                                            launch_select<Method, false, choose_pages<Method>>};

} // namespace kvs
