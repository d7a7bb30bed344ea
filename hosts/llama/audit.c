/* Decode steps that also tell `kvskim eval` what each head read and missed. */
#include <math.h>
#include <stdlib.h>

#include "oracle.h"
#include "plugin.h"

static int visible_rows(const kvs_batch *step) {
    const ggml_fp16_t *mask = step->mask, hidden = ggml_fp32_to_fp16(-INFINITY);
    int rows = 0;
#pragma omp simd reduction(+ : rows)
    for (int i = 0; i < step->lengths[0]; i++) rows += mask[i] != hidden;
    return rows;
}

static kvs_status audit_steps(const stream_call *call, struct audited_layer *layer) {
    plugin_audit *audit = controls.audit;
    layer->heads = call->view->heads;
    for (int query = 0; query < call->batch.sequences; query++) {
        stream_call step = stream_part(call, query, NULL);
        const int32_t *rows_read = step.batch.rows_read;
        step.batch.rows_read = NULL;
        const int rows_seen = visible_rows(&step.batch);
        layer->rows_seen += rows_seen;
        for (int head = 0; head < layer->heads; head++) layer->rows_read[head] += rows_read[head];
        if (query % AUDIT_INTERVAL != audit->first_sample) continue;
        const kvs_status status = oracle_add(call->context, call->view, &step.batch, rows_seen,
                                             rows_read, step.lse, &audit->oracle);
        if (status) return status;
    }
    return KVS_OK;
}

kvs_status audit_stream(stream_call call) {
    const size_t steps = call.batch.sequences;
    call.lse = calloc(steps * call.batch.query_heads, sizeof *call.lse);
    call.batch.rows_read = calloc(steps * call.view->heads, sizeof *call.batch.rows_read);
    if (!call.lse || !call.batch.rows_read) refuse("out of memory");
    kvs_status status = attend_stream(&call);
    settings_collect(call.context);
    if (!status && call.cache->layer < controls.audit->layers)
        status = audit_steps(&call, &controls.audit->by_layer[call.cache->layer]);
    /* The oracle's reads are not the policy's. */
    kvs_context_take_counters(call.context, &(kvs_counters){.size = sizeof(kvs_counters)});
    free(call.batch.rows_read);
    free(call.lse);
    return status;
}
