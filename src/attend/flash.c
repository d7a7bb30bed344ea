#include "attend/flash.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "attend/tiles.h"

enum {
    MOST_PANEL_LANES = KVS_PANEL_VECTORS * 16,
    /* A packed page's weights tell which values to fetch, so its PV runs this many turns later. */
    WAITING = 16,
    RUNS_AHEAD = 12
};

typedef struct kvs_flash {
    const kvs_call *call;
    kvs_queries run;
    int lanes, padded_lanes; /* for each KV head */
    int panel_lanes;         /* at most */
    bool as_gemm;            /* `dequantise` and `gemm`, rather than `qk` and `pv` */
    bool in_pairs[2];        /* by side: that GEMM is in integers */
    bool latent;             /* dequantising the keys also gives the values */

    /* For each KV head, panel after panel. A panel is [lane][padded dim], or its transpose when
     * as_gemm. */
    float *queries, *sums;
    float *max, *sum; /* [heads][padded_lanes] */

    float *scores;        /* [KVS_PAGE][lanes of a panel] */
    float *weights;       /* those in pairs, and their steps */
    float *keys, *values; /* the converted tile */
    float *bias;          /* [queries][KVS_PAGE] */
    bool *sees_tile;      /* [queries] */
    float *partial;       /* room for one */
    kvs_tile tiles[2];    /* the running one, and the one being prefetched */

    /* For a list of packed pages. Queries are then [lane][padded dim] even when as_gemm. */
    const kvs_packed *packed;
    float *shifted; /* the queries, rotated to meet the keys of pages in this frame */
    kvs_frame frame;
    float *limits; /* as sum: the most that an unread run may weigh */
    struct waiting {
        kvs_page_lanes page;
        size_t lane; /* its first, among all heads' */
    } waiting[WAITING];
    unsigned weighed, finished; /* turns of that ring */
    /* A ring of their runs, and how many have been listed, prefetched and read. */
    const uint8_t *runs[WAITING * KVS_RUNS];
    unsigned listed, fetched, read;
} kvs_flash;

typedef struct panel {
    int head;         /* counted from the run's first */
    int first, lanes; /* of the head's lanes */
    int padded;       /* lanes with padding */
    float *queries, *sums, *max, *sum;
} panel;

/* A GEMM wins once over three quarters of its lanes do real work, and a little sooner in pairs. */
static bool suits_gemm(const kvs_call *call, int lanes) {
    const int in_pairs = call->kernels->pairs && kvs_is_quantised(call->view.key_type) &&
                         kvs_is_quantised(call->view.value_type);
    return lanes + in_pairs > 2 * KVS_QUAD &&
           lanes * 4 + in_pairs > kvs_round_up(lanes, call->kernels->vector) * 3;
}

void kvs_flash_make_room(const kvs_queries *run, kvs_flash_room *room) {
    const kvs_call *call = room->call;
    const int lanes = kvs_round_up(run->count * call->group, call->kernels->vector);
    room->queries = kvs_max(room->queries, run->count);
    room->lanes = kvs_max(room->lanes, lanes * run->heads);
}

static void take_arrays(kvs_arena *arena, const kvs_flash_room *room, kvs_flash *flash) {
    const size_t key_floats = kvs_padded(room->call->view.key_width);
    const size_t value_floats = kvs_padded(room->call->view.value_width);
    flash->call = room->call;
    KVS_TAKE(arena, flash->queries, room->lanes * key_floats);
    KVS_TAKE(arena, flash->sums, room->lanes * value_floats);
    KVS_TAKE(arena, flash->max, room->lanes);
    KVS_TAKE(arena, flash->sum, room->lanes);
    KVS_TAKE(arena, flash->partial, kvs_partial_floats(room->call));
    KVS_TAKE(arena, flash->scores, (size_t)KVS_PAGE * MOST_PANEL_LANES);
    KVS_TAKE(arena, flash->weights, (size_t)(KVS_PAGE / 2 + 1) * MOST_PANEL_LANES);
    KVS_TAKE(arena, flash->keys, KVS_PAGE * key_floats);
    KVS_TAKE(arena, flash->values, KVS_PAGE * value_floats);
    KVS_TAKE(arena, flash->bias, (size_t)room->queries * KVS_PAGE);
    KVS_TAKE(arena, flash->sees_tile, room->queries);
    KVS_TAKE(arena, flash->limits, room->lanes);
    KVS_TAKE(arena, flash->shifted, room->call->packed ? room->lanes * key_floats : 0);
}

