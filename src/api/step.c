/* Runs a call's steps: deals their pages to work lists, and goes through the phases in one fork. */
#include "api/step.h"

#include <string.h>

#include "api/rounding.h"
#include "base/phases.h"

/* A selector's scratch grows with the length, so KV heads take it in waves of about this much for
 * each thread. That also keeps it in the threads' caches. */
enum { WAVE_BYTES = 512 << 10, WAVE_PHASES = 4 };

/* What a phase works on. */
typedef struct stage {
    const struct job *job;
    const kvs_choice *choices;
    int choice_count;
    kvs_list *lists;
    const kvs_tile_room *tiles; /* in integer prefill */
    int round;                  /* -1 for the pinned rows */
    void (*hook)(const kvs_choice *choice, kvs_list *list);
} stage;

typedef struct job {
    const kvs_plan *plan;
    const kvs_call *call;
    int list_count, phase_count;
    kvs_flash_room room;
    kvs_rounding rounding;

    float *chunk_partials; /* [threads][lanes of the room], for prefill with packed or far pages */
    kvs_list *lists;       /* of all pinned rows, and then of all candidates */
    int32_t *rows_read;    /* [lists][KV heads] */
    int *wave_ends;        /* [waves] choices */
    stage *stages;
    kvs_phase *phases;
} job;

static int lanes_of(const kvs_step *step) {
    return step->queries.count * step->queries.heads * step->call->group;
}

static size_t set_floats(const kvs_step *step) {
    return kvs_padded(lanes_of(step) * (int)kvs_partial_floats(step->call));
}

static int list_count(const kvs_pages *pages) { return pages->splits * pages->groups; }

/* A prefill run's partials are large, so its strays have no lists, and go with its pinned rows. */
static int pinned_sets(const kvs_step *step) {
    return step->pinned.splits + (step->strays.groups ? step->strays.splits : 0);
}

static size_t chunk_floats(const job *all) {
    return kvs_padded(all->room.lanes * (int)kvs_partial_floats(all->call));
}

/* ---- Memory ---- */

static void split_steps(job *all) {
    /* About a wave of skim's, in pages times query heads for each thread. */
    enum { WAVE_WORK = 2048 };
    const kvs_plan *plan = all->plan;
    const kvs_call *call = all->call;
    const int64_t wave = (int64_t)WAVE_WORK * call->context->threads / call->batch.query_heads;
    int64_t pinned = 0, candidates = 0;
    for (int i = plan->prefill_count; i < plan->step_count; i++) {
        pinned += plan->steps[i].pinned.count + plan->steps[i].strays.count;
        candidates += plan->steps[i].candidates.count;
    }
    for (kvs_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        if (step->dense_rows < 0) {
            step->pinned.groups = step->pinned.splits = 1;
            if (step >= plan->steps + plan->integer_count)
                step->pinned.splits =
                    kvs_prefill_splits(call, plan->prefill_count - plan->integer_count);
            if (step->strays.count) step->strays.splits = step->pinned.splits;
        } else {
            kvs_split_decode(call, pinned, true, &step->pinned);
            if (step->strays.count) kvs_split_decode(call, pinned, true, &step->strays);
        }
        if (step->candidates.count)
            kvs_split_decode(call, candidates < wave || call->packed ? candidates : wave, false,
                             &step->candidates);
        all->list_count +=
            list_count(&step->pinned) + list_count(&step->strays) + list_count(&step->candidates);
        kvs_flash_make_room(&step->queries, &all->room);
    }
}

static void take_masks(kvs_arena *arena, kvs_pages *pages) {
    if (pages->count)
        KVS_TAKE(arena, pages->masks,
                 (size_t)pages->splits * pages->view->heads * kvs_split_capacity(pages));
}

