/* The part of ggml's binary interface that the plug-in uses, so that one binary serves any host.
 *
 * It describes backend interface 2, from ggml 0.11.1 on, and interface 3. host_bind() checks what
 * it can of this against the host, and self_test() the rest. */
#ifndef KVSKIM_HOST_H
#define KVSKIM_HOST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define UNUSED __attribute__((unused)) /* a parameter that a table of calls imposes */

/* ---- Tensors ---- */

enum { GGML_MAX_SRC = 10, GGML_OP_PARAMS = 16, GGML_TENSOR_FLAG_COMPUTE = 16 };
enum {
    GGML_ROPE_TYPE_NORMAL = 0,
    GGML_ROPE_TYPE_NEOX = 2,
    GGML_ROPE_TYPE_MROPE = 8,
    GGML_ROPE_TYPE_IMROPE = 40
};
/* GGUF files hold these numbers, so they never change. */
enum ggml_type {
    GGML_TYPE_F32,
    GGML_TYPE_F16,
    GGML_TYPE_Q4_0,
    GGML_TYPE_Q8_0 = 8,
    GGML_TYPE_Q4_K = 12,
    GGML_TYPE_Q5_K,
    GGML_TYPE_Q6_K,
    GGML_TYPE_IQ4_XS = 23,
    GGML_TYPE_I32 = 26,
    GGML_TYPE_I64,
    GGML_TYPE_BF16 = 30,
    GGML_TYPE_MXFP4 = 39
};
enum ggml_status { GGML_STATUS_ALLOC_FAILED = -2, GGML_STATUS_FAILED, GGML_STATUS_SUCCESS };

typedef struct ggml_tensor {
    enum ggml_type type;
    struct ggml_buffer *buffer;
    int64_t ne[4]; /* sizes, fastest first */
    size_t nb[4];  /* strides in bytes */
    int op;        /* see host.ops */
    int32_t op_params[GGML_OP_PARAMS];
    int32_t flags;
    struct ggml_tensor *src[GGML_MAX_SRC], *view_src;
    size_t view_offs;
    void *data;
    char name[64];
    void *extra, *padding;
} ggml_tensor;

/* An attention node's inputs, and their dimensions after the first. */
enum { QUERIES, KEYS, VALUES, MASK, SINKS, CELL_LISTS, KNOWN_INPUTS };
enum { TOKENS = 1, HEADS = 2, STREAMS = 3 };
enum { MASK_HIDDEN = 0xFC00 }; /* f16's -infinity */

typedef struct ggml_context ggml_context;
typedef void ggml_custom_op(ggml_tensor *node, int thread, int threads, void *user);

/* Only its start. */
typedef struct ggml_cgraph {
    int room, node_count, leaf_count;
    ggml_tensor **nodes;
} ggml_cgraph;

typedef struct ggml_arena {
    size_t bytes;
    void *memory;
    bool no_data;
} ggml_arena;

/* ---- Buffers ---- */

typedef struct ggml_buffer ggml_buffer;
typedef union ggml_buffer_type ggml_buffer_type;
typedef struct ggml_device ggml_device;
typedef ggml_buffer *ggml_allocate(ggml_buffer_type *type, size_t bytes);

union ggml_buffer_type {
    struct {
        const char *(*name)(ggml_buffer_type *type);
        ggml_allocate *allocate;
    } any;
    struct {
        void *common[2];
        size_t (*alignment)(ggml_buffer_type *type);
        void *optional[3];
        ggml_device *device;
        void *context;
    } v2;
    struct {
        void *common[2], *allocate_many;
        size_t (*alignment)(ggml_buffer_type *type);
        void *optional[4];
        ggml_device *device;
        void *context;
    } v3;
};

/* It is passed by value, and a host reads only as much as it knows. */
typedef struct ggml_buffer_calls {
    void (*free)(ggml_buffer *buffer);
    void *(*base)(ggml_buffer *buffer);
    enum ggml_status (*init_tensor)(ggml_buffer *buffer, ggml_tensor *tensor);
    void (*fill)(ggml_buffer *buffer, ggml_tensor *tensor, uint8_t value, size_t at, size_t bytes);
    void (*set)(ggml_buffer *buffer, ggml_tensor *tensor, const void *from, size_t at,
                size_t bytes);
    void (*get)(ggml_buffer *buffer, const ggml_tensor *tensor, void *to, size_t at, size_t bytes);
    void *strided_copies[2];
    bool (*copy)(ggml_buffer *buffer, const ggml_tensor *from, ggml_tensor *to);
    void (*clear)(ggml_buffer *buffer, uint8_t value);
    void (*reset)(ggml_buffer *buffer);
    void *batched_copies[3]; /* only in interface 3 */
} ggml_buffer_calls;

