/* What is known of llama.cpp's K and V tensors, which are [streams][cells][heads][width], and of
 * the buffers that hold them. Nothing here reads or writes their rows: see modes/events.h. */
#ifndef KVSKIM_CACHE_H
#define KVSKIM_CACHE_H

#include "ggml/rope.h"
#include "tracker/sequences.h"

typedef struct cache_tensor {
    struct cache_tensor *next;
    struct cache_buffer *buffer;
    uint8_t *data;
    size_t cell_bytes;
    int cells, streams;    /* cells in each stream */
    int *cells_used;       /* [streams] one past the last that was written */
    bool has_other_reader; /* than our attention, so that it cannot be packed */
    /* Once its layer has been found fit to pack: the layer's keys, and in those, its values. */
    struct cache_tensor *keys, *values;

    /* For keys only, and only if the buffer's tracker covers their cells. */
    kvs_index *index;                /* of the tracker's pages */
    size_t index_bytes;              /* as its buffer last counted them */
    int number;                      /* among its buffer's layers */
    uint64_t graph;                  /* that last wrote to it */
    int attentions, most_attentions; /* in that graph and in any: layers may share their rows */
    kvs_view view;      /* of its cells, as attention last saw it; no heads before that */
    bool ages;          /* its rows have been offered for packing */
    int cells_restored; /* by the restore that is running, until the layer is known to be whole */
    bool *freed;        /* by slot: its memory went back when no sequence had it. Or NULL */
    int freed_count;
    bool rope_sought;
    rope rope; /* of its queries; all zero unless it was found */
} cache_tensor;

typedef struct slot_range {
    int first, count;
} slot_range;

typedef struct graph_plan {
    uint64_t host_graph;
    int64_t *slots; /* that the graph writes: one for each query */
    size_t slot_count;

    const ggml_tensor *mask; /* the host's, that the runs are of; NULL until one has been read */
    int first_stream;
    run *runs;
    int run_count;
    /* A kvs_batch's arrays, with a sequence for each run. The runs' tables follow the lengths. */
    int32_t *query_counts, *lengths;
    uint8_t *prefill;
    int table_width;
} graph_plan;

typedef struct cache_archive {
    int file;          /* -1 if the buffer is ordinary memory */
    size_t bytes_out;  /* written cells that are only on disk */
    size_t tokens_in;  /* written since they went there */
    int layers_served; /* by our attention, in this graph */
    bool needed;       /* by it, for lack of a store */
    size_t idle_graphs;
} cache_archive;

/* Any of ggml's CPU buffers. llama.cpp puts one cache's layers in one, with one layout of cells. */
typedef struct cache_buffer {
    uint8_t *memory;
    size_t bytes;
    /* In a graph's buffer: the queries whose logits the host wants, or NULL if it does not say. */
    const ggml_tensor *outputs;

    struct cache_buffer *next; /* that holds a cache, as all below assume */
    kvs_context *context;
    cache_tensor *caches;
    cache_tensor *layers[KVS_MAX_LAYERS]; /* those that hold keys, first layer first */
    int layer_count;
    tracker tracker;
    graph_plan plan;
    cache_archive archive;
    uint64_t copies_made; /* controls.copies_asked at its last batch */

    const struct cache_mode *mode;
    kvs_pack *pack;  /* or NULL */
    bool unpackable; /* some of its rows are neither f16 nor bf16 */
    bool slides;     /* its layers have shown a sliding window, and are packed no more */

    struct restoring { /* the tensor that was restored last, and its cells so far */
        const cache_tensor *cache;
        int32_t *slots;
        int count, room;
        bool follows_clear; /* with no graph since */
    } restoring;

    bool changed; /* since its bytes were counted; it is then on its thread's list */
    struct cache_buffer *next_changed;
    size_t bytes_written, bytes_index; /* in cells, and in indexes */
    struct mode_bytes {
        size_t resident, archived;
        size_t released; /* of the written cells, whose memory has gone back */
    } of_mode;
    cache_bytes *process_bytes, counted; /* its process's sum, and its own part of that */
} cache_buffer;

cache_buffer *buffer_create(size_t bytes); /* or NULL */
void buffer_free(cache_buffer *buffer);    /* after its mode has been closed */
/* For ggml's table of a buffer's calls, where it marks the buffer as ours. */
void *buffer_base(ggml_buffer *buffer);
/* NULL if the tensor is not in one of ours. */
cache_buffer *buffer_of(const ggml_tensor *tensor);
void buffer_count_bytes(cache_buffer *buffer);
void buffer_note_cleared(cache_buffer *buffer);

bool is_named_as_cache(const ggml_tensor *tensor);
cache_tensor *cache_create(const ggml_tensor *tensor, cache_buffer *buffer);
/* The cache that this tensor is or is a view of, or that holds this address. Or NULL. */
cache_tensor *cache_of(const ggml_tensor *tensor);
cache_tensor *cache_at(const void *address);
/* The slots that these bytes touch. Returns whether the bytes fill them. */
bool cache_slots(const cache_tensor *cache, const void *start, size_t bytes, slot_range *slots);

void cache_note_used(cache_tensor *cache, slot_range slots);
/* The host's graph of this number writes tokens. Returns whether it is the buffer's first write. */
bool cache_note_tokens(cache_tensor *cache, const int64_t *slots, size_t count, uint64_t graph);
void cache_note_saved(cache_tensor *cache, slot_range slots, const uint8_t *copy);
/* The slots get other tokens from `source`, which may be NULL. */
void cache_note_restored(cache_tensor *cache, slot_range slots, const uint8_t *source);
/* The same tokens have other keys. */
void cache_note_moved(cache_tensor *cache);

#endif
