/* The parts of the ggml backend. */
#ifndef KVSKIM_PLUGIN_H
#define KVSKIM_PLUGIN_H

#include "controls.h"
#include "host.h"
#include "kvskim_pack.h"
#include "sequences.h"

/* ---- settings.c: the process's policy and counters ---- */

extern plugin_controls controls;

void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Says it and ends the process, since llama.cpp would otherwise carry on without kvskim. */
_Noreturn void refuse(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* reallocarray, for the small things that we keep about a cache. It ends the process if it fails.
 */
void *reallocate(void *memory, size_t count, size_t size) __attribute__((returns_nonnull));

uint64_t fnv_hash(const void *bytes, size_t count);

/* dense, unannounced, until settings_load. */
void settings_begin_test(void);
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
/* Moves the context's counts to controls.stats, and returns them. With `by_mask`, steps that had no
 * index are counted as having no pages. */
kvs_counters settings_collect(kvs_context *context, bool by_mask);
/* Call it once for each graph. */
void settings_begin_graph(void);

/* ---- cache.c: writes to the K and V tensors ---- */

enum { MOST_ROPE_CHANNELS = 1024 };

/* The rotation points into it, so it stays where it was found. */
typedef struct rope {
    kvs_rotation rotation;
    float frequencies[MOST_ROPE_CHANNELS / 2];
    bool scales; /* it also changes a pair's length, as under YaRN */
} rope;

typedef struct cache_tensor {
    struct cache_tensor *next;
    struct cache_buffer *buffer;
    const uint8_t *data;
    size_t cell_bytes;
    int layer;
    int cells, streams; /* cells in each stream */
    int *cells_used;    /* [streams] one past the last that was written */

    /* For keys only, and only if the buffer's tracker covers their cells. */
    kvs_index *index;   /* of the tracker's pages */
    size_t index_bytes; /* as its buffer last counted them */
    int number;         /* among its buffer's layers */
    uint64_t graph;     /* that last wrote to it */
    kvs_view view;      /* of its cells, as attention last saw it; no heads before that */

    /* Under pack: */
    struct cache_tensor *keys, *values; /* the layer's other tensor, if it has two */
    bool rope_sought;
    rope rope;             /* of its queries; all zero unless it was found */
    bool has_other_reader; /* than our attention, so that it cannot be packed */
    uint64_t attended_graph;
    int attentions, most_attentions; /* of these keys, in that graph and in any */
} cache_tensor;

bool is_named_as_cache(const ggml_tensor *tensor);
/* The state of the K or V cache tensor that this tensor is, or is a view of, or NULL. */
cache_tensor *cache_of(const ggml_tensor *tensor);

cache_tensor *cache_create(const ggml_tensor *tensor, struct cache_buffer *buffer);
void cache_free(cache_tensor *cache);
void cache_note_saved(cache_tensor *cache, const void *data, const uint8_t *copy, size_t bytes);
/* Bytes that are about to get other tokens from `source`, which may be NULL. */
void cache_note_replaced(cache_tensor *cache, const void *data, const void *source, size_t bytes);
/* The same tokens have other keys. */
void cache_note_moved(cache_tensor *cache);
void cache_note_cleared(cache_tensor *cache);
/* A node that writes to the cache is about to run, in the host's graph of this number. */
enum ggml_status cache_note_node(cache_tensor *cache, const ggml_tensor *node, uint64_t graph);
void cache_note_index_size(cache_tensor *cache);

/* ---- plan.c ---- */

typedef struct graph_plan {
    uint64_t host_graph;
    int64_t *slots; /* that the graph writes: one for each query */
    size_t slot_count;

    const ggml_tensor *mask; /* the host's, that the runs are of; NULL until one has been read */
    int first_stream;
    run *runs;
    int run_count;
    /* A kvs_batch's arrays, with a sequence for each run. The first three lie in `numbers`. */
    int32_t *query_counts, *lengths, *tables, *numbers;
    uint8_t *prefill;
    int table_width;
} graph_plan;

/* `unwanted` has a 1 for each query whose logits the host does not take, or is NULL. */
bool is_prompt(const uint8_t *unwanted, int first, int queries);
void plan_graph(struct cache_buffer *buffer, const ggml_tensor *mask, int cells, int first_stream,
                int streams, const uint8_t *unwanted);
void plan_free(graph_plan *plan);

/* ---- buffer.c ---- */

typedef struct cache_archive {
    int file;          /* -1 if the buffer is ordinary memory */
    size_t bytes_out;  /* written cells that are only on disk */
    size_t tokens_in;  /* written since they went there */
    int layers_served; /* by our attention, in this graph */
    bool needed;       /* by it, for lack of a store */
    size_t idle_graphs;
} cache_archive;

typedef struct packed_bytes {
    size_t resident, archived;
    size_t of_cells; /* whose memory has gone back */
} packed_bytes;

/* llama.cpp puts one cache's layers in one buffer, and they share a layout of cells. */
typedef struct cache_buffer {
    void *memory;
    size_t bytes;
    kvs_context *context;
    cache_tensor *caches;
    cache_tensor *layers[KVS_MAX_LAYERS]; /* those that hold keys, first layer first */
    int layer_count;
    cache_archive archive;
    kvs_pack *pack; /* or NULL */
    uint64_t pack_version;
    bool slides; /* its layers have shown a sliding window, and are packed no more */
    packed_bytes packed;
    struct cache_buffer *next_packing;
    tracker tracker;
    graph_plan plan;
    size_t bytes_written, bytes_kept,
        bytes_index; /* in cells; in stores and observations; in indexes */
    plugin_stats *stats;
    cache_bytes *process_bytes, counted; /* its process's sum, and its own part of that */
    /* In a graph's buffer: the queries whose logits the host wants, or NULL if it does not say. */
    const ggml_tensor *outputs;
} cache_buffer;

/* From now on the host's buffers in RAM are ours. */
void buffer_take_over(ggml_device *device);
/* NULL if the tensor is not in one of them. */
cache_buffer *buffer_of(const ggml_tensor *tensor);
void buffer_count_bytes(cache_buffer *buffer);

/* ---- archive.c: a buffer in a file. These do nothing to any other. ---- */

void archive_open(cache_buffer *buffer, const char *folder);
void archive_clear(cache_buffer *buffer);
/* False, with a message, if writing these bytes would raise a bus error. */
bool archive_prepare_write(const cache_buffer *buffer, const void *start, size_t bytes);
/* Rows are about to be read in bulk. */
void archive_wake(cache_buffer *buffer);
/* Pages the buffer out if the last graphs did not need it. */
bool archive_begin_graph(cache_buffer *buffer, size_t tokens);

/* ---- packing.c. These do nothing to a buffer that has no pack. ---- */

/* Gives the buffer a pack if the policy packs. An earlier policy's rows go back to their cells. */
void packing_follow_policy(cache_buffer *buffer);
/* Its packed rows are lost. */
void packing_close(cache_buffer *buffer);
void packing_count_bytes(cache_buffer *buffer);
bool packing_holds(cache_tensor *cache, int slot);
/* Gives back the memory of those of these cells that are packed, and returns whether any is. */
bool packing_release(const cache_tensor *keys, const int32_t *slots, int count);
/* These slots are about to get other rows, which may be `copied` from packed ones. */
void packing_forget(cache_tensor *cache, int64_t first, int64_t count, bool copied);
/* Writes the layer's packed rows back to its cells. */
void packing_undo(cache_tensor *cache);
/* If the tensor is in a cache, something other than our attention reads that for good. */
void packing_note_reader(const ggml_tensor *tensor);
/* Names the pack in the view that attention has of these tensors, if they suit it. */
void packing_join(cache_tensor *keys, cache_tensor *values, kvs_view *view);
/* Packs the aged rows of the graph's runs: before attention, those that a restore has brought. */
kvs_status packing_age(kvs_context *context, cache_tensor *keys, const ggml_tensor *queries,
                       kvs_batch batch, bool attended);
const float *query_at(const ggml_tensor *queries, int query);
/* The tensor at this address, if its buffer has a pack. */
cache_tensor *packing_owner(const void *data);
/* memcpy from cells of this tensor, which may be NULL. */
void packing_copy(cache_tensor *cache, const uint8_t *from, uint8_t *to, size_t bytes);

/* ---- prompt_cache.c ---- */

size_t prompt_cache_save(const host_state *host, size_t full_bytes, uint8_t *to, size_t room);
size_t prompt_cache_restore(const host_state *host, const uint8_t *from, size_t bytes);
/* Each copies the cells and returns true, if that is part of one of those. `cache` may be NULL. */
bool prompt_cache_get(cache_tensor *cache, const uint8_t *cells, uint8_t *to, size_t bytes);
bool prompt_cache_set(cache_tensor *cache, uint8_t *cells, const uint8_t *from, size_t bytes);

/* ---- shift.c ---- */

/* Shifts the packed rows, if the node is a context shift that they can follow. */
bool shift_packed(ggml_backend *backend, cache_tensor *cache, const ggml_tensor *node);
/* Then this runs the node on the others. */
enum ggml_status shift_exact(ggml_backend *backend, cache_tensor *cache, const ggml_tensor *node);

/* ---- rotation.c: each of the first two is false if it cannot tell ---- */

bool rope_probe(ggml_backend *backend, const ggml_tensor *node, rope *found);
bool rope_of_queries(ggml_backend *backend, const ggml_tensor *queries, rope *found);
/* The cache's, or else the process ends with the reason. */
const kvs_rotation *rotation_needed(const cache_tensor *cache);

/* ---- attention.c ---- */

/* An attention node's inputs, and their dimensions after the first. */
enum { QUERIES, KEYS, VALUES, MASK, SINKS, CELL_LISTS, KNOWN_INPUTS };
enum { TOKENS = 1, HEADS = 2, STREAMS = 3 };

/* A mask over lists of cells, put as one over the cache's own. */
typedef struct cell_mask {
    const ggml_tensor *of;
    uint64_t graph;
    ggml_tensor mask;
    uint16_t *entries;
    size_t capacity;
} cell_mask;

typedef struct attention {
    kvs_context *context;
    uint64_t graph;       /* no other backend's has this number */
    bool new_graph;       /* none of its attention has run yet */
    uint8_t *unwanted;    /* [graph_queries] 1 where the host takes no logits */
    size_t graph_queries; /* 0 if it does not tell */
    cell_mask masks[2];
    unsigned masks_made;
} attention;

/* A node with no lists of cells. */
typedef struct resolved_node {
    ggml_tensor node, inputs[VALUES + 1];
    const ggml_tensor *given_mask;
} resolved_node;

bool attention_has_kernel(const ggml_tensor *node);
bool attention_knows_inputs(const ggml_tensor *node);
/* Refuses, or warns about, a model that the policy does not suit. The node must still have its
 * own inputs, which the scheduler may later replace. */
void attention_check_model(const ggml_tensor *node);
enum ggml_status attention_run(ggml_backend *backend, attention *state,
                               const resolved_node *resolved);

/* ---- cell_lists.c ---- */

/* False if the node's lists cannot be put as a mask. */
bool cell_lists_resolve(attention *state, const ggml_tensor *node, resolved_node *resolved);

/* ---- eviction.c ---- */

/* What to observe of a run, or NULL. */
const kvs_policy_info *eviction_observes(const run *own);
/* Attends under any policy: from a store of kept rows, or else in the cache. */
sequence_server attend_sequence;
/* Call it after a node's last call. */
void eviction_end_node(cache_tensor *cache);

/* ---- backend.c ---- */

#define SET_THREADS "ggml_backend_set_n_threads"

/* What this thread has seen of the context that it is making, or made last. */
extern _Thread_local struct context_setup {
    uint64_t backend;
    /* llama.cpp turns flash attention and its variants off unless a trial graph has them on the
     * layer's own device. So we claim none until the trials are over. */
    bool probing;
    bool has_cache, has_attention; /* that we hold, and that we were offered */
} setup;

ggml_backend *backend_create(ggml_device *device, const char *parameters);
/* In place of the CPU device's call. */
ggml_backend *backend_create_cpu(ggml_device *device, const char *parameters);
void backend_set_threads(ggml_backend *backend, int threads);
/* Runs one node on ggml's CPU backend, in this thread. */
enum ggml_status backend_forward(ggml_backend *backend, ggml_tensor *node);
ggml_set_threads *set_threads_of(ggml_device *device);

/* ---- device.c: what a backend claims, if not all that it can run ---- */

/* In a context whose CPU backend we wrap. */
bool device_supports_beside_cpu(ggml_device *device, const ggml_tensor *node);
bool device_supports_nothing(ggml_device *device, const ggml_tensor *node);

/* ---- self_test.c ---- */

/* Refuses the host unless the device computes what its CPU backend does. */
void self_test(ggml_device *device);

#endif
