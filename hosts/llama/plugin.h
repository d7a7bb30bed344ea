/* The parts of the ggml backend. */
#ifndef KVSKIM_PLUGIN_H
#define KVSKIM_PLUGIN_H

#include "ggml-backend-impl.h"
#include "link.h"

/* ---- settings.c: the process's policy and counters ---- */

extern plugin_controls controls;

void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Says it and ends the process, since llama.cpp would otherwise carry on without kvskim. */
_Noreturn void refuse(const char *format, ...) __attribute__((format(printf, 1, 2)));

void settings_load(void);
const kvs_policy *settings_policy(void);
/* A context with the environment's settings, or NULL. */
kvs_context *settings_new_context(void);
void stats_collect(kvs_context *context);

/* ---- cache.c: writes to the K and V tensors ---- */

typedef struct cache_tensor {
    struct cache_tensor *next;
    const uint8_t *data;
    size_t cell_bytes;
    int layer;
    int cells, streams; /* cells in each stream */
    int *cells_used;    /* [streams] one past the last that was written */

    /* For keys only. */
    kvs_context *context; /* its buffer's */
    kvs_index *index;
    size_t index_bytes;
    int64_t *new_slots; /* of the latest SET_ROWS: one for each query that follows it */
    size_t new_count, new_capacity;
} cache_tensor;

/* The K or V cache tensor that this tensor is, or is a view of, or NULL. */
const struct ggml_tensor *cache_root(const struct ggml_tensor *tensor);
/* Its state, which is NULL until it has memory. */
cache_tensor *cache_of(const struct ggml_tensor *tensor);

cache_tensor *cache_create(const struct ggml_tensor *tensor, kvs_context *context);
void cache_free(cache_tensor *cache);
/* Bytes that now hold other tokens, as after a restore. */
void cache_note_replaced(cache_tensor *cache, const void *data, size_t bytes);
void cache_note_cleared(cache_tensor *cache);
/* A node that wrote to the cache has run. */
enum ggml_status cache_note_node(cache_tensor *cache, const struct ggml_tensor *node);
void cache_note_index_size(cache_tensor *cache);

/* ---- buffer.c ---- */

extern struct ggml_backend_buffer_type buffer_type;
size_t physical_memory(void);

/* ---- attention.c ---- */

typedef struct attention {
    kvs_context *context;
    int32_t *sequences; /* scratch: query counts, lengths and blocks */
    size_t capacity;
} attention;

bool attention_has_kernel(const struct ggml_tensor *node);
enum ggml_status attention_run(attention *state, const struct ggml_tensor *node);

/* ---- audit.c ---- */

/* kvs_attend for a batch of decode steps, which adds what it saw to controls.audit. */
kvs_status audit_attend(kvs_context *context, const cache_tensor *cache, const kvs_view *view,
                        kvs_batch batch, float *out);

/* ---- backend.c ---- */

ggml_backend_t backend_create(ggml_backend_dev_t device, const char *parameters);
void backend_set_threads(ggml_backend_t backend, int threads);
bool is_view_op(enum ggml_op op);

#endif
