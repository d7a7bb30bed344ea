/* Chooses among packed pages by a scan of their keys' high bits. With gamma, it reads the pages
 * that hold the mass, and each other page's mean value stands for it. With an archive, the heaviest
 * rows are read exactly. */
#include <string.h>

#include "attend/packed.h"
#include "kernels/cut.h"
#include "select/selector.h"

/* A row is heavy from this share of its KV head's mass. A step recalls less than the cache holds.
 */
static const float heavy_share = 0.003F;
enum { MOST_RECALLED = 48, MOST_HEAVY = 512 };

typedef struct heavy_row {
    int page, row; /* the page counts among the candidates */
} heavy_row;

typedef struct choice_state {
    bool reads_all;
    int lanes;         /* the group, padded to quads */
    float *queries;    /* [lanes][padded dim] scaled */
    float *references; /* [lanes] the logit of weight 1: the mass that has been read */

    float *moved;      /* [splits][lanes][padded dim] */
    float *masses;     /* [pages][lanes] */
    float *factors;    /* [lanes] from a mass to its share of the head's */
    uint32_t *keys;    /* [pages] */
    float *value_sums; /* [splits][KVS_QUAD][padded value dim] */
    heavy_row heavy[MOST_RECALLED];
    int heavy_count, rescanned; /* the pages that were scored again to find those */
    float *recalled;            /* [group + 1] partials: of the heavy rows, and then of one */
} choice_state;

static const kvs_packed_shape *shape_of(const kvs_choice *choice) {
    return &choice->call->packed->codec.shape;
}

static void take(const kvs_choice *choice, kvs_arena *lasting, kvs_arena *scratch) {
    choice_state *own = choice->state;
    const kvs_pages *pages = &choice->step->candidates;
    const size_t lanes = own->lanes = kvs_round_up(choice->call->group, KVS_QUAD);
    const size_t dim = shape_of(choice)->keys.depth, splits = pages->splits;
    KVS_TAKE(lasting, own->queries, lanes * dim);
    KVS_TAKE(lasting, own->references, lanes);
    KVS_TAKE(scratch, own->moved, splits * lanes * dim);
    KVS_TAKE(scratch, own->masses, pages->count * lanes);
    KVS_TAKE(scratch, own->factors, lanes);
    KVS_TAKE(scratch, own->keys, pages->count);
    KVS_TAKE(scratch, own->value_sums, splits * KVS_QUAD * shape_of(choice)->values.outputs);
    KVS_TAKE(scratch, own->recalled, (choice->call->group + 1) * kvs_partial_floats(choice->call));
}

static void open_head(const kvs_choice *choice, int round) {
    (void)round;
    choice_state *own = choice->state;
    const size_t dim = shape_of(choice)->keys.depth;
    memset(own->queries, 0, own->lanes * dim * sizeof(float));
    for (int lane = 0; lane < choice->call->group; lane++) {
        kvs_scale_query(choice, lane, own->queries + lane * dim, dim);
        own->references[lane] = kvs_mass_read(choice, lane);
        own->reads_all |= !isfinite(own->references[lane]);
    }
}

static kvs_shifted queries_of(const kvs_choice *choice, int split) {
    const choice_state *own = choice->state;
    return (kvs_shifted){own->queries,
                         own->moved + (size_t)split * own->lanes * shape_of(choice)->keys.depth,
                         .lanes = own->lanes};
}

/* Past the list's end come the next head's entries. */
static const uint8_t *entry_at(const kvs_choice *choice, const kvs_list *list, int i) {
    const int head = kvs_min(choice->head + (i >= list->count), choice->call->view.heads - 1);
    const int page = kvs_page_of(list, i < list->count ? i : i % list->count);
    return kvs_entry_of(choice->call->packed, list->pages->items[page].slot, head);
}

