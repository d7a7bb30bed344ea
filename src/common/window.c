#include "common/window.h"

#include <string.h>

void kvs_window_add(kvs_window *window, const kvs_batch *batch, int count, const float *lse,
                    int tokens) {
    const int start = tokens - count, oldest = tokens - window->capacity;
    if (!count || start < 0) return;
    for (int token = start > oldest ? start : oldest; token < tokens; token++) {
        const size_t query = token - start;
        const uint8_t *from = (const uint8_t *)batch->queries + query * batch->query_stride;
        float *to = kvs_window_queries(window, token);
        for (int head = 0; head < window->heads; head++, to += window->dim)
            memcpy(to, from + head * batch->query_head_stride, window->dim * sizeof *to);
        memcpy(to, lse + query * window->heads, window->heads * sizeof *to);
    }
    if (start > window->end || start < window->first) window->first = start;
    if (window->first < oldest) window->first = oldest;
    window->end = tokens;
    window->scale = batch->scale;
    window->softcap = batch->softcap;
}

void kvs_window_truncate(kvs_window *window, int tokens) {
    if (window && window->first > tokens) window->first = tokens;
    if (window && window->end > tokens) window->end = tokens;
}
