/* skim: reads the rows that hold the mass, and lets each page's mean value stand for the rest.
 *
 * That tail halves the KL. Codes of 2 bits have a lower mean error for the bytes read, but in sharp
 * heads they are off by nats and lose answers. A rotation of the keys gains nothing, and nor does a
 * cut for each query head in place of one for the group's mean. */
#include "select/skim.h"

#include <string.h>

#include "select/coarse.h"

void kvs_skim_take(const kvs_choice *choice, kvs_arena *lasting, kvs_arena *scratch,
                   bool certified) {
    const kvs_call *call = choice->call;
    const kvs_pages *pages = &choice->step->candidates;
    const size_t splits = pages->splits, capacity = kvs_split_capacity(pages);
    kvs_skim *skim = choice->state;
    skim->shape = kvs_code_shape_of(pages->view, certified);
    skim->lanes = kvs_round_up(call->group, KVS_QUAD);
    skim->cuts = certified ? call->group : 1;
    /* The extra lines keep the lanes out of one another's cache sets. */
    skim->lane_stride = capacity * skim->shape.rows + (size_t)5 * KVS_CODE_STRIP;
    KVS_TAKE(lasting, skim->queries, (size_t)skim->lanes * skim->shape.dim);
    KVS_TAKE(lasting, skim->references, skim->lanes);
    KVS_TAKE(lasting, skim->unread, splits * capacity);
    KVS_TAKE(scratch, skim->weights, splits * (call->group + 1) * skim->lane_stride);
    KVS_TAKE(scratch, skim->masses, splits * skim->lanes);
    KVS_TAKE(scratch, skim->histograms, splits * skim->cuts);
    KVS_TAKE(scratch, skim->limits, skim->cuts);
    KVS_TAKE(scratch, skim->value_sums, splits * KVS_QUAD * kvs_padded(call->view.value_width));
}

void kvs_skim_open(const kvs_choice *choice, int round) {
    kvs_skim *skim = choice->state;
    skim->plan = KVS_SKIM_CUTS;
    skim->round = round;
    memset(skim->queries, 0, sizeof(float) * skim->lanes * skim->shape.dim);
    memset(skim->references, 0, skim->lanes * sizeof(float));
    for (int lane = 0; lane < choice->call->group; lane++) {
        kvs_scale_query(choice, lane, skim->queries + (size_t)lane * skim->shape.dim,
                        skim->shape.dim);
        skim->references[lane] = kvs_mass_read(choice, lane);
        if (!isfinite(skim->references[lane])) skim->plan = KVS_SKIM_READS_ALL;
    }
}

/* Of up to KVS_QUAD lanes from `lane`, in up to `pages` of the list's pages from `first`. */
static kvs_weights weights_of(const kvs_choice *choice, const kvs_list *list, int lane, int first,
                              int pages) {
    const kvs_skim *skim = choice->state;
    const size_t lanes_before = (size_t)list->split * (choice->call->group + 1) + lane;
    return (kvs_weights){.at = skim->weights + lanes_before * skim->lane_stride +
                               (size_t)first * skim->shape.rows,
                         .lane_stride = skim->lane_stride,
                         .lanes = kvs_min(KVS_QUAD, choice->call->group - lane),
                         .pages = kvs_min(pages, list->count - first),
                         .page_rows = skim->shape.rows};
}

static uint64_t *unread_of(const kvs_choice *choice, const kvs_list *list) {
    const kvs_skim *skim = choice->state;
    return skim->unread + (size_t)list->split * kvs_split_capacity(list->pages);
}

void kvs_skim_scan(const kvs_choice *choice, const uint8_t *const *entries, const uint64_t *rows,
                   int lane, const kvs_weights *weights, float masses[KVS_QUAD]) {
    const kvs_skim *skim = choice->state;
    const kvs_scan scan = {.shape = &skim->shape,
                           .entries = entries,
                           .rows = rows,
                           .queries = skim->queries + (size_t)lane * skim->shape.dim,
                           .references = skim->references + lane,
                           .softcap = choice->call->batch.softcap};
    choice->call->kernels->scan_codes(&scan, weights, masses);
}