/* A buffer is its calls, and then these. */
typedef struct ggml_buffer_fields {
    ggml_buffer_type *type;
    void *context;
    size_t bytes;
    int usage;
} ggml_buffer_fields;

enum { GGML_BUFFER_OF_WEIGHTS = 1 };

/* ---- Backends, devices and registries ---- */

typedef struct ggml_backend {
    const char *guid; /* 16 bytes */
    const char *(*name)(struct ggml_backend *backend);
    void (*free)(struct ggml_backend *backend);
    void *asynchronous_copies[5];
    void (*synchronize)(struct ggml_backend *backend);
    void *plans[4];
    enum ggml_status (*compute)(struct ggml_backend *backend, ggml_cgraph *graph);
    void *events[2], *optimize;
    ggml_device *device;
    void *context;
} ggml_backend;

enum ggml_device_type {
    GGML_DEVICE_CPU,
    GGML_DEVICE_GPU,
    GGML_DEVICE_IGPU,
    GGML_DEVICE_ACCEL,
    GGML_DEVICE_META
};

typedef struct ggml_device_properties {
    const char *name, *description;
    size_t free_bytes, total_bytes;
    enum ggml_device_type type;
    /* The host zeroes these, and what follows them. */
    const char *id;
    bool asynchronous, pins_memory, wraps_memory, has_events, maps_files;
} ggml_device_properties;

struct ggml_device {
    const char *(*name)(ggml_device *device);
    const char *(*description)(ggml_device *device);
    void (*memory)(ggml_device *device, size_t *free_bytes, size_t *total_bytes);
    enum ggml_device_type (*type)(ggml_device *device);
    void (*properties)(ggml_device *device, ggml_device_properties *properties);
    ggml_backend *(*new_backend)(ggml_device *device, const char *options);
    ggml_buffer_type *(*buffer_type)(ggml_device *device);
    void *host_buffers[2];
    bool (*supports_op)(ggml_device *device, const ggml_tensor *node);
    bool (*supports_buffer_type)(ggml_device *device, ggml_buffer_type *type);
    void *offload, *events[3];
    struct ggml_registry *registry;
    void *context;
};

typedef struct ggml_registry {
    int interface;
    const char *(*name)(struct ggml_registry *registry);
    size_t (*device_count)(struct ggml_registry *registry);
    ggml_device *(*device)(struct ggml_registry *registry, size_t number);
    void *(*find)(struct ggml_registry *registry, const char *name);
    void *context;
} ggml_registry;

/* ---- The host's functions, as pointers of the same names ---- */

