#include "recall/skim.h"

#include <math.h>
#include <string.h>

#include "attend/merge.h"
#include "recall/certify.h"
#include "recall/recall.h"

/* Past this share of its rows, a head is read faster whole. A gathered row costs nearly two
 * streamed ones, and the scan a quarter of one. */
static const float flat_share = 0.4F;
/* The mean of the scan's chords over the exponential that they follow. */
static const float log_chord_excess = 0.0399F;
/* Of the estimated mass, what a certificate's first round counts on. */
static const float hopeful_share = 0.8F;

static int padded_group(const kvs_call *call) { return kvs_round_up(call->group, KVS_QUAD); }

void kvs_skim_take(kvs_arena *arena, const kvs_call *call, int most_pages, kvs_skim *skim) {
    const size_t lanes = padded_group(call), pages = most_pages;
    const int page_rows = kvs_round_up(kvs_min(call->view.block_tokens, KVS_TILE), KVS_CODE_STRIP);
    /* The extra lines keep the lanes out of one another's cache sets. */
    skim->lane_stride = pages * page_rows + (size_t)5 * KVS_CODE_STRIP;
    KVS_TAKE(arena, skim->entries, pages + KVS_STRIP);
    KVS_TAKE(arena, skim->unread, pages);
    KVS_TAKE(arena, skim->queries, lanes * kvs_padded(call->view.key_width));
    KVS_TAKE(arena, skim->references, lanes);
    KVS_TAKE(arena, skim->weights, call->group * skim->lane_stride);
    KVS_TAKE(arena, skim->shares, skim->lane_stride);
    KVS_TAKE(arena, skim->masses, lanes * kvs_divide_up(most_pages, KVS_SKIM_PIECE));
    KVS_TAKE(arena, skim->page_tails, (pages + KVS_STRIP) * KVS_QUAD);
    KVS_TAKE(arena, skim->value_sums, KVS_QUAD * kvs_padded(call->view.value_width));
}

/* Weights are relative to the mass that has been read. Returns false if that is not a number. */
static bool take_queries(const kvs_skim *skim) {
    const kvs_call *call = skim->call;
    const kvs_list *pages = skim->head->pages;
    const size_t width = kvs_padded(call->view.key_width);
    bool finite = true;
    memset(skim->queries, 0, call->group * width * sizeof *skim->queries);
    memset(skim->references, 0, padded_group(call) * sizeof *skim->references);
    for (int lane = 0; lane < call->group; lane++) {
        const int head = skim->head->number * call->group + lane;
        const float *query = (const float *)kvs_query(call, pages->block.first_query, head);
        for (int i = 0; i < call->view.key_width; i++)
            skim->queries[lane * width + i] = call->batch.scale * query[i];
        skim->references[lane] =
            kvs_partial_lse(call, pages->result + head * kvs_partial_floats(call), head);
        finite &= isfinite(skim->references[lane]);
    }
    return finite;
}

/* Lists `count` of the head's pages, evenly spread. */
static void list_pages(kvs_skim *skim, int count) {
    const kvs_skim_head *head = skim->head;
    const int all = head->pages->count;
    for (int i = 0; i < count; i++) {
        const int page = count == all ? i : (int)((2 * i + 1LL) * all / (2LL * count));
        const kvs_span *span = &head->pages->spans[page];
        skim->entries[i] = kvs_index_entry(skim->index, head->number,
                                           kvs_index_page(skim->index, span->block, span->token));
        skim->unread[i] = head->unread[page];
    }
    for (int i = count; i < count + KVS_STRIP; i++) skim->entries[i] = skim->entries[i - 1];
    skim->pages = count;
    skim->head->scanned += count;
}

static kvs_weights weights_of(const kvs_skim *skim, int first_lane, int first_page, int pages) {
    const int page_rows = skim->index->codes.rows;
    return (kvs_weights){.at = skim->weights + first_lane * skim->lane_stride +
                               (size_t)first_page * page_rows,
                         .lane_stride = skim->lane_stride,
                         .lanes = kvs_min(KVS_QUAD, skim->call->group - first_lane),
                         .pages = pages,
                         .page_rows = page_rows};
}

