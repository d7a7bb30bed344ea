#include "attend/merge.h"

#include <math.h>
#include <string.h>

void kvs_partial_clear(const kvs_call *call, float *partial) {
    memset(partial, 0, kvs_partial_floats(call) * sizeof *partial);
    partial[KVS_PARTIAL_MAX] = -INFINITY;
}

/* exp(logit - max), where max is at least logit and either may be -INFINITY. */
static float relative(float logit, float max) { return logit == max ? 1 : expf(logit - max); }

void kvs_partial_add(const kvs_call *call, float *partial, const float *other) {
    const float max = fmaxf(partial[KVS_PARTIAL_MAX], other[KVS_PARTIAL_MAX]);
    const float own = relative(partial[KVS_PARTIAL_MAX], max);
    const float added = relative(other[KVS_PARTIAL_MAX], max);
    const size_t floats = kvs_partial_floats(call);
    partial[KVS_PARTIAL_MAX] = max;
    for (size_t i = KVS_PARTIAL_SUM; i < floats; i++)
        partial[i] = partial[i] * own + other[i] * added;
}

/* The denominator, relative to exp(*max). */
static float denominator(const kvs_call *call, const float *partial, int head, float *max) {
    const float sink = call->batch.sinks ? call->batch.sinks[head] : -INFINITY;
    *max = partial[KVS_PARTIAL_MAX];
    if (sink == -INFINITY) return partial[KVS_PARTIAL_SUM];
    *max = fmaxf(*max, sink);
    return partial[KVS_PARTIAL_SUM] * relative(partial[KVS_PARTIAL_MAX], *max) +
           relative(sink, *max);
}

float kvs_partial_lse(const kvs_call *call, const float *partial, int head) {
    float max;
    const float sum = denominator(call, partial, head, &max);
    return sum == 0 ? -INFINITY : max + logf(sum);
}

void kvs_partial_finish(const kvs_call *call, const float *partial, int query, int head) {
    const size_t row = (size_t)query * call->batch.query_heads + head;
    const int width = call->view.value_width;
    float max, *out = call->out + row * width;
    const float sum = denominator(call, partial, head, &max);
    const float factor = sum == 0 ? 0 : relative(partial[KVS_PARTIAL_MAX], max) / sum;
    for (int i = 0; i < width; i++) out[i] = partial[KVS_PARTIAL_VALUES + i] * factor;
    if (call->lse) call->lse[row] = kvs_partial_lse(call, partial, head);
}
