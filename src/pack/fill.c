/* Packs rows. No token gets its new home before all that can fail has been done. */
#include <errno.h>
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
    float *scratch;
} job;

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
        wanted};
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

static void encode(void *argument, int task, int worker) {
    const job *all = argument;
    const int heads = all->layer->rows.heads;
    const group *own = &all->groups[task / heads];
    const uint8_t *at[2][KVS_PAGE];
    if (!own->coded) return;
    const kvs_page_rows rows = rows_of(all, task / heads, task % heads, own->coded, at);
    kvs_encode(all->context->kernels, &all->layer->codec, &rows, own->again,
               scratch_of(all, worker),
               (uint8_t *)kvs_entry_of(all->layer, own->page, task % heads));
}

static bool file_rows(const job *all) {
    for (int number = 0; number < all->count; number++) {
        const group *own = &all->groups[number];
        for (int head = 0; own->coded && head < all->layer->rows.heads; head++) {
            const uint8_t *at[2][KVS_PAGE];
            const kvs_page_rows rows = rows_of(all, number, head, own->coded, at);
            if (!kvs_packed_file(all->layer, own->page, head, &rows, (uint8_t *)all->scratch))
                return false;
        }
    }
    return kvs_pack_sync(all->layer->pack);
}

/* A token is packed in all heads or in none. */
static void choose_pages(const job *all) {
    const kvs_packed *layer = all->layer;
    for (int number = 0, page = layer->lowest_free; number < all->count; number++) {
        group *own = &all->groups[number];
        own->coded = own->wanted;
        for (int head = 0; head < layer->rows.heads; head++)
            own->coded &= all->codable[(size_t)number * layer->rows.heads + head];
        if (!own->coded) continue;
        while (layer->pages[page].held) page++;
        own->page = page++;
    }
}

static void move_in(const job *all, int number) {
    kvs_packed *layer = all->layer;
    const group *own = &all->groups[number];
    const int start = all->first + number * KVS_PAGE, first = kvs_source_token(all->source, start);
    bool consecutive = true;
    for (uint64_t left = own->wanted; left; left &= left - 1) {
        const int row = __builtin_ctzll(left), token = kvs_source_token(all->source, start + row);
        layer->homes[token] = own->coded >> row & 1 ? kvs_home_at(own->page, row) : KVS_UNCODABLE;
        consecutive &= token == first + row;
    }
    if (!own->coded) return;
    kvs_packed_page *page = &layer->pages[own->page];
    *page = (kvs_packed_page){
        page->entries, page->filed_at, own->coded, consecutive ? first : -1, 0, true};
    layer->pages_held++;
    layer->tokens_held += kvs_count_bits(own->coded);
    layer->lowest_free = own->page + 1;
}

static void lay_out(kvs_arena *arena, void *argument) {
    job *all = argument;
    KVS_TAKE(arena, all->groups, all->count);
    KVS_TAKE(arena, all->codable, (size_t)all->count * all->layer->rows.heads);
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
    kvs_run_tasks(context, all.count * layer->rows.heads, find_codable, &all);
    choose_pages(&all);
    if (layer->pack->file >= 0 && !file_rows(&all))
        return kvs_fail(context, KVS_ERR_FILE, "cannot write the archive: %s", strerror(errno));
    kvs_run_tasks(context, all.count * layer->rows.heads, encode, &all);
    for (int number = 0; number < all.count; number++) move_in(&all, number);
    return KVS_OK;
}
