#include "attend/sweep.h"

#include <math.h>
#include <string.h>

#include "attend/merge.h"

enum { MOST_PANEL_LANES = KVS_PANEL_VECTORS * 16 };

typedef struct panel {
    int head;         /* counted from the block's first */
    int first, lanes; /* of the head's lanes */
    int width;        /* lanes with padding */
    float *queries, *sums, *max, *sum;
} panel;

/* A product wins once at least three quarters of its lanes do real work. */
static bool suits_product(const kvs_call *call, int lanes) {
    return lanes > 2 * KVS_QUAD && lanes * 4 > kvs_round_up(lanes, call->kernels->vector) * 3;
}

int kvs_padded_lanes(const kvs_call *call, int queries) {
    return kvs_round_up(queries * call->group, call->kernels->vector);
}

kvs_sweep *kvs_sweeps_take(kvs_arena *arena, const kvs_call *call, int queries, int head_lanes) {
    const size_t key_floats = kvs_padded(call->view.key_width);
    const size_t value_floats = kvs_padded(call->view.value_width);
    kvs_sweep *sweeps, unplaced;
    KVS_TAKE(arena, sweeps, call->context->threads);
    for (int i = 0; i < call->context->threads; i++) {
        kvs_sweep *sweep = sweeps ? &sweeps[i] : &unplaced;
        sweep->call = call;
        KVS_TAKE(arena, sweep->queries, head_lanes * key_floats);
        KVS_TAKE(arena, sweep->sums, head_lanes * value_floats);
        KVS_TAKE(arena, sweep->max, head_lanes);
        KVS_TAKE(arena, sweep->sum, head_lanes);
        KVS_TAKE(arena, sweep->scores, (size_t)KVS_TILE * MOST_PANEL_LANES);
        KVS_TAKE(arena, sweep->keys, KVS_TILE * key_floats);
        KVS_TAKE(arena, sweep->values, KVS_TILE * value_floats);
        KVS_TAKE(arena, sweep->bias, (size_t)queries * KVS_TILE);
        KVS_TAKE(arena, sweep->sees_tile, queries);
        KVS_TAKE(arena, sweep->partial, kvs_partial_floats(call));
    }
    return sweeps;
}

static int panel_step(const kvs_sweep *sweep) {
    const int vector = sweep->call->kernels->vector;
    if (!sweep->as_product) return KVS_QUAD;
    /* Four vectors run faster as two and two than as three and one. */
    return (sweep->padded_lanes == 4 * vector ? 2 : KVS_PANEL_VECTORS) * vector;
}

static inline panel panel_at(const kvs_sweep *sweep, int head, int first) {
    const kvs_view *view = &sweep->call->view;
    const size_t lane = (size_t)head * sweep->padded_lanes + first;
    return (panel){.head = head,
                   .first = first,
                   .lanes = kvs_min(panel_step(sweep), sweep->lanes - first),
                   .width = kvs_min(panel_step(sweep), sweep->padded_lanes - first),
                   .queries = sweep->queries + lane * kvs_padded(view->key_width),
                   .sums = sweep->sums + lane * kvs_padded(view->value_width),
                   .max = sweep->max + lane,
                   .sum = sweep->sum + lane};
}

static int query_of_lane(const kvs_sweep *sweep, const panel *part, int lane) {
    return (part->first + lane) / sweep->call->group;
}

static int query_head_of_lane(const kvs_sweep *sweep, const panel *part, int lane) {
    const int group = sweep->call->group;
    return (sweep->block.first_head + part->head) * group + (part->first + lane) % group;
}

static void start_panel(const kvs_sweep *sweep, const panel *part) {
    const kvs_call *call = sweep->call;
    const int width = call->view.key_width;
    const float scale = call->batch.scale;
    memset(part->queries, 0, part->width * kvs_padded(width) * sizeof(float));
    memset(part->sums, 0, part->width * kvs_padded(call->view.value_width) * sizeof(float));
    for (int lane = 0; lane < part->width; lane++) {
        part->max[lane] = -INFINITY;
        part->sum[lane] = 0;
    }
    for (int lane = 0; lane < part->lanes; lane++) {
        const float *query = (const float *)kvs_query(
            call, sweep->block.first_query + query_of_lane(sweep, part, lane),
            query_head_of_lane(sweep, part, lane));
        if (sweep->as_product) {
            for (int i = 0; i < width; i++)
                part->queries[i * part->width + lane] = scale * query[i];
        } else {
            float *scaled = part->queries + lane * kvs_padded(width);
            for (int i = 0; i < width; i++) scaled[i] = scale * query[i];
            if (call->kernels->prepare_query)
                call->kernels->prepare_query(call->view.key_type, width, scaled);
        }
    }
}

