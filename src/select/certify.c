/* skim with a proof that each query head left out at most `certify` of its mass, as docs/skim.md
 * gives it. */
#include <stdatomic.h>

#include "attend/tiles.h"
#include "kernels/panels.h"
#include "select/skim.h"

/* A head's first round counts on the estimated mass of the rows that it is about to read. One whose
 * certificate then fails goes by the mass that it has read, and after that reads all. */
enum { ROUND_HOPEFUL, ROUND_SURE, ROUND_ALL };
static const float hopeful_share = 0.8F;

typedef struct lengths {
    float query, pinned_key;
} lengths;

typedef struct certify {
    kvs_skim skim;
    lengths *longest;    /* [KV heads] */
    float *longest_keys; /* [parts] */
    double *unread;      /* [parts][lanes] bounds on the unread rows' weight */
    float *keys;         /* [KV heads][KVS_PAGE][padded dim] */
    _Atomic double proved;
} certify;

static void take(kvs_arena *arena, kvs_step *step) {
    certify *state = step->state;
    const size_t heads = step->call->view.heads, parts = heads * step->candidates.splits;
    kvs_skim_take(arena, step, true);
    KVS_TAKE(arena, state->longest, heads);
    KVS_TAKE(arena, state->longest_keys, parts);
    KVS_TAKE(arena, state->unread, parts * state->skim.lanes);
    KVS_TAKE(arena, state->keys, heads * KVS_PAGE * state->skim.shape.dim);
}

static float longest_row(const float *rows, int count, int dim) {
    float longest = 0;
    for (; count--; rows += dim) longest = fmaxf(longest, kvs_dot(rows, rows, dim));
    return sqrtf(longest);
}

static float longest_pinned_key(const kvs_step *step, int head) {
    const kvs_call *call = step->call;
    const certify *state = step->state;
    const int dim = state->skim.shape.dim;
    kvs_pages pages = step->pinned;
    pages.splits = 1;
    pages.groups = call->view.heads;
    const kvs_list list = kvs_list_of(&pages, &step->queries, head);
    float longest = 0, *numbers = state->keys + (size_t)head * KVS_PAGE * dim;
    kvs_cursor cursor;
    kvs_tile tile;
    for (kvs_cursor_open(&cursor, call, &list); kvs_next_tile(&cursor, &tile);) {
        const kvs_rows keys = kvs_tile_rows(pages.view, &tile, &tile, 0, KVS_KEYS);
        call->kernels->of_type[keys.type].dequantise(&keys, numbers);
        longest = fmaxf(longest, longest_row(numbers, tile.rows, dim));
    }
    return longest;
}

/* The most, in nats, that rounding can add to the odds of the unread rows against the read. */
static float rounding_of(const kvs_step *step, int head) {
    const kvs_call *call = step->call;
    const certify *state = step->state;
    const kvs_skim *skim = &state->skim;
    float key = state->longest[head].pinned_key, reference = 0;
    for (int split = 0; split < step->candidates.splits; split++)
        key = fmaxf(key, state->longest_keys[kvs_skim_part(step, split, head)]);
    for (int lane = 0; lane < call->group; lane++)
        reference = fmaxf(reference, fabsf(skim->references[head * skim->lanes + lane]));
    /* For a logit in the scan and one in attention, whose queries are 16-bit on quantised keys. */
    float products = (float)(skim->shape.dim + 64) * 0x1p-22F;
    if (kvs_is_quantised(call->view.key_type)) products += sqrtf((float)skim->shape.dim) * 0x1p-15F;
    /* The sum of the weights is rounded a few times for each tile of 16 rows or more. */
    const float sums = (float)step->queries.length * 0x1p-25F + 0x1p-10F;
    return products * state->longest[head].query * key +
           (reference + call->batch.softcap) * 0x1p-18F + sums;
}

/* The largest share that any of the head's query heads can have left out. */
static double bound_of(const kvs_step *step, int head) {
    const certify *state = step->state;
    const kvs_skim *skim = &state->skim;
    const double rounding = rounding_of(step, head);
    double most = 0;
    for (int lane = 0; lane < step->call->group; lane++) {
        double odds = 0;
        for (int split = 0; split < step->candidates.splits; split++)
            odds += state->unread[kvs_skim_part(step, split, head) * skim->lanes + lane];
        odds *= exp(rounding + skim->references[head * skim->lanes + lane] -
                    kvs_mass_read(step, head * step->call->group + lane));
        if (!isfinite(odds)) return 1;
        most = fmax(most, odds / (1 + odds));
    }
    return most;
}

