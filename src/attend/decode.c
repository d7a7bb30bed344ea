/* A decode step's rows are of two kinds. Fixed rows are always read: all of them under `dense`,
 * and otherwise the oldest page, the newest, and any page that a summary cannot stand for. The
 * other pages are optional, and each KV head chooses among them, or among their rows, once the
 * fixed rows' mass is known. */
#include "attend/decode.h"

#include <string.h>

#include "attend/merge.h"
#include "attend/ragged.h"
#include "attend/skimmed.h"
#include "recall/recall.h"

typedef struct chooser {
    const uint8_t **summaries;
    uint8_t *page_rows;
    float *fixed_mass, *probes, *scores, *weights;
    int *undecided;
} chooser;

typedef struct decode {
    const kvs_call *call;
    const kvs_policy *policy; /* NULL if it reads everything */
    kvs_index *index;
    bool skims;
    int most_queries, steps, most_pages;
    size_t pages;

    kvs_list *fixed, *optional; /* [steps] */
    int *rows;                  /* [steps] visible */
    kvs_span *spans;            /* [2][pages] */
    uint8_t *chosen;
    float *results;
    int *queue;
    chooser *choosers; /* [threads] */
    kvs_ragged ragged;
    kvs_skimmed skimmed;
} decode;

static size_t result_floats(const kvs_call *call) {
    return call->batch.query_heads * kvs_partial_floats(call);
}

static void take_chooser(kvs_arena *arena, const decode *job, chooser *scratch) {
    const size_t pages = kvs_round_up(job->most_pages, KVS_STRIP);
    KVS_TAKE(arena, scratch->summaries, pages + KVS_TILE);
    KVS_TAKE(arena, scratch->page_rows, pages);
    KVS_TAKE(arena, scratch->fixed_mass, job->call->group);
    KVS_TAKE(arena, scratch->probes, KVS_QUAD * kvs_padded(2 * job->call->view.key_width));
    KVS_TAKE(arena, scratch->scores, pages * KVS_QUAD);
    KVS_TAKE(arena, scratch->weights, pages);
    KVS_TAKE(arena, scratch->undecided, pages);
}

static void lay_out(kvs_arena *arena, void *argument) {
    decode *job = argument;
    const kvs_call *call = job->call;
    KVS_TAKE(arena, job->fixed, job->steps);
    KVS_TAKE(arena, job->optional, job->steps);
    KVS_TAKE(arena, job->rows, job->steps);
    KVS_TAKE(arena, job->spans, 2 * job->pages);
    KVS_TAKE(arena, job->chosen, job->pages * call->view.heads);
    KVS_TAKE(arena, job->results, job->steps * result_floats(call));
    KVS_TAKE(arena, job->queue, job->pages);
    KVS_TAKE(arena, job->choosers, call->context->threads);
    for (int i = 0; job->policy && !job->skims && i < call->context->threads; i++) {
        chooser unplaced;
        take_chooser(arena, job, job->choosers ? &job->choosers[i] : &unplaced);
    }
    kvs_ragged_take(arena, call, &job->ragged);
    if (job->skims) kvs_skimmed_take(arena, &job->skimmed);
}

static int steps_of(const decode *job, int sequence) {
    const int queries = kvs_query_count(job->call, sequence);
    return queries <= job->most_queries && !kvs_is_prefill(job->call, sequence) ? queries : 0;
}

static void open_lists(decode *job) {
    const kvs_call *call = job->call;
    size_t pages_before = 0;
    for (int sequence = 0, end = 0, step = 0; sequence < call->batch.sequences; sequence++) {
        end += kvs_query_count(call, sequence);
        for (int left = steps_of(job, sequence); left > 0; left--) {
            const int length = call->batch.lengths[sequence];
            const kvs_list list = {.block = {.sequence = sequence,
                                             .length = length,
                                             .first_query = end - left,
                                             .queries = 1,
                                             .first_position = length - left,
                                             .heads = call->view.heads},
                                   .spans = job->spans + pages_before,
                                   .result = job->results + step * result_floats(call)};
            job->fixed[step] = job->optional[step] = list;
            kvs_list *optional = &job->optional[step++];
            optional->spans += job->pages;
            optional->chosen = job->chosen + pages_before * call->view.heads;
            optional->chosen_stride = kvs_pages(call, length);
            pages_before += optional->chosen_stride;
        }
    }
}

