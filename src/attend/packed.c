#include "attend/packed.h"

#include <float.h>
#include <string.h>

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
    const kvs_lanes quad = {head, first, .lanes = page->lanes};
    kvs_add_bias(flash, tile, &quad, *page->scores, KVS_PAGE, 1);
}

/* To the [row][KVS_QUAD] of exact rows. */
static void transpose_scores(const kvs_page_lanes *page, float *scores) {
    for (int lane = 0; lane < KVS_QUAD; lane++) {
        for (int row = 0; row < KVS_PAGE; row++)
            scores[row * KVS_QUAD + lane] = lane < page->lanes ? page->scores[lane][row] : 0;
    }
}

int kvs_qk_packed_panel(kvs_flash *flash, const kvs_tile *tile, const kvs_lanes *part) {
    kvs_page_lanes page = {0};
    open_quad(flash, tile, part->head, part->first, &page);
    qk_quad(flash, tile, part->head, part->first, &page);
    transpose_scores(&page, flash->scores);
    return KVS_PAGE;
}

/* ---- MLA entries, whose values are the front of their keys ---- */

/* *transposed is the entry whose codes are in flash->values. */
static void pv_latent(const kvs_flash *flash, const kvs_page_lanes *page,
                      const uint8_t **transposed, float *sums) {
    const kvs_kernels *kernels = flash->call->kernels;
    if (page->entry.shape->keys.bits != KVS_EXACT_KEYS) {
        const kvs_byte_tile tile = kvs_byte_tile_at((uint8_t *)flash->values, 0,
                                                    (int)kvs_padded(flash->call->view.value_width));
        if (*transposed != page->entry.front) kernels->transpose_latent(page->entry, &tile);
        *transposed = page->entry.front;
        kernels->pv_latent(page, &tile, sums);
        return;
    }
    const uint8_t *at[KVS_PAGE];
    kvs_rows values = kvs_exact_keys(&flash->packed->codec, page->entry, at);
    values.dim = flash->call->view.value_width;
    transpose_scores(page, flash->scores);
    kernels->of_type[values.type].pv(&values, flash->scores, (float[]){1, 1, 1, 1}, page->lanes,
                                     sums);
}

/* ---- One pass ---- */

/* A page's weights tell which values to fetch, so its PV runs this many turns later. */
enum { WAITING = 16, RUNS_AHEAD = 12, TLB_ENTRIES = 64 };

typedef struct ring {
    struct waiting {
        kvs_page_lanes page;
        size_t lane; /* its first, among all heads' */
    } waiting[WAITING];
    unsigned weighed, finished; /* turns of that ring */
    /* A ring of their runs, and how many have been listed, prefetched and read. */
    const uint8_t *runs[WAITING * KVS_RUNS];
    unsigned listed, fetched, read;
    const uint8_t *transposed;
} ring;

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

static const uint8_t **run_at(ring *turns, unsigned number) {
    return &turns->runs[number % (WAITING * KVS_RUNS)];
}

/* Each run that PV reads prefetches another, so only a short list needs a burst. */
KVS_INLINE void list_runs(ring *turns, const kvs_page_lanes *page) {
    const size_t run_bytes = page->entry.shape->run_bytes;
    for (int run = 0; run < KVS_RUNS; run++) {
        *run_at(turns, turns->listed) = page->entry.values + run * run_bytes;
        turns->listed += page->runs >> run & 1;
    }
    while (turns->fetched != turns->listed && turns->fetched - turns->read < RUNS_AHEAD)
        kvs_prefetch_bytes(*run_at(turns, turns->fetched++), run_bytes);
}

/* Runs PV for the oldest, until only this many wait. */
KVS_INLINE void finish_turns(kvs_flash *flash, ring *turns, unsigned left) {
    while (turns->weighed - turns->finished > left) {
        struct waiting *own = &turns->waiting[turns->finished++ % WAITING];
        kvs_page_lanes *page = &own->page;
        for (int run = 0; run < KVS_RUNS; run++) {
            const unsigned reads = page->runs >> run & 1;
            turns->fetched += reads & (turns->fetched != turns->listed);
            turns->read += reads;
            page->ahead[run] = *run_at(turns, turns->fetched - 1);
        }
        float *sums = flash->sums + own->lane * page->entry.shape->values.outputs;
        if (flash->latent) {
            pv_latent(flash, page, &turns->transposed, sums);
        } else {
            flash->call->kernels->pv_packed(page, sums);
        }
    }
}

