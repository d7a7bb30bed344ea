/* Cuts a call into steps, and sorts each one's pages into pinned ones and candidates. */
#include <string.h>

#include "api/step.h"

/* The queries of each of a sequence's decode steps. Drafts share their pass over packed pages. */
static int step_queries(const kvs_plan *plan, int sequence) {
    return plan->call->packed ? kvs_max(kvs_query_count(plan->call, sequence), 1) : 1;
}

/* How many decode steps a sequence is. With none it is a prefill chunk. */
static int decode_steps(const kvs_plan *plan, int sequence) {
    const kvs_call *call = plan->call;
    const int queries = kvs_query_count(call, sequence);
    const int most = 1 + (plan->selector || call->packed ? (int)plan->policy->settings.drafts : 0);
    if (queries > most || (call->batch.prefill && call->batch.prefill[sequence])) return 0;
    return queries / step_queries(plan, sequence);
}

/* Of a sequence that is a prefill chunk. auto leaves MLA exact: see suits_auto. */
static bool in_integers(const kvs_plan *plan, int sequence) {
    return plan->policy->rounds_prefill && kvs_suits_integers(plan->call, sequence) &&
           (plan->policy->packs || !kvs_value_is_in_key(&plan->call->view));
}

static int cut_chunk(const kvs_plan *plan, int sequence, int end, int wanted, kvs_queries *run) {
    return (in_integers(plan, sequence) ? kvs_cut_integer_prefill
                                        : kvs_cut_prefill)(plan->call, sequence, end, wanted, run);
}

static size_t pages_of(const kvs_plan *plan, int sequence) {
    return kvs_page_count(&plan->call->view, plan->call->batch.lengths[sequence]) +
           (plan->archived ? kvs_page_count(&plan->archive, plan->archived) : 0);
}

/* A keeper's tokens before this one are also archived or packed. */
static int offered(const kvs_plan *plan) {
    return plan->layer ? kvs_max(plan->archived, plan->packed_end) : 0;
}

static size_t held_words(const kvs_plan *plan) { return offered(plan) / KVS_PAGE + 2; }

/* In whole cache lines, since each head's is written by another thread. */
static size_t state_bytes(const kvs_plan *plan) {
    return kvs_round_up((int)plan->selector->state_bytes, KVS_CACHE_LINE);
}

static void lay_out(kvs_arena *arena, void *argument) {
    kvs_plan *plan = argument;
    const kvs_call *call = plan->call;
    size_t items = 0;
    plan->step_count = plan->prefill_count = plan->integer_count = 0;
    for (int sequence = 0; sequence < call->batch.sequences; sequence++) {
        const int steps = decode_steps(plan, sequence);
        const int runs = steps ? 0 : cut_chunk(plan, sequence, 0, 0, &(kvs_queries){0});
        plan->prefill_count += runs;
        if (runs && in_integers(plan, sequence)) {
            plan->integer_count += runs;
            items += pages_of(plan, sequence);
        }
        plan->step_count += steps;
        /* Twice, since any page may turn out pinned or a candidate. */
        items += 2 * pages_of(plan, sequence) * kvs_max(steps, plan->selector || call->packed);
    }
    const size_t choices = plan->selector ? (size_t)plan->step_count * call->view.heads : 0;
    KVS_TAKE(arena, plan->choices, choices);
    KVS_TAKE(arena, plan->states, choices ? choices * state_bytes(plan) : 0);
    plan->step_count += plan->prefill_count;
    KVS_TAKE(arena, plan->steps, plan->step_count);
    KVS_TAKE(arena, plan->items, items);
    /* Enough unless packed rows are scattered; the listing then tells how many there are. */
    const size_t packed = call->packed ? items / 2 + (size_t)plan->packed_end / KVS_PAGE + 1 : 0;
    if (packed > plan->packed_room) plan->packed_room = packed;
    KVS_TAKE(arena, plan->packed_items, plan->packed_room);
    KVS_TAKE(arena, plan->held, offered(plan) ? call->view.heads * held_words(plan) : 0);
}

static void add_item(kvs_pages *pages, kvs_item item) {
    if (!item.rows) return;
    pages->items[pages->count++] = item;
    pages->rows += kvs_count_bits(item.rows);
}

/* Takes room from *items. */
static kvs_pages no_pages(const kvs_view *view, int room, kvs_item **items) {
    *items += room;
    return (kvs_pages){.view = view, .items = *items - room};
}