/* Starts a step with every visible row fixed. */
static void list_visible(void *argument, int step, int worker) {
    (void)worker;
    const decode *job = argument;
    const kvs_call *call = job->call;
    kvs_list *list = &job->fixed[step];
    const int pages = kvs_pages(call, list->block.length);
    int rows = 0;
    for (int page = 0; page < pages; page++) {
        const kvs_span span = kvs_span_of_page(call, &list->block, page);
        if (span.visible) list->spans[list->count++] = span;
        rows += kvs_span_rows(&span);
    }
    job->rows[step] = rows;
    for (int head = 0; head < call->batch.query_heads; head++)
        kvs_partial_clear(call, list->result + head * kvs_partial_floats(call));
}

static bool is_short(const decode *job, int step) {
    const int page_rows = kvs_min(KVS_TILE, job->call->view.block_tokens);
    return job->rows[step] <= kvs_whole_rows(&job->policy->settings, page_rows);
}

/* Codes are too large a share of quantised rows or of small blocks to be sure of a gain, and no MLA
 * model has been through the quality gate. */
static bool suits_auto(const kvs_view *view) {
    return !kvs_is_quantised(view->key_type) && !kvs_is_quantised(view->value_type) &&
           view->block_tokens >= KVS_TILE && !kvs_value_is_in_key(view);
}

/* A summary stands for a page only if the query sees all of it, unbiased. */
static bool is_whole(const kvs_index *index, const kvs_span *span) {
    return span->plain && span->visible == kvs_low_bits(index->block_tokens - span->token);
}

static int page_number(const kvs_index *index, const kvs_span *span) {
    return kvs_index_page(index, span->block, span->token);
}

static void span_ages(const kvs_index *index, const kvs_span *span, uint32_t *oldest,
                      uint32_t *newest) {
    if (is_whole(index, span)) {
        const kvs_page *page = &index->pages[page_number(index, span)];
        *oldest = kvs_index_age(index, page->oldest);
        *newest = kvs_index_age(index, page->newest);
        return;
    }
    const uint32_t *stamps =
        index->stamps + (size_t)span->block * index->block_tokens + span->token;
    *oldest = 0;
    *newest = UINT32_MAX;
    for (uint64_t rows = span->visible; rows; rows &= rows - 1) {
        const uint32_t age = kvs_index_age(index, stamps[__builtin_ctzll(rows)]);
        if (age > *oldest) *oldest = age;
        if (age < *newest) *newest = age;
    }
}

/* Under a mask, rows may lie in any order, and only the stamps tell which came first and last. */
static void find_ends(const kvs_index *index, const kvs_list *list, int *first, int *last) {
    uint32_t greatest = 0, least = UINT32_MAX;
    for (int i = 0; i < list->count; i++) {
        uint32_t oldest, newest;
        span_ages(index, &list->spans[i], &oldest, &newest);
        if (oldest > greatest) {
            greatest = oldest;
            *first = i;
        }
        if (newest <= least) {
            least = newest;
            *last = i;
        }
    }
}

static void split_off_optional(const decode *job, int step) {
    const kvs_index *index = job->index;
    kvs_list *fixed = &job->fixed[step], *optional = &job->optional[step];
    int first = 0, last = fixed->count - 1, kept = 0;
    if (job->call->batch.mask) find_ends(index, fixed, &first, &last);
    for (int i = 0; i < fixed->count; i++) {
        const kvs_span span = fixed->spans[i];
        if (i != first && i != last && is_whole(index, &span) &&
            index->pages[page_number(index, &span)].state == KVS_PAGE_READY) {
            optional->spans[optional->count++] = span;
        } else {
            fixed->spans[kept++] = span;
        }
    }
    fixed->count = kept;
}

