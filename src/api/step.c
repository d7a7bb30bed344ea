/* Runs a call's steps: deals their pages to work lists, and goes through the phases in one fork. */
#include "api/step.h"

#include <string.h>

#include "attend/flash.h"
#include "base/phases.h"

/* A selector's scratch grows with the pages, so steps take it in waves: about this many pages times
 * query heads for each thread, which is 1 MiB of skim's weights. */
enum { WAVE_WORK = 4096, ROUND_PHASES = 6 };

/* What a phase works on. */
typedef struct stage {
    const struct job *job;
    kvs_step *steps;
    int step_count;
    kvs_list *lists;
    int list_count;
    int round; /* -1 for the pinned rows */
    void (*hook)(kvs_step *step, kvs_list *list);
} stage;

typedef struct job {
    const kvs_plan *plan;
    const kvs_call *call;
    int waves, list_count, phase_count;
    kvs_flash_room room;

    kvs_flash *flashes;
    kvs_list *lists;    /* of all pinned rows, and then of all candidates */
    int32_t *rows_read; /* [lists][KV heads] */
    stage *stages;
    kvs_phase *phases;
} job;

static int lanes_of(const kvs_step *step) {
    return step->queries.count * step->queries.heads * step->call->group;
}

static size_t set_floats(const kvs_step *step) {
    return kvs_padded(lanes_of(step) * (int)kvs_partial_floats(step->call));
}

static int pinned_sets(const kvs_step *step) { return step->pinned.splits + step->strays.splits; }

static int wave_end(const job *all, int first, int64_t *pages) {
    const kvs_step *steps = all->plan->steps;
    const int64_t most =
        (int64_t)WAVE_WORK * all->call->context->threads / all->call->batch.query_heads;
    int end = first;
    for (*pages = 0; end < all->plan->step_count; *pages += steps[end++].candidates.count) {
        if (*pages && *pages + steps[end].candidates.count > most) break;
    }
    return end;
}

/* ---- Memory ---- */

static void split_steps(job *all) {
    const kvs_plan *plan = all->plan;
    int64_t pinned = 0, wave_pages = 0;
    for (int i = plan->prefill_count; i < plan->step_count; i++)
        pinned += plan->steps[i].pinned.count;
    for (int i = 0, end = 0; i < plan->step_count; i++) {
        kvs_step *step = &plan->steps[i];
        if (i == end) end = wave_end(all, i, &wave_pages), all->waves++;
        if (i < plan->prefill_count)
            kvs_split_prefill(all->call, plan->prefill_count, &step->pinned);
        if (i >= plan->prefill_count) kvs_split_decode(all->call, pinned, true, &step->pinned);
        if (step->strays.count) kvs_split_decode(all->call, pinned, true, &step->strays);
        if (step->candidates.count)
            kvs_split_decode(all->call, wave_pages, false, &step->candidates);
        all->list_count += step->pinned.splits * step->pinned.groups +
                           step->strays.splits * step->strays.groups + step->candidates.splits;
        kvs_flash_make_room(all->call, &step->queries, &all->room);
    }
}

static void take_masks(kvs_arena *arena, kvs_pages *pages) {
    if (pages->count)
        KVS_TAKE(arena, pages->masks,
                 (size_t)pages->splits * pages->view->heads * kvs_split_capacity(pages));
}

static void lay_out(kvs_arena *arena, void *argument) {
    job *all = argument;
    const kvs_plan *plan = all->plan;
    const kvs_selector *selector = plan->selector;
    const size_t phases =
        2 + (selector ? (size_t)all->waves * (1 + selector->more_rounds) * ROUND_PHASES : 0);
    all->flashes = kvs_flash_take(arena, all->call, all->room);
    KVS_TAKE(arena, all->lists, all->list_count);
    KVS_TAKE(arena, all->rows_read, (size_t)all->list_count * all->call->view.heads);
    KVS_TAKE(arena, all->stages, phases);
    KVS_TAKE(arena, all->phases, phases);
    for (kvs_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        const int sets = kvs_max(pinned_sets(step), 1 + step->candidates.splits);
        if (sets > 1) KVS_TAKE(arena, step->partials, sets * set_floats(step));
        if (step->pinned.items && all->call->head_lengths) take_masks(arena, &step->pinned);
        take_masks(arena, &step->strays);
        take_masks(arena, &step->candidates);
    }
    const size_t shared = arena->used;
    size_t most = shared;
    for (int i = 0, end = 0; selector && selector->take && i < plan->step_count; i++) {
        if (i == end) end = wave_end(all, i, &(int64_t){0}), arena->used = shared;
        if (plan->steps[i].candidates.count) selector->take(arena, &plan->steps[i]);
        if (arena->used > most) most = arena->used;
    }
    arena->used = most;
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
            masks[i] = list->pages == &step->strays
                           ? kvs_rows_on_offer(step, &item, head)
                           : item.rows & kvs_low_bits(kvs_max(query.length - item.position, 0)) &
                                 ~kvs_low_bits(kvs_max(oldest - item.position, 0));
        }
    }
}

