/* The parts of the ggml backend. */
#ifndef KVSKIM_PLUGIN_H
#define KVSKIM_PLUGIN_H

#include "controls.h"
#include "ggml-backend-impl.h"
#include "sequences.h"

/* ---- settings.c: the process's policy and counters ---- */

extern plugin_controls controls;

void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Says it and ends the process, since llama.cpp would otherwise carry on without kvskim. */
_Noreturn void refuse(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* reallocarray, for the small things that we keep about a cache. It ends the process if it fails.
 */
void *reallocate(void *memory, size_t count, size_t size) __attribute__((returns_nonnull));

void settings_load(void);
const kvs_policy *settings_policy(void);
const kvs_policy_info *settings_info(void);
/* The policy less its archive, which here is the cache itself, unless its store recalls rows. */
const kvs_policy *settings_store_policy(void);
/* The same for the same policy, so that caches under different ones can take turns. */
uint64_t settings_version(void);
/* A context with the environment's settings, or NULL. */
kvs_context *settings_new_context(void);
void settings_count_fallbacks(kvs_fallback reason, uint64_t steps);
/* Moves the context's counts to controls.stats, and returns them. */
kvs_counters settings_collect(kvs_context *context);
/* Call it once for each graph. */
void settings_begin_graph(void);

/* ---- cache.c: writes to the K and V tensors ---- */

typedef struct cache_tensor {
    struct cache_tensor *next;
    struct cache_buffer *buffer;
    const uint8_t *data;
    size_t cell_bytes;
    int layer;
    int cells, streams; /* cells in each stream */
    int *cells_used;    /* [streams] one past the last that was written */

    /* For keys only. */
    int rank;       /* among its buffer's layers */
    uint64_t graph; /* that last wrote to it */
    kvs_view view;  /* as attention last saw it; no heads before that */
    kvs_index *index;
    size_t index_bytes; /* as its buffer last counted them */
    int64_t *new_slots; /* of the latest SET_ROWS: one for each query that follows it */
    size_t new_count, new_capacity;
} cache_tensor;

/* The K or V cache tensor that this tensor is, or is a view of, or NULL. */
const struct ggml_tensor *cache_root(const struct ggml_tensor *tensor);
/* Its state, which is NULL until it has memory. */
cache_tensor *cache_of(const struct ggml_tensor *tensor);

cache_tensor *cache_create(const struct ggml_tensor *tensor, struct cache_buffer *buffer);
void cache_free(cache_tensor *cache);
/* Bytes that now hold other tokens, as after a restore. */
void cache_note_replaced(cache_tensor *cache, const void *data, size_t bytes);
void cache_note_cleared(cache_tensor *cache);
/* A node that writes to the cache is about to run. */
enum ggml_status cache_prepare_node(cache_tensor *cache, const struct ggml_tensor *node);
/* It has run. */
void cache_note_node(cache_tensor *cache, const struct ggml_tensor *node);
void cache_note_index_size(cache_tensor *cache);

/* ---- buffer.c ---- */

typedef struct cache_archive {
    int file;          /* -1 if the buffer is ordinary memory */
    size_t bytes_out;  /* written cells that are only on disk */
    size_t tokens_in;  /* written since they went there */
    int layers_served; /* by our attention, in this graph */
    bool needed;       /* by it, for lack of a store */
    size_t idle_graphs;
} cache_archive;

/* llama.cpp puts one cache's layers in one buffer, and they share a layout of cells. */
typedef struct cache_buffer {
    void *memory;
    size_t bytes;
    kvs_context *context;
    cache_tensor *caches;
    cache_tensor *layers[KVS_MAX_LAYERS]; /* those that hold keys, first layer first */
    int layer_count;
    cache_archive archive;
    tracker tracker;
    size_t bytes_written, bytes_kept, bytes_index; /* in cells; in stores and notes; in indexes */
    plugin_stats *stats;
    cache_bytes *process_bytes, counted; /* its process's sum, and its own part of that */
    /* In a graph's buffer: the queries whose logits the host wants, or NULL if it does not say. */
    const struct ggml_tensor *outputs;
} cache_buffer;

extern struct ggml_backend_buffer_type buffer_type;
void buffer_count_bytes(cache_buffer *buffer);
/* Its graph's list of outputs, or NULL. */
const struct ggml_tensor *buffer_outputs_of(const struct ggml_tensor *node);

/* ---- archive.c: a buffer in a file. These do nothing to any other. ---- */

void archive_open(cache_buffer *buffer, const char *folder);
void archive_clear(cache_buffer *buffer);
/* False, with a message, if writing these bytes would raise a bus error. */
bool archive_prepare_write(const cache_buffer *buffer, const void *start, size_t bytes);
/* Rows are about to be read in bulk. */
void archive_wake(cache_buffer *buffer);
/* Pages the buffer out if the last graphs did not need it. */
bool archive_begin_graph(cache_buffer *buffer, size_t tokens);

/* ---- attention.c ---- */

typedef struct attention {
    kvs_context *context;
    int32_t *sequences; /* scratch: query counts, lengths and blocks */
    uint8_t *prefill;   /* scratch: for each of those sequences */
    size_t capacity;
    bool new_graph;    /* none of its attention has run yet */
    uint8_t *unwanted; /* [graph_queries] 1 where the host takes no logits */
    size_t graph_queries;
} attention;

bool attention_has_kernel(const struct ggml_tensor *node);
bool attention_knows_inputs(const struct ggml_tensor *node);
/* Refuses, or warns about, a model that the policy does not suit. The node must still have its
 * own inputs, which the scheduler may later replace. */
void attention_check_model(const struct ggml_tensor *node);
enum ggml_status attention_run(attention *state, const struct ggml_tensor *node);

/* One stream's part of a node. */
typedef struct stream_call {
    kvs_context *context;
    cache_tensor *cache; /* NULL if the keys are no plain view of one */
    const kvs_view *view;
    kvs_batch batch;
    bool stepwise; /* its "sequences" are one sequence's tokens, each a decode step */
    /* The node's mask, or NULL unless we know the cell of each query. */
    const struct ggml_tensor *mask;
    size_t first_query; /* in the node */
    float *out, *lse;
} stream_call;

/* The same call from query `first` on, as one sequence of *count queries, or of one if NULL. */
stream_call stream_part(const stream_call *call, int first, const int32_t *count);

/* ---- eviction.c ---- */

/* Attends under any policy: from a store of kept rows, or else from the cache. */
kvs_status attend_stream(const stream_call *call);
/* Call it after a node's last stream. */
void eviction_end_node(cache_tensor *cache);

/* ---- audit.c ---- */

/* attend_stream for a stepwise call, which adds what it saw to controls.audit. */
kvs_status audit_stream(stream_call call);

/* ---- backend.c ---- */

ggml_backend_t backend_create(ggml_backend_dev_t device, const char *parameters);
void backend_set_threads(ggml_backend_t backend, int threads);
bool is_view_op(enum ggml_op op);

#endif