int kvs_skim_pieces(const kvs_skim *skim) {
    return skim->head->flat ? 0 : kvs_divide_up(skim->pages, KVS_SKIM_PIECE);
}

void kvs_skim_scan(const kvs_skim *skim, int piece) {
    const kvs_call *call = skim->call;
    const int first = piece * KVS_SKIM_PIECE, pages = kvs_min(KVS_SKIM_PIECE, skim->pages - first);
    for (int lane = 0; lane < call->group; lane += KVS_QUAD) {
        const kvs_weights weights = weights_of(skim, lane, first, pages);
        call->kernels->scan_codes(
            &(kvs_scan){.shape = &skim->index->codes,
                        .entries = skim->entries + first,
                        .rows = skim->unread + first,
                        .queries = skim->queries + (size_t)lane * skim->index->codes.width,
                        .references = skim->references + lane,
                        .softcap = call->batch.softcap},
            &weights, skim->masses + (size_t)piece * padded_group(call) + lane);
    }
}

/* Leaves unread only the lightest rows, which weigh at most the allowance together. A row of
 * allowance / rows always qualifies and one above the allowance never does, so the cut is found by
 * bisection between those, with no sort. */
static void leave_lightest(const kvs_skim *skim, const float *weights, float allowance) {
    enum { HALVINGS = 7 };
    const kvs_kernels *kernels = skim->call->kernels;
    const size_t rows = (size_t)skim->pages * skim->index->codes.rows;
    float low = 1 / (float)rows, high = 1;
    for (int i = 0; i < HALVINGS; i++) {
        const float middle = sqrtf(low * high);
        *(kernels->sum_below(weights, rows, middle * allowance) <= allowance ? &low : &high) =
            middle;
    }
    kernels->unmark_heavy(weights, skim->pages, skim->index->codes.rows, low * allowance,
                          skim->unread);
}

static int count_rows(const uint64_t *rows, int pages) {
    int count = 0;
    for (int page = 0; page < pages; page++) count += __builtin_popcountll(rows[page]);
    return count;
}

/* Takes the rows to read out of skim->unread. Returns false if a weight may have been cut off. */
static bool pick_rows(kvs_skim *skim, kvs_round round) {
    const kvs_call *call = skim->call;
    const double certify = skim->settings->certify;
    const float listed = (float)skim->pages / (float)skim->head->pages->count;
    const float trust = round == KVS_ROUND_SURE ? 0 : certify ? hopeful_share : 1;
    float totals[KVS_MAX_QUERY_HEADS];
    for (int lane = 0; lane < call->group; lane++) {
        float mass = 0;
        for (int piece = 0; piece < kvs_skim_pieces(skim); piece++)
            mass += skim->masses[(size_t)piece * padded_group(call) + lane];
        totals[lane] = listed + trust * mass;
        if (!(totals[lane] < ldexpf(1, KVS_MOST_WEIGHT - 1))) return false;
    }
    if (certify) {
        skim->head->rounding = kvs_certify_rounding(skim);
        const float odds = (float)(certify / (1 - certify)) * expf(-skim->head->rounding);
        if (!(odds > 0)) return false;
        for (int lane = 0; lane < call->group; lane++)
            leave_lightest(skim, skim->weights + lane * skim->lane_stride, odds * totals[lane]);
        return true;
    }
    for (int lane = 0; lane < call->group; lane++) totals[lane] = 1 / totals[lane];
    for (int lane = 0; lane < call->group; lane += KVS_QUAD) {
        const kvs_weights weights = weights_of(skim, lane, 0, skim->pages);
        call->kernels->mix(&weights, totals + lane, lane > 0, skim->shares);
    }
    leave_lightest(skim, skim->shares, (float)((1 - skim->settings->gamma) * call->group));
    return true;
}

void kvs_skim_probe(kvs_skim *skim, kvs_skim_head *head) {
    enum { LEAST_SAMPLE = 3, PAGES_PER_SAMPLE = 64, LEAST_PAGES = 4 * LEAST_SAMPLE };
    skim->head = head;
    if (head->pages->count < LEAST_PAGES || !take_queries(skim)) return;
    list_pages(skim, LEAST_SAMPLE + head->pages->count / PAGES_PER_SAMPLE);
    for (int i = 0; i < KVS_SCAN_AHEAD; i++)
        kvs_prefetch_bytes(skim->entries[i], skim->index->entry_bytes);
    const int rows = count_rows(skim->unread, skim->pages);
    for (int piece = 0; piece < kvs_skim_pieces(skim); piece++) kvs_skim_scan(skim, piece);
    const int unread =
        pick_rows(skim, KVS_ROUND_HOPEFUL) ? count_rows(skim->unread, skim->pages) : 0;
    head->flat = (float)(rows - unread) > flat_share * (float)rows;
}

