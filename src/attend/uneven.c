#include "attend/uneven.h"

#include "attend/merge.h"

void kvs_uneven_take(kvs_arena *arena, kvs_uneven *job) {
    const kvs_call *call = job->call;
    size_t pages = 0;
    for (int head = 0; head < call->view.heads; head++)
        pages += kvs_pages(call, call->head_lengths[head]);
    KVS_TAKE(arena, job->lists, call->view.heads);
    KVS_TAKE(arena, job->spans, pages);
    KVS_TAKE(arena, job->results, call->batch.query_heads * kvs_partial_floats(call));
    kvs_ragged_take(arena, call, &job->ragged);
}

uint64_t kvs_uneven_attend(kvs_uneven *job) {
    const kvs_call *call = job->call;
    kvs_span *span = job->spans;
    for (int head = 0; head < call->view.heads; head++) {
        const int length = call->head_lengths[head];
        kvs_list *list = &job->lists[head];
        *list = (kvs_list){.block = {.length = length,
                                     .queries = 1,
                                     .first_position = length - 1,
                                     .first_head = head,
                                     .heads = 1},
                           .spans = span,
                           .result = job->results + kvs_partial_floats(call) * head * call->group};
        int rows = 0;
        for (int page = 0; page < kvs_pages(call, length); page++) {
            *span = kvs_span_of_page(call, &list->block, page);
            rows += kvs_span_rows(span);
            if (span->visible) span++;
        }
        list->count = (int)(span - list->spans);
        if (call->batch.rows_read) call->batch.rows_read[head] = rows;
    }
    for (int head = 0; head < call->batch.query_heads; head++)
        kvs_partial_clear(call, job->results + head * kvs_partial_floats(call));
    return kvs_ragged_attend(&job->ragged, job->lists, call->view.heads);
}

void kvs_uneven_count(const kvs_call *call, uint64_t rows_read, int tokens, kvs_fallback fallback) {
    if (call->batch.sliding_window) tokens = kvs_min(tokens, call->batch.sliding_window);
    const uint64_t rows_dense = (uint64_t)tokens * call->view.heads;
    kvs_counters *counters = &call->context->counters;
    counters->bytes_read += rows_read * kvs_head_row_bytes(&call->view);
    counters->bytes_dense += rows_dense * kvs_head_row_bytes(&call->view);
    counters->decode_steps++;
    if (rows_read < rows_dense) {
        counters->sparse_steps++;
    } else {
        counters->fallbacks[fallback]++;
    }
}

static void lay_out(kvs_arena *arena, void *job) { kvs_uneven_take(arena, job); }

kvs_status kvs_decode_uneven(const kvs_call *call, int tokens) {
    kvs_uneven job = {.call = call};
    const kvs_status status =
        kvs_arena_lay_out(call->context, &call->context->decode_scratch, lay_out, &job);
    if (status) return status;
    kvs_uneven_count(call, kvs_uneven_attend(&job), tokens, KVS_FALLBACK_SHORT);
    for (int head = 0; head < call->batch.query_heads; head++)
        kvs_partial_finish(call, job.results + head * kvs_partial_floats(call), 0, head);
    return KVS_OK;
}
