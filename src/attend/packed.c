/* A KV head's lanes go four at a time over each page, while it is in the nearest cache. */
#include "attend/packed.h"

#include <string.h>

#include "attend/merge.h"

enum { PANEL_VECTORS = 2, MOST_PANEL_LANES = PANEL_VECTORS * 16 };

typedef struct page_loop {
    const kvs_call *call;
    const kvs_packed *layer;
    const kvs_packed_shape *shape;
    kvs_queries run;
    int lanes, padded_lanes; /* for each KV head */

    float *queries; /* [heads][padded_lanes][padded dim], scaled */
    kvs_shifted shifted;
    float *sums; /* the same for values; for MLA, each panel is transposed */
    float *max, *sum;

    float *logits;   /* [KVS_QUAD][KVS_PAGE] */
    float *bias;     /* [queries][KVS_PAGE] */
    bool *sees_page; /* [queries] */
    float *partial;
    float *keys, *scores; /* for MLA: [padded dim][KVS_PAGE], and [KVS_PAGE][lanes of a panel] */
} page_loop;

/* One head's rows of one page. */
typedef struct visit {
    kvs_item item;
    int number, head;
    const uint8_t *entry;
} visit;

static void take_arrays(kvs_arena *arena, const kvs_flash_room *room, page_loop *own) {
    const kvs_packed_shape *shape = &room->call->packed->codec.shape;
    const size_t lanes = room->lanes;
    KVS_TAKE(arena, own->queries, lanes * shape->keys.depth);
    KVS_TAKE(arena, own->shifted.moved, lanes * shape->keys.depth);
    KVS_TAKE(arena, own->sums, lanes * shape->values.outputs);
    KVS_TAKE(arena, own->max, lanes);
    KVS_TAKE(arena, own->sum, lanes);
    KVS_TAKE(arena, own->logits, (size_t)KVS_QUAD * KVS_PAGE);
    KVS_TAKE(arena, own->bias, (size_t)room->queries * KVS_PAGE);
    KVS_TAKE(arena, own->sees_page, room->queries);
    KVS_TAKE(arena, own->partial, kvs_partial_floats(room->call));
    KVS_TAKE(arena, own->keys, shape->latent ? (size_t)shape->keys.depth * KVS_PAGE : 0);
    KVS_TAKE(arena, own->scores, shape->latent ? KVS_PAGE * MOST_PANEL_LANES : 0);
}

size_t kvs_packed_worker_bytes(const kvs_flash_room *room) {
    kvs_arena sized = {0};
    if (room->call->packed) take_arrays(&sized, room, &(page_loop){0});
    return sized.used;
}

static int query_head_of(const page_loop *own, int head, int lane) {
    return head * own->call->group + lane % own->call->group;
}

static size_t lane_at(const page_loop *own, int head, int lane) {
    return (size_t)(head - own->run.first_head) * own->padded_lanes + lane;
}

static void start(const kvs_flash_room *room, int worker, const kvs_queries *run, page_loop *own) {
    const kvs_call *call = room->call;
    *own = (page_loop){call, call->packed, &call->packed->codec.shape, *run,
                       .lanes = run->count * call->group};
    take_arrays(&(kvs_arena){room->memory + worker * room->worker_bytes, room->worker_bytes, 0},
                room, own);
    own->padded_lanes =
        kvs_round_up(own->lanes, own->shape->latent ? call->kernels->vector : KVS_QUAD);
    const size_t lanes = (size_t)run->heads * own->padded_lanes, dim = own->shape->keys.depth;
    own->shifted.queries = memset(own->queries, 0, lanes * dim * sizeof(float));
    own->shifted.lanes = (int)lanes;
    memset(own->sums, 0, lanes * own->shape->values.outputs * sizeof(float));
    memset(own->logits, 0, sizeof(float) * KVS_QUAD * KVS_PAGE);
    for (size_t lane = 0; lane < lanes; lane++) own->max[lane] = -INFINITY, own->sum[lane] = 0;
    const float scale = call->batch.scale;
    for (int head = run->first_head; head < run->first_head + run->heads; head++) {
        for (int lane = 0; lane < own->lanes; lane++) {
            const float *query =
                kvs_query(call, run->first + lane / call->group, query_head_of(own, head, lane));
            float *scaled = own->queries + lane_at(own, head, lane) * dim;
            for (int i = 0; i < call->view.key_width; i++) scaled[i] = scale * query[i];
        }
    }
}

