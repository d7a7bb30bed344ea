/* skim with a proof that each query head left out at most `certify` of its mass, by a bound on
 * each row's logit.
 *
 * A key is base + step * (c + r), where c is its code and r the rest. The scan rounds p = q * step
 * to u n + d, with n in bytes and no number of d above u / 2. A page stores R, its longest r, and
 * C, its largest sum of codes. Then
 *
 *     q.k = q.base + u (n.c) + d.c + p.r <= q.base + u (n.c) + u C / 2 + |p| R
 *
 * A soft-cap only rises, and exp is taken by its chords, which lie above it. With U the sum of
 * those bounds over the unread rows, widened for rounding, and Z the exact mass of the rows that
 * were read, the share left out is at most U / (Z + U). 8-bit codes double the scan and read about
 * as much. */
#include <string.h>

#include "kernels/panels.h"
#include "select/skim.h"

/* A head's first round counts on the estimated mass of the rows that it is about to read. One whose
 * certificate then fails goes by the mass that it has read, and after that reads all. */
enum { ROUND_HOPEFUL, ROUND_SURE, ROUND_ALL };
static const float hopeful_share = 0.8F;

typedef struct certify {
    kvs_skim skim;
    float longest_query, longest_pinned_key;
    float *longest_keys; /* [splits] */
    double *unread;      /* [splits][lanes] bounds on the unread rows' weight */
    float *strip;        /* [KVS_STRIP][padded dim] */
    double proved;
    size_t sampled_bytes;
} certify;

static void take(const kvs_choice *choice, kvs_arena *lasting, kvs_arena *scratch) {
    certify *own = choice->state;
    const size_t splits = choice->step->candidates.splits;
    kvs_skim_take(choice, lasting, scratch, true);
    KVS_TAKE(lasting, own->strip, (size_t)KVS_STRIP * own->skim.shape.dim);
    KVS_TAKE(lasting, own->longest_keys, splits);
    KVS_TAKE(lasting, own->unread, splits * own->skim.lanes);
}

static float longest_row(const float *rows, int count, int dim) {
    float longest = 0;
    for (; count--; rows += dim) longest = fmaxf(longest, kvs_dot(rows, rows, dim));
    return sqrtf(longest);
}

static float longest_pinned_key(const kvs_choice *choice) {
    const kvs_pages *pages = &choice->step->pinned;
    float longest = 0, *numbers = ((const certify *)choice->state)->strip;
    for (const kvs_item *item = pages->items; item < pages->items + pages->count; item++) {
        for (uint64_t left = item->rows; left;) {
            const kvs_place place = kvs_place_of(pages->view, item->slot);
            const uint8_t *at[KVS_STRIP];
            for (int i = 0, row = 0; i < KVS_STRIP; i++, left &= left - 1) {
                if (left) row = __builtin_ctzll(left);
                at[i] = kvs_row_at(pages->view, place, KVS_KEYS, row);
            }
            const kvs_rows keys = {at, choice->head * pages->view->key_head_stride, KVS_STRIP,
                                   pages->view->key_width, .type = pages->view->key_type};
            choice->call->kernels->of_type[keys.type].dequantise(&keys, numbers);
            longest = fmaxf(longest, longest_row(numbers, KVS_STRIP, (int)kvs_padded(keys.dim)));
        }
    }
    return longest;
}

/* The most, in nats, that rounding can add to the odds of the unread rows against the read. */
static float rounding_of(const kvs_choice *choice) {
    const kvs_call *call = choice->call;
    const certify *own = choice->state;
    const kvs_skim *skim = &own->skim;
    float key = own->longest_pinned_key, reference = 0;
    for (int split = 0; split < choice->step->candidates.splits; split++)
        key = fmaxf(key, own->longest_keys[split]);
    for (int lane = 0; lane < call->group; lane++)
        reference = fmaxf(reference, fabsf(skim->references[lane]));
    /* For a logit in the scan and one in attention, whose queries are 16-bit on quantised keys. */
    float products = (float)(skim->shape.dim + 64) * 0x1p-22F;
    if (kvs_is_quantised(call->view.key_type)) products += sqrtf((float)skim->shape.dim) * 0x1p-15F;
    /* The sum of the weights is rounded a few times for each tile of 16 rows or more. */
    const float sums = (float)choice->step->queries.length * 0x1p-25F + 0x1p-10F;
    return products * own->longest_query * key + (reference + call->batch.softcap) * 0x1p-18F +
           sums;
}

