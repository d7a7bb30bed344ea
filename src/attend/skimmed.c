#include "attend/skimmed.h"

#include <math.h>
#include <string.h>

#include "attend/merge.h"
#include "recall/certify.h"

static int head_count(const kvs_skimmed *job) { return job->steps * job->call->view.heads; }

void kvs_skimmed_take(kvs_arena *arena, kvs_skimmed *job) {
    const kvs_call *call = job->call;
    const int heads = head_count(job), skims = kvs_min(heads, call->context->threads);
    KVS_TAKE(arena, job->heads, heads);
    KVS_TAKE(arena, job->unread, job->pages * call->view.heads);
    KVS_TAKE(arena, job->spans, job->pages * call->view.heads);
    KVS_TAKE(arena, job->whole, job->pages * call->view.heads);
    KVS_TAKE(arena, job->tails, kvs_partial_floats(call) * heads * call->group);
    KVS_TAKE(arena, job->lists, heads);
    job->waiting = kvs_arena_take(arena, heads, sizeof(kvs_skim_head *));
    KVS_TAKE(arena, job->skims, skims);
    for (int i = 0; i < skims; i++) {
        kvs_skim skim = {.call = call, .settings = job->settings};
        kvs_skim_take(arena, call, job->most_pages, &skim);
        if (job->skims) job->skims[i] = skim;
    }
}

void kvs_skimmed_open(kvs_skimmed *job, const kvs_list *fixed, const kvs_list *optional) {
    const kvs_call *call = job->call;
    const size_t head_floats = call->group * kvs_partial_floats(call);
    size_t pages_before = 0;
    for (int i = 0; i < head_count(job); i++) {
        const int step = i / call->view.heads, number = i % call->view.heads;
        const kvs_list *pages = &optional[step];
        kvs_skim_head *head = &job->heads[i];
        *head = (kvs_skim_head){.pages = pages,
                                .fixed = fixed ? &fixed[step] : NULL,
                                .number = number,
                                .unread = job->unread + pages_before,
                                .chosen = {.block = pages->block,
                                           .spans = job->spans + pages_before,
                                           .result = pages->result + number * head_floats},
                                .tails = job->tails + i * head_floats,
                                .settled = !pages->count};
        head->chosen.block.first_head = number;
        head->chosen.block.heads = 1;
        for (int page = 0; page < pages->count; page++)
            head->unread[page] = pages->spans[page].visible;
        pages_before += pages->count;
    }
    for (int i = 0; i < kvs_min(head_count(job), call->context->threads); i++)
        job->skims[i].index = job->index;
}

/* ---- Choosing. Each thread takes whole heads, and they share the scans of the last few. ---- */

static void probe(void *argument, int task, int worker) {
    const kvs_skimmed *job = argument;
    kvs_skim_probe(&job->skims[head_count(job) < job->call->context->threads ? task : worker],
                   &job->heads[task]);
}

static void choose_alone(void *argument, int task, int worker) {
    const kvs_skimmed *job = argument;
    kvs_skim *skim = &job->skims[worker];
    kvs_skim_open(skim, job->waiting[task], job->round, &job->ragged->sweeps[worker]);
    for (int piece = 0; piece < kvs_skim_pieces(skim); piece++) kvs_skim_scan(skim, piece);
    kvs_skim_choose(skim, job->round);
}

static void open_shared(void *argument, int task, int worker) {
    const kvs_skimmed *job = argument;
    kvs_skim_open(&job->skims[task], job->waiting[task], job->round, &job->ragged->sweeps[worker]);
}

static void scan_shared(void *argument, int task, int worker) {
    (void)worker;
    const kvs_skim *skim = ((const kvs_skimmed *)argument)->skims;
    for (; task >= kvs_skim_pieces(skim); skim++) task -= kvs_skim_pieces(skim);
    kvs_skim_scan(skim, task);
}

static void choose_shared(void *argument, int task, int worker) {
    (void)worker;
    const kvs_skimmed *job = argument;
    kvs_skim_choose(&job->skims[task], job->round);
}