static void read_bias(const page_loop *own, kvs_item item) {
    if (item.plain) return;
    /* A keeper's rows have closed ranks, and its packed ones stand at their tokens. */
    kvs_call call = *own->call;
    kvs_queries run = own->run;
    if (call.head_tokens) run.first_position += call.tokens - run.length;
    call.head_tokens = NULL;
    int positions[KVS_PAGE];
    for (int row = 0; row < KVS_PAGE; row++)
        positions[row] = item.position + (item.rows >> row & 1 ? row : __builtin_ctzll(item.rows));
    for (int query = 0; query < run.count; query++)
        own->sees_page[query] = kvs_query_bias(&call, &run, query, positions, KVS_PAGE,
                                               own->bias + (size_t)query * KVS_PAGE);
}

/* Leaves the logits of the lanes from `first`, and returns whether any of them sees a row. */
static bool score(page_loop *own, const visit *at, const kvs_page_lanes *page, int first) {
    const kvs_call *call = own->call;
    bool seen = at->item.plain;
    for (int lane = first; !seen && lane < first + page->lanes; lane++)
        seen = own->sees_page[lane / call->group];
    if (!seen) return false;
    const float *queries = kvs_shifted_for(own->layer, &own->shifted, at->item.slot) +
                           lane_at(own, at->head, first) * own->shape->keys.depth;
    kvs_packed_logits(call, page, queries, false, at->item.rows, own->logits);
    for (int lane = 0; !at->item.plain && lane < page->lanes; lane++) {
        const float *slopes = call->batch.alibi_slopes;
        const float slope = slopes ? slopes[query_head_of(own, at->head, first + lane)] : 1;
        const float *bias = own->bias + (size_t)((first + lane) / call->group) * KVS_PAGE;
        float *logits = own->logits + (size_t)lane * KVS_PAGE;
        for (int row = 0; row < KVS_PAGE; row++)
            logits[row] = bias[row] == -INFINITY ? -INFINITY : logits[row] + slope * bias[row];
    }
    return true;
}

/* Only the first lanes prefetch. */
static kvs_page_lanes lanes_from(const page_loop *own, const visit *at, const uint8_t *ahead,
                                 int first) {
    return (kvs_page_lanes){own->shape, at->entry, first ? at->entry : ahead,
                            kvs_min(KVS_QUAD, own->lanes - first)};
}

static void attend_entry(page_loop *own, const visit *at, const uint8_t *ahead) {
    for (int first = 0; first < own->lanes; first += KVS_QUAD) {
        const kvs_page_lanes page = lanes_from(own, at, ahead, first);
        const size_t lane = lane_at(own, at->head, first);
        if (score(own, at, &page, first))
            own->call->kernels->pv_packed(&page, own->logits, own->max + lane, own->sum + lane,
                                          own->sums + lane * own->shape->values.outputs);
    }
}

static int panel_step(const page_loop *own) { return PANEL_VECTORS * own->call->kernels->vector; }

static int panel_lanes(const page_loop *own, int first) {
    return kvs_min(panel_step(own), own->padded_lanes - first);
}

/* MLA's values are its keys, whose codes cannot be summed along rows. Its many lanes pay for
 * turning them into floats. */
static void attend_latent(page_loop *own, const visit *at, const uint8_t *ahead) {
    const kvs_kernels *kernels = own->call->kernels;
    const kvs_packed_shape *shape = own->shape;
    float grid[2 * KVS_MOST_PACKED_WIDTH], rescale[MOST_PANEL_LANES];
    kvs_decode_grid(&own->layer->codec, at->entry, grid);
    kernels->unpack(&shape->keys, at->entry, grid, grid + shape->keys.depth, own->keys);
    for (int panel = 0; panel < own->lanes; panel += panel_step(own)) {
        const int lanes = panel_lanes(own, panel);
        for (int first = 0; first < lanes; first += KVS_QUAD) {
            const kvs_page_lanes page = lanes_from(own, at, ahead, panel + first);
            const int scored =
                page.lanes > 0 && score(own, at, &page, panel + first) ? page.lanes : 0;
            for (int row = 0; row < KVS_PAGE; row++) {
                for (int lane = 0; lane < KVS_QUAD; lane++)
                    own->scores[row * lanes + first + lane] =
                        lane < scored ? own->logits[lane * KVS_PAGE + row] : -INFINITY;
            }
        }
        const size_t lane = lane_at(own, at->head, panel);
        kernels->softmax(own->scores, KVS_PAGE, lanes, own->max + lane, own->sum + lane, rescale);
        for (size_t i = 0; i < (size_t)own->call->view.value_width; i += KVS_STRIP)
            kernels->gemm(own->keys + i * KVS_PAGE, KVS_PAGE, 1, own->scores, KVS_PAGE, lanes,
                          rescale, own->sums + lane * shape->values.outputs + i * lanes);
    }
}