static void score(const kvs_choice *choice, kvs_list *list) {
    const kvs_call *call = choice->call;
    const choice_state *own = choice->state;
    const kvs_packed_shape *shape = shape_of(choice);
    kvs_shifted shifted = queries_of(choice, list->split);
    _Alignas(KVS_CACHE_LINE) float logits[KVS_QUAD * KVS_PAGE];
    if (own->reads_all) return;
    list->summary_bytes += list->count * shape->keys.low_at;
    for (int i = 0; i < list->count; i++) {
        const size_t number = kvs_page_of(list, i);
        const kvs_item *item = &list->pages->items[number];
        const float *queries = kvs_shifted_for(call->packed, &shifted, item->slot);
        const uint64_t rows = kvs_rows_on_offer(choice->step, item, choice->head);
        kvs_page_lanes page = {shape, kvs_entry_of(call->packed, item->slot, choice->head),
                               entry_at(choice, list, i + KVS_SCAN_AHEAD), 0};
        kvs_prefetch_bytes(page.ahead + shape->mean_at, shape->keys.low_at - shape->mean_at);
        for (int lane = 0; lane < call->group; lane += KVS_QUAD, page.ahead = page.entry) {
            page.lanes = kvs_min(KVS_QUAD, call->group - lane);
            kvs_packed_logits(call, &page, queries + (size_t)lane * shape->keys.depth, true, rows,
                              logits);
            call->kernels->weigh_logits(logits, page.lanes, own->references + lane,
                                        own->masses + number * own->lanes + lane);
        }
    }
}

/* Scores the page again, and adds its heavy rows to the `count` that are listed. */
static int list_heavy(const kvs_choice *choice, int number, kvs_shifted *shifted, heavy_row *heavy,
                      uint32_t *keys, int count) {
    const kvs_call *call = choice->call;
    const choice_state *own = choice->state;
    const kvs_item *item = &choice->step->candidates.items[number];
    const uint8_t *entry = kvs_entry_of(call->packed, item->slot, choice->head);
    const float *queries = kvs_shifted_for(call->packed, shifted, item->slot);
    _Alignas(KVS_CACHE_LINE) float logits[KVS_QUAD * KVS_PAGE], shares[KVS_PAGE] = {0};
    for (int first = 0; first < call->group; first += KVS_QUAD) {
        const kvs_page_lanes page = {shape_of(choice), entry, entry,
                                     kvs_min(KVS_QUAD, call->group - first)};
        kvs_packed_logits(call, &page, queries + (size_t)first * page.shape->keys.depth, true,
                          item->rows, logits);
        for (int lane = 0; lane < page.lanes; lane++) {
            /* Lighter weights than this cannot decide, and are nearly all. */
            const float zero = own->references[first + lane] - logf(own->factors[first + lane]);
            const float least = zero + logf(heavy_share / 8 / (float)call->group);
            for (int row = 0; row < KVS_PAGE; row++) {
                const float logit = logits[lane * KVS_PAGE + row];
                if (logit > least) shares[row] += expf(logit - zero);
            }
        }
    }
    for (int row = 0; row < KVS_PAGE && count < MOST_HEAVY; row++) {
        if (!(shares[row] > heavy_share)) continue;
        heavy[count] = (heavy_row){number, row};
        keys[count++] = kvs_sort_key(shares[row]);
    }
    return count;
}