static void choose(kvs_skimmed *job, int heads) {
    const kvs_context *context = job->call->context;
    const int shared = heads % context->threads;
    kvs_run_tasks(context, heads - shared, choose_alone, job);
    kvs_skimmed rest = *job;
    rest.waiting += heads - shared;
    kvs_run_tasks(context, shared, open_shared, &rest);
    int pieces = 0;
    for (int i = 0; i < shared; i++) pieces += kvs_skim_pieces(&job->skims[i]);
    kvs_run_tasks(context, pieces, scan_shared, &rest);
    kvs_run_tasks(context, shared, choose_shared, &rest);
}

/* ---- Attending ---- */

static bool chose_all(const kvs_skim_head *head) {
    for (int page = 0; page < head->chosen.count; page++) {
        if (head->chosen.spans[page].visible != head->pages->spans[page].visible) return false;
    }
    return head->chosen.count == head->pages->count;
}

/* A step's heads that chose every row share a list, and so are read side by side as under dense. */
static uint64_t attend_whole_heads(const kvs_skimmed *job) {
    const int heads = job->call->view.heads;
    uint8_t *marks = job->whole;
    int lists = 0;
    for (kvs_skim_head *own = job->heads; own < job->heads + head_count(job); own += heads) {
        const size_t pages = own->pages->count;
        int whole_heads = 0;
        for (int i = 0; i < heads; i++) {
            const bool whole = chose_all(&own[i]);
            memset(marks + i * pages, whole, pages);
            whole_heads += whole;
            if (whole) own[i].chosen.count = 0;
        }
        if (!whole_heads) continue;
        kvs_list *shared = &job->lists[lists++];
        *shared = *own->pages;
        shared->chosen = whole_heads < heads ? marks : NULL;
        shared->chosen_stride = pages;
        marks += heads * pages;
    }
    return kvs_ragged_attend(job->ragged, job->lists, lists);
}

/* In two passes, since a shared list writes the results of all its step's heads. */
static uint64_t attend_chosen(const kvs_skimmed *job) {
    const uint64_t rows = attend_whole_heads(job);
    for (int i = 0; i < head_count(job); i++) {
        job->lists[i] = job->heads[i].chosen;
        job->heads[i].chosen.count = 0;
    }
    return rows + kvs_ragged_attend(job->ragged, job->lists, head_count(job));
}

static void check_certificate(const kvs_skimmed *job, kvs_skim_head *head) {
    kvs_counters *counters = &job->call->context->counters;
    const double bound = kvs_certified_bound(job->call, head);
    head->settled = bound <= job->settings->certify;
    if (head->settled) counters->certified_bound = fmax(counters->certified_bound, bound);
}

uint64_t kvs_skimmed_attend(kvs_skimmed *job) {
    kvs_run_tasks(job->call->context, head_count(job), probe, job);
    uint64_t rows = 0;
    for (job->round = KVS_ROUND_HOPEFUL;; job->round++) {
        int waiting = 0;
        bool choosing = false;
        for (kvs_skim_head *head = job->heads; head < job->heads + head_count(job); head++) {
            if (!head->settled && job->round > KVS_ROUND_HOPEFUL) check_certificate(job, head);
            if (head->settled) continue;
            choosing = true;
            if (head->flat) {
                kvs_skim_read_all(job->call, head);
            } else {
                job->waiting[waiting++] = head;
            }
        }
        if (!choosing) break;
        choose(job, waiting);
        rows += attend_chosen(job);
    }
    for (int i = 0; job->index && i < head_count(job); i++)
        job->call->context->counters.bytes_read += job->heads[i].scanned * job->index->entry_bytes;
    return rows;
}

void kvs_skimmed_finish(const kvs_skimmed *job, int step) {
    const kvs_call *call = job->call;
    const kvs_skim_head *first = &job->heads[(size_t)step * call->view.heads];
    const size_t query = first->pages->block.first_query;
    for (int head = 0; head < call->batch.query_heads; head++) {
        const size_t at = head * kvs_partial_floats(call);
        float *result = first->pages->result + at;
        const float lse = kvs_partial_lse(call, result, head);
        if (first->pages->count && !job->settings->certify)
            kvs_partial_add(call, result, first->tails + at);
        kvs_partial_finish(call, result, (int)query, head);
        if (call->lse) call->lse[query * call->batch.query_heads + head] = lse;
    }
}