void kvs_flash_take(kvs_arena *arena, kvs_flash_room *room) {
    kvs_arena one = {0};
    kvs_flash unplaced;
    take_arrays(&one, room, &unplaced);
    room->worker_bytes = one.used;
    KVS_TAKE(arena, room->memory, room->worker_bytes * room->call->context->threads);
}

static void open_flash(const kvs_flash_room *room, int worker, const kvs_list *list,
                       kvs_flash *flash) {
    flash->packed = list->pages->packed ? room->call->packed : NULL;
    take_arrays(&(kvs_arena){room->memory + worker * room->worker_bytes, room->worker_bytes, 0},
                room, flash);
}

static int lanes_of_panels(const kvs_flash *flash) {
    const kvs_kernels *kernels = flash->call->kernels;
    if (!flash->as_gemm) return KVS_QUAD;
    /* Four vectors run faster as two and two than as three and one. */
    if (flash->padded_lanes == 4 * kernels->vector) return 2 * kernels->vector;
    const bool in_pairs = flash->in_pairs[KVS_KEYS] || flash->in_pairs[KVS_VALUES];
    return (in_pairs ? kernels->pairs->panel_vectors : KVS_PANEL_VECTORS) * kernels->vector;
}

static inline panel panel_at(const kvs_flash *flash, int head, int first) {
    const kvs_view *view = &flash->call->view;
    const size_t lane = (size_t)head * flash->padded_lanes + first;
    return (panel){.head = head,
                   .first = first,
                   .lanes = kvs_min(flash->panel_lanes, flash->lanes - first),
                   .padded = kvs_min(flash->panel_lanes, flash->padded_lanes - first),
                   .queries = flash->queries + lane * kvs_padded(view->key_width),
                   .sums = flash->sums + lane * kvs_padded(view->value_width),
                   .max = flash->max + lane,
                   .sum = flash->sum + lane};
}

static int query_of_lane(const kvs_flash *flash, const panel *part, int lane) {
    return (part->first + lane) / flash->call->group;
}

static int query_head_of_lane(const kvs_flash *flash, const panel *part, int lane) {
    const int group = flash->call->group;
    return (flash->run.first_head + part->head) * group + (part->first + lane) % group;
}

static void start_panel(const kvs_flash *flash, const panel *part) {
    const kvs_call *call = flash->call;
    const int dim = call->view.key_width;
    const float scale = call->batch.scale;
    const kvs_row_kernels *of_keys = &call->kernels->of_type[call->view.key_type];
    memset(part->queries, 0, part->padded * kvs_padded(dim) * sizeof(float));
    memset(part->sums, 0, part->padded * kvs_padded(call->view.value_width) * sizeof(float));
    for (int lane = 0; lane < part->padded; lane++) {
        part->max[lane] = -INFINITY;
        part->sum[lane] = 0;
    }
    for (int lane = 0; lane < part->lanes; lane++) {
        const float *query = kvs_query(call, flash->run.first + query_of_lane(flash, part, lane),
                                       query_head_of_lane(flash, part, lane));
        if (flash->as_gemm && !flash->packed) {
            for (int i = 0; i < dim; i++) part->queries[i * part->padded + lane] = scale * query[i];
        } else {
            float *scaled = part->queries + lane * kvs_padded(dim);
            for (int i = 0; i < dim; i++) scaled[i] = scale * query[i];
            if (of_keys->prepare_query && !flash->packed) of_keys->prepare_query(dim, scaled);
        }
    }
    if (flash->in_pairs[KVS_KEYS])
        call->kernels->pairs->pair_lanes(part->queries, NULL, dim, part->padded, part->queries);
}

static void start(kvs_flash *flash, const kvs_queries *run) {
    const kvs_call *call = flash->call;
    flash->run = *run;
    flash->lanes = run->count * call->group;
    flash->as_gemm = flash->packed ? flash->packed->codec.latent : suits_gemm(call, flash->lanes);
    const bool has_pairs = flash->as_gemm && call->kernels->pairs && !flash->packed;
    flash->in_pairs[KVS_KEYS] = has_pairs && kvs_is_quantised(call->view.key_type);
    flash->in_pairs[KVS_VALUES] = has_pairs && kvs_is_quantised(call->view.value_type);
    flash->latent = kvs_value_is_in_key(&call->view) && !flash->in_pairs[KVS_KEYS];
    flash->padded_lanes =
        kvs_round_up(flash->lanes, flash->as_gemm ? call->kernels->vector : KVS_QUAD);
    flash->panel_lanes = lanes_of_panels(flash);
    flash->frame = kvs_unshifted;
    for (int head = 0; head < run->heads; head++) {
        for (int first = 0; first < flash->lanes; first += flash->panel_lanes) {
            const panel part = panel_at(flash, head, first);
            start_panel(flash, &part);
        }
    }
}

