/* Packs rows. No token gets its new home before all that can fail has been done. */
#include <string.h>

#include "base/phases.h"
#include "pack/pack.h"

typedef struct group {
    uint64_t wanted, parted, coded;
    int page;
    bool again;
    kvs_frame frame;
} group;

typedef struct job {
    const kvs_context *context;
    kvs_packed *layer;
    const kvs_source *source;
    int first, count;
    group *groups;      /* [count], each of KVS_PAGE rows */
    uint64_t *codable;  /* [count][heads] */
    kvs_form *forms;    /* [count][heads] */
    float *squares;     /* [heads][key width], or NULL */
    uint64_t leftovers; /* of the first group */
    uint8_t *decoded;   /* those, as [KVS_PAGE][heads][key, value] */
    float *scratch;
} job;

/* squares[heads][key width] = each channel's mean square in the latest scaled queries of a batch of
 * one sequence. Returns whether it has any. */
static bool find_squares(const kvs_view *rows, const kvs_batch *batch, float *squares) {
    enum { MOST_QUERIES = 32 };
    const int end = batch->query_counts ? *batch->query_counts : 1;
    const int count = kvs_min(end, MOST_QUERIES), sharing = batch->query_heads / rows->heads;
    const size_t dim = rows->key_width;
    if (!count) return false;
    const float share = batch->scale * batch->scale / (float)(count * sharing);
    memset(squares, 0, rows->heads * dim * sizeof *squares);
    for (int number = end - count; number < end; number++) {
        for (int head = 0; head < batch->query_heads; head++) {
            const float *query =
                (const float *)((const uint8_t *)batch->queries + number * batch->query_stride +
                                head * batch->query_head_stride);
            float *own = squares + head / sharing * dim;
#pragma omp simd
            for (size_t i = 0; i < dim; i++) own[i] += share * query[i] * query[i];
        }
    }
    return true;
}

kvs_status kvs_packed_reserve_squares(kvs_context *context, kvs_packed *layer,
                                      const kvs_view *rows) {
    if (!layer->squares)
        layer->squares = kvs_allocate(context, &layer->pack->allocator,
                                      sizeof(float) * rows->heads * rows->key_width);
    return layer->squares ? KVS_OK : KVS_ERR_MEMORY;
}

void kvs_packed_note_queries(kvs_packed *layer, const kvs_view *rows, const kvs_batch *batch) {
    layer->has_squares |= find_squares(rows, batch, layer->squares);
}

static int slot_of(const kvs_source *source, int number, int head) {
    if (source->lengths) return source->lengths[head] - (source->tokens - number);
    return source->slots ? (int)source->slots[number] : number;
}

int kvs_source_token(const kvs_source *source, int number) {
    if (source->lengths) return number;
    const int slot = slot_of(source, number, 0);
    return source->view->slot_map ? source->view->slot_map[slot] : slot;
}

uint64_t kvs_packable(const kvs_packed *layer, const kvs_source *source, int first, int end) {
    uint64_t rows = 0;
    for (int row = 0; row < kvs_min(KVS_PAGE, end - first); row++)
        rows |= (uint64_t)(kvs_home_of(layer, kvs_source_token(source, first + row)) <= KVS_COPIED)
                << row;
    return rows;
}

uint64_t kvs_leftovers(const kvs_packed *layer, const kvs_source *source, int first, int end) {
    const int count = kvs_min(KVS_PAGE, end - first);
    int pages[KVS_PAGE];
    uint64_t rows = 0;
    for (int row = 0; row < count; row++)
        pages[row] = kvs_page_of_home(kvs_home_of(layer, kvs_source_token(source, first + row)));
    for (int row = 0; row < count; row++) {
        int here = 0;
        for (int i = 0; pages[row] >= 0 && i < count; i++) here += pages[i] == pages[row];
        rows |= (uint64_t)(here && here == kvs_count_bits(layer->pages[pages[row]].held)) << row;
    }
    return rows;
}

int kvs_next_page_start(const kvs_packed *layer, int end) {
    const int page = end ? kvs_page_of_home(kvs_home_of(layer, end - 1)) : -1;
    return page < 0 || layer->pages[page].intact ? end : layer->pages[page].first_token;
}

static const uint8_t *row_of(const job *all, kvs_side side, int number, int row, int head) {
    const kvs_view *view = all->source->view;
    const size_t key_bytes = kvs_row_bytes(view->key_type, view->key_width);
    if (!number && all->leftovers >> row & 1)
        return all->decoded + ((size_t)row * view->heads + head) * kvs_head_row_bytes(view) +
               (side == KVS_KEYS || all->layer->codec.latent ? 0 : key_bytes);
    const int slot = slot_of(all->source, all->first + number * KVS_PAGE + row, head);
    return kvs_row_at(view, kvs_place_of(view, slot), side, 0) +
           head * (side == KVS_KEYS ? view->key_head_stride : view->value_head_stride);
}