/* Every row from position `first` up to `end`, in a view whose slots are its positions. */
static kvs_pages list_range(const kvs_view *view, int first, int end, kvs_item **items) {
    kvs_pages pages = no_pages(view, kvs_page_count(view, end), items);
    for (int slot = 0, size; slot < end; slot += size) {
        size = kvs_min(KVS_PAGE, view->block_tokens - slot % view->block_tokens);
        const uint64_t rows =
            kvs_low_bits(kvs_min(size, end - slot)) & ~kvs_low_bits(kvs_max(first - slot, 0));
        add_item(&pages, (kvs_item){rows, slot, slot, true});
    }
    return pages;
}

/* A summary stands for a page only if the query sees all of it, unbiased. */
static bool is_whole(const kvs_view *view, kvs_item item) {
    return item.plain &&
           (item.rows == UINT64_MAX ||
            item.rows == kvs_low_bits(view->block_tokens - (int)item.slot % view->block_tokens));
}

/* Under a mask, rows may lie in any order, and only the order of writes tells the ends. */
static void find_ends(const kvs_index *index, const kvs_pages *pages, int *oldest, int *newest) {
    uint32_t most = 0, least = UINT32_MAX;
    for (int i = 0; i < pages->count; i++) {
        const kvs_ages ages = kvs_index_ages(index, pages->items[i].slot, pages->items[i].rows);
        if (ages.oldest > most) most = ages.oldest, *oldest = i;
        if (ages.newest <= least) least = ages.newest, *newest = i;
    }
}

/* Moves the pages that have a summary from `from` to the candidates, and queues those that lack
 * one. The oldest and the newest page of a view stay pinned. */
static kvs_status take_candidates(const kvs_plan *plan, kvs_step *step, kvs_pages *from,
                                  kvs_item **items) {
    kvs_context *context = plan->call->context;
    const kvs_format *summary = plan->selector->summary;
    const kvs_status status =
        summary ? kvs_index_bind(context, plan->index, from->view, summary) : KVS_OK;
    if (status) return status;
    int oldest = plan->layer ? -1 : 0, newest = plan->layer ? -1 : from->count - 1;
    if (plan->call->batch.mask) find_ends(plan->index, from, &oldest, &newest);
    /* The candidates are many, so they stay where they are, and the others move. */
    const kvs_pages all = *from;
    *from = no_pages(all.view, all.count, items);
    const bool checks = context->options.check_index && !plan->refreshed;
    int count = 0;
    for (int i = 0; i < all.count; i++) {
        const kvs_item item = all.items[i];
        const bool whole = is_whole(all.view, item);
        const bool ready = whole && (!summary || kvs_index_has_summary(plan->index, item.slot));
        if (whole && summary && (!ready || checks)) kvs_index_queue(plan->index, item.slot, checks);
        if (ready && i != oldest && i != newest) {
            all.items[count++] = item;
        } else {
            add_item(from, item);
        }
    }
    step->candidates = (kvs_pages){all.view, all.items, count, .rows = all.rows - from->rows};
    if (count) step->fallback = KVS_FALLBACK_FLAT;
    return KVS_OK;
}

/* ---- Packed pages ---- */

static kvs_packed_items no_packed_items(const kvs_plan *plan) {
    const size_t used = plan->packed_count;
    if (used >= plan->packed_room) return (kvs_packed_items){0};
    const size_t room = plan->packed_room - used;
    return (kvs_packed_items){plan->packed_items + used,
                              .room = room < KVS_MAX_LENGTH ? (int)room : KVS_MAX_LENGTH};
}

static kvs_pages take_packed(kvs_plan *plan, kvs_packed_items found) {
    plan->packed_count += found.count;
    if (found.count > found.room) return (kvs_pages){0};
    return (kvs_pages){&plan->call->view, found.items, found.count, found.rows, .packed = true};
}

/* Moves the packed rows out of the pinned ones. */
static kvs_packed_items split_pinned(const kvs_plan *plan, kvs_pages *pinned) {
    kvs_packed_items found = no_packed_items(plan);
    found.positioned = plan->layer != NULL;
    const kvs_pages all = *pinned;
    pinned->count = pinned->rows = 0;
    for (int i = 0; i < all.count; i++) {
        enum { AHEAD = 8 }; /* a layer's weights leave none of a slot_map in the caches */
        if (all.view->slot_map && i + AHEAD < all.count)
            kvs_prefetch_bytes((const uint8_t *)(all.view->slot_map + all.items[i + AHEAD].slot),
                               KVS_PAGE * sizeof(int32_t));
        kvs_item item = all.items[i];
        item.rows &= ~kvs_list_packed(plan->call->packed, all.view, item, &found);
        add_item(pinned, item);
    }
    return found;
}