static void read_bias(kvs_flash *flash, const kvs_tile *tile) {
    if (tile->plain) return;
    kvs_call call = *flash->call;
    kvs_queries run = flash->run;
    if (flash->packed && call.head_tokens) { /* kept rows are compacted, and packed ones are not */
        run.first_position += call.tokens - run.length;
        call.head_tokens = NULL;
    }
    for (int query = 0; query < run.count; query++)
        flash->sees_tile[query] = kvs_query_bias(&call, &run, query, tile->positions, tile->rows,
                                                 flash->bias + (size_t)query * KVS_PAGE);
}

static bool panel_sees(const kvs_flash *flash, const kvs_tile *tile, const panel *part) {
    if (tile->plain) return true;
    const int last = query_of_lane(flash, part, part->lanes - 1);
    for (int query = query_of_lane(flash, part, 0); query <= last; query++) {
        if (flash->sees_tile[query]) return true;
    }
    return false;
}

static void add_bias(const kvs_flash *flash, const kvs_tile *tile, const panel *part, float *scores,
                     size_t lane_stride, size_t row_stride) {
    const float *slopes = flash->call->batch.alibi_slopes;
    for (int lane = 0; lane < part->lanes; lane++) {
        const float slope = slopes ? slopes[query_head_of_lane(flash, part, lane)] : 1;
        const float *bias = flash->bias + (size_t)query_of_lane(flash, part, lane) * KVS_PAGE;
        float *score = scores + lane * lane_stride;
        for (int row = 0; row < tile->rows; row++, score += row_stride)
            *score = bias[row] == -INFINITY ? -INFINITY : *score + slope * bias[row];
    }
}

/* `gemm` reads no stored rows, so the prefetches go between its calls. */
KVS_INLINE void prefetch_rows(const kvs_rows *rows, int first, int end) {
    const size_t row_bytes = kvs_row_bytes(rows->type, rows->dim);
    if (rows->stream)
        kvs_prefetch_bytes(rows->stream + first * row_bytes, (end - first) * row_bytes);
    for (int i = first; !rows->stream && i < end; i++) {
        const uint8_t *row = rows->ahead[i] + rows->ahead_offset;
        kvs_prefetch_bytes(row, row_bytes);
        kvs_prefetch(row + row_bytes - 1); /* rows may straddle lines */
    }
}

static void shift_queries(kvs_flash *flash, kvs_frame frame) {
    const size_t dim = kvs_padded(flash->call->view.key_width);
    kvs_rotor rotor = {0};
    for (size_t at = 0; at < dim * flash->run.heads * flash->padded_lanes; at += dim)
        kvs_rotate(flash->packed, &rotor, -(int64_t)frame.shift, frame.gain,
                   memcpy(flash->shifted + at, flash->queries + at, dim * sizeof(float)));
    flash->frame = frame;
}

/* These two find the logits on a packed page of up to KVS_QUAD of a head's lanes from `first`. */
KVS_INLINE void open_quad(kvs_flash *flash, const kvs_tile *tile, int head, int first,
                          kvs_page_lanes *page) {
    const kvs_matrix *keys = &tile->entry.shape->keys;
    page->entry = tile->entry;
    page->lanes = kvs_min(KVS_QUAD, flash->lanes - first);
    const kvs_frame frame = flash->packed->pages[tile->item.slot].frame;
    const bool shifted = !kvs_same_frame(frame, kvs_unshifted);
    if (shifted && !kvs_same_frame(frame, flash->frame)) shift_queries(flash, frame);
    page->queries = (shifted ? flash->shifted : flash->queries) +
                    ((size_t)head * flash->padded_lanes + first) * keys->depth;
    page->next = tile->ahead.front;
    page->end = page->next + (first ? 0 : tile->ahead.shape->front_bytes);
    if (keys->bits != KVS_EXACT_KEYS) flash->call->kernels->fold_packed(page);
}

