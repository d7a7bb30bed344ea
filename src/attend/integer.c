#include "attend/integer.h"

#include <string.h>

/* A query attends at least this many rows before its own exactly. They hold much of its mass. */
enum { NEAR_ROWS = 32 };

bool kvs_suits_integers(const kvs_call *call, int sequence) {
    enum { LEAST_QUERIES = 32 }; /* fewer do not pay for the rounding */
    const kvs_batch *batch = &call->batch;
    const int tokens = kvs_max(batch->lengths[sequence], call->tokens);
    const int rows = batch->sliding_window ? kvs_min(batch->sliding_window, tokens) : tokens;
    return kvs_query_count(call, sequence) >= LEAST_QUERIES && rows > KVS_MOST_EXACT_ROWS &&
           !batch->mask && !batch->alibi_slopes && !batch->bidirectional &&
           call->view.block_tokens >= KVS_PAGE;
}

kvs_far_pages kvs_find_far_pages(const kvs_call *call, const kvs_queries *chunk, kvs_pages *strays,
                                 kvs_item *room) {
    int packed = 0, exact = 0;
    for (int i = 0; i < strays->count; i++) {
        const kvs_item item = strays->items[i];
        if (!item.plain || item.rows != UINT64_MAX) continue;
        strays->items[i] = strays->items[packed];
        strays->items[packed++] = item;
    }
    packed -= packed % KVS_TILE_PAGES;
    for (int page = 1; page < kvs_page_count(&call->view, chunk->length); page++) {
        room[exact] = kvs_item_of_page(call, chunk, page);
        exact += room[exact].rows == UINT64_MAX;
    }
    const kvs_far_pages far = {strays->items, room, packed / KVS_TILE_PAGES,
                               exact / KVS_TILE_PAGES};
    if (packed) strays->items += packed;
    strays->count -= packed;
    strays->rows -= packed * KVS_PAGE;
    return far;
}

typedef struct tile_range {
    int first, end;
} tile_range;

/* Those that are far from each of the run's queries, and wholly in its window. */
static tile_range exact_tiles_of(const kvs_call *call, const kvs_far_pages *far,
                                 const kvs_queries *run) {
    const int oldest = kvs_window_start(call, run, run->count - 1);
    const int last_page = run->first_position - NEAR_ROWS - KVS_PAGE;
    tile_range range = {0};
    for (size_t tile = 0; tile < (size_t)far->exact_tiles; tile++) {
        range.first += far->exact[tile * KVS_TILE_PAGES].position < oldest;
        range.end += far->exact[(tile + 1) * KVS_TILE_PAGES - 1].position <= last_page;
    }
    range.first = kvs_min(range.first, range.end);
    return range;
}

void kvs_unpin_tiles(const kvs_call *call, const kvs_far_pages *far, const kvs_queries *run,
                     kvs_pages *pinned) {
    const tile_range range = exact_tiles_of(call, far, run);
    if (range.first == range.end) return;
    pinned->rounded_from = far->exact[(size_t)range.first * KVS_TILE_PAGES].position;
    pinned->rounded_end = far->exact[range.end * KVS_TILE_PAGES - 1].position + 1;
}

/* ---- Memory ---- */

typedef struct scratch {
    float *rows;   /* [KVS_PAGE][key dim] */
    float *keys;   /* [KVS_TILE_PAGES][key dim][KVS_PAGE] */
    float *values; /* [KVS_TILE_ROWS][value dim] */
    kvs_byte_lanes lanes;
} scratch;

static int key_dim(const kvs_tile_room *room) {
    return (int)kvs_padded(room->flash->call->view.key_width);
}

static int value_dim(const kvs_tile_room *room) {
    return (int)kvs_padded(room->flash->call->view.value_width);
}