static void cut(const kvs_choice *choice) {
    const kvs_call *call = choice->call;
    choice_state *own = choice->state;
    const int pages = choice->step->candidates.count;
    if (own->reads_all) return;
    for (int lane = 0; lane < own->lanes; lane++) own->factors[lane] = 1;
    for (const float *masses = own->masses; masses < own->masses + (size_t)pages * own->lanes;) {
        for (int lane = 0; lane < own->lanes; lane++) own->factors[lane] += *masses++;
    }
    for (int lane = 0; lane < own->lanes; lane++)
        own->factors[lane] = 1 / (own->factors[lane] * (float)call->group);

    heavy_row heavy[MOST_HEAVY];
    uint32_t heavy_keys[MOST_HEAVY];
    kvs_shifted shifted = queries_of(choice, 0);
    int found = 0;
    for (int page = 0; page < pages; page++) {
        const float *masses = own->masses + (size_t)page * own->lanes;
        float share = 0;
        for (int lane = 0; lane < call->group; lane++) {
            /* A weight that has reached its limit may be any larger. */
            const bool saturated = masses[lane] >= ldexpf(1, KVS_MOST_WEIGHT - 1);
            share += saturated ? 1 : masses[lane] * own->factors[lane];
        }
        own->keys[page] = kvs_sort_key(share);
        if (!call->packed->caches || !(share > heavy_share)) continue;
        found = list_heavy(choice, page, &shifted, heavy, heavy_keys, found);
        own->rescanned++;
    }
    if (kvs_skips_pages(choice->step->settings))
        kvs_top_p(own->keys, pages, 1 - choice->step->settings->gamma);
    if (found > MOST_RECALLED) kvs_top_k(heavy_keys, found, MOST_RECALLED);
    for (int i = 0; i < found; i++) {
        if (found > MOST_RECALLED && heavy_keys[i] != KVS_KEPT) continue;
        own->heavy[own->heavy_count++] = heavy[i];
        own->keys[heavy[i].page] = KVS_KEPT;
    }
}

static kvs_home home_of(const kvs_choice *choice, heavy_row heavy) {
    return kvs_home_at(choice->step->candidates.items[heavy.page].slot, heavy.row);
}

static void attend_exact(const kvs_choice *choice, const uint8_t *row, const float *queries) {
    const kvs_call *call = choice->call;
    const choice_state *own = choice->state;
    const kvs_view *view = &call->view;
    const size_t floats = kvs_partial_floats(call), dim = shape_of(choice)->keys.depth;
    float key[KVS_MOST_PACKED_WIDTH], *one = own->recalled + call->group * floats;
    kvs_load_row(row, view->key_type, view->key_width, key);
    if (!shape_of(choice)->latent) row += kvs_row_bytes(view->key_type, view->key_width);
    kvs_load_row(row, view->value_type, view->value_width, one + KVS_PARTIAL_VALUES);
    for (int lane = 0; lane < call->group; lane++, queries += dim) {
        const float cap = call->batch.softcap;
        float logit = 0;
#pragma omp simd reduction(+ : logit)
        for (int i = 0; i < view->key_width; i++) logit += queries[i] * key[i];
        one[KVS_PARTIAL_MAX] = cap > 0 ? cap * tanhf(logit / cap) : logit;
        one[KVS_PARTIAL_SUM] = 1;
        one[KVS_PARTIAL_UNREAD] = 0;
        kvs_partial_add(call, own->recalled + lane * floats, one);
    }
}

/* All requests go first, so that the disk works on them together. A row that cannot be read stays
 * packed. */
static void fetch(const kvs_choice *choices, int count) {
    const kvs_call *call = choices->call;
    bool reads_disk = false;
    for (const kvs_choice *choice = choices; choice < choices + count; choice++) {
        const choice_state *own = choice->state;
        for (int i = 0; i < own->heavy_count; i++)
            reads_disk |=
                kvs_packed_request(call->packed, choice->head, home_of(choice, own->heavy[i]));
    }
    for (const kvs_choice *choice = choices; choice < choices + count; choice++) {
        choice_state *own = choice->state;
        kvs_shifted shifted = queries_of(choice, 0);
        const int wanted = own->heavy_count;
        own->heavy_count = 0;
        for (int lane = 0; lane < call->group; lane++)
            kvs_partial_clear(own->recalled + lane * kvs_partial_floats(call));
        for (int i = 0; i < wanted; i++) {
            const kvs_home home = home_of(choice, own->heavy[i]);
            const uint8_t *row = kvs_packed_recall(call->packed, choice->head, home);
            if (!row) continue;
            attend_exact(choice, row,
                         kvs_shifted_for(call->packed, &shifted, kvs_page_of_home(home)));
            own->heavy[own->heavy_count++] = own->heavy[i];
        }
        call->context->counters.rows_recalled += own->heavy_count;
    }
    if (reads_disk) kvs_pack_release(call->packed->pack);
}