KVS_INLINE void qk_quad(const kvs_flash *flash, const kvs_tile *tile, int head, int first,
                        kvs_page_lanes *page) {
    const kvs_kernels *kernels = flash->call->kernels;
    const kvs_packed_shape *shape = tile->entry.shape;
    if (shape->keys.bits == KVS_EXACT_KEYS) {
        const uint8_t *at[KVS_PAGE];
        float scores[KVS_PAGE][KVS_QUAD];
        kvs_rows keys = kvs_exact_keys(&flash->packed->codec, tile->entry, at);
        keys.stream = page->next;
        page->next += shape->mean_at;
        kernels->of_type[keys.type].qk(&keys, page->queries, page->lanes, *scores);
        for (int lane = 0; lane < KVS_QUAD; lane++) {
            for (int row = 0; row < KVS_PAGE; row++) page->scores[lane][row] = scores[row][lane];
        }
    } else {
        kernels->qk_packed(page);
    }
    const float cap = flash->call->batch.softcap;
    if (cap > 0) kernels->softcap(*page->scores, (size_t)page->lanes * KVS_PAGE, cap);
    for (uint64_t hidden = ~tile->item.rows; hidden; hidden &= hidden - 1) {
        for (int i = 0; i < KVS_QUAD; i++) page->scores[i][__builtin_ctzll(hidden)] = -INFINITY;
    }
    if (tile->plain) return;
    const panel quad = {head, first, .lanes = page->lanes};
    add_bias(flash, tile, &quad, *page->scores, KVS_PAGE, 1);
}

static int qk_packed_panel(kvs_flash *flash, const kvs_tile *tile, const panel *part) {
    kvs_page_lanes *page = &flash->waiting->page;
    for (int lane = 0; lane < part->padded; lane++) {
        if (lane < part->lanes && lane % KVS_QUAD == 0) {
            open_quad(flash, tile, part->head, part->first + lane, page);
            qk_quad(flash, tile, part->head, part->first + lane, page);
        }
        for (int row = 0; row < KVS_PAGE; row++)
            flash->scores[row * part->padded + lane] =
                lane < part->lanes ? page->scores[lane % KVS_QUAD][row] : 0;
    }
    return KVS_PAGE;
}

/* Leaves the panel's logits in flash->scores, and returns their rows, padding included. */
static int qk_panel(kvs_flash *flash, const kvs_tile *tile, const kvs_rows *keys,
                    const panel *part) {
    const kvs_kernels *kernels = flash->call->kernels;
    const int rows = kvs_round_up(tile->rows, KVS_STRIP);
    if (flash->packed) return qk_packed_panel(flash, tile, part);
    if (flash->as_gemm) {
        const size_t stride = kvs_padded(keys->dim);
        for (int row = 0; row < rows; row += KVS_STRIP) {
            if (part->first == 0) prefetch_rows(keys, row, row + KVS_STRIP);
            float *scores = flash->scores + (size_t)row * part->padded;
            if (flash->in_pairs[KVS_KEYS]) {
                kernels->pairs->qk(flash->keys, row, keys->dim, part->queries, part->padded,
                                   scores);
            } else {
                kernels->gemm(flash->keys + row * stride, stride, 1, part->queries, keys->dim,
                              part->padded, NULL, scores);
            }
        }
    } else {
        kernels->of_type[keys->type].qk(keys, part->queries, part->lanes, flash->scores);
    }
    const float cap = flash->call->batch.softcap;
    if (cap > 0) kernels->softcap(flash->scores, (size_t)rows * part->padded, cap);
    if (!tile->plain) add_bias(flash, tile, part, flash->scores, 1, part->padded);
    for (int i = tile->rows * part->padded; i < rows * part->padded; i++)
        flash->scores[i] = -INFINITY;
    return rows;
}

/* Each chunk of a row has a scale of its own, so the weights are rounded again for each. */
static void pv_in_pairs(const kvs_flash *flash, const kvs_rows *values, const panel *part,
                        size_t column, const float *rescale) {
    const kvs_pair_kernels *pairs = flash->call->kernels->pairs;
    const int rows = kvs_round_up(values->count, KVS_STRIP);
    const float *scales = kvs_scales_of_pairs(flash->values, values->dim);
    if (column % KVS_CHUNK == 0)
        pairs->pair_lanes(flash->scores, scales + column / KVS_CHUNK * KVS_PAGE, rows, part->padded,
                          flash->weights);
    pairs->pv(flash->values + column, values->dim, flash->weights, rows, part->padded, rescale,
              part->sums + column * part->padded);
}

