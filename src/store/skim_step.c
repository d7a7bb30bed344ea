/* A decode step under recall=skim: the kept rows, and then skim over the archive's other rows. */
#include <string.h>

#include "attend/skimmed.h"
#include "attend/uneven.h"
#include "store/store.h"

typedef struct step {
    kvs_call call;  /* its view is the kept rows, and then the archive's */
    kvs_call filed; /* always the archive's */
    kvs_layer *layer;
    int pages;

    kvs_uneven kept;
    uint64_t *held; /* [heads][pages] the rows that are among the kept */
    int *queue;
    kvs_list coded;  /* the pages that have codes */
    kvs_span *spans; /* [heads][pages] for the rest */
    kvs_skimmed skimmed;
} step;

static void lay_out(kvs_arena *arena, void *argument) {
    step *job = argument;
    const size_t head_pages = (size_t)job->call.view.heads * job->pages;
    kvs_uneven_take(arena, &job->kept);
    KVS_TAKE(arena, job->held, head_pages);
    KVS_TAKE(arena, job->queue, job->pages);
    KVS_TAKE(arena, job->coded.spans, job->pages);
    KVS_TAKE(arena, job->spans, head_pages);
    kvs_skimmed_take(arena, &job->skimmed);
}

static int page_of(const step *job, const kvs_span *span) {
    return kvs_index_page(job->layer->index, span->block, span->token);
}

static kvs_span span_of(const step *job, int page) {
    const int size = job->filed.view.block_tokens, block_pages = job->layer->index->block_pages;
    const int window = job->call.batch.sliding_window;
    kvs_span span = {
        .block = page / block_pages, .token = page % block_pages * KVS_TILE, .plain = true};
    span.position = span.block * size + span.token;
    span.visible = kvs_low_bits(kvs_min(size - span.token, job->layer->archived - span.position));
    if (window)
        span.visible &= ~kvs_low_bits(kvs_max(job->layer->tokens - window - span.position, 0));
    return span;
}

/* Codes stand for a page only if the archive has all of it, and all is in the window. */
static bool is_whole(const step *job, const kvs_span *span) {
    return span->visible == kvs_low_bits(job->filed.view.block_tokens - span->token);
}

static kvs_status refresh_codes(const step *job) {
    kvs_context *context = job->call.context;
    kvs_index *index = job->layer->index;
    kvs_status status = kvs_index_bind(context, index, &job->filed.view, KVS_SUMMARY_CODES);
    int queued = 0;
    for (int page = 0; !status && page < job->pages; page++) {
        const kvs_span span = span_of(job, page);
        if (is_whole(job, &span) && kvs_index_queue(context, index, page))
            job->queue[queued++] = page;
    }
    uint64_t bytes = 0;
    if (!status) status = kvs_index_refresh(context, index, job->queue, queued, &bytes);
    context->counters.bytes_read += bytes;
    context->counters.bytes_summarized += bytes;
    return status;
}

static void mark_held(const step *job) {
    const kvs_layer *layer = job->layer;
    const int size = job->filed.view.block_tokens;
    memset(job->held, 0, sizeof *job->held * job->call.view.heads * job->pages);
    for (int head = 0; head < job->call.view.heads; head++) {
        const int32_t *tokens = kvs_packed_at(&layer->rows, KVS_PART_POSITIONS, head, 0);
        uint64_t *held = job->held + (size_t)head * job->pages;
        for (int row = 0; row < layer->rows.lengths[head] && tokens[row] < layer->archived; row++) {
            const int token = tokens[row] % size;
            held[kvs_index_page(layer->index, tokens[row] / size, token)] |= UINT64_C(1)
                                                                             << token % KVS_TILE;
        }
    }
}

/* Lists the pages with codes, and attends what is not yet read of the others. */
static uint64_t attend_uncoded(step *job) {
    const int heads = job->call.view.heads;
    int32_t *rows_read = job->call.batch.rows_read;
    kvs_list *lists = job->kept.lists;
    for (int head = 0; head < heads; head++) {
        lists[head].spans = job->spans + (size_t)head * job->pages;
        lists[head].count = 0;
    }
    for (int page = 0; page < job->pages; page++) {
        const kvs_span span = span_of(job, page);
        const bool coded =
            is_whole(job, &span) && job->layer->index->pages[page].state == KVS_PAGE_READY;
        if (coded) job->coded.spans[job->coded.count++] = span;
        for (int head = 0; head < heads; head++) {
            kvs_span own = span;
            own.visible &= ~job->held[(size_t)head * job->pages + page];
            if (rows_read) rows_read[head] += kvs_span_rows(&own);
            if (!coded && own.visible) lists[head].spans[lists[head].count++] = own;
        }
    }
    return kvs_ragged_attend(&job->kept.ragged, lists, heads);
}

static uint64_t attend_coded(step *job) {
    const int heads = job->call.view.heads;
    job->coded.block = (kvs_block){.length = job->layer->tokens, .queries = 1, .heads = heads};
    job->coded.result = job->kept.results;
    kvs_skimmed_open(&job->skimmed, NULL, &job->coded);
    for (int head = 0; head < heads; head++) {
        for (int i = 0; i < job->coded.count; i++)
            job->skimmed.heads[head].unread[i] &=
                ~job->held[(size_t)head * job->pages + page_of(job, &job->coded.spans[i])];
    }
    const uint64_t rows = kvs_skimmed_attend(&job->skimmed);
    for (int head = 0; job->call.batch.rows_read && head < heads; head++)
        job->call.batch.rows_read[head] -= job->skimmed.heads[head].unread_rows;
    return rows;
}

static kvs_status open_index(step *job) {
    kvs_layer *layer = job->layer;
    const int size = job->filed.view.block_tokens, blocks = kvs_divide_up(layer->archived, size);
    if (layer->index && layer->index->blocks >= blocks) return KVS_OK;
    kvs_forget_index(layer);
    /* With room to grow, since a new index codes every page again. */
    return kvs_index_create(job->call.context, blocks + blocks / 4, size, &layer->index);
}

kvs_status kvs_skim_step(const kvs_call *call, kvs_store *store, int number) {
    kvs_context *context = call->context;
    step job = {.call = *call, .filed = *call, .layer = &store->layers[number]};
    job.filed.view = kvs_archive_view(&store->archive, number, &job.layer->rows);
    job.pages = kvs_pages(&job.filed, job.layer->archived);
    job.kept.call = &job.call;
    kvs_status status = open_index(&job);
    job.skimmed = (kvs_skimmed){.call = &job.filed,
                                .settings = &store->policy.settings,
                                .index = job.layer->index,
                                .ragged = &job.kept.ragged,
                                .steps = 1,
                                .most_pages = job.pages,
                                .pages = job.pages};
    if (!status) status = kvs_arena_lay_out(context, &context->decode_scratch, lay_out, &job);
    if (!status) status = refresh_codes(&job);
    if (status) return status;

    const uint64_t kept = kvs_uneven_attend(&job.kept);
    mark_held(&job);
    job.call.view = job.filed.view;
    uint64_t recalled = attend_uncoded(&job);
    recalled += attend_coded(&job);
    kvs_skimmed_finish(&job.skimmed, 0);
    context->counters.rows_recalled += recalled;
    kvs_uneven_count(call, kept + recalled, job.layer->tokens, KVS_FALLBACK_FLAT);
    return KVS_OK;
}
