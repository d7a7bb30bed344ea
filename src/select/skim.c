/* skim: reads the rows that hold the mass, and lets each page's mean value stand for the rest. */
#include "select/skim.h"

#include <string.h>

/* Past this share of its rows, a head is read faster whole: a gathered row costs nearly two
 * streamed ones. A few pages are quick either way. */
static const double flat_share = 0.5;
enum { FEW_PAGES = 12 };
/* How far Schraudolph's exp lies above the true one, on average, in nats. */
static const float exp_excess = 0.0399F;

void kvs_skim_take(kvs_arena *arena, kvs_step *step, bool certified) {
    const kvs_call *call = step->call;
    kvs_skim *skim = step->state;
    const size_t heads = call->view.heads, splits = step->candidates.splits, parts = splits * heads;
    const size_t capacity = kvs_split_capacity(&step->candidates);
    skim->shape = kvs_code_shape_of(step->candidates.view, certified);
    skim->lanes = kvs_round_up(call->group, KVS_QUAD);
    skim->cuts = certified ? call->group : 1;
    /* The extra lines keep the lanes out of one another's cache sets. */
    skim->lane_stride = capacity * skim->shape.rows + (size_t)5 * KVS_CODE_STRIP;
    KVS_TAKE(arena, skim->heads, heads);
    KVS_TAKE(arena, skim->queries, heads * skim->lanes * skim->shape.dim);
    KVS_TAKE(arena, skim->references, heads * skim->lanes);
    KVS_TAKE(arena, skim->limits, heads * skim->cuts);
    KVS_TAKE(arena, skim->histograms, parts * skim->cuts);
    KVS_TAKE(arena, skim->masses, parts * skim->lanes);
    KVS_TAKE(arena, skim->unread, parts * capacity);
    KVS_TAKE(arena, skim->weights, parts * (call->group + 1) * skim->lane_stride);
    KVS_TAKE(arena, skim->value_sums, splits * KVS_QUAD * kvs_padded(call->view.value_width));
}

void kvs_skim_open(kvs_step *step, int head, int round) {
    const kvs_call *call = step->call;
    const kvs_skim *skim = step->state;
    const size_t first = (size_t)head * skim->lanes, dim = skim->shape.dim;
    float *queries = memset(skim->queries + first * dim, 0, call->group * dim * sizeof(float));
    float *references = memset(skim->references + first, 0, skim->lanes * sizeof(float));
    bool finite = true;
    for (int lane = 0; lane < call->group; lane++, queries += dim) {
        const float *query = kvs_query(call, step->queries.first, head * call->group + lane);
        for (int i = 0; i < call->view.key_width; i++) queries[i] = call->batch.scale * query[i];
        references[lane] = kvs_mass_read(step, head * call->group + lane);
        finite &= isfinite(references[lane]);
    }
    skim->heads[head] = (kvs_skim_head){finite ? KVS_SKIM_CUTS : KVS_SKIM_READS_ALL, round};
}

kvs_weights kvs_skim_weights(const kvs_step *step, const kvs_list *list, int head, int lane,
                             int first, int pages) {
    const kvs_skim *skim = step->state;
    const size_t lanes_before = kvs_skim_part(step, list->split, head) * (step->call->group + 1);
    return (kvs_weights){.at = skim->weights + (lanes_before + lane) * skim->lane_stride +
                               (size_t)first * skim->shape.rows,
                         .lane_stride = skim->lane_stride,
                         .lanes = kvs_min(KVS_QUAD, step->call->group - lane),
                         .pages = kvs_min(pages, list->count - first),
                         .page_rows = skim->shape.rows};
}

uint64_t *kvs_skim_unread(const kvs_step *step, const kvs_list *list, int head) {
    const kvs_skim *skim = step->state;
    return skim->unread + kvs_skim_part(step, list->split, head) * kvs_split_capacity(list->pages);
}

static void scan_head(const kvs_step *step, const kvs_list *list, int head) {
    const kvs_call *call = step->call;
    const kvs_skim *skim = step->state;
    const uint8_t *entries[KVS_PAGE + KVS_ENTRIES_AHEAD];
    float *masses = skim->masses + kvs_skim_part(step, list->split, head) * skim->lanes;
    memset(masses, 0, skim->lanes * sizeof *masses);
    for (int first = 0; first < list->count; first += KVS_PAGE) {
        kvs_list_entries(step, list, head, first, entries);
        for (int lane = 0; lane < call->group; lane += KVS_QUAD) {
            const kvs_weights weights = kvs_skim_weights(step, list, head, lane, first, KVS_PAGE);
            const size_t query = (size_t)head * skim->lanes + lane;
            float mass[KVS_QUAD];
            call->kernels->scan_codes(
                &(kvs_scan){.shape = &skim->shape,
                            .entries = entries,
                            .rows = kvs_skim_unread(step, list, head) + first,
                            .queries = skim->queries + query * skim->shape.dim,
                            .references = skim->references + query,
                            .softcap = call->batch.softcap},
                &weights, mass);
            for (int i = 0; i < KVS_QUAD; i++) masses[lane + i] += mass[i];
        }
    }
}