static void pv_panel(const kvs_flash *flash, const kvs_rows *values, const panel *part,
                     const float *rescale) {
    const kvs_kernels *kernels = flash->call->kernels;
    if (!flash->as_gemm) {
        kernels->of_type[values->type].pv(values, flash->scores, rescale, part->lanes, part->sums);
        return;
    }
    const int strips = kvs_divide_up(values->dim, KVS_STRIP);
    const float *dequantised = flash->latent ? flash->keys : flash->values;
    const size_t stride = kvs_padded(flash->latent ? flash->call->view.key_width : values->dim);
    /* Packed keys are unpacked channel by channel. */
    const size_t by_column = flash->packed ? KVS_PAGE : 1, by_row = flash->packed ? 1 : stride;
    for (int strip = 0; strip < strips; strip++) {
        const size_t column = (size_t)strip * KVS_STRIP;
        if (part->first == 0 && !flash->latent)
            prefetch_rows(values, strip * values->count / strips,
                          (strip + 1) * values->count / strips);
        if (flash->in_pairs[KVS_VALUES]) {
            pv_in_pairs(flash, values, part, column, rescale);
        } else {
            kernels->gemm(dequantised + column * by_column, by_column, by_row, flash->scores,
                          values->count, part->padded, rescale, part->sums + column * part->padded);
        }
    }
}

/* Into the form that this side's GEMM reads. */
static void convert(const kvs_flash *flash, const kvs_rows *rows, kvs_side side) {
    const kvs_kernels *kernels = flash->call->kernels;
    float *out = side == KVS_KEYS ? flash->keys : flash->values;
    if (flash->in_pairs[side]) {
        kernels->pairs->widen(rows, side == KVS_VALUES, out);
    } else if (flash->as_gemm && (side == KVS_KEYS || !flash->latent)) {
        kernels->of_type[rows->type].dequantise(rows, out);
    }
}

static void attend_head(kvs_flash *flash, const kvs_tile *tile, int head, const kvs_rows *keys,
                        const kvs_rows *values) {
    const kvs_kernels *kernels = flash->call->kernels;
    for (int first = 0; first < flash->lanes; first += flash->panel_lanes) {
        const panel part = panel_at(flash, head - flash->run.first_head, first);
        if (!panel_sees(flash, tile, &part)) continue;
        float rescale[MOST_PANEL_LANES];
        const int rows = qk_panel(flash, tile, keys, &part);
        kernels->softmax(flash->scores, rows, part.padded, part.max, part.sum, rescale);
        pv_panel(flash, values, &part, rescale);
    }
}

static void attend_tile(kvs_flash *flash, const kvs_view *view, kvs_tile *tile, kvs_tile *next) {
    kvs_tile_plan_prefetch(view, tile, next);
    read_bias(flash, tile);
    for (int i = 0; i < tile->heads.count; i++) {
        const kvs_rows keys = kvs_tile_rows(view, tile, next, i, KVS_KEYS);
        const kvs_rows values = kvs_tile_rows(view, tile, next, i, KVS_VALUES);
        /* A kernel prefetches only as many rows as it reads, which may be too few. */
        if (i + 1 == tile->heads.count && next->rows > tile->rows && !next->streamed) {
            prefetch_rows(&keys, tile->rows, next->rows);
            prefetch_rows(&values, tile->rows, next->rows);
        }
        convert(flash, &keys, KVS_KEYS);
        convert(flash, &values, KVS_VALUES);
        attend_head(flash, tile, tile->heads.numbers[i], &keys, &values);
    }
}