static void start(kvs_sweep *sweep, const kvs_block *block) {
    const kvs_call *call = sweep->call;
    sweep->block = *block;
    sweep->lanes = block->queries * call->group;
    sweep->latent = kvs_value_is_in_key(&call->view);
    sweep->as_product = suits_product(call, sweep->lanes);
    sweep->padded_lanes =
        kvs_round_up(sweep->lanes, sweep->as_product ? call->kernels->vector : KVS_QUAD);
    for (int head = 0; head < block->heads; head++) {
        for (int first = 0; first < sweep->lanes; first += panel_step(sweep)) {
            const panel part = panel_at(sweep, head, first);
            start_panel(sweep, &part);
        }
    }
}

static void read_bias(kvs_sweep *sweep, const kvs_tile *tile) {
    if (tile->plain) return;
    for (int query = 0; query < sweep->block.queries; query++)
        sweep->sees_tile[query] =
            kvs_query_bias(sweep->call, &sweep->block, query, tile->positions, tile->rows,
                           sweep->bias + (size_t)query * KVS_TILE);
}

static bool panel_sees(const kvs_sweep *sweep, const kvs_tile *tile, const panel *part) {
    if (tile->plain) return true;
    const int last = query_of_lane(sweep, part, part->lanes - 1);
    for (int query = query_of_lane(sweep, part, 0); query <= last; query++) {
        if (sweep->sees_tile[query]) return true;
    }
    return false;
}

static void add_bias(const kvs_sweep *sweep, const kvs_tile *tile, const panel *part) {
    const float *slopes = sweep->call->batch.alibi_slopes;
    for (int lane = 0; lane < part->lanes; lane++) {
        const float slope = slopes ? slopes[query_head_of_lane(sweep, part, lane)] : 1;
        const float *bias = sweep->bias + (size_t)query_of_lane(sweep, part, lane) * KVS_TILE;
        float *score = sweep->scores + lane;
        for (int row = 0; row < tile->rows; row++, score += part->width)
            *score = bias[row] == -INFINITY ? -INFINITY : *score + slope * bias[row];
    }
}

/* `product` reads no stored rows, so the prefetches go between its calls. */
KVS_INLINE void prefetch_rows(const kvs_rows *rows, int first, int end) {
    const size_t row_bytes = kvs_row_bytes(rows->type, rows->width);
    if (rows->stream)
        kvs_prefetch_bytes(rows->stream + first * row_bytes, (end - first) * row_bytes);
    for (int i = first; !rows->stream && i < end; i++) {
        const uint8_t *row = rows->ahead[i] + rows->ahead_offset;
        kvs_prefetch_bytes(row, row_bytes);
        kvs_prefetch(row + row_bytes - 1); /* rows may straddle lines */
    }
}

/* Leaves the panel's logits in sweep->scores, and returns their rows, padding included. */
static int score_panel(const kvs_sweep *sweep, const kvs_tile *tile, const kvs_rows *keys,
                       const panel *part) {
    const kvs_kernels *kernels = sweep->call->kernels;
    const int rows = kvs_round_up(tile->rows, KVS_STRIP);
    if (sweep->as_product) {
        const size_t stride = kvs_padded(keys->width);
        for (int row = 0; row < rows; row += KVS_STRIP) {
            if (part->first == 0) prefetch_rows(keys, row, row + KVS_STRIP);
            kernels->product(sweep->keys + row * stride, stride, 1, part->queries, keys->width,
                             part->width, NULL, sweep->scores + (size_t)row * part->width);
        }
    } else {
        kernels->score(keys, part->queries, part->lanes, sweep->scores);
    }
    const float cap = sweep->call->batch.softcap;
    if (cap > 0) kernels->softcap(sweep->scores, (size_t)rows * part->width, cap);
    if (!tile->plain) add_bias(sweep, tile, part);
    for (int i = tile->rows * part->width; i < rows * part->width; i++)
        sweep->scores[i] = -INFINITY;
    return rows;
}

static void blend_panel(const kvs_sweep *sweep, const kvs_rows *values, const panel *part,
                        const float *rescale) {
    const kvs_kernels *kernels = sweep->call->kernels;
    if (!sweep->as_product) {
        kernels->blend(values, sweep->scores, rescale, part->lanes, part->sums);
        return;
    }
    const int strips = kvs_divide_up(values->width, KVS_STRIP);
    const float *widened = sweep->latent ? sweep->keys : sweep->values;
    const size_t stride = kvs_padded(sweep->latent ? sweep->call->view.key_width : values->width);
    for (int strip = 0; strip < strips; strip++) {
        const size_t column = (size_t)strip * KVS_STRIP;
        if (part->first == 0 && !sweep->latent)
            prefetch_rows(values, strip * KVS_TILE / strips, (strip + 1) * KVS_TILE / strips);
        kernels->product(widened + column, 1, stride, sweep->scores, values->count, part->width,
                         rescale, part->sums + column * part->width);
    }
}

