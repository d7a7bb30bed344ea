#include "attend/merge.h"

#include <string.h>

static bool is_empty(const float *partial) {
    return partial[KVS_PARTIAL_SUM] == 0 && partial[KVS_PARTIAL_UNREAD] == 0;
}

/* exp(logit - max), where max is at least logit and either may be -INFINITY. */
static float relative(float logit, float max) { return logit == max ? 1 : expf(logit - max); }

void kvs_partial_add(const kvs_call *call, float *partial, const float *other) {
    const size_t floats = kvs_partial_floats(call);
    if (is_empty(other)) return;
    if (is_empty(partial)) {
        memcpy(partial, other, floats * sizeof *partial);
    } else if (other[KVS_PARTIAL_MAX] > partial[KVS_PARTIAL_MAX]) {
        const float own = expf(partial[KVS_PARTIAL_MAX] - other[KVS_PARTIAL_MAX]);
        partial[KVS_PARTIAL_MAX] = other[KVS_PARTIAL_MAX];
#pragma omp simd
        for (size_t i = KVS_PARTIAL_SUM; i < floats; i++) partial[i] = partial[i] * own + other[i];
    } else {
        const float added = relative(other[KVS_PARTIAL_MAX], partial[KVS_PARTIAL_MAX]);
#pragma omp simd
        for (size_t i = KVS_PARTIAL_SUM; i < floats; i++) partial[i] += other[i] * added;
    }
}

/* The denominator for this sum of weights, relative to exp(*max). */
static float denominator(const kvs_call *call, const float *partial, float sum, int head,
                         float *max) {
    const float sink = call->batch.sinks ? call->batch.sinks[head] : -INFINITY;
    *max = partial[KVS_PARTIAL_MAX];
    if (sink == -INFINITY) return sum;
    *max = fmaxf(*max, sink);
    return sum * relative(partial[KVS_PARTIAL_MAX], *max) + relative(sink, *max);
}

float kvs_partial_lse(const kvs_call *call, const float *partial, int head) {
    float max;
    const float sum = denominator(call, partial, partial[KVS_PARTIAL_SUM], head, &max);
    return sum == 0 ? -INFINITY : max + logf(sum);
}

void kvs_partial_finish(const kvs_call *call, const float *partial, const kvs_queries *queries,
                        int lane) {
    const int heads = queries->heads * call->group, dim = call->view.value_width;
    const int head = queries->first_head * call->group + lane % heads;
    const size_t row = (size_t)(queries->first + lane / heads) * call->batch.query_heads + head;
    float max, *out = call->out + row * dim;
    if (call->lse) call->lse[row] = kvs_partial_lse(call, partial, head);
    if (is_empty(partial)) {
        memset(out, 0, dim * sizeof *out);
        return;
    }
    const float weights = partial[KVS_PARTIAL_SUM] + partial[KVS_PARTIAL_UNREAD];
    const float sum = denominator(call, partial, weights, head, &max);
    const float factor = relative(partial[KVS_PARTIAL_MAX], max) / sum;
    for (int i = 0; i < dim; i++) out[i] = partial[KVS_PARTIAL_VALUES + i] * factor;
}
