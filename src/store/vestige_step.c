/* A decode step under vestige: one softmax over the kept, the open and the recalled rows. */
#include <string.h>

#include "attend/merge.h"
#include "attend/ragged.h"
#include "store/store.h"

typedef struct step {
    kvs_call call; /* its view is the packed rows, and then the closed ones */
    kvs_store *store;
    int number;
    kvs_layer *layer;
    kvs_vestige *state;
    bool filed; /* archived rows are only in the file */
    kvs_view closed;

    kvs_list list;
    kvs_ragged ragged;
    kvs_probes probes;
    kvs_tile_scratch *workers;
    kvs_calibrator calibrator; /* if it has a state */
} step;

static void lay_out(kvs_arena *arena, void *argument) {
    step *job = argument;
    const kvs_call *call = &job->call;
    const kvs_sketch *sketch = &job->state->sketch;
    const int heads = call->batch.query_heads, tokens = job->layer->tokens;
    /* The file's blocks cut some pages in two. */
    KVS_TAKE(arena, job->list.spans, tokens / KVS_TILE + tokens / job->closed.block_tokens + 2);
    KVS_TAKE(arena, job->list.result, heads * kvs_partial_floats(call));
    kvs_ragged_take(arena, call, &job->ragged);
    kvs_probes_take(arena, call->kernels, sketch, heads, &job->probes);
    job->workers = kvs_tile_scratch_take(arena, call->context, kvs_code_width(sketch));
    if (job->calibrator.state) kvs_calibrator_take(arena, &job->calibrator);
}

/* Lists the slots first + i, for each bit i. */
static void list_rows(step *job, int first, uint64_t bits) {
    const int size = job->call.view.block_tokens;
    while (bits) {
        const int room = size - first % size;
        const kvs_span span = {.visible = bits & kvs_low_bits(room),
                               .position = first,
                               .block = first / size,
                               .token = first % size,
                               .plain = true};
        if (span.visible) job->list.spans[job->list.count++] = span;
        bits = room < KVS_TILE ? bits >> room : 0;
        first += room;
    }
}

static int attend_listed(step *job) {
    const int rows = (int)kvs_ragged_attend(&job->ragged, &job->list, 1);
    job->list.count = 0;
    return rows;
}

static int attend_kept(step *job) {
    const int length = job->layer->rows.lengths[0], masked = job->filed ? 0 : job->state->closed;
    for (int first = 0; first < length; first += KVS_TILE)
        list_rows(job, first,
                  first < masked ? job->state->kept[first / KVS_TILE]
                                 : kvs_low_bits(length - first));
    return attend_listed(job);
}

/* Fills in `recalled`, with every archived row if too many fire. Returns how many fired. */
static int trigger(const step *job) {
    const kvs_call *call = &job->call;
    const kvs_vestige *state = job->state;
    kvs_panels_fill(&job->probes.queries, call->batch.queries,
                    call->batch.query_head_stride / sizeof(float), call->batch.scale);
    kvs_probes_project(&state->sketch, &job->probes);
    for (int head = 0; head < call->batch.query_heads; head++)
        job->probes.limits[head] =
            job->list.result[head * kvs_partial_floats(call) + KVS_PARTIAL_MAX];
    const int fired = kvs_sketch_scan(call->context, &state->sketch, &job->probes, job->workers,
                                      state->closed, state->kept, state->recalled);
    for (int i = 0; fired > job->store->policy.settings.limit && i < state->closed / KVS_TILE; i++)
        state->recalled[i] = ~state->kept[i];
    return fired;
}

static void request(const step *job, int first, int end, const uint64_t *wanted) {
    if (job->filed)
        kvs_archive_request(&job->store->archive, job->number, &job->layer->rows, first, end,
                            wanted);
}

