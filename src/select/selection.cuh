/* What selectors share. A Method is a struct of constants and device functions:
 *     TOP_P            whether it cuts by softmax mass, or else by rank
 *     ENCODES_VALUES   whether encode reads the values too
 *     encode           builds a page's entry
 *     TERMS            how many of an entry's arrays the query multiplies
 *     query_term       the factor for one of them, from a number of the scaled query
 *     estimate         scores one warp's share of a list's optional pages */
#pragma once

#include <initializer_list>

#include "select/update.cuh"

namespace kvs {

extern const kvs_gpu_selector moira_selector, quest_selector, skim_selector, vestige_selector;

/* Gives each sequence its span. */
kvs_outcome launch_spans(const kvs_gpu_step *step);

constexpr int CHUNKS_AT_ONCE = 4; /* whose loads are in flight together */

/* A page score of this is no estimate, and its page is always read. */
constexpr float UNBOUNDED = INFINITY;

/* The pinned rows', and then each piece's. */
__device__ inline kvs_mass *masses_of(const kvs_gpu_step &step, const Extent &extent, int member) {
    return step.masses + (extent.own_pieces(step) + extent.list) * step.group +
           member * (1 + extent.pieces);
}

/* [optional], in log2. */
__device__ inline float *scores_of(const kvs_gpu_step &step, const Extent &extent, int member) {
    return step.scores + extent.own_pages(step) * step.group + (size_t)member * extent.optional;
}

__device__ inline uint8_t *optional_entry(const kvs_gpu_step &step, const Extent &extent,
                                          int page) {
    return entry_at(step, slot_of(step, extent, extent.start_of(page)), extent.head);
}

/* One of `count` parts of a list's optional pages, for a thread block. A grid's y is the KV head.
 */
struct Piece : Extent {
    int number, first, end;
    float *references =
        nullptr; /* [group] log2 of a head's whole mass for top-p, or else its best score */

    /* All of them. */
    __device__ Piece(const kvs_gpu_step &step, int sequence)
        : Extent(step, sequence * step.view.heads + (int)blockIdx.y), number(0), first(0),
          end(optional) {}

    /* Only those of the piece that has this place among all the sequences'. */
    __device__ void narrow(int place) {
        const int each = divide_up(optional, pieces);
        number = place - first_piece;
        first = min(number * each, optional);
        end = min(first + each, optional);
    }

