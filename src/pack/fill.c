/* Packs rows. No token gets its new home before all that can fail has been done. */
#include <string.h>

#include "base/phases.h"
#include "pack/pack.h"

typedef struct group {
    uint64_t wanted, coded;
    int page;
    bool again;
} group;

typedef struct job {
    const kvs_context *context;
    kvs_packed *layer;
    const kvs_source *source;
    int first, count;
    group *groups;     /* [count], each of KVS_PAGE rows */
    uint64_t *codable; /* [count][heads] */
    kvs_form *forms;   /* [count][heads] */
    float *squares;    /* [heads][key width], or NULL */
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

/* The rows point into `at`. */
static kvs_page_rows rows_of(const job *all, int number, int head, uint64_t wanted,
                             const uint8_t *at[2][KVS_PAGE]) {
    const kvs_view *view = all->source->view;
    for (int row = 0; row < KVS_PAGE; row++) {
        const int own = wanted >> row & 1 ? row : __builtin_ctzll(wanted);
        const kvs_place place =
            kvs_place_of(view, slot_of(all->source, all->first + number * KVS_PAGE + own, head));
        at[KVS_KEYS][row] = kvs_row_at(view, place, KVS_KEYS, 0) + head * view->key_head_stride;
        at[KVS_VALUES][row] =
            kvs_row_at(view, place, KVS_VALUES, 0) + head * view->value_head_stride;
    }
    return (kvs_page_rows){
        {at[KVS_KEYS], 0, KVS_PAGE, view->key_width, .type = view->key_type},
        {at[KVS_VALUES], 0, KVS_PAGE, view->value_width, .type = view->value_type},
        wanted,
        all->groups[number].again};
}

static float *scratch_of(const job *all, int worker) {
    return all->scratch + worker * kvs_codec_floats(&all->layer->codec);
}

static void find_codable(void *argument, int task, int worker) {
    const job *all = argument;
    const int heads = all->layer->rows.heads;
    const uint8_t *at[2][KVS_PAGE];
    all->codable[task] = 0;
    if (!all->groups[task / heads].wanted) return;
    const kvs_page_rows rows =
        rows_of(all, task / heads, task % heads, all->groups[task / heads].wanted, at);
    all->codable[task] =
        kvs_codable(all->context->kernels, &all->layer->codec, &rows, scratch_of(all, worker));
}

/* A token is packed in all heads or in none. */
static uint64_t coded_rows(const job *all, size_t number) {
    const size_t heads = all->layer->rows.heads;
    uint64_t rows = all->groups[number].wanted;
    for (size_t head = 0; head < heads; head++) rows &= all->codable[number * heads + head];
    return rows;
}

static void choose_form(void *argument, int task, int worker) {
    const job *all = argument;
    const kvs_codec *codec = &all->layer->codec;
    const int heads = all->layer->rows.heads, head = task % heads;
    const uint64_t coded = coded_rows(all, task / heads);
    const uint8_t *at[2][KVS_PAGE];
    if (!coded) return;
    const kvs_page_rows rows = rows_of(all, task / heads, head, coded, at);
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
        if (own->coded)
            own->page = kvs_packed_add_page(layer, (kvs_packed_page){own->coded, first, 0, true},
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
    const kvs_page_rows rows = rows_of(all, task / heads, head, own->coded, at);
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
    KVS_TAKE(arena, all->scratch, all->context->threads * kvs_codec_floats(&all->layer->codec));
}

kvs_status kvs_packed_fill(kvs_context *context, kvs_packed *layer, const kvs_source *source,
                           int first, int end) {
    if (first >= end) return KVS_OK;
    job all = {context, layer, source, first, .count = kvs_divide_up(end - first, KVS_PAGE)};
    int last_token = 0;
    for (int i = first; i < end; i++) last_token = kvs_max(last_token, kvs_source_token(source, i));
    kvs_status status = kvs_packed_reserve_tokens(context, layer, last_token + 1);
    if (!status) status = kvs_packed_reserve_pages(context, layer, source->view, all.count);
    if (!status) status = kvs_arena_lay_out(context, &context->pack_scratch, lay_out, &all);
    if (status) return status;

    for (int number = 0; number < all.count; number++) {
        const int start = first + number * KVS_PAGE;
        group *own = &all.groups[number];
        *own = (group){.wanted = kvs_packable(layer, source, start, end)};
        for (int i = start; i < kvs_min(start + KVS_PAGE, end); i++)
            own->again |= kvs_home_of(layer, kvs_source_token(source, i)) == KVS_COPIED;
    }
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