static void attend_head(const kvs_sweep *sweep, const kvs_tile *tile, int head,
                        const kvs_rows *keys, const kvs_rows *values) {
    const kvs_kernels *kernels = sweep->call->kernels;
    if (sweep->as_product) {
        kernels->widen(keys, sweep->keys);
        if (!sweep->latent) kernels->widen(values, sweep->values);
    }
    for (int first = 0; first < sweep->lanes; first += panel_step(sweep)) {
        const panel part = panel_at(sweep, head - sweep->block.first_head, first);
        if (!panel_sees(sweep, tile, &part)) continue;
        float rescale[MOST_PANEL_LANES];
        const int rows = score_panel(sweep, tile, keys, &part);
        kernels->softmax(sweep->scores, rows, part.width, part.max, part.sum, rescale);
        blend_panel(sweep, values, &part, rescale);
    }
}

static void attend_tile(kvs_sweep *sweep, kvs_tile *tile, kvs_tile *next) {
    const kvs_view *view = &sweep->call->view;
    kvs_tile_plan_prefetch(view, tile, next);
    read_bias(sweep, tile);
    for (int i = 0; i < tile->heads; i++) {
        const kvs_rows keys = kvs_tile_rows(view, tile, next, i, KVS_KEYS);
        const kvs_rows values = kvs_tile_rows(view, tile, next, i, KVS_VALUES);
        attend_head(sweep, tile, tile->head_list[i], &keys, &values);
    }
}

uint64_t kvs_sweep_attend(kvs_sweep *sweep, const kvs_block *block, kvs_tile_source *source) {
    start(sweep, block);
    kvs_tile *tile = &sweep->tiles[0], *next = &sweep->tiles[1];
    uint64_t rows = 0;
    for (bool more = kvs_next_tile(sweep->call, block, source, tile); more;) {
        more = kvs_next_tile(sweep->call, block, source, next);
        attend_tile(sweep, tile, more ? next : tile);
        rows += (uint64_t)tile->rows * tile->heads;
        kvs_tile *done = tile;
        tile = next;
        next = done;
    }
    return rows;
}

void kvs_sweep_partial(const kvs_sweep *sweep, int query, int head, float *partial) {
    const int group = sweep->call->group, width = sweep->call->view.value_width;
    const int head_lane = query * group + head % group, lane = head_lane % panel_step(sweep);
    const panel part = panel_at(sweep, head / group, head_lane - lane);
    partial[KVS_PARTIAL_MAX] = part.max[lane];
    partial[KVS_PARTIAL_SUM] = part.sum[lane];
    float *values = partial + KVS_PARTIAL_VALUES;
    if (sweep->as_product) {
        for (int i = 0; i < width; i++) values[i] = part.sums[i * part.width + lane];
    } else {
        memcpy(values, part.sums + lane * kvs_padded(width), width * sizeof *values);
    }
}

static void add_panel_mass(const kvs_sweep *sweep, const kvs_tile *tile, const kvs_rows *keys,
                           const panel *part, const float *lse, float *mass, float *squares) {
    /* No logit is above its lse, so a softmax that starts from it leaves the final weights. */
    for (int lane = 0; lane < part->lanes; lane++) {
        const size_t query = sweep->block.first_query + query_of_lane(sweep, part, lane);
        part->max[lane] =
            lse[query * sweep->call->batch.query_heads + query_head_of_lane(sweep, part, lane)];
    }
    float rescale[MOST_PANEL_LANES];
    const int rows = score_panel(sweep, tile, keys, part);
    sweep->call->kernels->softmax(sweep->scores, rows, part->width, part->max, part->sum, rescale);
    for (int row = 0; row < tile->rows; row++) {
        const float *weights = sweep->scores + (size_t)row * part->width;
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

void kvs_sweep_mass(kvs_sweep *sweep, const kvs_block *block, kvs_tile_source *source,
                    const float *lse, size_t positions, float *mass, float *squares) {
    start(sweep, block);
    kvs_tile *tile = &sweep->tiles[0];
    while (kvs_next_tile(sweep->call, block, source, tile)) {
        read_bias(sweep, tile);
        for (int head = block->first_head; head < block->first_head + block->heads; head++) {
            const kvs_rows keys =
                kvs_tile_rows(&sweep->call->view, tile, tile, head - block->first_head, KVS_KEYS);
            if (sweep->as_product) sweep->call->kernels->widen(&keys, sweep->keys);
            for (int first = 0; first < sweep->lanes; first += panel_step(sweep)) {
                const panel part = panel_at(sweep, head - block->first_head, first);
                if (panel_sees(sweep, tile, &part))
                    add_panel_mass(sweep, tile, &keys, &part, lse, mass + head * positions,
                                   squares ? squares + head * positions : NULL);
            }
        }
    }
}
