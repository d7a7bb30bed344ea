#include "attend/lanes.h"

#include <string.h>

/* A GEMM wins once over three quarters of its lanes do real work, and a little sooner in pairs.
 * With one vector of lanes it is bound by loads, and wide rows of floats do better without. */
static bool suits_gemm(const kvs_call *call, int lanes) {
    enum { WIDE = 128 };
    const int in_pairs = call->kernels->pairs && kvs_is_quantised(call->view.key_type) &&
                         kvs_is_quantised(call->view.value_type);
    if (!in_pairs && lanes <= call->kernels->vector && call->view.key_width >= WIDE) return false;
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

/* A compiler turns this into shuffles. */
KVS_INLINE void transpose_quads(const float *from, size_t from_stride, float *to,
                                size_t to_stride) {
    typedef float quad __attribute__((vector_size(KVS_QUAD * sizeof(float))));
    const quad *in = (const quad *)from;
    const size_t step = from_stride / KVS_QUAD;
    const quad a = in[0], b = in[step], c = in[2 * step], d = in[3 * step];
    const quad ab[] = {{a[0], b[0], a[1], b[1]}, {a[2], b[2], a[3], b[3]}};
    const quad cd[] = {{c[0], d[0], c[1], d[1]}, {c[2], d[2], c[3], d[3]}};
    _Pragma("GCC unroll 2") for (size_t i = 0; i < 2; i++, to += 2 * to_stride) {
        *(quad *)to = (quad){ab[i][0], ab[i][1], cd[i][0], cd[i][1]};
        *(quad *)(to + to_stride) = (quad){ab[i][2], ab[i][3], cd[i][2], cd[i][3]};
    }
}

/* Each cache line is written at one go, since lines a power of two apart evict one another. */
void kvs_transpose(const float *from, size_t rows, size_t columns, float *to) {
    enum { LINE = KVS_CACHE_LINE / sizeof(float) };
    for (size_t first = 0; first < rows; first += LINE) {
        const size_t end = first + LINE < rows ? first + LINE : rows;
        for (size_t column = 0; column < columns; column += KVS_QUAD) {
            for (size_t row = first; row < end; row += KVS_QUAD)
                transpose_quads(from + row * columns + column, columns, to + column * rows + row,
                                rows);
        }
    }
}

static void start_panel(const kvs_flash *flash, const kvs_lanes *part) {
    const kvs_call *call = flash->call;
    const int dim = call->view.key_width;
    const float scale = call->batch.scale;
    const kvs_row_kernels *of_keys = &call->kernels->of_type[call->view.key_type];
    float *by_lane = flash->as_gemm ? flash->keys : part->queries;
    memset(by_lane, 0, part->padded * kvs_padded(dim) * sizeof(float));
    memset(part->sums, 0, part->padded * kvs_padded(call->view.value_width) * sizeof(float));
    for (int lane = 0; lane < part->padded; lane++) {
        part->max[lane] = -INFINITY;
        part->sum[lane] = 0;
    }
    for (int lane = 0; lane < part->lanes; lane++) {
        const float *query =
            kvs_query(call, flash->run.first + kvs_query_of_lane(flash, part, lane),
                      kvs_query_head_of_lane(flash, part, lane));
        float *scaled = by_lane + lane * kvs_padded(dim);
        for (int i = 0; i < dim; i++) scaled[i] = scale * query[i];
        if (of_keys->prepare_query && !flash->packed && !flash->as_gemm)
            of_keys->prepare_query(dim, scaled);
    }
    if (flash->as_gemm) kvs_transpose(by_lane, part->padded, kvs_padded(dim), part->queries);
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

void kvs_finish_panel(const kvs_flash *flash, const kvs_lanes *part, const kvs_list *list) {
    const kvs_call *call = flash->call;
    const int dim = call->view.value_width, heads = flash->run.heads * call->group;
    const float *by_lane = flash->as_gemm ? flash->values : part->sums;
    float *partial = flash->partial;
    if (flash->as_gemm) kvs_transpose(part->sums, kvs_padded(dim), part->padded, flash->values);
    kvs_partial_clear(partial);
    for (int i = 0; i < part->lanes; i++) {
        const int lane = kvs_query_of_lane(flash, part, i) * heads +
                         kvs_query_head_of_lane(flash, part, i) -
                         flash->run.first_head * call->group;
        partial[KVS_PARTIAL_MAX] = part->max[i];
        partial[KVS_PARTIAL_SUM] = part->sum[i];
        memcpy(partial + KVS_PARTIAL_VALUES, by_lane + i * kvs_padded(dim), dim * sizeof *partial);
        if (flash->packed && !flash->latent) kvs_rotate_back(partial + KVS_PARTIAL_VALUES, dim);
        if (list->partials) {
            kvs_partial_add(call, kvs_partial_of(call, list, list->partials, lane), partial);
        } else {
            kvs_partial_finish(call, partial, &flash->run, lane);
        }
    }
}
