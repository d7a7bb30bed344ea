/* Runs the nodes that the scheduler gave us: attention here, the rest on ggml's CPU backend. */
#include <stdlib.h>

#include "clock.h"
#include "plugin.h"

typedef struct backend_state {
    ggml_backend backend;
    attention attention;
    int threads;
    ggml_backend *cpu;
    ggml_set_threads *set_cpu_threads;
    ggml_context *graph_memory;
    ggml_cgraph *one_node;
    uint64_t number;
    ggml_device idle_device;   /* in place of ours, in a context that is to be stock's */
    struct context_setup seen; /* all zero unless a scheduler has used it */
    bool started;
} backend_state;

_Thread_local struct context_setup setup;
static atomic_bool served; /* any context's attention */

ggml_set_threads *set_threads_of(ggml_device *device) {
    return (ggml_set_threads *)ggml_backend_reg_get_proc_address(device->registry, SET_THREADS);
}

enum ggml_status backend_forward(ggml_backend *backend, ggml_tensor *node) {
    backend_state *state = backend->context;
    /* Storing a few tokens takes less time than waking the other threads. */
    enum { FEW_NUMBERS = 1 << 14 };
    const bool small = node->op == host.ops.set_rows && ggml_nelements(node->src[0]) <= FEW_NUMBERS;
    state->set_cpu_threads(state->cpu, small ? 1 : state->threads);
    ggml_graph_clear(state->one_node);
    ggml_graph_add_node(state->one_node, node);
    return ggml_backend_graph_compute(state->cpu, state->one_node);
}

static enum ggml_status run_attention(backend_state *state, const resolved_node *node) {
    const uint64_t start = nanoseconds_now();
    const enum ggml_status status = attention_run(&state->backend, &state->attention, node);
    controls.stats->attention_nodes++;
    controls.stats->attention_nanoseconds += nanoseconds_now() - start;
    return status;
}

static enum ggml_status run_node(backend_state *state, ggml_tensor *node) {
    if (node->op == host.ops.attention) {
        resolved_node resolved;
        if (cell_lists_resolve(&state->attention, node, &resolved) &&
            attention_has_kernel(&resolved.node))
            return run_attention(state, &resolved);
        if (controls.stats->forwarded_nodes++ == 0)
            say("no kernel for attention of this kind (%s keys, %s values); ggml runs it, with no "
                "policy",
                ggml_type_name(node->src[KEYS]->type), ggml_type_name(node->src[VALUES]->type));
        packing_note_reader(node->src[KEYS]);
        packing_note_reader(node->src[VALUES]);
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

static enum ggml_status graph_compute(ggml_backend *backend, ggml_cgraph *graph) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        ggml_tensor *node = ggml_graph_node(graph, i);
        if (is_view_op(node->op) || ggml_is_empty(node) ||
            !(node->flags & GGML_TENSOR_FLAG_COMPUTE))
            continue;
        const enum ggml_status status = run_node(backend->context, node);
        if (status != GGML_STATUS_SUCCESS) return status;
    }
    return GGML_STATUS_SUCCESS;
}

/* A scheduler does this before it plans a real graph, and not before a trial. */
static void synchronize(ggml_backend *backend) {
    backend_state *state = backend->context;
    if (setup.backend != state->number) return;
    setup.probing = false;
    state->seen = setup;
    if (setup.has_attention) served = true;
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
    if (host_has_gpu())
        say("beside a GPU it serves only the layers whose cache is in RAM, as with -nkvo");
    if (settings_info()->evicts && !settings_info()->archive)
        say(settings_info()->recalls
                ? "without archive=FOLDER, vestige in llama.cpp keeps a second copy of the cache"
                : "without archive=FOLDER, eviction in llama.cpp saves reads but no memory");
}

static const char *bypass_cause(const struct context_setup *seen) {
    if (seen->has_cache)
        return "flash attention is off, by an option or for this model; pass `-fa on`";
    return host_has_gpu() ? "the KV cache is on the GPU, where kvskim has nothing to do; `-nkvo` "
                            "keeps it in RAM"
                          : "the model has no KV cache, and no flash attention";
}

/* At the context's first graph, since llama.cpp's --fit makes contexts that never run one. */
static void start(backend_state *state) {
    state->started = true;
    if (setup.backend == state->number) setup.probing = false;
    if (!state->seen.backend || state->seen.has_attention) {
        announce(state->attention.context);
        return;
    }
    /* A later model, such as one that drafts, may do without us. */
    say("attention %s pass through the plug-in: %s", served ? "of one model does not" : "cannot",
        bypass_cause(&state->seen));
    if (!served && controls.required) _Exit(EXIT_FAILURE);
}

/* llama.cpp calls this before each graph, whether or not any of the graph is ours. */
void backend_set_threads(ggml_backend *backend, int threads) {
    static _Atomic uint64_t graphs;
    backend_state *state = backend->context;
    state->threads = threads < 1 ? 1 : threads > KVS_MAX_THREADS ? KVS_MAX_THREADS : threads;
    kvs_context_set_threads(state->attention.context, state->threads);
    state->attention.graph = ++graphs;
    state->attention.new_graph = true;
    if (backend->device == &state->idle_device) return;
    if (!state->started) start(state);
    settings_begin_graph();
}

static const char *get_name(ggml_backend *backend) {
    (void)backend;
    return PLUGIN_DEVICE;
}

static void free_backend(ggml_backend *backend) {
    backend_state *state = backend->context;
    if (setup.backend == state->number) setup.probing = false; /* its context was never made */
    ggml_free(state->graph_memory);
    ggml_backend_free(state->cpu);
    kvs_context_free(state->attention.context);
    free(state->attention.unwanted);
    for (int i = 0; i < 2; i++) free(state->attention.masks[i].entries);
    free(state);
}

static bool supports_nothing(ggml_device *device, const ggml_tensor *node) {
    (void)device;
    (void)node;
    return false;
}

ggml_backend *backend_create(ggml_device *device, const char *options) {
    (void)options;
    static _Atomic uint64_t backends;
    backend_state *state = calloc(1, sizeof *state);
    if (!state) return NULL;
    state->backend = (ggml_backend){.guid = "kvskim backend.",
                                    .name = get_name,
                                    .free = free_backend,
                                    .synchronize = synchronize,
                                    .compute = graph_compute,
                                    .device = device,
                                    .context = state};
    state->threads = 1;
    state->attention.context = settings_new_context();
    state->cpu = ggml_backend_dev_init(host.cpu, NULL);
    state->graph_memory =
        ggml_init((ggml_arena){ggml_graph_overhead_custom(1, false), .no_data = true});
    if (!state->attention.context || !state->cpu || !state->graph_memory) {
        free_backend(&state->backend);
        return NULL;
    }
    state->one_node = ggml_new_graph_custom(state->graph_memory, 1, false);
    state->set_cpu_threads = set_threads_of(host.cpu);
    state->number = ++backends;
    if (controls.bypassed) {
        state->idle_device = *device;
        state->idle_device.supports_op = supports_nothing;
        state->backend.device = &state->idle_device;
    }
    setup = (struct context_setup){state->number, .probing = true};
    return &state->backend;
}
