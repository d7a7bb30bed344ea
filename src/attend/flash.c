#include "attend/flash.h"

#include <math.h>
#include <string.h>

#include "attend/merge.h"
#include "attend/packed.h"
#include "attend/tiles.h"

enum { MOST_PANEL_LANES = KVS_PANEL_VECTORS * 16 };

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
}

void kvs_flash_take(kvs_arena *arena, kvs_flash_room *room) {
    kvs_arena one = {0};
    kvs_flash unplaced;
    take_arrays(&one, room, &unplaced);
    const size_t packed = kvs_packed_worker_bytes(room);
    room->worker_bytes = one.used > packed ? one.used : packed;
    KVS_TAKE(arena, room->memory, room->worker_bytes * room->call->context->threads);
}

static void open_flash(const kvs_flash_room *room, int worker, kvs_flash *flash) {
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
        if (flash->as_gemm) {
            for (int i = 0; i < dim; i++) part->queries[i * part->padded + lane] = scale * query[i];
        } else {
            float *scaled = part->queries + lane * kvs_padded(dim);
            for (int i = 0; i < dim; i++) scaled[i] = scale * query[i];
            if (of_keys->prepare_query) of_keys->prepare_query(dim, scaled);
        }
    }
    if (flash->in_pairs[KVS_KEYS])
        call->kernels->pairs->pair_lanes(part->queries, NULL, dim, part->padded, part->queries);
}

static void start(kvs_flash *flash, const kvs_queries *run) {
    const kvs_call *call = flash->call;
    flash->run = *run;
    flash->lanes = run->count * call->group;
    flash->as_gemm = suits_gemm(call, flash->lanes);
    const bool has_pairs = flash->as_gemm && call->kernels->pairs;
    flash->in_pairs[KVS_KEYS] = has_pairs && kvs_is_quantised(call->view.key_type);
    flash->in_pairs[KVS_VALUES] = has_pairs && kvs_is_quantised(call->view.value_type);
    flash->latent = kvs_value_is_in_key(&call->view) && !flash->in_pairs[KVS_KEYS];
    flash->padded_lanes =
        kvs_round_up(flash->lanes, flash->as_gemm ? call->kernels->vector : KVS_QUAD);
    flash->panel_lanes = lanes_of_panels(flash);
    for (int head = 0; head < run->heads; head++) {
        for (int first = 0; first < flash->lanes; first += flash->panel_lanes) {
            const panel part = panel_at(flash, head, first);
            start_panel(flash, &part);
        }
    }
}

