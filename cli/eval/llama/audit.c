#include "audit.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "cli.h"
#include "ggml.h"

static int rows_seen_by(const kvs_batch *step) {
    const int length = *step->lengths, window = step->sliding_window;
    if (!step->mask) return window && window < length ? window : length;
    const ggml_fp16_t *mask = step->mask, hidden = ggml_fp32_to_fp16(-INFINITY);
    int rows = 0;
    for (int i = 0; i < length; i++) rows += mask[i] != hidden;
    return rows;
}

static void sum_steps(audit *self, const sequence_call *call) {
    struct audited_layer *layer = &self->by_layer[call->layer];
    layer->heads = call->view->heads;
    for (size_t query = 0; query < (size_t)call->queries; query++) {
        kvs_batch step = call->batch;
        const int32_t *rows_read = step.rows_read + query * layer->heads;
        step.queries += query * step.query_stride / sizeof(float);
        if (step.mask) step.mask = (const uint8_t *)step.mask + query * step.mask_stride;
        step.lengths += query;
        step.sequences = 1;
        step.rows_read = NULL;
        const int rows_seen = rows_seen_by(&step);
        layer->rows_seen += rows_seen;
        for (int head = 0; head < layer->heads; head++) layer->rows_read[head] += rows_read[head];
        if ((int)query % AUDIT_INTERVAL != self->first_sample) continue;
        if (oracle_add(self->context, call->view, &step, rows_seen, rows_read,
                       call->lse + query * step.query_heads, &self->oracle))
            fail("the oracle failed: %s", kvs_context_error(self->context));
    }
}

static kvs_status serve_steps(audit *self, sequence_call call, sequence_server *serve) {
    kvs_batch *batch = &call.batch;
    const size_t steps = call.queries, width = batch->table_width;
    int32_t *lengths = allocate(steps * (1 + width + call.view->heads), sizeof *lengths);
    int32_t *tables = lengths + steps;
    for (size_t i = 0; i < steps; i++) {
        lengths[i] = *batch->lengths - (batch->bidirectional ? 0 : (int32_t)(steps - 1 - i));
        memcpy(tables + i * width, batch->block_table, width * sizeof *tables);
    }
    batch->sequences = call.queries;
    batch->query_counts = NULL;
    batch->prefill = NULL;
    batch->lengths = lengths;
    batch->block_table = tables;
    batch->rows_read = tables + steps * width;
    call.lse = allocate(steps * batch->query_heads, sizeof *call.lse);
    const kvs_status status = serve(call);
    if (!status && call.layer < self->layers) sum_steps(self, &call);
    free(call.lse);
    free(lengths);
    return status;
}

static void copy_observation(observation **to, const observation *from) {
    const size_t bytes = observation_bytes(from);
    free(*to);
    *to = from ? memcpy(allocate(bytes, 1), from, bytes) : NULL;
}

kvs_status audit_hook(void *user, sequence_call call, sequence_server *serve) {
    audit *self = user;
    if (self->nudges) call.batch.scale *= 1.000001F;
    const bool observes = call.observed && !self->reads_apart && needs_observation(&self->observes);
    const bool decodes = self->stepwise || (call.queries == 1 && !*call.batch.prefill);
    call.observes =
        observes && (!decodes || self->recording || self->evicts) ? &self->observes : NULL;
    if (observes && !self->recording && call.went_back && call.first_token == self->tokens) {
        for (int i = 0; i < KVS_MAX_LAYERS; i++)
            copy_observation(&call.observed[i], self->observed[i]);
    }
    const kvs_status status = self->stepwise ? serve_steps(self, call, serve) : serve(call);
    if (observes && self->recording)
        copy_observation(&self->observed[call.layer], call.observed[call.layer]);
    return status;
}