/* Gives each choice its memory, and returns the number of waves. */
static int take_choices(kvs_arena *arena, const job *all, kvs_arena *scratch) {
    const kvs_plan *plan = all->plan;
    const size_t most = (size_t)WAVE_BYTES * all->call->context->threads;
    size_t largest = 0, bytes = 0;
    int waves = 0;
    for (int i = 0; i < plan->choice_count; i++) {
        const kvs_choice *choice = &plan->choices[i];
        if (plan->selector->take && !choice->head) { /* the step's other heads take as much */
            kvs_arena lasting = {0}, sized = {0};
            plan->selector->take(choice, &lasting, &sized);
            bytes = sized.used;
        }
        if (!i || scratch->used + bytes > most) waves++, scratch->used = 0;
        if (plan->selector->take) plan->selector->take(choice, arena, scratch);
        if (all->wave_ends) all->wave_ends[waves - 1] = i + 1;
        if (scratch->used > largest) largest = scratch->used;
    }
    scratch->used = largest;
    return waves;
}

static void lay_out(kvs_arena *arena, void *argument) {
    job *all = argument;
    const kvs_plan *plan = all->plan;
    kvs_flash_take(arena, &all->room);
    const size_t tile_phases = kvs_rounding_take(arena, plan, &all->room, &all->rounding);
    const bool has_chunks = plan->integer_count || (all->call->packed && plan->prefill_count);
    const size_t chunks = has_chunks ? all->call->context->threads : 0;
    KVS_TAKE(arena, all->chunk_partials, chunks * chunk_floats(all));
    KVS_TAKE(arena, all->lists, all->list_count);
    KVS_TAKE(arena, all->rows_read, (size_t)all->list_count * all->call->view.heads);
    KVS_TAKE(arena, all->wave_ends, plan->choice_count);
    for (kvs_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        const int sets = kvs_max(pinned_sets(step), 1 + step->candidates.splits);
        if (sets > 1) KVS_TAKE(arena, step->partials, sets * set_floats(step));
        if (step->pinned.items && all->call->head_lengths) take_masks(arena, &step->pinned);
        if (step->held) take_masks(arena, &step->strays);
        if (step->held || plan->selector) take_masks(arena, &step->candidates);
    }
    kvs_arena scratch = {0};
    const size_t waves = take_choices(&(kvs_arena){0}, all, &scratch);
    scratch.capacity = scratch.used;
    KVS_TAKE(arena, scratch.memory, scratch.capacity);
    take_choices(arena, all, &scratch);
    const size_t phases =
        4 + tile_phases +
        (plan->selector ? (1 + plan->selector->more_rounds) * (3 + waves * WAVE_PHASES) : 0);
    KVS_TAKE(arena, all->stages, phases);
    KVS_TAKE(arena, all->phases, phases);
}

/* ---- Tasks ---- */

/* After an eviction, each head has rows of its own. */
static void mask_pinned(const kvs_step *step, const kvs_list *list) {
    const kvs_queries *own = &list->queries;
    for (int head = own->first_head; head < own->first_head + own->heads; head++) {
        const kvs_queries query = kvs_queries_of(step->call, 0, 1, 0, 1, head, 1);
        const int oldest = kvs_window_start(step->call, &query, 0);
        uint64_t *masks = kvs_masks(list->pages, list->split, head);
        for (int i = 0; i < list->count; i++) {
            const kvs_item item = kvs_item_of(step->call, list, i);
            masks[i] = list->pages != &step->pinned
                           ? kvs_rows_on_offer(step, &item, head)
                           : item.rows & kvs_low_bits(kvs_max(query.length - item.position, 0)) &
                                 ~kvs_low_bits(kvs_max(oldest - item.position, 0));
        }
    }
}

static void clear_partials(const kvs_call *call, const kvs_list *list) {
    for (int lane = 0; lane < list->queries.count * list->queries.heads * call->group; lane++)
        kvs_partial_clear(kvs_partial_of(call, list, list->partials, lane));
}