static size_t take_scratch(kvs_arena arena, const kvs_tile_room *room, scratch *own) {
    const size_t keys = key_dim(room), values = value_dim(room);
    const size_t lanes = kvs_round_up(
        kvs_round_up(room->flash->queries, KVS_QUAD) * room->flash->call->group, KVS_LANE_BATCH);
    KVS_TAKE(&arena, own->rows, KVS_PAGE * keys);
    KVS_TAKE(&arena, own->keys, KVS_TILE_ROWS * keys);
    KVS_TAKE(&arena, own->values, KVS_TILE_ROWS * values);
    KVS_TAKE(&arena, own->lanes.queries, lanes * keys);
    KVS_TAKE(&arena, own->lanes.codes, lanes * keys);
    KVS_TAKE(&arena, own->lanes.starts, lanes * keys / KVS_CHUNK);
    KVS_TAKE(&arena, own->lanes.units, lanes);
    KVS_TAKE(&arena, own->lanes.max, lanes);
    KVS_TAKE(&arena, own->lanes.sum, lanes);
    KVS_TAKE(&arena, own->lanes.sums, lanes * values);
    return arena.used;
}

static size_t tile_bytes(const kvs_tile_room *room) {
    return kvs_byte_tile_bytes(key_dim(room), value_dim(room));
}

void kvs_tile_room_take(kvs_arena *arena, size_t tiles, kvs_tile_room *room) {
    if (!tiles) return;
    room->worker_bytes = take_scratch((kvs_arena){0}, room, &(scratch){0});
    KVS_TAKE(arena, room->workers, room->worker_bytes * room->flash->call->context->threads);
    KVS_TAKE(arena, room->balances, (size_t)room->flash->call->view.heads * key_dim(room));
    KVS_TAKE(arena, room->memory, tiles * tile_bytes(room));
}

static scratch scratch_of(const kvs_tile_room *room, int worker) {
    scratch own = {0};
    take_scratch((kvs_arena){room->workers + worker * room->worker_bytes, room->worker_bytes, 0},
                 room, &own);
    return own;
}

static uint8_t *tile_memory(const kvs_tile_room *room, int head, int tile) {
    return room->memory + ((size_t)(head % room->heads) * room->tiles + tile) * tile_bytes(room);
}

static kvs_byte_tile tile_at(const kvs_tile_room *room, int head, int tile) {
    return kvs_byte_tile_at(tile_memory(room, head, tile), key_dim(room), value_dim(room));
}

static float *balance_of(const kvs_tile_room *room, int head) {
    return room->balances + (size_t)head * key_dim(room);
}

/* ---- Pages to tiles ---- */

/* Fetches the same side of the page at slot `ahead` meanwhile. */
static void load_side(const kvs_call *call, kvs_side side, int head, int slot, int ahead,
                      float *out) {
    const uint8_t *at[KVS_PAGE], *next[KVS_PAGE];
    kvs_rows rows = kvs_rows_of_slots(&call->view, side, head, slot, KVS_PAGE, at);
    kvs_rows_of_slots(&call->view, side, head, ahead, KVS_PAGE, next);
    rows.count = KVS_STRIP;
    for (int first = 0; first < KVS_PAGE; first += KVS_STRIP, rows.at += KVS_STRIP) {
        for (int row = first; row < first + KVS_STRIP; row++)
            kvs_prefetch_bytes(next[row] + rows.offset, kvs_row_bytes(rows.type, rows.dim));
        call->kernels->of_type[rows.type].dequantise(&rows, out + first * kvs_padded(rows.dim));
    }
}

/* V stays Hadamard-rotated. */
static void load_packed(const kvs_tile_room *room, const scratch *own, int head, int page,
                        float *keys, float *values) {
    const kvs_call *call = room->flash->call;
    const kvs_codec *codec = &call->packed->codec;
    const kvs_entry entry = kvs_entry_of(call->packed, page, head);
    const kvs_frame frame = call->packed->pages[page].frame;
    const bool shifted = !kvs_same_frame(frame, kvs_unshifted);
    const size_t dim = key_dim(room), width = value_dim(room);
    kvs_unpack_keys(call->kernels, codec, entry, keys);
    if (shifted || codec->latent) kvs_transpose(keys, dim, KVS_PAGE, own->rows);
    if (shifted) {
        kvs_rotor rotor = {0};
        for (size_t row = 0; row < KVS_PAGE; row++)
            kvs_rotate(call->packed, &rotor, frame.shift, frame.gain, own->rows + row * dim);
        kvs_transpose(own->rows, KVS_PAGE, dim, keys);
    }
    if (codec->latent) {
        for (size_t row = 0; row < KVS_PAGE; row++)
            memcpy(values + row * width, own->rows + row * dim, width * sizeof *values);
    } else {
        kvs_unpack_values(call->kernels, entry, values);
    }
}