void kvs_skim_score(const kvs_choice *choice, kvs_list *list) {
    const kvs_call *call = choice->call;
    const kvs_skim *skim = choice->state;
    uint64_t *unread = unread_of(choice, list);
    for (int i = 0; !skim->round && i < list->count; i++)
        unread[i] = list->pages->items[kvs_page_of(list, i)].rows;
    if (skim->plan != KVS_SKIM_CUTS) return;
    float *masses =
        memset(skim->masses + (size_t)list->split * skim->lanes, 0, skim->lanes * sizeof *masses);
    for (int first = 0; first < list->count; first += KVS_PAGE) {
        const uint8_t *entries[KVS_PAGE + KVS_ENTRIES_AHEAD];
        kvs_list_entries(choice, list, first, entries);
        for (int i = 0; !choice->head && !first && i < KVS_SCAN_AHEAD; i++)
            kvs_prefetch_bytes(entries[i], skim->shape.bytes);
        for (int lane = 0; lane < call->group; lane += KVS_QUAD) {
            const kvs_weights weights = weights_of(choice, list, lane, first, KVS_PAGE);
            float mass[KVS_QUAD];
            kvs_skim_scan(choice, entries, unread + first, lane, &weights, mass);
            for (int i = 0; i < KVS_QUAD; i++) masses[lane + i] += mass[i];
        }
    }
    list->summary_bytes += skim->shape.bytes * list->count;
}

float kvs_skim_mass(const kvs_choice *choice, int lane) {
    const kvs_skim *skim = choice->state;
    float mass = 0;
    for (int split = 0; split < choice->step->candidates.splits; split++)
        mass += skim->masses[split * skim->lanes + lane];
    return mass;
}

static float *weights_of_cut(const kvs_choice *choice, const kvs_list *list, int cut) {
    const kvs_skim *skim = choice->state;
    return weights_of(choice, list, skim->shape.certified ? cut : choice->call->group, 0, 0).at;
}

void kvs_skim_tally(const kvs_choice *choice, const kvs_list *list, int cut, float allowance) {
    const kvs_skim *skim = choice->state;
    kvs_tally(choice->call->kernels, (kvs_bins){allowance, list->pages->rows},
              weights_of_cut(choice, list, cut), list->count, skim->shape.rows,
              &skim->histograms[cut * list->pages->splits + list->split]);
}

void kvs_skim_cut(const kvs_choice *choice, int cut, float allowance, float saturated) {
    kvs_skim *skim = choice->state;
    const kvs_pages *pages = &choice->step->candidates;
    kvs_histogram sum = {{0}};
    for (int split = 0; split < pages->splits; split++) {
        for (int bin = 0; bin < KVS_BINS; bin++)
            sum.masses[bin] += skim->histograms[cut * pages->splits + split].masses[bin];
    }
    double rows;
    skim->limits[cut] =
        fminf(kvs_histogram_limit((kvs_bins){allowance, pages->rows}, &sum, &rows), saturated);
    if (!(allowance > 0) || kvs_skim_is_flat(pages, rows)) skim->plan = KVS_SKIM_READS_ALL;
}

bool kvs_skim_choose(const kvs_choice *choice, const kvs_list *list) {
    const kvs_skim *skim = choice->state;
    const size_t bytes = list->count * sizeof(uint64_t);
    uint64_t *masks = kvs_masks(list->pages, list->split, choice->head),
             *unread = unread_of(choice, list);
    memcpy(masks, unread, bytes);
    if (skim->plan == KVS_SKIM_READS_ALL) memset(unread, 0, bytes);
    for (int cut = 0; skim->plan == KVS_SKIM_CUTS && cut < skim->cuts; cut++)
        choice->call->kernels->unmark_heavy(weights_of_cut(choice, list, cut), list->count,
                                            skim->shape.rows, skim->limits[cut], unread);
    for (int i = 0; i < list->count; i++) masks[i] &= ~unread[i];
    return skim->plan == KVS_SKIM_CUTS;
}

void kvs_skim_weigh_unread(const kvs_choice *choice, const kvs_list *list, int lane, int first,
                           float by_page[KVS_PAGE][KVS_QUAD], double sums[KVS_QUAD]) {
    const kvs_weights weights = weights_of(choice, list, lane, first, KVS_PAGE);
    choice->call->kernels->sum_marked(&weights, unread_of(choice, list) + first, by_page[0]);
    for (int page = 0; page < weights.pages; page++) {
        for (int i = 0; i < KVS_QUAD; i++) sums[i] += by_page[page][i];
    }
}