static void attend_list(void *argument, int task, int worker) {
    const stage *own = argument;
    const kvs_plan *plan = own->job->plan;
    kvs_list *list = &own->lists[task];
    kvs_step *step = &plan->steps[list->step];
    const int lanes = list->queries.count * list->queries.heads * plan->call->group;
    for (int lane = 0; list->partials && lane < lanes; lane++)
        kvs_partial_clear(list->partials + lane * kvs_partial_floats(plan->call));
    if (own->round < 0 && list->pages->masks) mask_pinned(step, list);
    if (own->hook) own->hook(step, list);
    kvs_flash_attend(&own->job->flashes[worker], list);
}

static void run_hook(void *argument, int task, int worker) {
    (void)worker;
    const stage *own = argument;
    own->hook(&own->job->plan->steps[own->lists[task].step], &own->lists[task]);
}

static void open_head(void *argument, int task, int worker) {
    (void)worker;
    const stage *own = argument;
    const int heads = own->job->call->view.heads;
    kvs_step *step = &own->steps[task / heads];
    if (step->candidates.count) own->job->plan->selector->open(step, task % heads, own->round);
}

static void cut_head(void *argument, int task, int worker) {
    (void)worker;
    const stage *own = argument;
    const int heads = own->job->call->view.heads;
    kvs_step *step = &own->steps[task / heads];
    if (step->candidates.count) own->job->plan->selector->cut(step, task % heads);
}

static int merge_pieces(const stage *own) {
    return kvs_min(kvs_divide_up(own->job->call->context->threads, own->step_count),
                   lanes_of(own->steps));
}

static void merge_lanes(void *argument, int task, int worker) {
    (void)worker;
    const stage *own = argument;
    const kvs_call *call = own->job->call;
    const int pieces = merge_pieces(own), piece = task % pieces;
    const kvs_step *step = &own->steps[task / pieces];
    const bool pinned = own->round < 0, finishes = pinned == !step->candidates.count;
    const int sets = pinned ? pinned_sets(step) : 1 + step->candidates.splits;
    if (sets == 1) return;
    for (int lane = lanes_of(step) * piece / pieces; lane < lanes_of(step) * (piece + 1) / pieces;
         lane++) {
        float *total = step->partials + lane * kvs_partial_floats(call);
        for (int set = 1; set < sets; set++)
            kvs_partial_add(call, total, total + set * set_floats(step));
        if (finishes) kvs_partial_finish(call, total, &step->queries, lane);
    }
}

/* ---- The schedule ---- */

static void add_lists(job *all, kvs_step *step, const kvs_pages *pages, int first_set) {
    const kvs_call *call = all->call;
    for (int i = 0; i < pages->splits * pages->groups; i++, all->list_count++) {
        kvs_list *list = &all->lists[all->list_count];
        *list = kvs_list_of(pages, &step->queries, i);
        list->step = (int)(step - all->plan->steps);
        list->rows_read = memset(all->rows_read + (size_t)all->list_count * call->view.heads, 0,
                                 call->view.heads * sizeof(int32_t));
        const size_t lane =
            (size_t)(list->queries.first_head - step->queries.first_head) * call->group;
        if (step->partials)
            list->partials = step->partials + (first_set + list->split) * set_floats(step) +
                             lane * kvs_partial_floats(call);
    }
}

static void add_phase(job *all, stage own, kvs_task *run, int tasks,
                      void (*hook)(kvs_step *, kvs_list *)) {
    own.hook = hook;
    all->stages[all->phase_count] = own;
    all->phases[all->phase_count] =
        (kvs_phase){.run = run, .job = &all->stages[all->phase_count], .tasks = tasks};
    all->phase_count++;
}