/* The largest share that any lane can have left out. */
static double bound_of(const kvs_choice *choice) {
    const certify *own = choice->state;
    const double rounding = rounding_of(choice);
    double most = 0;
    for (int lane = 0; lane < choice->call->group; lane++) {
        double odds = 0;
        for (int split = 0; split < choice->step->candidates.splits; split++)
            odds += own->unread[split * own->skim.lanes + lane];
        odds *= exp(rounding + own->skim.references[lane] - kvs_mass_read(choice, lane));
        if (!isfinite(odds)) return 1;
        most = fmax(most, odds / (1 + odds));
    }
    return most;
}

/* The weight that a lane may leave unread, if the unread rows now have this mass. */
static float allowance_at(const kvs_choice *choice, float mass) {
    const kvs_skim *skim = choice->state;
    const double share = choice->step->settings->certify;
    const float trust = skim->round == ROUND_HOPEFUL ? hopeful_share : 0;
    return (float)(share / (1 - share)) * (1 + trust * mass);
}

static float allowance_of(const kvs_choice *choice, int lane) {
    return allowance_at(choice, kvs_skim_mass(choice, lane)) * expf(-rounding_of(choice));
}

/* On real models a proof needs most rows in most heads, so a sample of pages often saves the scan.
 * If the sample misses a dominant key, the head only reads more than it had to. */
static bool sample_is_flat(const kvs_choice *choice) {
    enum { MOST_SAMPLES = 16, LANE_FLOATS = MOST_SAMPLES * KVS_PAGE };
    const kvs_skim *skim = choice->state;
    const kvs_pages *pages = &choice->step->candidates;
    if (!kvs_skim_is_flat(pages, pages->rows)) return false; /* not even if it needed all */
    const int samples = kvs_min(3 + pages->count / 64, MOST_SAMPLES), group = choice->call->group;
    const float pages_per_sample = (float)pages->count / (float)samples;
    ((certify *)choice->state)->sampled_bytes = samples * skim->shape.bytes;
    const uint8_t *entries[MOST_SAMPLES + KVS_SCAN_AHEAD];
    uint64_t rows[MOST_SAMPLES + KVS_SCAN_AHEAD];
    for (int i = 0; i < samples + KVS_SCAN_AHEAD; i++) {
        const kvs_item *item = &pages->items[(2 * (i % samples) + 1) * pages->count / samples / 2];
        const kvs_index *index = choice->step->index;
        entries[i] = kvs_index_entry(index, choice->head, kvs_index_page(index, item->slot));
        rows[i] = item->rows;
    }
    for (int first = 0; first < group; first += KVS_QUAD) {
        _Alignas(KVS_CACHE_LINE) float at[KVS_QUAD * LANE_FLOATS];
        float masses[KVS_QUAD];
        const kvs_weights weights = {at, LANE_FLOATS, kvs_min(KVS_QUAD, group - first), samples,
                                     skim->shape.rows};
        kvs_skim_scan(choice, entries, rows, first, &weights, masses);
        for (int lane = 0; lane < weights.lanes; lane++) {
            const kvs_bins bins = {allowance_at(choice, masses[lane] * pages_per_sample) /
                                       pages_per_sample,
                                   (size_t)samples * weights.page_rows};
            kvs_histogram histogram;
            double needed;
            kvs_tally(choice->call->kernels, bins, at + (size_t)lane * LANE_FLOATS, samples,
                      weights.page_rows, &histogram);
            kvs_histogram_limit(bins, &histogram, &needed);
            if (kvs_skim_is_flat(pages, needed * pages_per_sample)) return true;
        }
    }
    return false;
}