/* Returns whether it leaves a result, as does the same for packed pages. */
static bool attend_exact_list(kvs_flash *flash, kvs_list *list, int32_t *rows_read) {
    kvs_tile *tile = &flash->tiles[0], *next = &flash->tiles[1];
    kvs_cursor cursor;
    kvs_cursor_open(&cursor, flash->call, list);
    const bool has_rows = kvs_next_tile(&cursor, tile);
    if (!has_rows && list->partials) return false;
    for (kvs_side side = KVS_KEYS; has_rows && side <= KVS_VALUES; side++) {
        /* No tile runs before the first, so it is fetched while the queries are scaled. */
        kvs_rows first = kvs_tile_rows(list->pages->view, tile, tile, tile->heads.count - 1, side);
        prefetch_rows(&first, 0, tile->rows);
    }
    start(flash, &list->queries);
    for (bool more = has_rows; more;) {
        more = kvs_next_tile(&cursor, next);
        attend_tile(flash, list->pages->view, tile, more ? next : tile);
        for (int i = 0; i < tile->heads.count; i++) rows_read[tile->heads.numbers[i]] += tile->rows;
        kvs_tile *done = tile;
        tile = next;
        next = done;
    }
    return true;
}

/* ---- Packed pages: every key is scored, and the values of the heavy runs are read ---- */

/* A limit depends on the exact rows alone, so no split of the pages changes what is read. Until a
 * lane has a reference, its max is the lowest float, and any logit raises it. None raises a spare
 * lane's. */
static void set_limits(kvs_flash *flash, const kvs_list *list) {
    const kvs_call *call = flash->call;
    const int heads = flash->run.heads * call->group;
    for (int lane = 0; lane < flash->run.heads * flash->padded_lanes; lane++) {
        flash->max[lane] = lane % flash->padded_lanes < flash->lanes ? -FLT_MAX : FLT_MAX;
        flash->limits[lane] = 0;
    }
    for (int lane = 0; list->exact && lane < flash->run.count * heads; lane++) {
        const int head = lane % heads;
        const int at = head / call->group * flash->padded_lanes + lane / heads * call->group +
                       head % call->group;
        const float exact = kvs_partial_lse(call, kvs_partial_of(call, list, list->exact, lane),
                                            flash->run.first_head * call->group + head);
        if (!isfinite(exact)) continue;
        flash->max[at] = exact;
        flash->limits[at] = list->light_share;
    }
}

static const uint8_t **run_at(kvs_flash *flash, unsigned number) {
    return &flash->runs[number % (WAITING * KVS_RUNS)];
}

/* Each run that PV reads prefetches another, so only a short list needs a burst. */
KVS_INLINE void list_runs(kvs_flash *flash, const kvs_page_lanes *page) {
    const size_t run_bytes = page->entry.shape->run_bytes;
    for (int run = 0; run < KVS_RUNS; run++) {
        *run_at(flash, flash->listed) = page->entry.values + run * run_bytes;
        flash->listed += page->runs >> run & 1;
    }
    while (flash->fetched != flash->listed && flash->fetched - flash->read < RUNS_AHEAD)
        kvs_prefetch_bytes(*run_at(flash, flash->fetched++), run_bytes);
}

/* Runs PV for the oldest, until only this many wait. */
KVS_INLINE void finish_turns(kvs_flash *flash, unsigned left) {
    while (flash->weighed - flash->finished > left) {
        struct waiting *own = &flash->waiting[flash->finished++ % WAITING];
        kvs_page_lanes *page = &own->page;
        for (int run = 0; run < KVS_RUNS; run++) {
            const unsigned reads = page->runs >> run & 1;
            flash->fetched += reads & (flash->fetched != flash->listed);
            flash->read += reads;
            page->ahead[run] = *run_at(flash, flash->fetched - 1);
        }
        flash->call->kernels->pv_packed(page, flash->sums +
                                                  own->lane * page->entry.shape->values.outputs);
    }
}

/* The online softmax's rescaling. */
static void raise_max(kvs_flash *flash, const struct waiting *own) {
    const size_t dim = own->page.entry.shape->values.outputs;
    finish_turns(flash, 0);
    for (size_t i = 0, lane = own->lane; i < (size_t)own->page.lanes; i++, lane++) {
        float top = flash->max[lane];
        for (int row = 0; row < KVS_PAGE; row++)
            top = own->page.scores[i][row] > top ? own->page.scores[i][row] : top;
        const float rescale = expf(flash->max[lane] - top);
        flash->max[lane] = top;
        flash->sum[lane] *= rescale;
        flash->limits[lane] *= rescale;
        for (size_t j = 0; j < dim; j++) flash->sums[lane * dim + j] *= rescale;
    }
}