static kvs_status list_optional(const decode *job, uint64_t *bytes_read) {
    kvs_context *context = job->call->context;
    kvs_index *index = job->index;
    int queued = 0;
    for (int step = 0; step < job->steps; step++) {
        if (is_short(job, step)) continue;
        const kvs_status status =
            kvs_index_bind(context, index, &job->call->view, job->policy->recall->summary);
        if (status) return status;
        const kvs_list *list = &job->fixed[step];
        for (const kvs_span *span = list->spans; span < list->spans + list->count; span++) {
            const int page = page_number(index, span);
            if (is_whole(index, span) && kvs_index_queue(context, index, page))
                job->queue[queued++] = page;
        }
    }
    const kvs_status status = kvs_index_refresh(context, index, job->queue, queued, bytes_read);
    for (int step = 0; !status && step < job->steps; step++) {
        if (!is_short(job, step)) split_off_optional(job, step);
    }
    return status;
}

static void choose_pages(void *argument, int task, int worker) {
    const decode *job = argument;
    const kvs_call *call = job->call;
    const int step = task / call->view.heads, head = task % call->view.heads;
    const kvs_list *list = &job->optional[step];
    const chooser *scratch = &job->choosers[worker];
    if (!list->count) return;

    int fixed_rows = job->rows[step];
    for (int i = 0; i < list->count; i++) {
        const kvs_span *span = &list->spans[i];
        scratch->summaries[i] = kvs_index_entry(job->index, head, page_number(job->index, span));
        scratch->page_rows[i] = (uint8_t)kvs_span_rows(span);
        fixed_rows -= scratch->page_rows[i];
    }
    for (int i = list->count; i < list->count + KVS_TILE; i++)
        scratch->summaries[i] = scratch->summaries[i - 1];
    for (int i = 0; i < call->group; i++) {
        const int query_head = head * call->group + i;
        scratch->fixed_mass[i] =
            kvs_partial_lse(call, list->result + query_head * kvs_partial_floats(call), query_head);
    }
    job->policy->recall->choose(
        &(kvs_choice){.kernels = call->kernels,
                      .settings = &job->policy->settings,
                      .group = call->group,
                      .width = call->view.key_width,
                      .queries = kvs_query(call, list->block.first_query, head * call->group),
                      .query_stride = call->batch.query_head_stride,
                      .scale = call->batch.scale,
                      .softcap = call->batch.softcap,
                      .fixed_rows = fixed_rows,
                      .fixed_mass = scratch->fixed_mass,
                      .pages = list->count,
                      .summaries = scratch->summaries,
                      .page_rows = scratch->page_rows,
                      .chosen = list->chosen + head * list->chosen_stride,
                      .probes = scratch->probes,
                      .scores = scratch->scores,
                      .weights = scratch->weights,
                      .undecided = scratch->undecided});
}

static int rows_read_by(const decode *job, int step, int head) {
    const kvs_list *optional = &job->optional[step];
    int rows = job->rows[step];
    if (job->skims)
        return rows - job->skimmed.heads[step * optional->block.heads + head].unread_rows;
    for (int i = 0; i < optional->count; i++) {
        if (!optional->chosen[head * optional->chosen_stride + i])
            rows -= kvs_span_rows(&optional->spans[i]);
    }
    return rows;
}

static void finish_step(void *argument, int step, int worker) {
    (void)worker;
    const decode *job = argument;
    const kvs_list *list = &job->fixed[step];
    const bool is_last = step + 1 == job->steps || list[1].block.sequence != list->block.sequence;
    int32_t *rows_read = is_last ? job->call->batch.rows_read : NULL;
    for (int head = 0; rows_read && head < list->block.heads; head++)
        rows_read[(size_t)list->block.sequence * list->block.heads + head] =
            rows_read_by(job, step, head);
    if (job->skims) kvs_skimmed_finish(&job->skimmed, step);
    for (int head = 0; !job->skims && head < job->call->batch.query_heads; head++)
        kvs_partial_finish(job->call, list->result + head * kvs_partial_floats(job->call),
                           list->block.first_query, head);
}