static void load_tile(const kvs_tile_room *room, const scratch *own, const kvs_far_pages *far,
                      int head, int tile) {
    const kvs_call *call = room->flash->call;
    const bool packed = tile < far->packed_tiles;
    const kvs_item *items = packed ? far->packed : far->exact;
    const int first = (packed ? tile : tile - far->packed_tiles) * KVS_TILE_PAGES;
    const int last = (packed ? far->packed_tiles : far->exact_tiles) * KVS_TILE_PAGES - 1;
    for (int i = 0; i < KVS_TILE_PAGES; i++) {
        const int slot = items[first + i].slot, ahead = items[kvs_min(first + i + 1, last)].slot;
        float *keys = own->keys + (size_t)i * KVS_PAGE * key_dim(room);
        float *values = own->values + (size_t)i * KVS_PAGE * value_dim(room);
        if (packed) {
            const kvs_entry next = kvs_entry_of(call->packed, ahead, head);
            kvs_prefetch_bytes(next.front, next.shape->front_bytes);
            kvs_prefetch_bytes(next.values, kvs_value_bytes(&call->packed->codec));
            load_packed(room, own, head, slot, keys, values);
        } else {
            load_side(call, KVS_KEYS, head, slot, ahead, own->rows);
            kvs_transpose(own->rows, KVS_PAGE, key_dim(room), keys);
            load_side(call, KVS_VALUES, head, slot, ahead, values);
        }
    }
}

/* As in SmoothQuant, keys hand half of each channel's spread to the queries. The spread is that of
 * the oldest page, so no channel is trusted to be far from the rest. */
void kvs_find_balance(const kvs_tile_room *room, int worker, const kvs_far_pages *far, int head) {
    const float most_over_mean = 8;
    const scratch own = scratch_of(room, worker);
    float *balance = balance_of(room, head), mean_spread = 0;
    load_tile(room, &own, far, head, 0);
    for (size_t i = 0; i < (size_t)key_dim(room); i++) {
        const float *channel = own.keys + i * KVS_PAGE;
        float sum = 0, spread = 0;
#pragma omp simd reduction(+ : sum)
        for (int row = 0; row < KVS_PAGE; row++) sum += channel[row];
#pragma omp simd reduction(+ : spread)
        for (int row = 0; row < KVS_PAGE; row++) spread += fabsf(channel[row] - sum / KVS_PAGE);
        balance[i] = spread;
        mean_spread += spread / (float)room->flash->call->view.key_width;
    }
    for (int i = 0; i < key_dim(room); i++) /* fminf drops a NaN */
        balance[i] =
            sqrtf(fmaxf(fminf(mean_spread / balance[i], most_over_mean), 1 / most_over_mean));
}

void kvs_round_tile(const kvs_tile_room *room, int worker, const kvs_far_pages *far, int head,
                    int number) {
    const scratch own = scratch_of(room, worker);
    const kvs_byte_tile tile = tile_at(room, head, number);
    load_tile(room, &own, far, head, number);
    room->flash->call->kernels->round_tile(own.keys, own.values, balance_of(room, head), &tile);
}

/* ---- A run ----
 *
 * Neighbouring tokens attend far more alike than a GQA group's heads do. So a quad is four queries
 * of one query head, and the last query fills a short one. */

static int query_of_lane(const kvs_list *list, int lane) {
    return kvs_min(lane % kvs_round_up(list->queries.count, KVS_QUAD), list->queries.count - 1);
}

static int head_of_lane(const kvs_list *list, int lane) {
    return lane / kvs_round_up(list->queries.count, KVS_QUAD);
}

