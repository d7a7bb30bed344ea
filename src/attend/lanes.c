#include "attend/lanes.h"

#include <string.h>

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
    KVS_TAKE(arena, flash->scores, (size_t)KVS_PAGE * KVS_MOST_PANEL_LANES);
    KVS_TAKE(arena, flash->weights, (size_t)(KVS_PAGE / 2 + 1) * KVS_MOST_PANEL_LANES);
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

void kvs_flash_open(const kvs_flash_room *room, int worker, const kvs_list *list,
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

static void start_panel(const kvs_flash *flash, const kvs_lanes *part) {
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
        const float *query =
            kvs_query(call, flash->run.first + kvs_query_of_lane(flash, part, lane),
                      kvs_query_head_of_lane(flash, part, lane));
        if (flash->as_gemm) {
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

void kvs_flash_start(kvs_flash *flash, const kvs_queries *run) {
    const kvs_call *call = flash->call;
    flash->run = *run;
    flash->lanes = run->count * call->group;
    flash->as_gemm = !flash->packed && suits_gemm(call, flash->lanes);
    const bool has_pairs = flash->as_gemm && call->kernels->pairs;
    flash->in_pairs[KVS_KEYS] = has_pairs && kvs_is_quantised(call->view.key_type);
    flash->in_pairs[KVS_VALUES] = has_pairs && kvs_is_quantised(call->view.value_type);
    flash->latent = flash->packed ? flash->packed->codec.latent
                                  : kvs_value_is_in_key(&call->view) && !flash->in_pairs[KVS_KEYS];
    flash->padded_lanes =
        kvs_round_up(flash->lanes, flash->as_gemm ? call->kernels->vector : KVS_QUAD);
    flash->panel_lanes = lanes_of_panels(flash);
    flash->frame = kvs_unshifted;
    for (int head = 0; head < run->heads; head++) {
        for (int first = 0; first < flash->lanes; first += flash->panel_lanes) {
            const kvs_lanes part = kvs_lanes_at(flash, head, first);
            start_panel(flash, &part);
        }
    }
}

void kvs_read_bias(kvs_flash *flash, const kvs_tile *tile) {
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

void kvs_add_bias(const kvs_flash *flash, const kvs_tile *tile, const kvs_lanes *part,
                  float *scores, size_t lane_stride, size_t row_stride) {
    const float *slopes = flash->call->batch.alibi_slopes;
    for (int lane = 0; lane < part->lanes; lane++) {
        const float slope = slopes ? slopes[kvs_query_head_of_lane(flash, part, lane)] : 1;
        const float *bias = flash->bias + (size_t)kvs_query_of_lane(flash, part, lane) * KVS_PAGE;
        float *score = scores + lane * lane_stride;
        for (int row = 0; row < tile->rows; row++, score += row_stride)
            *score = bias[row] == -INFINITY ? -INFINITY : *score + slope * bias[row];
    }
}

void kvs_read_partial(const kvs_flash *flash, int query, int head, float *partial) {
    const int group = flash->call->group, dim = flash->call->view.value_width;
    const int head_lane = query * group + head % group, lane = head_lane % flash->panel_lanes;
    const kvs_lanes part = kvs_lanes_at(flash, head / group, head_lane - lane);
    partial[KVS_PARTIAL_MAX] = part.max[lane];
    partial[KVS_PARTIAL_SUM] = part.sum[lane];
    float *values = partial + KVS_PARTIAL_VALUES;
    if (flash->as_gemm) {
        for (int i = 0; i < dim; i++) values[i] = part.sums[i * part.padded + lane];
    } else {
        memcpy(values, part.sums + lane * kvs_padded(dim), dim * sizeof *values);
        if (flash->packed && !flash->latent) kvs_rotate_back(values, dim);
    }
}