static bool skipped_a_row(const decode *job, int step) {
    for (int head = 0; head < job->call->view.heads; head++) {
        if (rows_read_by(job, step, head) < job->rows[step]) return true;
    }
    return false;
}

static void count(const decode *job, uint64_t rows_read, uint64_t bytes_summarized) {
    const kvs_view *view = &job->call->view;
    kvs_counters *counters = &job->call->context->counters;
    const uint64_t row_bytes = kvs_head_row_bytes(view);
    counters->bytes_read += rows_read * row_bytes + bytes_summarized;
    counters->bytes_summarized += bytes_summarized;
    counters->decode_steps += job->steps;
    for (int step = 0; step < job->steps; step++) {
        const kvs_list *optional = &job->optional[step];
        counters->bytes_dense += row_bytes * job->rows[step] * view->heads;
        if (job->index && !job->skims)
            counters->bytes_read += job->index->entry_bytes * optional->count * view->heads;
        if (!job->policy) continue;
        if (skipped_a_row(job, step)) {
            counters->sparse_steps++;
        } else {
            counters->fallbacks[optional->count       ? KVS_FALLBACK_FLAT
                                : is_short(job, step) ? KVS_FALLBACK_SHORT
                                : job->index          ? KVS_FALLBACK_NO_PAGES
                                                      : KVS_FALLBACK_NO_INDEX]++;
        }
    }
}

/* Returns the rows read, summed over KV heads. */
static uint64_t attend_optional(decode *job) {
    bool choosing = false;
    for (int step = 0; step < job->steps; step++) choosing |= job->optional[step].count > 0;
    job->skims &= choosing;
    if (!choosing) return 0;
    if (job->skims) {
        kvs_skimmed_open(&job->skimmed, job->fixed, job->optional);
        return kvs_skimmed_attend(&job->skimmed);
    }
    kvs_run_tasks(job->call->context, job->steps * job->call->view.heads, choose_pages, job);
    return kvs_ragged_attend(&job->ragged, job->optional, job->steps);
}

kvs_status kvs_decode(const kvs_call *call, const kvs_policy *policy, kvs_index *index) {
    kvs_context *context = call->context;
    if (policy && policy->settings.least_rows && !suits_auto(&call->view)) index = NULL;
    decode job = {.call = call,
                  .policy = policy && policy->recall ? policy : NULL,
                  .index = index,
                  .most_queries = kvs_most_step_queries(policy, index)};
    for (int sequence = 0; sequence < call->batch.sequences; sequence++) {
        const int steps = steps_of(&job, sequence);
        const int pages = steps ? kvs_pages(call, call->batch.lengths[sequence]) : 0;
        job.steps += steps;
        job.pages += (size_t)steps * pages;
        job.most_pages = kvs_max(job.most_pages, pages);
    }
    if (!job.steps) return KVS_OK;
    job.skims = job.policy && !policy->recall->choose && index;
    if (job.skims)
        job.skimmed = (kvs_skimmed){.call = call,
                                    .settings = &policy->settings,
                                    .index = index,
                                    .ragged = &job.ragged,
                                    .steps = job.steps,
                                    .most_pages = job.most_pages,
                                    .pages = job.pages};
    kvs_status status = kvs_arena_lay_out(context, &context->decode_scratch, lay_out, &job);
    if (status) return status;
    open_lists(&job);
    kvs_run_tasks(context, job.steps, list_visible, &job);

    uint64_t index_bytes = 0;
    if (job.policy && index) status = list_optional(&job, &index_bytes);
    if (status) return status;
    uint64_t rows_read = kvs_ragged_attend(&job.ragged, job.fixed, job.steps);
    rows_read += attend_optional(&job);
    kvs_run_tasks(context, job.steps, finish_step, &job);
    count(&job, rows_read, index_bytes);
    return KVS_OK;
}
