/* Runs the nodes that the scheduler gave us: attention here, the rest on ggml's CPU backend. */
#include <stdlib.h>

#include "clock.h"
#include "plugin.h"

typedef struct backend_state {
    struct ggml_backend backend;
    attention attention;
    int threads;
    ggml_backend_t cpu;
    ggml_backend_set_n_threads_t set_cpu_threads;
    struct ggml_context *graph_memory;
    struct ggml_cgraph *one_node;
    int graphs_without_attention; /* -1 once attention has come through */
} backend_state;

bool is_view_op(enum ggml_op op) {
    return op == GGML_OP_NONE || op == GGML_OP_RESHAPE || op == GGML_OP_VIEW ||
           op == GGML_OP_PERMUTE || op == GGML_OP_TRANSPOSE;
}

enum ggml_status backend_forward(ggml_backend_t backend, struct ggml_tensor *node) {
    backend_state *state = backend->context;
    /* Storing a few tokens takes less time than waking the other threads. */
    enum { FEW_NUMBERS = 1 << 14 };
    const bool small = node->op == GGML_OP_SET_ROWS && ggml_nelements(node->src[0]) <= FEW_NUMBERS;
    state->set_cpu_threads(state->cpu, small ? 1 : state->threads);
    ggml_graph_clear(state->one_node);
    ggml_graph_add_node(state->one_node, node);
    return ggml_backend_graph_compute(state->cpu, state->one_node);
}

static enum ggml_status run_attention(backend_state *state, const struct ggml_tensor *node) {
    const uint64_t start = nanoseconds_now();
    const enum ggml_status status = attention_run(&state->attention, node);
    controls.stats->attention_nodes++;
    controls.stats->attention_nanoseconds += nanoseconds_now() - start;
    return status;
}

static enum ggml_status run_node(backend_state *state, struct ggml_tensor *node) {
    if (node->op == GGML_OP_FLASH_ATTN_EXT) {
        state->graphs_without_attention = -1;
        if (attention_has_kernel(node)) return run_attention(state, node);
        if (controls.stats->forwarded_nodes++ == 0)
            say("no kernel for attention of this kind (%s keys, %s values); ggml runs it, with no "
                "policy",
                ggml_type_name(node->src[1]->type), ggml_type_name(node->src[2]->type));
        packing_note_reader(node->src[1]);
        packing_note_reader(node->src[2]);
    }
    cache_tensor *cache = cache_of(node);
    if (cache && shift_packed(&state->backend, cache, node)) {
        cache_note_moved(cache);
        return shift_exact(&state->backend, cache, node);
    }
    const enum ggml_status status =
        cache ? cache_note_node(cache, node, state->attention.graph) : GGML_STATUS_SUCCESS;
    return status == GGML_STATUS_SUCCESS ? backend_forward(&state->backend, node) : status;
}

static enum ggml_status graph_compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        struct ggml_tensor *node = ggml_graph_node(graph, i);
        if (is_view_op(node->op) || ggml_is_empty(node) ||
            !(node->flags & GGML_TENSOR_FLAG_COMPUTE))
            continue;
        const enum ggml_status status = run_node(backend->context, node);
        if (status != GGML_STATUS_SUCCESS) return status;
    }
    return GGML_STATUS_SUCCESS;
}

/* llama.cpp calls this before each graph, whether or not any of the graph is ours. */
void backend_set_threads(ggml_backend_t backend, int threads) {
    enum { PATIENCE = 3 };
    static _Atomic uint64_t graphs;
    backend_state *state = backend->context;
    state->threads = threads < 1 ? 1 : threads > KVS_MAX_THREADS ? KVS_MAX_THREADS : threads;
    kvs_context_set_threads(state->attention.context, state->threads);
    state->attention.graph = ++graphs;
    state->attention.new_graph = true;
    settings_begin_graph();
    if (state->graphs_without_attention < 0 || ++state->graphs_without_attention < PATIENCE) return;
    say("this model's attention is not passing through kvskim: " PLUGIN_BYPASS_CAUSES);
    state->graphs_without_attention = -1;
}

static const char *get_name(ggml_backend_t backend) {
    (void)backend;
    return PLUGIN_DEVICE;
}

static void free_backend(ggml_backend_t backend) {
    backend_state *state = backend->context;
    ggml_free(state->graph_memory);
    ggml_backend_free(state->cpu);
    kvs_context_free(state->attention.context);
    free(state->attention.unwanted);
    free(state);
}

static void announce(const kvs_context *context) {
    static atomic_flag announced = ATOMIC_FLAG_INIT;
    if (controls.quiet || atomic_flag_test_and_set(&announced)) return;
    const kvs_policy *policy = settings_policy();
    say("active, with policy %s and %s kernels%s", kvs_policy_text(policy),
        kvs_context_kernels(context),
        settings_info()->lossy
            ? ". Treat this policy as lossy: check it on your model with `kvskim eval`."
            : "");
    if (settings_info()->evicts && !settings_info()->archive)
        say(settings_info()->recalls
                ? "without archive=FOLDER, vestige in llama.cpp keeps a second copy of the cache"
                : "without archive=FOLDER, eviction in llama.cpp saves reads but no memory");
}

ggml_backend_t backend_create(ggml_backend_dev_t device, const char *parameters) {
    (void)parameters;
    static ggml_guid guid = "kvskim backend.";
    backend_state *state = calloc(1, sizeof *state);
    if (!state) return NULL;
    state->backend = (struct ggml_backend){
        .guid = &guid,
        .iface = {.get_name = get_name, .free = free_backend, .graph_compute = graph_compute},
        .device = device,
        .context = state};
    state->threads = GGML_DEFAULT_N_THREADS;
    state->attention.context = settings_new_context();
    state->cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    state->graph_memory = ggml_init((struct ggml_init_params){
        .mem_size = ggml_graph_overhead_custom(1, false), .no_alloc = true});
    if (!state->attention.context || !state->cpu || !state->graph_memory) {
        free_backend(&state->backend);
        return NULL;
    }
    state->one_node = ggml_new_graph_custom(state->graph_memory, 1, false);
    state->set_cpu_threads = (ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(
        ggml_backend_dev_backend_reg(ggml_backend_get_device(state->cpu)),
        "ggml_backend_set_n_threads");
    controls.backends++;
    announce(state->attention.context);
    return &state->backend;
}