void kvs_skim_score(kvs_step *step, kvs_list *list) {
    const kvs_skim *skim = step->state;
    for (int head = 0; head < step->call->view.heads; head++) {
        uint64_t *unread = kvs_skim_unread(step, list, head);
        for (int i = 0; !skim->heads[head].round && i < list->count; i++)
            unread[i] = kvs_rows_on_offer(step, &list->pages->items[kvs_page_of(list, i)], head);
        if (skim->heads[head].plan != KVS_SKIM_CUTS) continue;
        scan_head(step, list, head);
        list->summary_bytes += skim->shape.bytes * list->count;
    }
}

float kvs_skim_mass(const kvs_step *step, int head, int lane) {
    const kvs_skim *skim = step->state;
    float mass = 0;
    for (int split = 0; split < step->candidates.splits; split++)
        mass += skim->masses[kvs_skim_part(step, split, head) * skim->lanes + lane];
    return mass;
}

static const float *weights_of_cut(const kvs_step *step, const kvs_list *list, int head, int cut) {
    const kvs_skim *skim = step->state;
    return kvs_skim_weights(step, list, head, skim->shape.certified ? cut : step->call->group, 0, 0)
        .at;
}

static kvs_histogram *histograms_of(const kvs_step *step, int head, int cut) {
    const kvs_skim *skim = step->state;
    return skim->histograms + ((size_t)head * skim->cuts + cut) * step->candidates.splits;
}

void kvs_skim_tally(const kvs_step *step, const kvs_list *list, int head, int cut,
                    float allowance) {
    const kvs_skim *skim = step->state;
    kvs_tally(step->call->kernels, (kvs_bins){allowance, step->candidates.rows},
              weights_of_cut(step, list, head, cut), list->count, skim->shape.rows,
              histograms_of(step, head, cut) + list->split);
}

void kvs_skim_cut(const kvs_step *step, int head, int cut, float allowance, float saturated) {
    const kvs_skim *skim = step->state;
    const kvs_pages *pages = &step->candidates;
    kvs_histogram *histograms = histograms_of(step, head, cut);
    for (int split = 1; split < pages->splits; split++) {
#pragma omp simd
        for (int bin = 0; bin < KVS_BINS; bin++)
            histograms->masses[bin] += histograms[split].masses[bin];
    }
    double rows;
    const float limit = kvs_histogram_limit((kvs_bins){allowance, pages->rows}, histograms, &rows);
    skim->limits[head * skim->cuts + cut] = fminf(limit, saturated);
    if (!(allowance > 0) || (pages->count >= FEW_PAGES && rows > flat_share * pages->rows))
        skim->heads[head].plan = KVS_SKIM_READS_ALL;
}

void kvs_skim_choose(const kvs_step *step, const kvs_list *list, int head) {
    const kvs_skim *skim = step->state;
    const size_t bytes = list->count * sizeof(uint64_t);
    uint64_t *masks = kvs_masks(list->pages, list->split, head);
    uint64_t *unread = kvs_skim_unread(step, list, head);
    memcpy(masks, unread, bytes);
    if (skim->heads[head].plan == KVS_SKIM_READS_ALL) memset(unread, 0, bytes);
    for (int cut = 0; skim->heads[head].plan == KVS_SKIM_CUTS && cut < skim->cuts; cut++)
        step->call->kernels->unmark_heavy(weights_of_cut(step, list, head, cut), list->count,
                                          skim->shape.rows, skim->limits[head * skim->cuts + cut],
                                          unread);
    for (int i = 0; i < list->count; i++) masks[i] &= ~unread[i];
}

/* ---- With gamma: one cut, of each row's share of the mass summed over the group ---- */

static void take(kvs_arena *arena, kvs_step *step) { kvs_skim_take(arena, step, false); }

static float allowance_of(const kvs_step *step) {
    return (float)((1 - step->settings->gamma) * step->call->group);
}

static float share_of_weight(const kvs_step *step, int head, int lane) {
    return 1 / (1 + kvs_skim_mass(step, head, lane));
}