/* A list of a prefill run, the same split of its packed pages, and its byte tiles. */
static void attend_chunk(const stage *own, kvs_list *list, int worker) {
    const job *all = own->job;
    const kvs_step *step = &all->plan->steps[list->step];
    kvs_pages strays = step->strays;
    strays.groups = 1;
    strays.splits = step->pinned.splits;
    kvs_list exact = *list, packed = kvs_list_of(&strays, &list->queries, list->split);
    if (!list->partials) {
        exact.partials = all->chunk_partials + worker * chunk_floats(all);
        clear_partials(all->call, &exact);
    }
    packed.exact = packed.partials = exact.partials;
    packed.rows_read = exact.rows_read;
    if (strays.masks) mask_pinned(step, &packed);
    kvs_flash_attend(&all->room, worker, &exact);
    if (strays.count) kvs_flash_attend(&all->room, worker, &packed);
    if (own->tiles)
        kvs_attend_tiles(own->tiles, worker, &step->far, (float)step->settings->skip, &exact);
    list->logits_rounded = exact.logits_rounded;
    list->logits_skipped = exact.logits_skipped;
    for (int lane = 0; !list->partials && lane < lanes_of(step); lane++)
        kvs_partial_finish(all->call, exact.partials + lane * kvs_partial_floats(all->call),
                           &list->queries, lane);
}

static void attend_list(void *argument, int task, int worker) {
    const stage *own = argument;
    const kvs_plan *plan = own->job->plan;
    kvs_list *list = &own->lists[task];
    const kvs_step *step = &plan->steps[list->step];
    const bool chosen = own->round >= 0 && plan->selector;
    if (list->partials && !(chosen && plan->selector->emit)) clear_partials(plan->call, list);
    if (!chosen && list->pages->masks) mask_pinned(step, list);
    if (own->tiles || (step->dense_rows < 0 && step->strays.count)) {
        attend_chunk(own, list, worker);
    } else {
        kvs_flash_attend(&own->job->room, worker, list);
    }
}

/* For each of the wave's heads that are of this list's step. */
static void run_hook(void *argument, int task, int worker) {
    (void)worker;
    const stage *own = argument;
    const kvs_plan *plan = own->job->plan;
    kvs_list *list = &own->lists[task];
    const kvs_choice *first = plan->steps[list->step].choices,
                     *end = first + plan->call->view.heads;
    if (end > own->choices + own->choice_count) end = own->choices + own->choice_count;
    for (const kvs_choice *choice = first > own->choices ? first : own->choices; choice < end;
         choice++) {
        for (int lane = 0; own->hook == plan->selector->emit && lane < plan->call->group; lane++)
            kvs_partial_clear(kvs_lane_partial(choice, list->partials, lane));
        own->hook(choice, list);
    }
}

static void open_head(void *argument, int task, int worker) {
    (void)worker;
    const stage *own = argument;
    own->job->plan->selector->open(&own->choices[task], own->round);
}

static void cut_head(void *argument, int task, int worker) {
    (void)worker;
    const stage *own = argument;
    own->job->plan->selector->cut(&own->choices[task]);
}

static int merge_pieces(const kvs_plan *plan) {
    return kvs_min(kvs_divide_up(plan->call->context->threads, plan->step_count),
                   lanes_of(plan->steps));
}

static void merge_lanes(void *argument, int task, int worker) {
    (void)worker;
    const stage *own = argument;
    const kvs_call *call = own->job->call;
    const int pieces = merge_pieces(own->job->plan), piece = task % pieces;
    const kvs_step *step = &own->job->plan->steps[task / pieces];
    const bool pinned = own->round < 0, finishes = pinned == !step->candidates.count;
    const int sets = pinned ? pinned_sets(step) : 1 + step->candidates.splits;
    if (sets == 1) return;
    for (int lane = lanes_of(step) * piece / pieces; lane < lanes_of(step) * (piece + 1) / pieces;
         lane++) {
        float *total = step->partials + lane * kvs_partial_floats(call);
        const size_t stride = set_floats(step), bytes = kvs_partial_floats(call) * sizeof *total;
        for (int set = 1; set < sets; set++) {
            /* Each lies in the cache of the thread that wrote it. */
            kvs_prefetch_bytes((const uint8_t *)(total + kvs_min(set + 4, sets - 1) * stride),
                               bytes);
            kvs_partial_add(call, total, total + set * stride);
        }
        if (finishes) kvs_partial_finish(call, total, &step->queries, lane);
    }
}