/* Those that some of a store's last `queries` see. */
static kvs_packed_items list_packed_tokens(const kvs_plan *plan, int queries) {
    const kvs_call *call = plan->call;
    const int window = call->batch.sliding_window;
    const int last_sees = window ? call->tokens - window : 0;
    kvs_packed_items found = no_packed_items(plan);
    kvs_list_packed_tokens(call->packed, kvs_max(last_sees - (queries - 1), 0), last_sees,
                           plan->packed_end, &found);
    return found;
}

/* ---- A view: every visible row starts pinned ---- */

static kvs_status list_view(kvs_plan *plan, kvs_step *step, kvs_item **items) {
    const kvs_view *view = &plan->call->view;
    step->pinned = no_pages(view, kvs_page_count(view, step->queries.length), items);
    step->pinned.count =
        kvs_list_items(plan->call, &step->queries, step->pinned.items, &step->pinned.rows);
    step->dense_rows = step->pinned.rows;
    step->fallback = KVS_FALLBACK_SHORT;
    if (plan->call->packed) {
        const kvs_packed_items found = view->pack ? split_pinned(plan, &step->pinned)
                                                  : list_packed_tokens(plan, step->queries.count);
        step->dense_rows = step->pinned.rows + found.rows;
        step->candidates = take_packed(plan, found);
    }
    const int page_rows = kvs_min(KVS_PAGE, view->block_tokens);
    if (!plan->policy->selector || step->dense_rows <= kvs_whole_rows(plan->policy, page_rows))
        return KVS_OK;
    step->fallback = plan->selector ? KVS_FALLBACK_NO_PAGES : KVS_FALLBACK_NO_INDEX;
    return plan->selector ? take_candidates(plan, step, &step->pinned, items) : KVS_OK;
}

/* ---- A keeper's layer: its rows are pinned, and the archived or packed ones are on offer ---- */

static void mark_held(const kvs_plan *plan, kvs_step *step) {
    const kvs_layer *layer = plan->layer;
    step->held = plan->held;
    step->held_words = held_words(plan);
    memset(plan->held, 0, layer->rows.view.heads * held_words(plan) * sizeof *plan->held);
    if (layer->kept)
        memcpy(plan->held, layer->kept, plan->archived / KVS_PAGE * sizeof *plan->held);
    for (int head = 0; !layer->kept && head < layer->rows.view.heads; head++) {
        const int32_t *tokens = kvs_resident_at(&layer->rows, KVS_PART_POSITIONS, head, 0);
        uint64_t *held = plan->held + head * held_words(plan);
        for (int row = 0; row < layer->rows.lengths[head] && tokens[row] < offered(plan); row++)
            held[tokens[row] / KVS_PAGE] |= UINT64_C(1) << tokens[row] % KVS_PAGE;
    }
}

static kvs_status list_layer(kvs_plan *plan, kvs_step *step, kvs_item **items) {
    const kvs_layer *layer = plan->layer;
    const int window = plan->call->batch.sliding_window;
    step->dense_rows = window ? kvs_min(layer->tokens, window) : layer->tokens;
    step->pinned = list_range(&plan->call->view, 0, plan->call->batch.lengths[0], items);
    if (layer->kept && !kvs_has_archive(layer)) { /* the rows that it did not keep are still here */
        kvs_pages kept = {.view = step->pinned.view, .items = step->pinned.items};
        for (int page = 0; page < step->pinned.count; page++) {
            if (page < layer->closed / KVS_PAGE) kept.items[page].rows = layer->kept[page];
            add_item(&kept, kept.items[page]);
        }
        step->pinned = kept;
    }
    step->fallback = layer->kept || plan->archived ? KVS_FALLBACK_FLAT : KVS_FALLBACK_SHORT;
    if (!plan->archived && !plan->call->packed) return KVS_OK;
    mark_held(plan, step);
    if (!plan->archived) {
        step->candidates = take_packed(plan, list_packed_tokens(plan, 1));
        return KVS_OK;
    }
    step->strays =
        list_range(&plan->archive, layer->tokens - step->dense_rows, plan->archived, items);
    if (plan->call->packed) step->candidates = take_packed(plan, split_pinned(plan, &step->strays));
    return plan->selector ? take_candidates(plan, step, &step->strays, items) : KVS_OK;
}