/* Sets the list's partials to the mean values of its unread pages. */
static void stand_in(const kvs_choice *choice, const kvs_list *list) {
    const kvs_call *call = choice->call;
    const choice_state *own = choice->state;
    const size_t dim = shape_of(choice)->values.outputs;
    float *values = own->value_sums + (size_t)list->split * KVS_QUAD * dim;
    const uint8_t *entries[KVS_PAGE];
    kvs_rows means = {
        entries,         shape_of(choice)->mean_at, .dim = call->view.value_width,
        .type = KVS_F16, .ahead = entries,          .ahead_offset = shape_of(choice)->mean_at};
    for (int lane = 0; lane < call->group; lane += KVS_QUAD) {
        const int lanes = kvs_min(KVS_QUAD, call->group - lane);
        float weights[KVS_PAGE][KVS_QUAD], masses[KVS_QUAD] = {0};
        memset(values, 0, KVS_QUAD * dim * sizeof *values);
        for (int i = 0; i < list->count;) {
            for (means.count = 0; i < list->count && means.count < KVS_PAGE; i++) {
                const size_t page = kvs_page_of(list, i);
                if (own->keys[page] == KVS_KEPT) continue;
                entries[means.count] = entry_at(choice, list, i);
                for (int j = 0; j < KVS_QUAD; j++)
                    masses[j] += weights[means.count][j] =
                        own->masses[page * own->lanes + lane + j];
                means.count++;
            }
            if (means.count)
                call->kernels->of_type[KVS_F16].pv(&means, weights[0], (float[]){1, 1, 1, 1}, lanes,
                                                   values);
        }
        for (int i = 0; i < lanes; i++) {
            float *partial = kvs_lane_partial(choice, list->partials, lane + i);
            partial[KVS_PARTIAL_MAX] = own->references[lane + i] - KVS_EXP_EXCESS;
            partial[KVS_PARTIAL_UNREAD] = masses[i];
            memcpy(partial + KVS_PARTIAL_VALUES, values + i * dim,
                   call->view.value_width * sizeof *values);
        }
    }
}

static void emit(const kvs_choice *choice, kvs_list *list) {
    const kvs_call *call = choice->call;
    const choice_state *own = choice->state;
    const bool skips = !own->reads_all && kvs_skips_pages(choice->step->settings);
    uint64_t *masks = kvs_masks(list->pages, list->split, choice->head);
    for (int i = 0, heavy = 0; i < list->count; i++) {
        const int page = kvs_page_of(list, i);
        masks[i] = skips && own->keys[page] != KVS_KEPT
                       ? 0
                       : kvs_rows_on_offer(choice->step, &list->pages->items[page], choice->head);
        for (; heavy < own->heavy_count && own->heavy[heavy].page <= page; heavy++)
            masks[i] &= ~((uint64_t)(own->heavy[heavy].page == page) << own->heavy[heavy].row);
    }
    if (skips) stand_in(choice, list);
    if (list->split) return;
    list->summary_bytes += own->rescanned * shape_of(choice)->keys.low_at;
    if (!own->heavy_count) return;
    for (int lane = 0; lane < call->group; lane++)
        kvs_partial_add(call, kvs_lane_partial(choice, list->partials, lane),
                        own->recalled + lane * kvs_partial_floats(call));
    list->rows_read[choice->head] += own->heavy_count;
    list->summary_bytes += own->heavy_count * kvs_head_row_bytes(&call->view);
}

#define PACKED                                                                                     \
    .packed = true, .state_bytes = sizeof(choice_state), .take = take, .open = open_head,          \
    .score = score, .cut = cut, .emit = emit

const kvs_selector kvs_select_packed = {PACKED}, kvs_select_archived = {PACKED, .fetch = fetch};