/* ---- With gamma: one cut, of each row's share of the mass summed over the group ---- */

static void take(const kvs_choice *choice, kvs_arena *lasting, kvs_arena *scratch) {
    kvs_skim_take(choice, lasting, scratch, false);
}

static const kvs_item *sampled_page(const kvs_choice *choice, int sample) {
    const kvs_pages *pages = &choice->step->candidates;
    return &pages->items[(pages->count - 1) * sample / (KVS_COARSE_SAMPLES - 1)];
}

static const uint8_t *sampled_entry(const kvs_choice *choice, int sample) {
    const kvs_index *index = choice->step->index;
    return kvs_index_entry(index, choice->head,
                           kvs_index_page(index, sampled_page(choice, sample)->slot));
}

static bool is_coarse(const kvs_choice *choice, int sample, int lane) {
    const kvs_skim *skim = choice->state;
    const int dim = skim->shape.dim;
    const uint16_t *scales = (const uint16_t *)sampled_entry(choice, sample) + dim;
    const float *query = skim->queries + (size_t)lane * dim;
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int i = 0; i < dim; i++) {
        /* A scale is positive and finite, so it needs no branch to convert. */
        const float step = query[i] * (kvs_float_from_bits((uint32_t)scales[i] << 13) * 0x1p112F);
        squares += step * step;
    }
    return squares > KVS_COARSE_SQUARES;
}

static void open_head(const kvs_choice *choice, int round) {
    kvs_skim_open(choice, round);
    for (int lane = 0; lane < choice->call->group; lane++) {
        int coarse = 0;
        for (int i = 0; i < KVS_COARSE_SAMPLES; i++) coarse += is_coarse(choice, i, lane);
        if (coarse > KVS_COARSE_SAMPLES / 2) ((kvs_skim *)choice->state)->plan = KVS_SKIM_READS_ALL;
    }
}

static float allowance_of(const kvs_choice *choice) {
    return (float)((1 - choice->step->settings->gamma) * choice->call->group);
}

static float share_of_weight(const kvs_choice *choice, int lane) {
    return 1 / (1 + kvs_skim_mass(choice, lane));
}

static void tally(const kvs_choice *choice, kvs_list *list) {
    if (((const kvs_skim *)choice->state)->plan != KVS_SKIM_CUTS) return;
    for (int lane = 0; lane < choice->call->group; lane += KVS_QUAD) {
        const kvs_weights weights = weights_of(choice, list, lane, 0, list->count);
        float factors[KVS_QUAD];
        for (int i = 0; i < weights.lanes; i++) factors[i] = share_of_weight(choice, lane + i);
        choice->call->kernels->mix(&weights, factors, lane > 0, weights_of_cut(choice, list, 0));
    }
    kvs_skim_tally(choice, list, 0, allowance_of(choice));
}

static void cut(const kvs_choice *choice) {
    if (((const kvs_skim *)choice->state)->plan != KVS_SKIM_CUTS) return;
    float least = 1;
    for (int lane = 0; lane < choice->call->group; lane++)
        least = fminf(least, share_of_weight(choice, lane));
    kvs_skim_cut(choice, 0, allowance_of(choice), ldexpf(least, KVS_MOST_WEIGHT - 1));
}

static void emit(const kvs_choice *choice, kvs_list *list) {
    const kvs_call *call = choice->call;
    const kvs_skim *skim = choice->state;
    if (!kvs_skim_choose(choice, list)) return;
    const size_t dim = kvs_padded(call->view.value_width);
    const uint8_t *entries[KVS_PAGE + KVS_ENTRIES_AHEAD];
    kvs_rows means = {.at = entries,
                      .offset = skim->shape.rest_at,
                      .ahead = entries + KVS_STRIP,
                      .ahead_offset = skim->shape.rest_at,
                      .dim = call->view.value_width,
                      .type = KVS_F16};
    float *values = skim->value_sums + (size_t)list->split * KVS_QUAD * dim;
    for (int lane = 0; lane < call->group; lane += KVS_QUAD) {
        const int lanes = kvs_min(KVS_QUAD, call->group - lane);
        double masses[KVS_QUAD] = {0};
        memset(values, 0, KVS_QUAD * dim * sizeof *values);
        for (int first = 0; first < list->count; first += KVS_PAGE) {
            float by_page[KVS_PAGE][KVS_QUAD];
            means.count = kvs_list_entries(choice, list, first, entries);
            kvs_skim_weigh_unread(choice, list, lane, first, by_page, masses);
            call->kernels->of_type[KVS_F16].pv(&means, by_page[0], (float[]){1, 1, 1, 1}, lanes,
                                               values);
        }
        for (int i = 0; i < lanes; i++) {
            float *partial = kvs_lane_partial(choice, list->partials, lane + i);
            partial[KVS_PARTIAL_MAX] = skim->references[lane + i] - KVS_EXP_EXCESS;
            partial[KVS_PARTIAL_UNREAD] = (float)masses[i];
            memcpy(partial + KVS_PARTIAL_VALUES, values + i * dim,
                   call->view.value_width * sizeof *values);
        }
    }
}