static bool is_proved(const kvs_step *step, int head) {
    certify *state = step->state;
    if (state->skim.heads[head].plan != KVS_SKIM_CUTS) return true;
    const double bound = bound_of(step, head);
    if (bound > step->settings->certify) return false;
    double most = state->proved;
    while (most < bound && !atomic_compare_exchange_weak(&state->proved, &most, bound)) {
    }
    return true;
}

static void open_head(kvs_step *step, int head, int round) {
    const certify *state = step->state;
    const kvs_skim *skim = &state->skim;
    if (round != ROUND_HOPEFUL && is_proved(step, head)) {
        skim->heads[head] = (kvs_skim_head){KVS_SKIM_READS_NONE, round};
        return;
    }
    kvs_skim_open(step, head, round);
    if (round == ROUND_ALL) skim->heads[head].plan = KVS_SKIM_READS_ALL;
    if (round != ROUND_HOPEFUL) return;
    const float *queries = skim->queries + (size_t)head * skim->lanes * skim->shape.dim;
    state->longest[head] = (lengths){longest_row(queries, step->call->group, skim->shape.dim),
                                     longest_pinned_key(step, head)};
}

static void score(kvs_step *step, kvs_list *list) {
    const certify *state = step->state;
    const uint8_t *entries[KVS_PAGE + KVS_ENTRIES_AHEAD];
    kvs_skim_score(step, list);
    for (int head = 0; head < step->call->view.heads; head++) {
        if (state->skim.heads[head].round != ROUND_HOPEFUL) continue;
        float longest = 0;
        for (int first = 0; first < list->count; first += KVS_PAGE) {
            for (int i = kvs_list_entries(step, list, head, first, entries); i--;) {
                const float length = kvs_errors_of(&state->skim.shape, entries[i])->length;
                if (length > longest) longest = length;
            }
        }
        state->longest_keys[kvs_skim_part(step, list->split, head)] = longest;
    }
}

/* The weight that a query head may leave unread. */
static float allowance_of(const kvs_step *step, int head, int lane) {
    const kvs_skim *skim = step->state;
    const double share = step->settings->certify;
    const float trust = skim->heads[head].round == ROUND_HOPEFUL ? hopeful_share : 0;
    return (float)(share / (1 - share)) * expf(-rounding_of(step, head)) *
           (1 + trust * kvs_skim_mass(step, head, lane));
}

static void tally(kvs_step *step, kvs_list *list) {
    const kvs_skim *skim = step->state;
    for (int head = 0; head < step->call->view.heads; head++) {
        for (int lane = 0; skim->heads[head].plan == KVS_SKIM_CUTS && lane < skim->cuts; lane++)
            kvs_skim_tally(step, list, head, lane, allowance_of(step, head, lane));
    }
}

static void cut(kvs_step *step, int head) {
    const kvs_skim *skim = step->state;
    for (int lane = 0; skim->heads[head].plan == KVS_SKIM_CUTS && lane < skim->cuts; lane++)
        kvs_skim_cut(step, head, lane, allowance_of(step, head, lane),
                     ldexpf(1, KVS_MOST_WEIGHT - 1));
}

static void bound_unread(const kvs_step *step, const kvs_list *list, int head, int lane) {
    const certify *state = step->state;
    double *sums =
        state->unread + kvs_skim_part(step, list->split, head) * state->skim.lanes + lane;
    for (int i = 0; i < KVS_QUAD; i++) sums[i] = 0;
    for (int first = 0; first < list->count; first += KVS_PAGE) {
        const kvs_weights weights = kvs_skim_weights(step, list, head, lane, first, KVS_PAGE);
        float by_page[KVS_PAGE * KVS_QUAD];
        step->call->kernels->sum_marked(&weights, kvs_skim_unread(step, list, head) + first,
                                        by_page);
        for (int i = 0; i < weights.pages * KVS_QUAD; i++) sums[i % KVS_QUAD] += by_page[i];
    }
}

static void emit(kvs_step *step, kvs_list *list) {
    const kvs_skim *skim = step->state;
    for (int head = 0; head < step->call->view.heads; head++) {
        kvs_skim_choose(step, list, head);
        if (skim->heads[head].plan != KVS_SKIM_CUTS) continue;
        for (int lane = 0; lane < step->call->group; lane += KVS_QUAD)
            bound_unread(step, list, head, lane);
    }
}

static void close_step(kvs_step *step) {
    kvs_counters *counters = &step->call->context->counters;
    counters->certified_bound = fmax(counters->certified_bound, ((certify *)step->state)->proved);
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
                                         .close = close_step};