/* The codec's, and then room for a page's keys. */
static size_t scratch_floats(const job *all) {
    return kvs_codec_floats(&all->layer->codec) / 2 * 3;
}
static float *scratch_of(const job *all, int worker) {
    return all->scratch + worker * scratch_floats(all);
}

/* The rows point into `at`. Keys are rotated back to their group's frame. */
static kvs_page_rows rows_of(const job *all, int task, int worker, uint64_t wanted,
                             const uint8_t *at[2][KVS_PAGE]) {
    const kvs_view *view = all->source->view;
    const int number = task / view->heads, head = task % view->heads;
    const group *own = &all->groups[number];
    for (int i = 0; i < 2 * KVS_PAGE; i++) {
        const int row = wanted >> i / 2 & 1 ? i / 2 : __builtin_ctzll(wanted);
        at[i % 2][i / 2] = row_of(all, (kvs_side)(i % 2), number, row, head);
    }
    kvs_page_rows rows = {
        {at[KVS_KEYS], 0, KVS_PAGE, view->key_width, .type = view->key_type},
        {at[KVS_VALUES], 0, KVS_PAGE, view->value_width, .type = view->value_type},
        wanted,
        own->again,
        all->source->waits};
    if (kvs_same_frame(own->frame, kvs_unshifted)) return rows;
    float *key = scratch_of(all, worker) + kvs_codec_floats(&all->layer->codec);
    kvs_rotor rotor = {0};
    all->context->kernels->of_type[view->key_type].dequantise(&rows.keys, key);
    rows.keys.type = KVS_F32;
    for (int row = 0; row < KVS_PAGE; row++, key += kvs_padded(view->key_width)) {
        kvs_rotate(all->layer, &rotor, -(int64_t)own->frame.shift, 1 / own->frame.gain, key);
        at[KVS_KEYS][row] = (const uint8_t *)key;
    }
    return rows;
}

static void find_codable(void *argument, int task, int worker) {
    const job *all = argument;
    const int heads = all->layer->rows.heads;
    const uint8_t *at[2][KVS_PAGE];
    all->codable[task] = 0;
    if (!all->groups[task / heads].wanted) return;
    const kvs_page_rows rows = rows_of(all, task, worker, all->groups[task / heads].wanted, at);
    all->codable[task] =
        kvs_codable(all->context->kernels, &all->layer->codec, &rows, scratch_of(all, worker));
}

/* A token is packed in all heads or in none. Leftovers all move, or all stay where they are. */
static uint64_t coded_rows(const job *all, size_t number) {
    const size_t heads = all->layer->rows.heads;
    uint64_t rows = all->groups[number].wanted & ~all->groups[number].parted;
    for (size_t head = 0; head < heads; head++) rows &= all->codable[number * heads + head];
    return number || (rows & all->leftovers) == all->leftovers ? rows : rows & ~all->leftovers;
}

static void choose_form(void *argument, int task, int worker) {
    const job *all = argument;
    const kvs_codec *codec = &all->layer->codec;
    const int heads = all->layer->rows.heads, head = task % heads;
    const uint64_t coded = coded_rows(all, task / heads);
    const uint8_t *at[2][KVS_PAGE];
    if (!coded) return;
    const kvs_page_rows rows = rows_of(all, task, worker, coded, at);
    const float *squares = all->squares ? all->squares + (size_t)head * codec->key_width : NULL;
    all->forms[task] =
        kvs_choose_form(all->context->kernels, codec, &rows, squares, scratch_of(all, worker));
}

static void move_in(void *argument, int task, int worker) {
    (void)task, (void)worker;
    const job *all = argument;
    kvs_packed *layer = all->layer;
    for (int number = 0; number < all->count; number++) {
        group *own = &all->groups[number];
        const int start = all->first + number * KVS_PAGE;
        const int first = kvs_source_token(all->source, start);
        own->coded = coded_rows(all, number);
        if (!number) own->wanted &= own->coded | ~all->leftovers;
        for (uint64_t left = number ? 0 : own->coded & all->leftovers; left; left &= left - 1)
            kvs_packed_move(layer, kvs_source_token(all->source, start + __builtin_ctzll(left)), 1,
                            KVS_EXACT);
        if (own->coded)
            own->page =
                kvs_packed_add_page(layer, (kvs_packed_page){own->coded, first, own->frame, true},
                                    all->forms + (size_t)number * layer->rows.heads);
        for (uint64_t left = own->wanted; left; left &= left - 1) {
            const int row = __builtin_ctzll(left);
            const int token = kvs_source_token(all->source, start + row);
            layer->homes[token] =
                own->coded >> row & 1 ? kvs_home_at(own->page, row) : KVS_UNCODABLE;
            if (own->coded && token != first + row) layer->pages[own->page].first_token = -1;
        }
    }
}