static float *partial_of_lane(const kvs_call *call, const kvs_list *list, int lane) {
    return list->partials + (query_of_lane(list, lane) * call->group + head_of_lane(list, lane)) *
                                kvs_partial_floats(call);
}

static void start_lanes(const kvs_tile_room *room, const kvs_list *list, kvs_byte_lanes *lanes) {
    const kvs_call *call = room->flash->call;
    const kvs_queries *run = &list->queries;
    const size_t dim = key_dim(room);
    const float scale = call->batch.scale;
    lanes->count = kvs_round_up(run->count, KVS_QUAD) * call->group;
    lanes->softcap = call->batch.softcap;
    memset(lanes->queries, 0, lanes->count * dim * sizeof(float));
    for (int lane = 0; lane < lanes->count; lane++) {
        const float *query = kvs_query(call, run->first + query_of_lane(list, lane),
                                       run->first_head * call->group + head_of_lane(list, lane));
        float *scaled = lanes->queries + lane * dim;
        for (int i = 0; i < call->view.key_width; i++) scaled[i] = scale * query[i];
    }
    call->kernels->round_lanes(lanes, balance_of(room, run->first_head), (int)dim);
}

/* The softmax goes on from the partials, newest tile first: the more mass it has seen, the more
 * rows it can call light. */
static void attend_range(const kvs_tile_room *room, const kvs_byte_lanes *lanes, tile_range range,
                         bool rotated, kvs_list *list) {
    const kvs_call *call = room->flash->call;
    const int head = list->queries.first_head, width = call->view.value_width;
    if (range.first == range.end) return;
    for (int lane = 0; lane < kvs_round_up(lanes->count, KVS_LANE_BATCH); lane++) {
        const float *partial = partial_of_lane(call, list, kvs_min(lane, lanes->count - 1));
        lanes->max[lane] = partial[KVS_PARTIAL_MAX];
        lanes->sum[lane] = partial[KVS_PARTIAL_SUM];
    }
    memset(lanes->sums, 0, (size_t)lanes->count * value_dim(room) * sizeof(float));
    for (int number = range.end - 1; number >= range.first; number--) {
        const kvs_byte_tile tile = tile_at(room, head, number);
        const uint8_t *ahead = tile_memory(room, head, kvs_max(number - 1, range.first));
        list->logits_skipped += call->kernels->attend_byte_tile(&tile, lanes, ahead);
        list->logits_rounded += (uint64_t)lanes->count * KVS_TILE_ROWS;
    }
    for (int lane = 0; lane < lanes->count; lane++) {
        if (lane % (lanes->count / call->group) >= list->queries.count) continue;
        float *partial = partial_of_lane(call, list, lane), *values = partial + KVS_PARTIAL_VALUES;
        float *sums = lanes->sums + (size_t)lane * value_dim(room);
        if (rotated) kvs_rotate_back(sums, width);
        if (partial[KVS_PARTIAL_SUM] == 0) memset(values, 0, width * sizeof *values);
        const float keep = expf(partial[KVS_PARTIAL_MAX] - lanes->max[lane]);
        for (int i = 0; i < width; i++) values[i] = values[i] * keep + sums[i];
        partial[KVS_PARTIAL_MAX] = lanes->max[lane];
        partial[KVS_PARTIAL_SUM] = lanes->sum[lane];
    }
}

void kvs_attend_tiles(const kvs_tile_room *room, int worker, const kvs_far_pages *far, float skip,
                      kvs_list *list) {
    const kvs_call *call = room->flash->call;
    const tile_range exact = exact_tiles_of(call, far, &list->queries);
    const int packed = far->packed_tiles, tiles = packed + exact.end - exact.first;
    if (!tiles) return;
    scratch own = scratch_of(room, worker);
    own.lanes.light_share = skip / (float)tiles / KVS_TILE_ROWS;
    start_lanes(room, list, &own.lanes);
    attend_range(room, &own.lanes, (tile_range){packed + exact.first, packed + exact.end}, false,
                 list);
    attend_range(room, &own.lanes, (tile_range){0, packed}, packed && !call->packed->codec.latent,
                 list);
}