static int attend_recalled(step *job, bool overflows) {
    request(job, 0, job->state->closed, overflows ? NULL : job->state->recalled);
    job->call.view = job->closed;
    for (int first = 0; first < job->state->closed; first += KVS_TILE)
        list_rows(job, first, job->state->recalled[first / KVS_TILE]);
    return attend_listed(job);
}

/* Returns the rows that it read. */
static int calibrate(step *job) {
    kvs_vestige *state = job->state;
    if (state->calibration.count < state->calibration.wanted) {
        kvs_calibration_sample(&state->calibration, &state->sketch, &job->call.batch);
        return 0;
    }
    int first, end;
    kvs_calibrator_reads(&job->calibrator, &first, &end);
    request(job, first, end, NULL);
    state->calibrated = kvs_calibrator_run(&job->calibrator);
    if (state->calibrated) kvs_owned_free(&state->calibration_memory);
    return end - first;
}

static void count(const step *job, int attended, int fired, int calibrated) {
    kvs_counters *counters = &job->call.context->counters;
    const kvs_vestige *state = job->state;
    const uint64_t row_bytes = kvs_head_row_bytes(&job->closed);
    counters->decode_steps++;
    counters->bytes_dense += row_bytes * job->layer->tokens;
    counters->bytes_read += row_bytes * attended + row_bytes * calibrated;
    counters->bytes_summarized += row_bytes * calibrated;
    if (state->sketch.rank)
        counters->bytes_read += kvs_sketch_row_bytes(&state->sketch) * state->closed;
    if (job->call.batch.rows_read) job->call.batch.rows_read[0] = attended;
    if (fired > job->store->policy.settings.limit) {
        counters->fallbacks[KVS_FALLBACK_OVERFLOW]++;
        return;
    }
    counters->rows_recalled += fired;
    if (attended < job->layer->tokens) {
        counters->sparse_steps++;
    } else {
        counters->fallbacks[KVS_FALLBACK_FLAT]++;
    }
}

static kvs_status open_step(step *job) {
    kvs_context *context = job->call.context;
    kvs_vestige *state = job->state;
    job->filed = job->store->archive.file >= 0;
    job->closed = job->filed
                      ? kvs_archive_view(&job->store->archive, job->number, &job->layer->rows)
                      : job->call.view;
    job->list.block = (kvs_block){.queries = 1, .heads = 1};
    if (state->sketch.rank && !state->calibrated) {
        const kvs_status status =
            state->calibration_memory.memory
                ? KVS_OK
                : kvs_vestige_start_calibration(context, &job->store->policy.settings,
                                                job->call.batch.query_heads, state);
        if (status) return status;
        job->calibrator = (kvs_calibrator){.context = context,
                                           .state = &state->calibration,
                                           .sketch = &state->sketch,
                                           .view = &job->closed,
                                           .kept = state->kept,
                                           .rows = state->closed};
    }
    return kvs_arena_lay_out(context, &context->decode_scratch, lay_out, job);
}

kvs_status kvs_vestige_step(const kvs_call *call, kvs_store *store, int number) {
    kvs_layer *layer = &store->layers[number];
    step job = {
        .call = *call, .store = store, .number = number, .layer = layer, .state = &layer->vestige};
    const kvs_status status = open_step(&job);
    if (status) return status;
    const size_t floats = kvs_partial_floats(call);
    const int heads = call->batch.query_heads;
    for (int head = 0; head < heads; head++)
        kvs_partial_clear(call, job.list.result + head * floats);

    int attended = attend_kept(&job);
    const int fired = job.state->sketch.rank ? trigger(&job) : 0;
    if (fired) attended += attend_recalled(&job, fired > store->policy.settings.limit);
    const int calibrated = job.calibrator.state ? calibrate(&job) : 0;
    if (job.filed && (fired || calibrated)) kvs_archive_release(&store->archive);
    for (int head = 0; head < heads; head++)
        kvs_partial_finish(call, job.list.result + head * floats, 0, head);
    count(&job, attended, fired, calibrated);
    return KVS_OK;
}