/* ---- The schedule ---- */

/* The most that unread runs may weigh in all, over the exact rows' mass. */
static float light_share(const kvs_settings *settings) {
    const double read = settings->gamma ? settings->gamma : 1 - settings->skip;
    return (float)((1 - read) / fmax(read, 1e-9));
}

static void add_lists(job *all, kvs_step *step, const kvs_pages *pages, int first_set) {
    const kvs_call *call = all->call;
    for (int i = 0; i < list_count(pages); i++, all->list_count++) {
        kvs_list *list = &all->lists[all->list_count];
        *list = kvs_list_of(pages, &step->queries, i);
        list->step = (int)(step - all->plan->steps);
        list->rows_read = memset(all->rows_read + (size_t)all->list_count * call->view.heads, 0,
                                 call->view.heads * sizeof(int32_t));
        const size_t lane =
            (size_t)(list->queries.first_head - step->queries.first_head) * call->group;
        if (pages->packed) {
            list->exact = step->partials + lane * kvs_partial_floats(call);
            list->light_share = light_share(step->settings) / (float)(pages->count * KVS_RUNS);
        }
        if (step->partials)
            list->partials = step->partials + (first_set + list->split) * set_floats(step) +
                             lane * kvs_partial_floats(call);
    }
}

static void add_phase(job *all, stage own, kvs_task *run, int tasks) {
    all->stages[all->phase_count] = own;
    all->phases[all->phase_count] =
        (kvs_phase){.run = run, .job = &all->stages[all->phase_count], .tasks = tasks};
    all->phase_count++;
}

static void schedule_pinned(job *all) {
    const kvs_plan *plan = all->plan;
    stage own = {all, .round = -1};
    bool merges = false;
    all->list_count = 0;
    for (kvs_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        add_lists(all, step, &step->pinned, 0);
        add_lists(all, step, &step->strays, step->pinned.splits);
        merges |= pinned_sets(step) > 1;
    }
    for (int i = 0; i < all->rounding.wave_count; i++) { /* each of these steps is one list */
        kvs_tile_wave *wave = &all->rounding.waves[i];
        all->phase_count += kvs_rounding_phases(wave, all->phases + all->phase_count);
        own.lists = all->lists + wave->first_step;
        own.tiles = &wave->room;
        add_phase(all, own, attend_list, wave->steps);
    }
    own.lists = all->lists + plan->integer_count;
    own.tiles = NULL;
    add_phase(all, own, attend_list, all->list_count - plan->integer_count);
    if (merges) add_phase(all, own, merge_lanes, plan->step_count * merge_pieces(plan));
}

static void schedule_wave(job *all, const kvs_choice *first, const kvs_choice *end) {
    const kvs_selector *selector = all->plan->selector;
    const kvs_step *last = end[-1].step;
    stage own = {all, first, (int)(end - first), .lists = first->step->lists};
    const int lists = (int)(last->lists - own.lists) + last->candidates.splits;
    if ((own.hook = selector->score)) add_phase(all, own, run_hook, lists);
    if ((own.hook = selector->tally)) add_phase(all, own, run_hook, lists);
    if (selector->cut) add_phase(all, own, cut_head, own.choice_count);
    if ((own.hook = selector->emit)) add_phase(all, own, run_hook, lists);
}