static void schedule_pinned(job *all) {
    const kvs_plan *plan = all->plan;
    bool merges = false;
    all->list_count = 0;
    for (kvs_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        add_lists(all, step, &step->pinned, 0);
        add_lists(all, step, &step->strays, step->pinned.splits);
        merges |= pinned_sets(step) > 1;
    }
    const stage own = {all,        plan->steps,     plan->step_count,
                       all->lists, all->list_count, .round = -1};
    add_phase(all, own, attend_list, own.list_count, NULL);
    if (merges) add_phase(all, own, merge_lanes, own.step_count * merge_pieces(&own), NULL);
}

static void schedule_wave(job *all, int first, int end) {
    const kvs_selector *selector = all->plan->selector;
    stage own = {all, all->plan->steps + first, end - first, .lists = all->lists + all->list_count};
    for (kvs_step *step = own.steps; step < own.steps + own.step_count; step++) {
        step->lists = all->lists + all->list_count;
        add_lists(all, step, &step->candidates, 1);
        own.list_count += step->candidates.splits;
    }
    const int heads = own.step_count * all->call->view.heads;
    for (; own.list_count && own.round <= selector->more_rounds; own.round++) {
        if (selector->open) add_phase(all, own, open_head, heads, NULL);
        if (selector->score) add_phase(all, own, run_hook, own.list_count, selector->score);
        if (selector->tally) add_phase(all, own, run_hook, own.list_count, selector->tally);
        if (selector->cut) add_phase(all, own, cut_head, heads, NULL);
        add_phase(all, own, attend_list, own.list_count, selector->emit);
        add_phase(all, own, merge_lanes, own.step_count * merge_pieces(&own), NULL);
    }
}

/* ---- Counters ---- */

/* `list` is the step's first of pinned rows. Returns the next step's. */
static const kvs_list *count_step(const job *all, const kvs_step *step, const kvs_list *list) {
    const kvs_call *call = all->call;
    kvs_counters *counters = &call->context->counters;
    const int heads = call->view.heads;
    const int pinned =
        step->pinned.splits * step->pinned.groups + step->strays.splits * step->strays.groups;
    if (step->dense_rows < 0) {
        if (!step->queries.first_head) counters->prompt_queries += step->queries.count;
        return list + pinned;
    }
    int32_t own[KVS_MAX_KV_HEADS], *by_head = call->batch.rows_read;
    by_head = memset(by_head ? by_head + (size_t)step->queries.sequence * heads : own, 0,
                     heads * sizeof *own);
    uint64_t rows = 0, recalled = 0;
    for (int i = 0; i < pinned + step->candidates.splits; i++) {
        const kvs_list *part = i < pinned ? &list[i] : &step->lists[i - pinned];
        counters->bytes_read += part->summary_bytes;
        for (int head = 0; head < heads; head++) {
            by_head[head] += part->rows_read[head];
            rows += part->rows_read[head];
            if (part->pages != &step->pinned) recalled += part->rows_read[head];
        }
    }
    const uint64_t dense = (uint64_t)step->dense_rows * heads;
    counters->bytes_read += rows * kvs_head_row_bytes(&call->view);
    counters->bytes_dense += dense * kvs_head_row_bytes(&call->view);
    counters->decode_steps++;
    counters->sparse_steps += rows < dense;
    counters->fallbacks[step->fallback] += rows == dense && all->plan->policy->lossy;
    if (step->layer && step->fallback != KVS_FALLBACK_OVERFLOW) counters->rows_recalled += recalled;
    return list + pinned;
}

kvs_status kvs_run_steps(kvs_plan *plan) {
    kvs_context *context = plan->call->context;
    job all = {.plan = plan, .call = plan->call};
    kvs_status status = kvs_plan_steps(plan);
    if (status || !plan->step_count) return status;
    split_steps(&all);
    status = kvs_arena_lay_out(context, &context->step_scratch, lay_out, &all);
    if (status) return status;

    schedule_pinned(&all);
    for (int first = 0, end; plan->selector && first < plan->step_count; first = end)
        schedule_wave(&all, first, end = wave_end(&all, first, &(int64_t){0}));
    kvs_run_phases(context, all.phases, all.phase_count);

    const kvs_list *list = all.lists;
    for (kvs_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        list = count_step(&all, step, list);
        if (step->candidates.count && plan->selector->close) plan->selector->close(step);
    }
    return KVS_OK;
}