static void read_partial(const page_loop *own, int head, int lane) {
    const int dim = own->call->view.value_width;
    const size_t at = lane_at(own, head, lane), floats = own->shape->values.outputs;
    float *values = own->partial + KVS_PARTIAL_VALUES;
    own->partial[KVS_PARTIAL_MAX] = own->max[at];
    own->partial[KVS_PARTIAL_SUM] = own->sum[at];
    own->partial[KVS_PARTIAL_UNREAD] = 0;
    if (own->shape->latent) {
        const int within = lane % panel_step(own);
        const size_t lanes = panel_lanes(own, lane - within);
        for (int i = 0; i < dim; i++)
            values[i] = own->sums[(at - within) * floats + i * lanes + within];
    } else {
        kvs_turn_back(memcpy(values, own->sums + at * floats, dim * sizeof *values), dim);
    }
}

/* Pages in turn, and each one's heads, whose entries lie side by side. */
static bool advance(const kvs_call *call, const kvs_list *list, visit *at) {
    const kvs_pages *pages = list->pages;
    const int first = list->queries.first_head, end = first + list->queries.heads;
    do {
        if (++at->head == end) at->head = first, at->number++;
        if (at->number >= list->count) return false;
        at->item = pages->items[kvs_page_of(list, at->number)];
        if (pages->masks) at->item.rows = kvs_masks(pages, list->split, at->head)[at->number];
    } while (!at->item.rows);
    at->entry = kvs_entry_of(call->packed, at->item.slot, at->head);
    return true;
}

void kvs_packed_attend(const kvs_flash_room *room, int worker, kvs_list *list) {
    const kvs_call *call = room->call;
    const kvs_queries *run = &list->queries;
    visit next = {.head = run->first_head - 1};
    if (!advance(call, list, &next)) return;
    page_loop own;
    int32_t rows_read[KVS_MAX_KV_HEADS] = {0};
    size_t entries = 0;
    kvs_prefetch_bytes(next.entry, call->packed->codec.shape.bytes);
    start(room, worker, run, &own);
    for (bool more = true; more; entries++) {
        const visit at = next;
        more = advance(call, list, &next);
        read_bias(&own, at.item);
        (own.shape->latent ? attend_latent : attend_entry)(&own, &at, next.entry);
        rows_read[at.head] += kvs_count_bits(at.item.rows);
    }
    for (int head = 0; head < call->view.heads; head++) list->rows_read[head] += rows_read[head];
    list->summary_bytes += entries * own.shape->bytes;

    const int heads = run->heads * call->group;
    for (int lane = 0; lane < run->count * heads; lane++) {
        read_partial(&own, run->first_head + lane % heads / call->group,
                     lane / heads * call->group + lane % call->group);
        kvs_partial_add(call, list->partials + lane * kvs_partial_floats(call), own.partial);
    }
}

static void add_mass(page_loop *own, const visit *at, const float *lse, float *mass,
                     float *squares) {
    const kvs_call *call = own->call;
    for (int first = 0; first < own->lanes; first += KVS_QUAD) {
        const kvs_page_lanes page = lanes_from(own, at, at->entry, first);
        const int lanes = score(own, at, &page, first) ? page.lanes : 0;
        for (int lane = first; lane < first + lanes; lane++) {
            const size_t query = own->run.first + lane / call->group;
            const float *logits = own->logits + (size_t)(lane - first) * KVS_PAGE;
            const float total =
                lse[query * call->batch.query_heads + query_head_of(own, at->head, lane)];
            for (int row = 0; row < KVS_PAGE; row++) {
                if (logits[row] == -INFINITY) continue;
                const float weight = expf(logits[row] - total);
                mass[at->item.position + row] += weight;
                if (squares) squares[at->item.position + row] += weight * weight;
            }
        }
    }
}

void kvs_packed_mass(const kvs_flash_room *room, int worker, const kvs_list *list, const float *lse,
                     size_t positions, float *mass, float *squares) {
    const kvs_call *call = room->call;
    const kvs_queries *run = &list->queries;
    page_loop own;
    start(room, worker, run, &own);
    for (int number = 0; number < list->count; number++) {
        kvs_item items[KVS_PAGE], seen = kvs_item_seen(call, run, kvs_page_of(list, number));
        kvs_packed_items found = {items, .room = KVS_PAGE};
        const bool plain = seen.plain;
        seen.plain = false; /* so that each item keeps its positions */
        kvs_list_packed(call->packed, &call->view, seen, &found);
        for (int i = 0; i < found.count; i++) {
            items[i].plain = plain;
            read_bias(&own, items[i]);
            for (int head = run->first_head; head < run->first_head + run->heads; head++) {
                const visit at = {items[i], 0, head, kvs_entry_of(own.layer, items[i].slot, head)};
                add_mass(&own, &at, lse, mass + head * positions,
                         squares ? squares + head * positions : NULL);
            }
        }
    }
}