void kvs_skim_open(kvs_skim *skim, kvs_skim_head *head, kvs_round round, kvs_sweep *sweep) {
    skim->head = head;
    head->flat = head->flat || round == KVS_ROUND_ALL || !take_queries(skim);
    if (head->flat) return;
    list_pages(skim, head->pages->count);
    if (skim->settings->certify && round == KVS_ROUND_HOPEFUL)
        head->longest_fixed_key = kvs_longest_fixed_key(head, sweep);
}

/* Under certify a tail is only a bound on the unread mass, and has no value. */
static void estimate_tails(const kvs_skim *skim) {
    const kvs_call *call = skim->call;
    const size_t width = kvs_padded(call->view.value_width);
    const bool certifies = skim->settings->certify;
    const kvs_rows means = {.at = skim->entries,
                            .offset = skim->index->codes.rest_at,
                            .ahead = skim->entries + KVS_STRIP,
                            .ahead_offset = skim->index->codes.rest_at,
                            .count = skim->pages,
                            .width = call->view.value_width,
                            .type = KVS_F16};
    for (int first = 0; first < call->group; first += KVS_QUAD) {
        const kvs_weights weights = weights_of(skim, first, 0, skim->pages);
        call->kernels->sum_marked(&weights, skim->unread, skim->page_tails);
        double sums[KVS_QUAD] = {0};
        for (size_t i = 0; i < (size_t)skim->pages * KVS_QUAD; i += KVS_QUAD) {
            for (int lane = 0; lane < KVS_QUAD; lane++) sums[lane] += skim->page_tails[i + lane];
        }
        memset(skim->value_sums, 0, KVS_QUAD * width * sizeof *skim->value_sums);
        if (!certifies)
            call->kernels->blend(&means, skim->page_tails, (float[KVS_QUAD]){0}, weights.lanes,
                                 skim->value_sums);
        for (int lane = 0; lane < weights.lanes; lane++) {
            float *tail = skim->head->tails + (first + lane) * kvs_partial_floats(call);
            tail[KVS_PARTIAL_MAX] =
                skim->references[first + lane] - (certifies ? 0 : log_chord_excess);
            tail[KVS_PARTIAL_SUM] = (float)sums[lane];
            memcpy(tail + KVS_PARTIAL_VALUES, skim->value_sums + lane * width,
                   call->view.value_width * sizeof *tail);
        }
    }
}

/* Lists the head's unread rows as chosen, but for those in `left`, which may be NULL. */
static void list_chosen(kvs_skim_head *head, const uint64_t *left) {
    for (int page = 0; page < head->pages->count; page++) {
        kvs_span span = head->pages->spans[page];
        const uint64_t unread = left ? left[page] : 0;
        span.visible = head->unread[page] & ~unread;
        head->unread[page] = unread;
        head->chosen.spans[head->chosen.count] = span;
        head->chosen.count += span.visible != 0;
    }
}

void kvs_skim_read_all(const kvs_call *call, kvs_skim_head *head) {
    for (int lane = 0; lane < call->group; lane++)
        kvs_partial_clear(call, head->tails + lane * kvs_partial_floats(call));
    head->unread_rows = 0;
    head->settled = true;
    list_chosen(head, NULL);
}

void kvs_skim_choose(kvs_skim *skim, kvs_round round) {
    kvs_skim_head *head = skim->head;
    if (head->flat || !pick_rows(skim, round)) {
        kvs_skim_read_all(skim->call, head);
        return;
    }
    estimate_tails(skim);
    head->unread_rows = count_rows(skim->unread, skim->pages);
    head->settled = !skim->settings->certify;
    list_chosen(head, skim->unread);
}

const kvs_recall kvs_recall_skim = {KVS_SUMMARY_CODES, NULL};