/* Returns a bit for each run whose values it reads. */
static unsigned attend_packed_tile(kvs_flash *flash, const kvs_tile *tile) {
    static const float no_limits[KVS_QUAD];
    const int head = tile->heads.numbers[0];
    unsigned runs = 0;
    read_bias(flash, tile);
    /* MLA's values are its keys, whose codes cannot be summed along rows. Its many lanes pay for
     * turning them into floats. */
    if (flash->as_gemm) {
        kvs_unpack_keys(flash->call->kernels, &flash->packed->codec, tile->entry, flash->keys);
        attend_head(flash, tile, head, NULL,
                    &(kvs_rows){.count = KVS_PAGE, .dim = flash->call->view.value_width});
        return (1U << KVS_RUNS) - 1;
    }
    for (int first = 0; first < flash->lanes; first += KVS_QUAD) {
        const panel part = panel_at(flash, head - flash->run.first_head, first);
        if (!panel_sees(flash, tile, &part)) continue;
        struct waiting *own = &flash->waiting[flash->weighed % WAITING];
        kvs_page_lanes *page = &own->page;
        own->lane = part.max - flash->max;
        open_quad(flash, tile, part.head, first, page);
        finish_turns(flash, WAITING - 2);
        qk_quad(flash, tile, part.head, first, page);
        const float *limits = tile->has_mean ? flash->limits + own->lane : no_limits;
        while (!flash->call->kernels->weigh_packed(page, part.max, limits)) raise_max(flash, own);
        for (int lane = 0; lane < KVS_QUAD; lane++) part.sum[lane] += page->masses[lane];
        flash->weighed++;
        list_runs(flash, page);
        runs |= page->runs;
    }
    return runs;
}

static bool attend_packed_list(kvs_flash *flash, kvs_list *list, int32_t *rows_read) {
    kvs_tile *tile = flash->tiles;
    kvs_cursor cursor;
    kvs_cursor_open(&cursor, flash->call, list);
    if (!kvs_next_packed_tile(&cursor, tile)) return false;
    kvs_prefetch_bytes(tile->entry.front, KVS_ENTRIES_FETCHED * tile->entry.shape->front_bytes);
    start(flash, &list->queries);
    if (!flash->as_gemm) set_limits(flash, list);
    flash->weighed = flash->finished = flash->listed = flash->fetched = flash->read = 0;
    size_t bytes = 0;
    do {
        const unsigned runs = attend_packed_tile(flash, tile);
        bytes += tile->entry.shape->front_bytes;
        for (int run = 0; run < KVS_RUNS; run++) {
            const uint16_t rows = (uint16_t)(tile->item.rows >> run * KVS_RUN);
            const int reads = (int)(runs >> run & 1);
            rows_read[cursor.head] += reads * (rows == UINT16_MAX ? KVS_RUN : kvs_count_bits(rows));
            bytes += reads * tile->entry.shape->run_bytes;
        }
    } while (kvs_next_packed_tile(&cursor, tile));
    finish_turns(flash, 0);
    list->summary_bytes += bytes;
    return true;
}

/* ---- A list ---- */

/* For a query and a query head, both counted from the run's first. */
static void read_partial(const kvs_flash *flash, int query, int head, float *partial) {
    const int group = flash->call->group, dim = flash->call->view.value_width;
    const int head_lane = query * group + head % group, lane = head_lane % flash->panel_lanes;
    const panel part = panel_at(flash, head / group, head_lane - lane);
    partial[KVS_PARTIAL_MAX] = part.max[lane];
    partial[KVS_PARTIAL_SUM] = part.sum[lane];
    float *values = partial + KVS_PARTIAL_VALUES;
    if (flash->as_gemm) {
        for (int i = 0; i < dim; i++) values[i] = part.sums[i * part.padded + lane];
    } else {
        memcpy(values, part.sums + lane * kvs_padded(dim), dim * sizeof *values);
        if (flash->packed) kvs_rotate_back(values, dim);
    }
}

void kvs_flash_attend(const kvs_flash_room *room, int worker, kvs_list *list) {
    const kvs_call *call = room->call;
    kvs_flash own, *flash = &own;
    open_flash(room, worker, list, flash);
    const kvs_queries *run = &list->queries;
    int32_t rows_read[KVS_MAX_KV_HEADS] = {0};
    if (!(flash->packed ? attend_packed_list : attend_exact_list)(flash, list, rows_read)) return;
    for (int head = 0; head < call->view.heads; head++) list->rows_read[head] += rows_read[head];

    const int heads = run->heads * call->group;
    kvs_partial_clear(flash->partial);
    for (int lane = 0; lane < run->count * heads; lane++) {
        read_partial(flash, lane / heads, lane % heads, flash->partial);
        if (list->partials) {
            kvs_partial_add(call, kvs_partial_of(call, list, list->partials, lane), flash->partial);
        } else {
            kvs_partial_finish(call, flash->partial, run, lane);
        }
    }
}

