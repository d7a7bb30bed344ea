/* Decode steps that also tell `kvskim eval` what each head read and missed. */
#include <math.h>
#include <stdlib.h>

#include "oracle.h"
#include "plugin.h"

static kvs_batch one_step(kvs_batch batch, int query) {
    batch.queries = (const float *)((const uint8_t *)batch.queries + query * batch.query_stride);
    batch.mask = (const uint8_t *)batch.mask + query * batch.mask_stride;
    batch.sequences = 1;
    batch.rows_read = NULL;
    return batch;
}

static int visible_rows(const kvs_batch *step) {
    const ggml_fp16_t *mask = step->mask, hidden = ggml_fp32_to_fp16(-INFINITY);
    int rows = 0;
#pragma omp simd reduction(+ : rows)
    for (int i = 0; i < step->lengths[0]; i++) rows += mask[i] != hidden;
    return rows;
}

static kvs_status audit_steps(kvs_context *context, const kvs_view *view, const kvs_batch *batch,
                              const float *lse, struct audited_layer *layer) {
    plugin_audit *audit = controls.audit;
    layer->heads = view->heads;
    for (int query = 0; query < batch->sequences; query++) {
        const kvs_batch step = one_step(*batch, query);
        const int32_t *rows_read = batch->rows_read + (size_t)query * view->heads;
        const int rows_seen = visible_rows(&step);
        layer->rows_seen += rows_seen;
        for (int head = 0; head < view->heads; head++) layer->rows_read[head] += rows_read[head];
        if (query % AUDIT_INTERVAL != audit->first_sample) continue;
        const kvs_status status =
            oracle_add(context, view, &step, rows_seen, rows_read,
                       lse + (size_t)query * batch->query_heads, &audit->oracle);
        if (status) return status;
    }
    return KVS_OK;
}

kvs_status audit_attend(kvs_context *context, const cache_tensor *cache, const kvs_view *view,
                        kvs_batch batch, float *out) {
    float *lse = calloc((size_t)batch.sequences * batch.query_heads, sizeof *lse);
    batch.rows_read = calloc((size_t)batch.sequences * view->heads, sizeof *batch.rows_read);
    if (!lse || !batch.rows_read) refuse("out of memory");
    kvs_status status =
        kvs_attend(context, settings_policy(), cache->index, view, &batch, out, lse);
    stats_collect(context);
    if (!status && cache->layer < controls.audit->layers)
        status = audit_steps(context, view, &batch, lse, &controls.audit->by_layer[cache->layer]);
    /* The oracle's reads are not the policy's. */
    kvs_context_take_counters(context, &(kvs_counters){.size = sizeof(kvs_counters)});
    free(batch.rows_read);
    free(lse);
    return status;
}
