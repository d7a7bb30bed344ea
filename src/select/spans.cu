/* Shares a step's scratch and pieces out among the sequences, by their lengths. The host cannot,
 * since a graph replays at lengths that it never sees. */
#include "select/selection.cuh"

namespace kvs {
namespace {

/* The oldest and the newest page are always read. */
__device__ kvs_span wanted_span(const kvs_gpu_step &step, int sequence) {
    kvs_span span = {};
    span.fallback = KVS_FALLBACK_SHORT;
    if (sequence >= step.batch.sequences) return span;
    const Window window(step, sequence);
    if (window.visible() <= max(2 * KVS_PAGE_ROWS, step.policy.budget)) return span;
    span.first_optional = window.start / KVS_PAGE_ROWS + 1;
    span.optional = (window.length - 1) / KVS_PAGE_ROWS - span.first_optional;
    span.fallback = KVS_FALLBACK_FLAT;
    return span;
}

__device__ int pages_of(const kvs_span &span) { return span.optional ? span.optional + 1 : 0; }

__global__ __launch_bounds__(WIDE_THREADS) void plan_spans(kvs_gpu_step step) {
    const int sequences = step.batch.sequences;
    int own = 0;
    for (int i = thread(); i < sequences; i += WIDE_THREADS) own += pages_of(wanted_span(step, i));
    const int all_pages = min(prefix_sum(own).total, step.scratch_pages);

    int pages_before = 0, pieces_before = 0;
    for (int first = 0; first < sequences; first += WIDE_THREADS) {
        const int sequence = first + thread();
        kvs_span span = wanted_span(step, sequence);
        const Prefix<int> pages = prefix_sum(pages_of(span));
        span.first_page = pages_before + pages.through - pages_of(span);
        if (span.optional && pages_before + pages.through > step.scratch_pages) {
            span = {};
            span.fallback = KVS_FALLBACK_OVERFLOW;
        }
        if (span.optional) {
            const int share = (int)((int64_t)pages_of(span) * step.wave_pieces / all_pages);
            span.pieces =
                clamped(share, 1, min(KVS_MOST_PIECES, span.optional / KVS_FLASH_WARPS + 1));
        }
        const Prefix<int> pieces = prefix_sum(span.pieces);
        span.first_piece = pieces_before + pieces.through - span.pieces;
        for (int i = 0; i < span.pieces; i++) step.owners[span.first_piece + i] = sequence;
        if (sequence < sequences) step.spans[sequence] = span;
        pages_before += pages.total;
        pieces_before += pieces.total;
    }
    for (int i = pieces_before + thread(); i < step.most_pieces; i += WIDE_THREADS)
        step.owners[i] = -1;
}

} // namespace

kvs_outcome launch_spans(const kvs_gpu_step *step) {
    return launch(plan_spans, dim3(1), WIDE_THREADS, *step);
}

} // namespace kvs