static void add_panel_mass(kvs_flash *flash, const kvs_tile *tile, const kvs_rows *keys,
                           const panel *part, const kvs_mass_sums *sums) {
    const size_t head =
        (size_t)flash->run.sequence * flash->call->view.heads + flash->run.first_head + part->head;
    float *mass = sums->mass + head * sums->positions;
    /* No logit is above its lse, so a softmax that starts from it leaves the final weights. */
    for (int lane = 0; lane < part->lanes; lane++) {
        const size_t query = flash->run.first + query_of_lane(flash, part, lane);
        part->max[lane] = sums->lse[query * flash->call->batch.query_heads +
                                    query_head_of_lane(flash, part, lane)];
    }
    float rescale[MOST_PANEL_LANES];
    const int rows = qk_panel(flash, tile, keys, part);
    flash->call->kernels->softmax(flash->scores, rows, part->padded, part->max, part->sum, rescale);
    for (int row = 0; row < tile->rows; row++) {
        const float *weights = flash->scores + (size_t)row * part->padded;
        if (sums->peaks) {
            float most = mass[tile->positions[row]];
#pragma omp simd reduction(max : most)
            for (int lane = 0; lane < part->lanes; lane++)
                most = weights[lane] > most ? weights[lane] : most;
            mass[tile->positions[row]] = most;
            continue;
        }
        float sum = 0, sum_of_squares = 0;
#pragma omp simd reduction(+ : sum, sum_of_squares)
        for (int lane = 0; lane < part->lanes; lane++) {
            sum += weights[lane];
            sum_of_squares += weights[lane] * weights[lane];
        }
        mass[tile->positions[row]] += sum;
        if (sums->squares)
            sums->squares[head * sums->positions + tile->positions[row]] += sum_of_squares;
    }
}

static void add_list_mass(kvs_flash *flash, const kvs_list *list, const kvs_mass_sums *sums) {
    kvs_tile *tile = flash->tiles;
    kvs_cursor cursor;
    kvs_cursor_open(&cursor, flash->call, list);
    while ((flash->packed ? kvs_next_packed_tile : kvs_next_tile)(&cursor, tile)) {
        if (flash->packed) kvs_place_packed_rows(tile);
        read_bias(flash, tile);
        for (int i = 0; i < tile->heads.count; i++) {
            const int head = tile->heads.numbers[i];
            kvs_rows keys = {0};
            if (!flash->packed) {
                keys = kvs_tile_rows(&flash->call->view, tile, tile, i, KVS_KEYS);
                convert(flash, &keys, KVS_KEYS);
            }
            for (int first = 0; first < flash->lanes; first += flash->panel_lanes) {
                const panel part = panel_at(flash, head - flash->run.first_head, first);
                if (panel_sees(flash, tile, &part)) add_panel_mass(flash, tile, &keys, &part, sums);
            }
        }
    }
}

void kvs_flash_mass(const kvs_flash_room *room, int worker, const kvs_list *list,
                    const kvs_mass_sums *sums) {
    const kvs_call *call = room->call;
    kvs_flash own, *flash = &own;
    open_flash(room, worker, list, flash);
    if (list->count) start(flash, &list->queries);
    add_list_mass(flash, list, sums);
    flash->packed = call->view.pack ? call->packed : NULL;
    if (list->count && flash->packed) start(flash, &list->queries);
    for (int number = 0; flash->packed && number < list->count; number++) {
        kvs_item items[KVS_PAGE];
        kvs_item seen = kvs_item_seen(call, &list->queries, kvs_page_of(list, number));
        kvs_packed_items found = {items, .room = KVS_PAGE};
        const bool plain = seen.plain;
        seen.plain = false; /* so that each item keeps its positions */
        kvs_list_packed(call->packed, &call->view, seen, &found);
        for (int i = 0; i < found.count; i++) items[i].plain = plain;
        const kvs_pages pages = {&call->view, items, found.count, .splits = 1, .groups = 1};
        const kvs_list packed = kvs_list_of(&pages, &list->queries, 0);
        add_list_mass(flash, &packed, sums);
    }
}