static void tally(kvs_step *step, kvs_list *list) {
    const kvs_call *call = step->call;
    const kvs_skim *skim = step->state;
    for (int head = 0; head < call->view.heads; head++) {
        if (skim->heads[head].plan != KVS_SKIM_CUTS) continue;
        for (int lane = 0; lane < call->group; lane += KVS_QUAD) {
            const kvs_weights weights = kvs_skim_weights(step, list, head, lane, 0, list->count);
            float factors[KVS_QUAD];
            for (int i = 0; i < weights.lanes; i++)
                factors[i] = share_of_weight(step, head, lane + i);
            call->kernels->mix(&weights, factors, lane > 0,
                               (float *)weights_of_cut(step, list, head, 0));
        }
        kvs_skim_tally(step, list, head, 0, allowance_of(step));
    }
}

static void cut(kvs_step *step, int head) {
    const kvs_skim *skim = step->state;
    if (skim->heads[head].plan != KVS_SKIM_CUTS) return;
    float least = 1;
    for (int lane = 0; lane < step->call->group; lane++)
        least = fminf(least, share_of_weight(step, head, lane));
    kvs_skim_cut(step, head, 0, allowance_of(step), ldexpf(least, KVS_MOST_WEIGHT - 1));
}

/* For up to KVS_QUAD query heads from `lane`. */
static void add_unread(const kvs_step *step, const kvs_list *list, int head, int lane) {
    const kvs_call *call = step->call;
    const kvs_skim *skim = step->state;
    const size_t dim = kvs_padded(call->view.value_width);
    const uint8_t *entries[KVS_PAGE + KVS_ENTRIES_AHEAD];
    kvs_rows means = {.at = entries,
                      .offset = skim->shape.rest_at,
                      .ahead = entries + KVS_STRIP,
                      .ahead_offset = skim->shape.rest_at,
                      .dim = call->view.value_width,
                      .type = KVS_F16};
    float *values = skim->value_sums + (size_t)list->split * KVS_QUAD * dim, masses[KVS_QUAD] = {0};
    memset(values, 0, KVS_QUAD * dim * sizeof *values);
    for (int first = 0; first < list->count; first += KVS_PAGE) {
        const kvs_weights weights = kvs_skim_weights(step, list, head, lane, first, KVS_PAGE);
        float by_page[KVS_PAGE][KVS_QUAD];
        means.count = kvs_list_entries(step, list, head, first, entries);
        call->kernels->sum_marked(&weights, kvs_skim_unread(step, list, head) + first, by_page[0]);
        call->kernels->of_type[KVS_F16].pv(&means, by_page[0], (float[]){1, 1, 1, 1}, weights.lanes,
                                           values);
        for (int page = 0; page < means.count; page++) {
            for (int i = 0; i < KVS_QUAD; i++) masses[i] += by_page[page][i];
        }
    }
    for (int i = 0; i < kvs_min(KVS_QUAD, call->group - lane); i++, values += dim) {
        float *partial =
            list->partials + (head * call->group + lane + i) * kvs_partial_floats(call);
        partial[KVS_PARTIAL_MAX] = skim->references[head * skim->lanes + lane + i] - exp_excess;
        partial[KVS_PARTIAL_UNREAD] = masses[i];
        memcpy(partial + KVS_PARTIAL_VALUES, values, call->view.value_width * sizeof *values);
    }
}

static void emit(kvs_step *step, kvs_list *list) {
    const kvs_skim *skim = step->state;
    for (int head = 0; head < step->call->view.heads; head++) {
        kvs_skim_choose(step, list, head);
        if (skim->heads[head].plan != KVS_SKIM_CUTS) continue;
        for (int lane = 0; lane < step->call->group; lane += KVS_QUAD)
            add_unread(step, list, head, lane);
    }
}

#define SKIM                                                                                       \
    .summary = &kvs_format_codes, .state_bytes = sizeof(kvs_skim), .take = take,                   \
    .open = kvs_skim_open, .score = kvs_skim_score, .tally = tally, .cut = cut, .emit = emit

const kvs_selector kvs_select_skim = {SKIM, .gpu = KVS_GPU_SKIM};

/* Codes are too large a share of quantised rows or of small blocks to be sure of a gain, and no MLA
 * model has been through the quality gate. */
static bool suits_auto(const kvs_view *view) {
    return !kvs_is_quantised(view->key_type) && !kvs_is_quantised(view->value_type) &&
           view->block_tokens >= KVS_PAGE && !kvs_value_is_in_key(view);
}

/* A CUDA graph would launch the selection at every length, and that slows short steps. */
const kvs_selector kvs_select_auto = {SKIM, .gpu = KVS_GPU_DENSE, .least_rows = 16384,
                                      .suits = suits_auto};