/* ---- Both ---- */

/* What all the runs of a prefill chunk share: its packed pages, and its far ones. A selector has
 * pages summarised as a prompt fills them, so that the first token does not wait. */
static kvs_status list_chunk(kvs_plan *plan, kvs_step *chunk, int sequence, int end,
                             kvs_item **items) {
    const kvs_call *call = plan->call;
    const int queries = kvs_query_count(call, sequence);
    kvs_step whole = *chunk;
    kvs_status status = KVS_OK;
    whole.queries =
        kvs_queries_of(call, sequence, end, 0, call->packed ? queries : 1, 0, call->view.heads);
    if (plan->layer && call->packed) {
        mark_held(plan, chunk);
        whole.candidates = take_packed(plan, list_packed_tokens(plan, queries));
    } else if (!plan->layer && (plan->selector || call->packed)) {
        status = list_view(plan, &whole, items);
    }
    if (call->packed) chunk->strays = whole.candidates;
    if (in_integers(plan, sequence)) {
        const kvs_queries all = kvs_queries_of(call, sequence, end, 0, queries, 0, 1);
        chunk->far = kvs_find_far_pages(call, &all, &chunk->strays, *items);
        *items += pages_of(plan, sequence);
    }
    return status;
}

static kvs_status list_steps(kvs_plan *plan) {
    const kvs_call *call = plan->call;
    const kvs_step blank = {.call = call,
                            .settings = &plan->policy->settings,
                            .index = plan->index,
                            .layer = plan->layer,
                            .dense_rows = -1};
    kvs_step *integer = plan->steps, *prefill = integer + plan->integer_count;
    kvs_step *decode = plan->steps + plan->prefill_count;
    kvs_item *items = plan->items;
    kvs_status status = KVS_OK;
    plan->packed_count = 0;
    for (int sequence = 0, end = 0; !status && sequence < call->batch.sequences; sequence++) {
        const int steps = decode_steps(plan, sequence);
        kvs_step step = blank;
        end += kvs_query_count(call, sequence);
        for (int later = steps - 1; !status && later >= 0; later--, decode++) {
            *decode = blank;
            decode->queries = kvs_queries_of(call, sequence, end, later,
                                             step_queries(plan, sequence), 0, call->view.heads);
            status =
                plan->layer ? list_layer(plan, decode, &items) : list_view(plan, decode, &items);
        }
        if (steps || !kvs_query_count(call, sequence)) continue;
        status = list_chunk(plan, &step, sequence, end, &items);
        for (int i = 0; i < cut_chunk(plan, sequence, end, i, &step.queries); i++) {
            step.pinned = (kvs_pages){.view = &call->view,
                                      .count = kvs_page_count(&call->view, step.queries.length)};
            kvs_unpin_tiles(call, &step.far, &step.queries, &step.pinned);
            *(in_integers(plan, sequence) ? integer++ : prefill++) = step;
        }
    }
    return status;
}

kvs_status kvs_plan_steps(kvs_plan *plan) {
    kvs_context *context = plan->call->context;
    const kvs_selector *selector = plan->policy->selector;
    if (selector && (plan->layer ? plan->archived != 0 : plan->index != NULL) &&
        (!selector->suits || selector->suits(&plan->call->view)))
        plan->selector = selector;
    kvs_status status = kvs_arena_lay_out(context, &context->plan_scratch, lay_out, plan);
    if (!status) status = list_steps(plan);
    if (!status && plan->packed_count > plan->packed_room) {
        plan->packed_room = plan->packed_count;
        status = kvs_arena_lay_out(context, &context->plan_scratch, lay_out, plan);
        if (!status) status = list_steps(plan);
    }
    if (!status && plan->index && plan->index->queued) { /* a page has filled */
        status = kvs_index_refresh(context, plan->index);
        plan->refreshed = true;
        if (!status) status = list_steps(plan);
    }
    for (int i = plan->prefill_count; !status && plan->selector && i < plan->step_count; i++) {
        kvs_step *step = &plan->steps[i];
        step->choices = plan->choices + plan->choice_count;
        for (int head = 0; !status && step->candidates.count && head < step->queries.heads;
             head++) {
            void *state = plan->states + plan->choice_count * state_bytes(plan);
            kvs_choice *choice = &plan->choices[plan->choice_count++];
            *choice = (kvs_choice){step, plan->call, head, memset(state, 0, state_bytes(plan))};
            if (plan->selector->prepare) status = plan->selector->prepare(choice);
        }
    }
    return status;
}
