/* kvskim on an NVIDIA GPU of compute capability 8.0 or more: decode steps over f16 or bf16 rows.
 *
 * A step is: write rows, report them with kvs_cuda_append, call kvs_cuda_attend. Both only launch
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
#define KVS_CUDA_MAX_LATENT 512   /* the value of an MLA row, whose key may be 64 wider */
#define KVS_CUDA_MAX_LISTS 262144 /* sequences times KV heads */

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
    /* The scratch lets a policy choose among this many tokens of all the sequences together, and
     * always among the first one's. Those past it read every row, as KVS_FALLBACK_OVERFLOW. 0 is
     * as many as 512 MiB hold. */
    int64_t scratch_tokens;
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

/* The same for slots that received a sequence's next tokens. It builds a page's entry only with its
 * last row, so 63 of 64 decode steps cost nothing. */
KVS_API kvs_status kvs_cuda_append(kvs_context *context, const kvs_policy *policy,
                                   const kvs_view *view, const int64_t *slots, size_t count,
                                   const kvs_cuda_buffers *buffers);

/* Under vestige, a call takes one sequence, and a kvs_store with the same rows makes its index.
 * This writes that to host memory. Copy it to the start of buffers->index before the first step,
 * and whenever the store has evicted, been truncated or finished calibrating. *size is the room,
 * and gets the count; with NULL bytes that is all. The bytes are no format to store. */
KVS_API kvs_status kvs_cuda_export_tiers(kvs_context *context, const kvs_store *store,
                                         int32_t layer, void *bytes, size_t *size);

/* Writes out[sequences][query_heads][value_width] in the values' type, and unless it is NULL
 * lse[sequences][query_heads], as kvs_attend does. A policy that loses rows needs batch->kept. */
KVS_API kvs_status kvs_cuda_attend(kvs_context *context, const kvs_policy *policy,
                                   const kvs_view *view, const kvs_cuda_batch *batch,
                                   const kvs_cuda_buffers *buffers, void *out, float *lse);

#ifdef __cplusplus
}
#endif

#endif