/* The online softmax's rescaling. */
static void raise_max(kvs_flash *flash, ring *turns, const struct waiting *own) {
    const size_t dim = own->page.entry.shape->values.outputs;
    finish_turns(flash, turns, 0);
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
static unsigned attend_packed_tile(kvs_flash *flash, ring *turns, const kvs_tile *tile) {
    static const float no_limits[KVS_QUAD];
    const int head = tile->heads.numbers[0];
    unsigned runs = 0;
    kvs_read_bias(flash, tile);
    for (int first = 0; first < flash->lanes; first += KVS_QUAD) {
        const kvs_lanes part = kvs_lanes_at(flash, head - flash->run.first_head, first);
        if (!kvs_lanes_see(flash, tile, &part)) continue;
        struct waiting *own = &turns->waiting[turns->weighed % WAITING];
        kvs_page_lanes *page = &own->page;
        own->lane = part.max - flash->max;
        open_quad(flash, tile, part.head, first, page);
        finish_turns(flash, turns, WAITING - 2);
        qk_quad(flash, tile, part.head, first, page);
        const float *limits = tile->has_mean ? flash->limits + own->lane : no_limits;
        while (!flash->call->kernels->weigh_packed(page, part.max, limits))
            raise_max(flash, turns, own);
        for (int lane = 0; lane < KVS_QUAD; lane++) part.sum[lane] += page->masses[lane];
        turns->weighed++;
        list_runs(turns, page);
        runs |= page->runs;
        /* MLA's PV has nothing to fetch. It runs in batches, while the entry is in the L1 cache. */
        if (flash->latent &&
            (first + KVS_QUAD >= flash->lanes || turns->weighed - turns->finished == WAITING / 2))
            finish_turns(flash, turns, 0);
    }
    return runs;
}

/* A prefetch that misses the TLB stalls the core, and many that miss together take little longer.
 */
KVS_INLINE void warm_tlb(kvs_entry from, size_t entries) {
    enum { SMALL_PAGE = 4096 };
    for (size_t at = SMALL_PAGE; at < entries * from.shape->front_bytes; at += SMALL_PAGE)
        kvs_prefetch(from.front + at);
    for (size_t at = 0; at < entries * KVS_RUNS * from.shape->run_bytes; at += SMALL_PAGE)
        kvs_prefetch(from.values + at);
}

bool kvs_attend_packed_list(kvs_flash *flash, kvs_list *list, int32_t *rows_read) {
    kvs_tile *tile = flash->tiles;
    kvs_cursor cursor;
    kvs_cursor_open(&cursor, flash->call, list);
    if (!kvs_next_packed_tile(&cursor, tile)) return false;
    kvs_prefetch_bytes(tile->entry.front, KVS_ENTRIES_FETCHED * tile->entry.shape->front_bytes);
    kvs_flash_start(flash, &list->queries);
    ring turns;
    set_limits(flash, list);
    turns.weighed = turns.finished = turns.listed = turns.fetched = turns.read = 0;
    turns.transposed = NULL;
    size_t bytes = 0;
    do {
        if (cursor.next % TLB_ENTRIES == 1)
            warm_tlb(tile->entry, kvs_min(TLB_ENTRIES, list->count - cursor.next));
        const unsigned runs = attend_packed_tile(flash, &turns, tile);
        int count = 0, rows = 0;
        for (int run = 0; run < KVS_RUNS; run++) count += (int)(runs >> run & 1);
        for (uint64_t hidden = ~tile->item.rows; hidden; hidden &= hidden - 1)
            rows -= (int)(runs >> __builtin_ctzll(hidden) / KVS_RUN & 1);
        rows_read[cursor.head] += rows + count * KVS_RUN;
        bytes += tile->entry.shape->front_bytes + count * tile->entry.shape->run_bytes;
    } while (kvs_next_packed_tile(&cursor, tile));
    finish_turns(flash, &turns, 0);
    list->summary_bytes += bytes;
    return true;
}
