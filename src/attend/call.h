/* One checked call, and which rows its queries see. */
#ifndef KVS_CALL_H
#define KVS_CALL_H

#include "pack/pack.h"

typedef struct kvs_call {
    kvs_context *context;
    const kvs_kernels *kernels;
    kvs_view view;
    kvs_batch batch;
    int group; /* the GQA group: query heads for each KV head */
    /* [heads] rows, for one sequence whose heads may differ in length. Otherwise NULL. */
    const int32_t *head_lengths;
    const int32_t *head_tokens; /* with those: [heads][block_tokens], the token of each row */
    const kvs_packed *packed;   /* NULL if no row is packed */
    int tokens;                 /* of a store that has packed rows; they are not in its view */
    float *out, *lse;
} kvs_call;

/* A run: consecutive queries of one sequence, over consecutive KV heads. */
typedef struct kvs_queries {
    int sequence, length;
    int first, count;
    int first_position; /* it means nothing under a mask */
    int first_head, heads;
} kvs_queries;

/* The batch's heads, and the fields that shape its logits. */
kvs_status kvs_check_logits(kvs_context *context, const kvs_view *view, const kvs_batch *batch);
/* Those, and where its queries lie. */
kvs_status kvs_check_queries(kvs_context *context, const kvs_view *view, const kvs_batch *batch);
/* Checks the arguments, and fills in all but the outputs. */
kvs_status kvs_call_open(kvs_context *context, const kvs_view *view, const kvs_batch *batch,
                         kvs_call *call);

static inline int kvs_query_count(const kvs_call *call, int sequence) {
    return call->batch.query_counts ? call->batch.query_counts[sequence] : 1;
}

static inline int kvs_block_of(const kvs_batch *batch, int sequence, int entry) {
    return batch->block_table ? batch->block_table[(size_t)sequence * batch->table_width + entry]
                              : sequence;
}

static inline const float *kvs_query(const kvs_call *call, int query, int head) {
    return (const float *)((const uint8_t *)call->batch.queries + query * call->batch.query_stride +
                           head * call->batch.query_head_stride);
}

/* The `count` queries that end `later` before a sequence's last, which is query `end - 1`. */
kvs_queries kvs_queries_of(const kvs_call *call, int sequence, int end, int later, int count,
                           int first_head, int heads);
/* The rows of a page that some of the queries see. */
kvs_item kvs_item_seen(const kvs_call *call, const kvs_queries *run, int page);
/* Those of them that are not packed. */
kvs_item kvs_item_of_page(const kvs_call *call, const kvs_queries *run, int page);
/* kvs_item_seen for each page of which they see a row. Returns how many, and *rows gets their rows.
 */
int kvs_list_items(const kvs_call *call, const kvs_queries *run, kvs_item *items, int *rows);
/* The position of the oldest row in the sliding window of the run's query number `query`. */
int kvs_window_start(const kvs_call *call, const kvs_queries *run, int query);
/* Writes the bias of that query at each position, or -INFINITY where the row is
 * hidden. Returns whether it sees any. */
bool kvs_query_bias(const kvs_call *call, const kvs_queries *run, int query, const int *positions,
                    int count, float *bias);

#endif
