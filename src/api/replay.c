/* KVzip's scores. A replay's queries attend only the sinks, the chunk that they repeat and their
 * own tokens, and each row of the chunk takes the highest weight that it gets. */
#include <string.h>

#include "api/store.h"
#include "attend/mass.h"

typedef struct replay {
    const kvs_call *call;
    int rows;
    int32_t *slots;
    float *out, *lse, *peaks;
} replay;

static void lay_out(kvs_arena *arena, void *argument) {
    replay *job = argument;
    const kvs_call *call = job->call;
    const size_t lanes = (size_t)kvs_query_count(call, 0) * call->batch.query_heads;
    KVS_TAKE(arena, job->slots, job->rows);
    KVS_TAKE(arena, job->out, lanes * call->view.value_width);
    KVS_TAKE(arena, job->lse, lanes);
    KVS_TAKE(arena, job->peaks, (size_t)call->view.heads * job->rows);
}

static kvs_status find_peaks(const replay *job) {
    kvs_context *context = job->call->context;
    kvs_view view = job->call->view;
    view.slot_map = job->slots;
    view.block_tokens = job->rows;
    kvs_batch batch = job->call->batch;
    batch.lengths = &job->rows;
    batch.rows_read = NULL;
    kvs_call call;
    kvs_mass_job peaks = {&call, .sums = {job->lse, job->rows, job->peaks, .peaks = true}};
    const kvs_counters counted = context->counters; /* these queries have been attended before */
    kvs_status status = kvs_attend(context, NULL, NULL, &view, &batch, job->out, job->lse);
    context->counters = counted;
    if (!status) status = kvs_call_open(context, &view, &batch, &call);
    if (!status) status = kvs_mass_open(&peaks);
    if (status) return status;
    memset(job->peaks, 0, sizeof *job->peaks * view.heads * job->rows);
    kvs_mass_run(&peaks);
    return KVS_OK;
}

kvs_status kvs_store_replay(kvs_context *context, kvs_store *store, int32_t layer,
                            const kvs_batch *batch, int32_t first, int32_t count) {
    kvs_call call = {.context = context};
    int32_t longest;
    kvs_status status = kvs_open_layer_call(context, store, layer, batch, &longest, &call);
    if (status) return status;
    kvs_layer *own = &store->layers[layer];
    KVS_REQUIRE(store->policy.keeper->replays && !own->evicted_at,
                "a replay is for kvzip, before its eviction");
    status = kvs_check_causal(&call, "a replay");
    if (!status) status = store->policy.keeper->check(context, &call.view, &call.batch);
    if (status) return status;
    const int queries = kvs_query_count(&call, 0), prompt = own->tokens - queries;
    KVS_REQUIRE_RANGE(queries, 1, own->tokens - 1);
    KVS_REQUIRE_RANGE(first, 0, kvs_min(own->replayed, prompt - 1));
    KVS_REQUIRE_RANGE(count, 1, prompt - first);

    const int sinks = kvs_min((int)store->policy.settings.sinks, first);
    replay job = {.call = &call, .rows = sinks + count + queries};
    status = kvs_arena_lay_out(context, &context->keep_scratch, lay_out, &job);
    if (status) return status;
    for (int i = 0; i < sinks; i++) job.slots[i] = i;
    for (int i = 0; i < count; i++) job.slots[sinks + i] = first + i;
    for (int i = 0; i < queries; i++) job.slots[sinks + count + i] = prompt + i;
    status = find_peaks(&job);
    if (status) return status;
    for (int head = 0; head < call.view.heads; head++)
        memcpy(kvs_resident_at(&own->rows, KVS_PART_SCORES, head, first),
               job.peaks + (size_t)head * job.rows + sinks, count * sizeof *job.peaks);
    own->replayed = kvs_max(own->replayed, first + count);
    return KVS_OK;
}