static void read_bias(kvs_flash *flash, const kvs_tile *tile) {
    if (tile->plain) return;
    for (int query = 0; query < flash->run.count; query++)
        flash->sees_tile[query] =
            kvs_query_bias(flash->call, &flash->run, query, tile->positions, tile->rows,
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

static void add_bias(const kvs_flash *flash, const kvs_tile *tile, const panel *part) {
    const float *slopes = flash->call->batch.alibi_slopes;
    for (int lane = 0; lane < part->lanes; lane++) {
        const float slope = slopes ? slopes[query_head_of_lane(flash, part, lane)] : 1;
        const float *bias = flash->bias + (size_t)query_of_lane(flash, part, lane) * KVS_PAGE;
        float *score = flash->scores + lane;
        for (int row = 0; row < tile->rows; row++, score += part->padded)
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

/* Leaves the panel's logits in flash->scores, and returns their rows, padding included. */
static int qk_panel(const kvs_flash *flash, const kvs_tile *tile, const kvs_rows *keys,
                    const panel *part) {
    const kvs_kernels *kernels = flash->call->kernels;
    const int rows = kvs_round_up(tile->rows, KVS_STRIP);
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
    if (!tile->plain) add_bias(flash, tile, part);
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
    for (int strip = 0; strip < strips; strip++) {
        const size_t column = (size_t)strip * KVS_STRIP;
        if (part->first == 0 && !flash->latent)
            prefetch_rows(values, strip * values->count / strips,
                          (strip + 1) * values->count / strips);
        if (flash->in_pairs[KVS_VALUES]) {
            pv_in_pairs(flash, values, part, column, rescale);
        } else {
            kernels->gemm(dequantised + column, 1, stride, flash->scores, values->count,
                          part->padded, rescale, part->sums + column * part->padded);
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

static void attend_head(const kvs_flash *flash, const kvs_tile *tile, int head,
                        const kvs_rows *keys, const kvs_rows *values) {
    const kvs_kernels *kernels = flash->call->kernels;
    convert(flash, keys, KVS_KEYS);
    convert(flash, values, KVS_VALUES);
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
        attend_head(flash, tile, tile->heads.numbers[i], &keys, &values);
    }
}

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
    }
}

void kvs_flash_attend(const kvs_flash_room *room, int worker, const kvs_list *list) {
    const kvs_call *call = room->call;
    kvs_flash own, *flash = &own;
    open_flash(room, worker, flash);
    const kvs_queries *run = &list->queries;
    kvs_tile *tile = &flash->tiles[0], *next = &flash->tiles[1];
    int32_t rows_read[KVS_MAX_KV_HEADS] = {0};
    kvs_cursor cursor;
    kvs_cursor_open(&cursor, call, list);
    const bool has_rows = kvs_next_tile(&cursor, tile);
    if (!has_rows && list->partials) return;
    for (kvs_side side = KVS_KEYS; has_rows && side <= KVS_VALUES; side++) {
        /* No tile runs before the first, so it is fetched while the queries are scaled. */
        kvs_rows first = kvs_tile_rows(list->pages->view, tile, tile, tile->heads.count - 1, side);
        prefetch_rows(&first, 0, tile->rows);
    }
    start(flash, run);
    for (bool more = has_rows; more;) {
        more = kvs_next_tile(&cursor, next);
        attend_tile(flash, list->pages->view, tile, more ? next : tile);
        for (int i = 0; i < tile->heads.count; i++) rows_read[tile->heads.numbers[i]] += tile->rows;
        kvs_tile *done = tile;
        tile = next;
        next = done;
    }
    for (int head = 0; head < call->view.heads; head++) list->rows_read[head] += rows_read[head];

    const int heads = run->heads * call->group;
    kvs_partial_clear(flash->partial);
    for (int lane = 0; lane < run->count * heads; lane++) {
        read_partial(flash, lane / heads, lane % heads, flash->partial);
        if (list->partials) {
            kvs_partial_add(call, list->partials + lane * kvs_partial_floats(call), flash->partial);
        } else {
            kvs_partial_finish(call, flash->partial, run, lane);
        }
    }
}

static void add_panel_mass(const kvs_flash *flash, const kvs_tile *tile, const kvs_rows *keys,
                           const panel *part, const float *lse, float *mass, float *squares,
                           bool peaks) {
    /* No logit is above its lse, so a softmax that starts from it leaves the final weights. */
    for (int lane = 0; lane < part->lanes; lane++) {
        const size_t query = flash->run.first + query_of_lane(flash, part, lane);
        part->max[lane] =
            lse[query * flash->call->batch.query_heads + query_head_of_lane(flash, part, lane)];
    }
    float rescale[MOST_PANEL_LANES];
    const int rows = qk_panel(flash, tile, keys, part);
    flash->call->kernels->softmax(flash->scores, rows, part->padded, part->max, part->sum, rescale);
    for (int row = 0; row < tile->rows; row++) {
        const float *weights = flash->scores + (size_t)row * part->padded;
        if (peaks) {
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
        if (squares) squares[tile->positions[row]] += sum_of_squares;
    }
}

void kvs_flash_mass(const kvs_flash_room *room, int worker, const kvs_list *list, const float *lse,
                    size_t positions, float *mass, float *squares, bool peaks) {
    const kvs_call *call = room->call;
    kvs_flash own, *flash = &own;
    open_flash(room, worker, flash);
    kvs_tile *tile = &flash->tiles[0];
    kvs_cursor cursor;
    if (list->count) start(flash, &list->queries);
    for (kvs_cursor_open(&cursor, call, list); kvs_next_tile(&cursor, tile);) {
        read_bias(flash, tile);
        for (int i = 0; i < tile->heads.count; i++) {
            const kvs_rows keys = kvs_tile_rows(&call->view, tile, tile, i, KVS_KEYS);
            const size_t at = tile->heads.numbers[i] * positions;
            convert(flash, &keys, KVS_KEYS);
            for (int first = 0; first < flash->lanes; first += flash->panel_lanes) {
                const panel part = panel_at(flash, i, first);
                if (panel_sees(flash, tile, &part))
                    add_panel_mass(flash, tile, &keys, &part, lse, mass + at,
                                   squares ? squares + at : NULL, peaks);
            }
        }
    }
}