static void open_head(const kvs_choice *choice, int round) {
    certify *own = choice->state;
    kvs_skim *skim = &own->skim;
    const double bound =
        round != ROUND_HOPEFUL && skim->plan == KVS_SKIM_CUTS ? bound_of(choice) : 0;
    if (round != ROUND_HOPEFUL && bound <= choice->step->settings->certify) {
        own->proved = fmax(own->proved, bound);
        skim->plan = KVS_SKIM_READS_NONE;
        skim->round = round;
        return;
    }
    kvs_skim_open(choice, round);
    if (round == ROUND_ALL) skim->plan = KVS_SKIM_READS_ALL;
    if (round != ROUND_HOPEFUL || skim->plan != KVS_SKIM_CUTS) return;
    if (sample_is_flat(choice)) {
        skim->plan = KVS_SKIM_READS_ALL;
        return;
    }
    own->longest_query = longest_row(skim->queries, choice->call->group, skim->shape.dim);
    own->longest_pinned_key = longest_pinned_key(choice);
}

static void score(const kvs_choice *choice, kvs_list *list) {
    const certify *own = choice->state;
    kvs_skim_score(choice, list);
    if (own->skim.round != ROUND_HOPEFUL || own->skim.plan != KVS_SKIM_CUTS) return;
    float longest = 0;
    for (int first = 0; first < list->count; first += KVS_PAGE) {
        const uint8_t *entries[KVS_PAGE + KVS_ENTRIES_AHEAD];
        for (int i = kvs_list_entries(choice, list, first, entries); i--;) {
            const float length = kvs_errors_of(&own->skim.shape, entries[i])->length;
            if (length > longest) longest = length;
        }
    }
    own->longest_keys[list->split] = longest;
}

static void tally(const kvs_choice *choice, kvs_list *list) {
    const kvs_skim *skim = choice->state;
    for (int lane = 0; skim->plan == KVS_SKIM_CUTS && lane < skim->cuts; lane++)
        kvs_skim_tally(choice, list, lane, allowance_of(choice, lane));
}

static void cut(const kvs_choice *choice) {
    const kvs_skim *skim = choice->state;
    for (int lane = 0; skim->plan == KVS_SKIM_CUTS && lane < skim->cuts; lane++)
        kvs_skim_cut(choice, lane, allowance_of(choice, lane), ldexpf(1, KVS_MOST_WEIGHT - 1));
}

static void emit(const kvs_choice *choice, kvs_list *list) {
    const certify *own = choice->state;
    if (!kvs_skim_choose(choice, list)) return;
    double *sums = own->unread + (size_t)list->split * own->skim.lanes;
    memset(sums, 0, own->skim.lanes * sizeof *sums);
    for (int lane = 0; lane < choice->call->group; lane += KVS_QUAD) {
        float by_page[KVS_PAGE][KVS_QUAD];
        for (int first = 0; first < list->count; first += KVS_PAGE)
            kvs_skim_weigh_unread(choice, list, lane, first, by_page, sums + lane);
    }
}

static void close_head(const kvs_choice *choice) {
    kvs_counters *counters = &choice->call->context->counters;
    const certify *own = choice->state;
    counters->certified_bound = fmax(counters->certified_bound, own->proved);
    counters->bytes_read += own->sampled_bytes;
}

const kvs_selector kvs_select_certify = {.summary = &kvs_format_certified_codes,
                                         .state_bytes = sizeof(certify),
                                         .take = take,
                                         .more_rounds = ROUND_ALL,
                                         .open = open_head,
                                         .score = score,
                                         .tally = tally,
                                         .cut = cut,
                                         .emit = emit,
                                         .close = close_head};