// clang-format off
#define HOST_FUNCTIONS(X)                                                                          \
    X(const char *, ggml_version, void)                                                            \
    X(const char *, ggml_op_name, int)                                                             \
    X(const char *, ggml_type_name, enum ggml_type)                                                \
    X(size_t, ggml_type_size, enum ggml_type)                                                      \
    X(size_t, ggml_row_size, enum ggml_type, int64_t)                                              \
    X(size_t, ggml_nbytes, const ggml_tensor *)                                                    \
    X(int64_t, ggml_nelements, const ggml_tensor *)                                                \
    X(bool, ggml_is_contiguous, const ggml_tensor *)                                               \
    X(bool, ggml_is_empty, const ggml_tensor *)                                                    \
    X(bool, ggml_is_matrix, const ggml_tensor *)                                                   \
    X(bool, ggml_is_vector, const ggml_tensor *)                                                   \
    X(const char *, ggml_get_name, const ggml_tensor *)                                            \
    X(ggml_tensor *, ggml_set_name, ggml_tensor *, const char *)                                   \
    X(ggml_context *, ggml_init, ggml_arena)                                                       \
    X(void, ggml_free, ggml_context *)                                                             \
    X(ggml_tensor *, ggml_new_tensor_3d, ggml_context *, enum ggml_type, int64_t, int64_t, int64_t) \
    X(ggml_tensor *, ggml_set_rows, ggml_context *, ggml_tensor *, ggml_tensor *, ggml_tensor *)   \
    X(ggml_tensor *, ggml_flash_attn_ext, ggml_context *, ggml_tensor *, ggml_tensor *,            \
      ggml_tensor *, ggml_tensor *, float, float, float)                                           \
    X(void, ggml_flash_attn_ext_add_sinks, ggml_tensor *, ggml_tensor *)                           \
    X(size_t, ggml_graph_overhead_custom, size_t, bool)                                            \
    X(ggml_cgraph *, ggml_new_graph_custom, ggml_context *, size_t, bool)                          \
    X(void, ggml_build_forward_expand, ggml_cgraph *, ggml_tensor *)                               \
    X(void, ggml_graph_add_node, ggml_cgraph *, ggml_tensor *)                                     \
    X(ggml_tensor **, ggml_graph_nodes, ggml_cgraph *)                                             \
    X(ggml_tensor *, ggml_custom_4d, ggml_context *, enum ggml_type, int64_t, int64_t, int64_t,    \
      int64_t, ggml_tensor **, int, ggml_custom_op *, int, void *)                                 \
    X(ggml_buffer_type *, ggml_backend_cpu_buffer_type, void)                                      \
    X(bool, ggml_backend_buft_is_host, ggml_buffer_type *)                                         \
    X(size_t, ggml_backend_buft_get_alignment, ggml_buffer_type *)                                 \
    X(ggml_device *, ggml_backend_buft_get_device, ggml_buffer_type *)                             \
    X(ggml_buffer *, ggml_backend_buft_alloc_buffer, ggml_buffer_type *, size_t)                   \
    X(ggml_buffer *, ggml_backend_alloc_ctx_tensors_from_buft, ggml_context *, ggml_buffer_type *) \
    X(ggml_buffer *, ggml_backend_buffer_init, ggml_buffer_type *, ggml_buffer_calls, void *, size_t) \
    X(void, ggml_backend_tensor_get, const ggml_tensor *, void *, size_t, size_t)                  \
    X(void, ggml_backend_tensor_set, ggml_tensor *, const void *, size_t, size_t)                  \
    X(void, ggml_backend_buffer_clear, ggml_buffer *, uint8_t)                                     \
    X(void, ggml_backend_buffer_free, ggml_buffer *)                                               \
    X(ggml_backend *, ggml_backend_dev_init, ggml_device *, const char *)                          \
    X(void, ggml_backend_free, ggml_backend *)                                                     \
    X(enum ggml_status, ggml_backend_graph_compute, ggml_backend *, ggml_cgraph *)                 \
    X(size_t, ggml_backend_dev_count, void)                                                        \
    X(ggml_device *, ggml_backend_dev_get, size_t)                                                 \
    X(ggml_device *, ggml_backend_dev_by_type, enum ggml_device_type)                              \
    X(enum ggml_device_type, ggml_backend_dev_type, ggml_device *)                                 \
    X(ggml_registry *, ggml_backend_dev_backend_reg, ggml_device *)                                \
    X(void *, ggml_backend_reg_get_proc_address, ggml_registry *, const char *)
// clang-format on

#define DECLARE(result, name, ...) extern result (*(name))(__VA_ARGS__);
HOST_FUNCTIONS(DECLARE)
#undef DECLARE

extern struct host {
    int interface;
    ggml_device *cpu;
    ggml_device stock_cpu; /* its calls, before we stood in front of some */
    /* Their numbers change between releases. */
    struct {
        int none, concat, reshape, view, permute, transpose, set_rows, product, expert_product,
            rope, attention;
    } ops;
} host;

/* Fills in all of the above from the library that holds this code address, or refuses the host. */
void host_bind(const void *caller);
_Noreturn void host_refuse(const char *cause);
bool host_has_gpu(void);
/* Whether its CPU backend was built with this, as llama.cpp's system_info lists them. */
bool host_has_feature(const char *name);
#define SET_THREADS "ggml_backend_set_n_threads"
void host_set_threads(ggml_backend *backend, int threads);
/* Runs one node on ggml's CPU backend, in this thread. */
bool host_run_node(ggml_tensor *node);

static inline ggml_buffer_fields *fields_of(ggml_buffer *buffer) {
    const size_t calls = host.interface == 2 ? offsetof(ggml_buffer_calls, batched_copies)
                                             : sizeof(ggml_buffer_calls);
    return (ggml_buffer_fields *)((uint8_t *)buffer + calls);
}

static inline bool is_view_op(int op) {
    return op == host.ops.none || op == host.ops.reshape || op == host.ops.view ||
           op == host.ops.permute || op == host.ops.transpose;
}

/* The tensor whose memory this one uses. */
static inline const ggml_tensor *root_of(const ggml_tensor *tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

#endif