static void schedule_candidates(job *all) {
    const kvs_plan *plan = all->plan;
    stage own = {all, plan->choices, plan->choice_count, .lists = all->lists + all->list_count};
    for (kvs_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        step->lists = all->lists + all->list_count;
        add_lists(all, step, &step->candidates, 1);
    }
    if (own.lists == all->lists + all->list_count) return;
    for (; own.round <= (plan->selector ? plan->selector->more_rounds : 0); own.round++) {
        if (plan->selector && plan->selector->open)
            add_phase(all, own, open_head, plan->choice_count);
        for (int wave = 0, first = 0; plan->selector && first < plan->choice_count;
             first = all->wave_ends[wave++])
            schedule_wave(all, plan->choices + first, plan->choices + all->wave_ends[wave]);
        add_phase(all, own, attend_list, (int)(all->lists + all->list_count - own.lists));
        add_phase(all, own, merge_lanes, plan->step_count * merge_pieces(plan));
    }
}

/* ---- Counters ---- */

/* `list` is the step's first of pinned rows. Returns the next step's. */
static const kvs_list *count_step(const job *all, const kvs_step *step, const kvs_list *list) {
    const kvs_call *call = all->call;
    kvs_counters *counters = &call->context->counters;
    const int heads = call->view.heads;
    const int pinned = list_count(&step->pinned) + list_count(&step->strays);
    if (step->dense_rows < 0) {
        if (!step->queries.first_head) counters->prompt_queries += step->queries.count;
        counters->logits_rounded += list->logits_rounded;
        counters->logits_skipped += list->logits_skipped;
        return list + pinned;
    }
    int32_t own[KVS_MAX_KV_HEADS], *by_head = call->batch.rows_read;
    by_head = memset(by_head ? by_head + (size_t)step->queries.sequence * heads : own, 0,
                     heads * sizeof *own);
    uint64_t rows = 0, recalled = 0, packed = 0;
    for (int i = 0; i < pinned + list_count(&step->candidates); i++) {
        const kvs_list *part = i < pinned ? &list[i] : &step->lists[i - pinned];
        counters->bytes_read += part->summary_bytes;
        for (int head = 0; head < heads; head++) {
            by_head[head] += part->rows_read[head];
            rows += part->rows_read[head];
            if (part->pages != &step->pinned) recalled += part->rows_read[head];
            if (part->pages->packed) packed += part->rows_read[head];
        }
    }
    const uint64_t dense = (uint64_t)step->dense_rows * heads;
    counters->bytes_read += (rows - packed) * kvs_head_row_bytes(&call->view);
    counters->bytes_dense += dense * kvs_head_row_bytes(&call->view);
    counters->decode_steps += step->queries.count;
    if (rows - packed < dense) {
        counters->sparse_steps += step->queries.count;
    } else if (all->plan->policy->lossy) {
        counters->fallbacks[step->fallback] += step->queries.count;
    }
    if (step->layer && step->fallback != KVS_FALLBACK_OVERFLOW) counters->rows_recalled += recalled;
    return list + pinned;
}

kvs_status kvs_run_steps(kvs_plan *plan) {
    kvs_context *context = plan->call->context;
    job all = {.plan = plan, .call = plan->call, .room.call = plan->call};
    kvs_status status = kvs_plan_steps(plan);
    if (status || !plan->step_count) return status;
    split_steps(&all);
    status = kvs_arena_lay_out(context, &context->step_scratch, lay_out, &all);
    if (status) return status;

    schedule_pinned(&all);
    schedule_candidates(&all);
    kvs_run_phases(context, all.phases, all.phase_count);

    const kvs_list *list = all.lists;
    for (int i = 0; i < plan->step_count; i++) list = count_step(&all, &plan->steps[i], list);
    for (int i = 0; i < plan->choice_count && plan->selector->close; i++)
        plan->selector->close(&plan->choices[i]);
    return KVS_OK;
}
