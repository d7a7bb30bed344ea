/* One checked call, and which rows its queries see. */
#ifndef KVS_CALL_H
#define KVS_CALL_H

#include "core/context.h"

typedef struct kvs_call {
    kvs_context *context;
    const kvs_kernels *kernels;
    kvs_view view;
    kvs_batch batch;
    int group; /* query heads for each KV head */
    /* [heads] rows, for one sequence whose heads differ in length. Otherwise NULL. */
    const int32_t *head_lengths;
    const int32_t *head_tokens; /* with those: [heads][block_tokens], the token of each row */
    float *out, *lse;
} kvs_call;

/* Consecutive queries of one sequence, over consecutive KV heads. */
typedef struct kvs_block {
    int sequence, length;
    int first_query, queries;
    int first_position; /* of the first query; it means nothing under a mask */
    int first_head, heads;
} kvs_block;

/* The rows of one page that some query of a block sees. */
typedef struct kvs_span {
    uint64_t visible;
    int position, block, token; /* of the page's first row */
    bool plain;                 /* every query sees all of these rows, with no bias */
} kvs_span;

kvs_status kvs_check_view(kvs_context *context, const kvs_view *view);
/* The batch's heads, and the fields that shape its logits. */
kvs_status kvs_check_logits(kvs_context *context, const kvs_view *view, const kvs_batch *batch);
/* Checks the arguments, and fills in all but the outputs. */
kvs_status kvs_call_open(kvs_context *context, const kvs_view *view, const kvs_batch *batch,
                         kvs_call *call);

static inline int kvs_query_count(const kvs_call *call, int sequence) {
    return call->batch.query_counts ? call->batch.query_counts[sequence] : 1;
}

static inline bool kvs_is_prefill(const kvs_call *call, int sequence) {
    return call->batch.prefill && call->batch.prefill[sequence];
}

static inline const uint8_t *kvs_query(const kvs_call *call, int query, int head) {
    return (const uint8_t *)call->batch.queries + query * call->batch.query_stride +
           head * call->batch.query_head_stride;
}

/* As in an MLA cache. */
static inline bool kvs_value_is_in_key(const kvs_view *view) {
    return view->values == view->keys && view->value_type == view->key_type &&
           view->value_width <= view->key_width &&
           view->value_block_stride == view->key_block_stride &&
           view->value_token_stride == view->key_token_stride &&
           view->value_head_stride == view->key_head_stride;
}

/* One head's key and value. */
static inline size_t kvs_head_row_bytes(const kvs_view *view) {
    return kvs_row_bytes(view->key_type, view->key_width) +
           (kvs_value_is_in_key(view) ? 0 : kvs_row_bytes(view->value_type, view->value_width));
}

static inline int kvs_span_rows(const kvs_span *span) {
    /* This is built for CPUs without a popcount instruction, and most pages are whole. */
    return span->visible == UINT64_MAX ? KVS_TILE : __builtin_popcountll(span->visible);
}

/* How many of `count` rising tokens come before `token`. */
int kvs_tokens_before(const int32_t *tokens, int count, int token);
/* The pages that cover a sequence's positions, visible or not. */
int kvs_pages(const kvs_call *call, int length);
kvs_span kvs_span_of_page(const kvs_call *call, const kvs_block *block, int page);
/* Writes the bias of the block's query number `query` at each position, or -INFINITY where the row
 * is hidden. Returns whether it sees any. */
bool kvs_query_bias(const kvs_call *call, const kvs_block *block, int query, const int *positions,
                    int count, float *bias);

#endif