#define SKIM                                                                                       \
    .summary = &kvs_format_codes, .state_bytes = sizeof(kvs_skim), .take = take,                   \
    .score = kvs_skim_score, .tally = tally, .cut = cut, .emit = emit

const kvs_selector kvs_select_skim = {SKIM, .open = open_head, .gpu = KVS_GPU_SKIM};

/* ---- auto ---- */

/* Whether the cut would keep most rows, if all the pages were like the sampled ones. */
static bool looks_flat(const kvs_choice *choice) {
    enum { ROWS = KVS_COARSE_SAMPLES * KVS_PAGE };
    const kvs_call *call = choice->call;
    const kvs_pages *pages = &choice->step->candidates;
    const float scale = (float)pages->count / KVS_COARSE_SAMPLES;
    const uint8_t *entries[KVS_COARSE_SAMPLES + KVS_SCAN_AHEAD];
    uint64_t rows[KVS_COARSE_SAMPLES];
    float numbers[KVS_QUAD * ROWS], shares[ROWS];
    for (int i = 0; i < KVS_COARSE_SAMPLES + KVS_SCAN_AHEAD; i++)
        entries[i] = sampled_entry(choice, kvs_min(i, KVS_COARSE_SAMPLES - 1));
    for (int i = 0; i < KVS_COARSE_SAMPLES; i++) rows[i] = sampled_page(choice, i)->rows;
    for (int lane = 0; lane < call->group; lane += KVS_QUAD) {
        const kvs_weights weights = {numbers, ROWS, kvs_min(KVS_QUAD, call->group - lane),
                                     KVS_COARSE_SAMPLES, KVS_PAGE};
        float factors[KVS_QUAD];
        kvs_skim_scan(choice, entries, rows, lane, &weights, factors);
        for (int i = 0; i < KVS_QUAD; i++) factors[i] = scale / (1 + scale * factors[i]);
        call->kernels->mix(&weights, factors, lane > 0, shares);
    }
    const kvs_bins bins = {allowance_of(choice), ROWS};
    kvs_histogram histogram;
    double needed;
    kvs_tally(call->kernels, bins, shares, KVS_COARSE_SAMPLES, KVS_PAGE, &histogram);
    kvs_histogram_limit(bins, &histogram, &needed);
    return kvs_skim_is_flat(pages, needed * scale);
}

/* A scan that ends in reading every row makes a step slower than dense's, so a sample comes first.
 * A wrong guess costs only time. */
static void open_unless_flat(const kvs_choice *choice, int round) {
    kvs_skim *skim = choice->state;
    open_head(choice, round);
    if (skim->plan == KVS_SKIM_CUTS && looks_flat(choice)) skim->plan = KVS_SKIM_READS_ALL;
}

/* Codes are too large a share of q4_0 rows or of small blocks to be sure of a gain, and neither an
 * f8 cache nor an MLA model has been through the quality gate. */
static bool suits_auto(const kvs_view *view) {
    return view->key_type != KVS_Q4_0 && view->value_type != KVS_Q4_0 &&
           view->key_type != KVS_F8_E4M3 && view->value_type != KVS_F8_E4M3 &&
           view->block_tokens >= KVS_PAGE && !kvs_value_is_in_key(view);
}

/* A CUDA graph would launch the selection at every length, and that slows short steps. */
const kvs_selector kvs_select_auto = {SKIM, .open = open_unless_flat, .gpu = KVS_GPU_DENSE,
                                      .least_rows = 4096, .suits = suits_auto};
