/* kvskim on an NVIDIA GPU of compute capability 8.0 or more: decode steps over f16 or bf16 rows.
 *
 * A step is: write rows, report them with kvs_cuda_update, call kvs_cuda_attend. Both only launch
 * kernels, on grids that depend on no length, so a CUDA graph can capture them once and replay them
 * at any length. The caller owns all device memory.
 *
 * - Structs are in host memory. What they point to is on the thread's current device.
 * - Rows, queries, buffers and all strides are aligned to 16 bytes.
 * - The context serves only for its error message.
 * - A library that was built without CUDA returns KVS_ERR_UNSUPPORTED.
 */
#ifndef KVSKIM_CUDA_H
#define KVSKIM_CUDA_H

#include "kvskim.h"

#ifdef __cplusplus
extern "C" {
#endif

#define KVS_CUDA_MAX_WIDTH 256
#define KVS_CUDA_MAX_LISTS 16384 /* sequences times KV heads */

/* One query for each sequence, at its last position. Fields mean what they do in kvs_batch. */
typedef struct kvs_cuda_batch {
    size_t size;
    const void *queries; /* of the keys' type */
    size_t query_stride, query_head_stride;
    /* [sequences]. 0 is padding. One that is negative, or more than its blocks hold, gives NaN. */
    const int32_t *lengths;
    const int32_t *block_table; /* an entry outside the view stands for the nearest block */
    const float *sinks;
    int32_t *rows_read;
    /* The rows that an eviction kept, as kvs_store_info lists them, or NULL. KV head h of sequence
     * s, with i = s * heads + h, reads the kept_lengths[i] positions at kept + i * kept_width, and
     * every position from evicted_at[s] on. It takes no sliding window. */
    const int32_t *kept, *kept_lengths, *evicted_at;
    int32_t kept_width;
    int32_t sequences, table_width, query_heads, sliding_window;
    float scale, softcap;
} kvs_cuda_batch;

typedef struct kvs_cuda_buffers {
    size_t size;
    void *stream;  /* a cudaStream_t */
    void *index;   /* one for each layer and policy */
    void *scratch; /* calls on one stream can share it */
    size_t index_bytes, scratch_bytes;
    kvs_counters *counters; /* the kernels add to these; or NULL */
} kvs_cuda_buffers;

/* Sets index_bytes, and unless batch is NULL scratch_bytes, to what the other calls need. It reads
 * no device memory. Neither buffer needs clearing, and one of 0 bytes may be NULL. */
KVS_API kvs_status kvs_cuda_size_buffers(kvs_context *context, const kvs_policy *policy,
                                         const kvs_view *view, const kvs_cuda_batch *batch,
                                         kvs_cuda_buffers *buffers);

/* Brings the index up to date with slots that were written or changed. Slots outside the view are
 * padding. A rollback needs no report. */
KVS_API kvs_status kvs_cuda_update(kvs_context *context, const kvs_policy *policy,
                                   const kvs_view *view, const int64_t *slots, size_t count,
                                   const kvs_cuda_buffers *buffers);

/* Writes out[sequences][query_heads][value_width] in the values' type, and unless it is NULL
 * lse[sequences][query_heads], as kvs_attend does. A policy that evicts needs batch->kept. */
KVS_API kvs_status kvs_cuda_attend(kvs_context *context, const kvs_policy *policy,
                                   const kvs_view *view, const kvs_cuda_batch *batch,
                                   const kvs_cuda_buffers *buffers, void *out, float *lse);

#ifdef __cplusplus
}
#endif

#endif