static void encode(void *argument, int task, int worker) {
    const job *all = argument;
    const int heads = all->layer->rows.heads, head = task % heads;
    const group *own = &all->groups[task / heads];
    const uint8_t *at[2][KVS_PAGE];
    if (!own->coded) return;
    const kvs_page_rows rows = rows_of(all, task, worker, own->coded, at);
    kvs_encode(all->context->kernels, &all->layer->codec, &rows,
               &kvs_place_in(all->layer, own->page, head)->form, scratch_of(all, worker),
               kvs_entry_of(all->layer, own->page, head));
}

static void lay_out(kvs_arena *arena, void *argument) {
    job *all = argument;
    const size_t heads = all->layer->rows.heads;
    KVS_TAKE(arena, all->groups, all->count);
    KVS_TAKE(arena, all->codable, all->count * heads);
    KVS_TAKE(arena, all->forms, all->count * heads);
    KVS_TAKE(arena, all->squares, heads * all->layer->rows.key_width);
    KVS_TAKE(arena, all->scratch, all->context->threads * scratch_floats(all));
    KVS_TAKE(arena, all->decoded,
             all->leftovers ? KVS_PAGE * heads * kvs_head_row_bytes(all->source->view) : 0);
}

static group open_group(const job *all, int number, int end) {
    const kvs_packed *layer = all->layer;
    const int start = all->first + number * KVS_PAGE;
    const uint64_t leftovers = number ? 0 : all->leftovers;
    group own = {kvs_packable(layer, all->source, start, end) | leftovers, .frame = kvs_unshifted};
    if (layer->notes) { /* new rows go on in the frame of those before, so that few frames meet */
        const int page =
            kvs_page_of_home(kvs_home_of(layer, kvs_source_token(all->source, start - 1)));
        own.frame.shift = number     ? all->groups[number - 1].frame.shift
                          : page < 0 ? 0
                                     : layer->pages[page].frame.shift;
    }
    for (uint64_t left = own.wanted; left; left &= left - 1) {
        const int row = __builtin_ctzll(left), token = kvs_source_token(all->source, start + row);
        if (kvs_home_of(layer, token) == KVS_EXACT) continue;
        own.again = true;
        for (kvs_side side = KVS_KEYS; leftovers >> row & 1 && side <= KVS_VALUES; side++)
            kvs_packed_read(all->context, layer, side, token, 1,
                            (uint8_t *)row_of(all, side, 0, row, 0), 0,
                            kvs_head_row_bytes(all->source->view));
        kvs_frame frame = own.frame;
        if (layer->notes && !kvs_find_frame(layer, row_of(all, KVS_KEYS, number, row, 0), &frame))
            own.parted |= UINT64_C(1) << row;
        /* Where frames meet, the middle row's wins, so that neither spreads. */
        if (row < (KVS_PAGE + KVS_RUN) / 2) own.frame = frame;
    }
    return own;
}

kvs_status kvs_packed_fill(kvs_context *context, kvs_packed *layer, const kvs_source *source,
                           int first, int end) {
    if (first >= end) return KVS_OK;
    job all = {context, layer, source, first, .count = kvs_divide_up(end - first, KVS_PAGE)};
    /* Quantised rows, which only a keeper packs, cannot be written back. */
    if (source->view->key_type <= KVS_BF16 && source->view->value_type <= KVS_BF16)
        all.leftovers = kvs_leftovers(layer, source, first, end);
    int last_token = 0;
    for (int i = first; i < end; i++) last_token = kvs_max(last_token, kvs_source_token(source, i));
    kvs_status status = kvs_packed_reserve_tokens(context, layer, last_token + 1);
    if (!status) status = kvs_packed_reserve_pages(context, layer, source->view, all.count);
    if (!status) status = kvs_arena_lay_out(context, &context->pack_scratch, lay_out, &all);
    if (status) return status;

    for (int number = 0; number < all.count; number++)
        all.groups[number] = open_group(&all, number, end);
    if (!source->batch || !find_squares(&layer->rows, source->batch, all.squares))
        all.squares = layer->has_squares ? layer->squares : NULL;
    const int tasks = all.count * layer->rows.heads;
    kvs_phase phases[] = {{.run = find_codable, .job = &all, .tasks = tasks},
                          {.run = choose_form, .job = &all, .tasks = tasks},
                          {.run = move_in, .job = &all, .tasks = 1},
                          {.run = encode, .job = &all, .tasks = tasks}};
    kvs_run_phases(context, phases, sizeof phases / sizeof *phases);
    return KVS_OK;
}
