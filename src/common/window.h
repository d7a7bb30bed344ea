/* The query window: one layer's latest queries and their lse, which SnapKV and CAKE score by. It is
 * one flat block of memory, so a copy of its bytes is a window too. */
#ifndef KVS_WINDOW_H
#define KVS_WINDOW_H

#include "kvskim.h"

/* A ring that holds the queries of the tokens from `first` up to `end`. */
typedef struct kvs_window {
    int capacity, heads, dim;
    int first, end;
    float scale, softcap;
    /* Then `capacity` entries, each queries[heads][dim] and lse[heads]. */
} kvs_window;

static inline size_t kvs_window_entry_floats(const kvs_window *window) {
    return (size_t)window->heads * (window->dim + 1);
}

static inline size_t kvs_window_bytes(const kvs_window *window) {
    return sizeof *window + window->capacity * kvs_window_entry_floats(window) * sizeof(float);
}

static inline float *kvs_window_queries(const kvs_window *window, int token) {
    return (float *)(window + 1) + token % window->capacity * kvs_window_entry_floats(window);
}

static inline float *kvs_window_lse(const kvs_window *window, int token) {
    return kvs_window_queries(window, token) + (size_t)window->heads * window->dim;
}

/* Adds a batch's `count` queries, the last of which is of token `tokens - 1`. */
void kvs_window_add(kvs_window *window, const kvs_batch *batch, int count, const float *lse,
                    int tokens);
/* The window may be NULL. */
void kvs_window_truncate(kvs_window *window, int tokens);

#endif