    /* Among the warps that estimate the list. */
    __device__ int estimator() const { return number * KVS_FLASH_WARPS + warp(); }
    __device__ int estimators() const { return pieces * KVS_FLASH_WARPS; }
};

/* One of `warps` takes its tiles of `count` rows of keys or summaries. It sums the masses
 * that weigh(row, product) gives for head quad(). */
template <kvs_type TYPE, typename Row, typename Terms, typename Weigh>
__device__ inline void qk_tiles(int own, int warps, int count, int dim, kvs_mass *of_panel,
                                Row row_at, Terms terms, Weigh weigh) {
    kvs_mass mass = no_mass();
    for (int first = own * TILE_ROWS; first < count; first += warps * TILE_ROWS) {
        const uint8_t *rows[2] = {row_at(min(first + quad(), count - 1)),
                                  row_at(min(first + 8 + quad(), count - 1))};
        Dots<TYPE> dots;
        for (int chunk = 0; chunk * KVS_CHUNK_COLUMNS < dim; chunk += CHUNKS_AT_ONCE) {
            uint4 loaded[2][CHUNKS_AT_ONCE];
            const int column = chunk * KVS_CHUNK_COLUMNS + quad_lane() * LOAD_COLUMNS;
            load_row<KVS_CHUNK_COLUMNS>(rows[0], column, dim, loaded[0]);
            load_row<KVS_CHUNK_COLUMNS>(rows[1], column, dim, loaded[1]);
#pragma unroll
            for (int i = 0; i < CHUNKS_AT_ONCE; i++) {
                if ((chunk + i) * KVS_CHUNK_COLUMNS >= dim) break;
                dots.add(Dots<TYPE>::operand(terms(chunk + i)), loaded[0][i], loaded[1][i]);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (first + own_row(i) < count)
                mass = joined(mass, weigh(first + own_row(i), dots.get(i)));
        }
    }
    mass = mass_of_lanes<1, QUAD>(mass);
    if (quad_lane() == 0) of_panel[quad()] = mass;
}

template <kvs_type TYPE>
__device__ inline void weigh_fixed_rows(const kvs_gpu_step &step, const Extent &extent,
                                        kvs_mass *of_panel) {
    const int oldest = extent.oldest_rows(),
              rows = extent.visible() - extent.optional * KVS_PAGE_ROWS;
    const auto key = [&](int row) {
        const int position = row < oldest ? extent.start + row : extent.length - rows + row;
        return key_at(step.view, slot_of(step, extent, position), extent.head);
    };
    const auto query = [&](int chunk) {
        return load_query(step, extent, first_member() + quad(), chunk * QUAD + quad_lane());
    };
    const auto mass = [&](int, float qk) {
        return kvs_mass{logit_of(step, step.batch.scale * qk), 1};
    };
    qk_tiles<TYPE>(warp(), KVS_FLASH_WARPS, rows, step.view.key_width, of_panel, key, query, mass);
}

/* A panel's factors for the f16 arrays of an entry. The padding spreads quads over the banks. */
struct QueryTerms {
    uint4 loads[KVS_PANEL_HEADS][2 * KVS_CUDA_MAX_WIDTH / LOAD_COLUMNS + QUAD];

    template <kvs_type TYPE, typename Method>
    __device__ void fill(const kvs_gpu_step &step, const Extent &extent) {
        const int count = step.padded_dim / LOAD_COLUMNS;
        for (int i = thread(); i < KVS_PANEL_HEADS * Method::TERMS * count; i += FLASH_THREADS) {
            const int head = i % KVS_PANEL_HEADS, load = i / KVS_PANEL_HEADS;
            const uint4 query = load_query(step, extent, first_member() + head, load % count);
            const auto term = [&](float q) {
                return Method::query_term(step.batch.scale * q, load / count);
            };
            const auto word = [&](unsigned pair) {
                return to_pair<KVS_F16>(term(from_pair<TYPE>(pair).x),
                                        term(from_pair<TYPE>(pair).y));
            };
            loads[head][load] = {word(query.x), word(query.y), word(query.z), word(query.w)};
        }
        __syncthreads();
    }

    __device__ uint4 own(int chunk) const { return loads[quad()][chunk * QUAD + quad_lane()]; }
};

/* Under top-p, the first thread blocks take the exact mass of each list's pinned rows. Each other
 * takes a piece. */
template <kvs_type TYPE, typename Method>
__global__ __launch_bounds__(FLASH_THREADS, KVS_RESIDENT_PIECES) void estimate(kvs_gpu_step step) {
    __shared__ QueryTerms terms;
    __shared__ kvs_mass masses[KVS_FLASH_WARPS][KVS_PANEL_HEADS];
    const int place = (int)blockIdx.x - (Method::TOP_P ? step.batch.sequences : 0);
    const bool pinned = place < 0;
    const int sequence = pinned ? (int)blockIdx.x : step.owners[place];
    if (sequence < 0) return;
    Piece piece(step, sequence);
    if (!piece.optional) return;
    if (pinned) {
        weigh_fixed_rows<TYPE>(step, piece, masses[warp()]);
    } else {
        piece.narrow(place);
        terms.fill<TYPE, Method>(step, piece);
        Method::estimate(step, piece, terms, masses[warp()]);
    }
    __syncthreads();
    const int member = first_member() + thread();
    if (thread() >= KVS_PANEL_HEADS || member >= step.group) return;
    kvs_mass mass = pinned ? sink_mass(step, piece.head * step.group + member) : no_mass();
    for (const auto &own : masses) mass = joined(mass, own[thread()]);
    masses_of(step, piece, member)[pinned ? 0 : 1 + piece.number] = mass;
}

using Stage = void(const kvs_gpu_step &, const Piece &);

template <bool TOP_P, bool IN_PIECES, Stage *STAGE>
__global__ __launch_bounds__(WIDE_THREADS, KVS_RESIDENT_PIECES) void choose(kvs_gpu_step step) {
    __shared__ float references[KVS_MAX_QUERY_HEADS];
    const int sequence = IN_PIECES ? step.owners[blockIdx.x] : (int)blockIdx.x;
    if (sequence < 0) return;
    Piece piece(step, sequence);
    if (!piece.optional) return;
    if (IN_PIECES) piece.narrow((int)blockIdx.x);
    piece.references = references;
    for (int member = warp(); member < step.group; member += WIDE_WARPS) {
        const kvs_mass *masses = masses_of(step, piece, member);
        const kvs_mass mass = mass_of_array(masses + !TOP_P, piece.pieces + TOP_P);
        if (lane() == 0) references[member] = TOP_P ? mass.top + log2f(mass.sum) : mass.top;
    }
    __syncthreads();
    STAGE(step, piece);
}

/* Estimates, and then runs each stage of the choice on a list whole or in its pieces. */
template <typename Method, bool IN_PIECES, Stage *...STAGES>
kvs_outcome launch_select(const kvs_gpu_step *step) {
    const int sequences = step->batch.sequences, heads = step->view.heads;
    kvs_outcome outcome = launch_spans(step);
    if (!outcome.status)
        outcome =
            launch(KVS_FOR_TYPE(step, estimate, Method),
                   dim3((Method::TOP_P ? sequences : 0) + step->most_pieces, heads, step->panels),
                   FLASH_THREADS, *step);
    const dim3 grid(IN_PIECES ? step->most_pieces : sequences, heads);
    for (const auto kernel : {choose<Method::TOP_P, IN_PIECES, STAGES>...}) {
        if (!outcome.status) outcome = launch(kernel, grid, WIDE_THREADS, *step);
    }
    return outcome;
}

/* Writes a list's items in order. Its first is the oldest page, and `earlier` are other pieces'. */
struct ListWriter {
    const kvs_gpu_step &step;
    const Extent &extent;
    kvs_listed earlier = {0, 0};

    __device__ void write(int at, int end, int page, uint64_t rows) const {
        const int position = extent.start_of(page);
        const unsigned slot = slot_of(step, extent, position);
        items_of(step, extent)[at] = {rows, position, slot, true};
        ends_of(step, extent)[at] = extent.oldest_rows() + end;
    }

    /* Each thread brings some rows of an optional page, or none. One sum counts items and rows. */
    __device__ void append(int page, uint64_t rows) {
        const Prefix<int> sums = prefix_sum(__popcll(rows) << 16 | (rows != 0));
        if (rows)
            write(earlier.items + (sums.through & 0xFFFF), earlier.rows + (sums.through >> 16),
                  page, rows);
        earlier = {earlier.items + (sums.total & 0xFFFF), earlier.rows + (sums.total >> 16)};
    }

    /* For the last piece. */
    __device__ void close() const {
        if (thread()) return;
        write(0, 0, -1, UINT64_MAX << extent.start % KVS_PAGE_ROWS);
        step.listed[extent.list] = {1 + earlier.items, extent.oldest_rows() + earlier.rows};
    }
};

} // namespace kvs
