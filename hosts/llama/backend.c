/* A context's backend, and its CPU backend as we wrap it. Whichever of the two the scheduler gives
 * a node to, it runs in ggml's CPU backend, with our part in place of ggml's: see team.h. */
#include <stdlib.h>

#include "clock.h"
#include "plugin.h"
#include "weights.h"

typedef struct backend_state {
    ggml_backend backend;
    ggml_backend wrapper; /* a copy of `cpu`, which the context takes for it */
    ggml_backend *cpu;
    int owners;         /* of those first two, that have not been freed */
    ggml_device device; /* the backend's, with what it claims in this context */
    team team;
    attention attention;
    weights weights;
    ggml_backend *serial; /* another CPU backend, for single nodes within a graph */
    ggml_context *graph_memory;
    ggml_cgraph *one_node;
    uint64_t number;
    struct context_setup seen; /* all zero unless a scheduler has used it */
    bool started, bypassed;
} backend_state;

_Thread_local struct context_setup setup;
/* llama.cpp makes a context's CPU backend just after ours, and before it gives ours any threads. */
static _Thread_local backend_state *awaiting_cpu;
static atomic_bool served; /* any context's attention */

ggml_set_threads *set_threads_of(ggml_device *device) {
    return (ggml_set_threads *)ggml_backend_reg_get_proc_address(device->registry, SET_THREADS);
}

enum ggml_status backend_forward(ggml_backend *backend, ggml_tensor *node) {
    backend_state *state = backend->context;
    ggml_graph_clear(state->one_node);
    ggml_graph_add_node(state->one_node, node);
    return state->serial->compute(state->serial, state->one_node);
}

/* ---- Nodes ---- */

static node_outcome done_unless(enum ggml_status failure) {
    return failure ? NODE_FAILED : NODE_DONE;
}

static node_outcome run_attention(backend_state *state, const ggml_tensor *node) {
    resolved_node resolved;
    if (attention_knows_inputs(node) && cell_lists_resolve(&state->attention, node, &resolved) &&
        attention_has_kernel(&resolved.node)) {
        const uint64_t start = nanoseconds_now();
        const enum ggml_status status =
            attention_run(&state->backend, &state->attention, &resolved);
        controls.stats->attention_nodes++;
        controls.stats->attention_nanoseconds += nanoseconds_now() - start;
        return done_unless(status);
    }
    if (controls.stats->forwarded_nodes++ == 0)
        say("no kernel for attention of this kind (%s keys, %s values); ggml runs it, with no "
            "policy",
            ggml_type_name(node->src[KEYS]->type), ggml_type_name(node->src[VALUES]->type));
    packing_note_reader(node->src[KEYS]);
    packing_note_reader(node->src[VALUES]);
    return NODE_LEFT_TO_HOST;
}

static node_outcome run_write(backend_state *state, cache_tensor *cache, const ggml_tensor *node) {
    if (!shift_packed(&state->backend, cache, node))
        return cache_note_node(cache, node, state->attention.graph) ? NODE_FAILED
                                                                    : NODE_LEFT_TO_HOST;
    cache_note_moved(cache);
    return done_unless(shift_exact(&state->backend, cache, node));
}

static node_outcome run_product(backend_state *state, const ggml_tensor *node) {
    const uint64_t start = nanoseconds_now();
    if (!weights_multiply(&state->weights, node)) return NODE_LEFT_TO_HOST;
    controls.stats->weights_nodes++;
    controls.stats->weights_nanoseconds += nanoseconds_now() - start;
    return NODE_DONE;
}

static bool wants_node(void *user, const ggml_tensor *node) {
    const backend_state *state = user;
    return node->op == host.ops.attention || cache_of(node) || weights_wants(&state->weights, node);
}

static node_outcome run_node(void *user, ggml_tensor *node) {
    if (node->op == host.ops.attention) return run_attention(user, node);
    return cache_of(node) ? run_write(user, cache_of(node), node) : run_product(user, node);
}

static enum ggml_status graph_compute(ggml_backend *backend, ggml_cgraph *graph) {
    backend_state *state = backend->context;
    return team_compute(&state->team, state->cpu, graph);
}

/* ---- A context's start ---- */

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
    threads = threads < 1 ? 1 : threads > KVS_MAX_THREADS ? KVS_MAX_THREADS : threads;
    if (awaiting_cpu == state) awaiting_cpu = NULL;
    if (!state->wrapper.guid) set_threads_of(host.cpu)(state->cpu, threads);
    kvs_context_set_threads(state->attention.context, threads);
    state->attention.graph = ++graphs;
    state->attention.new_graph = true;
    if (state->bypassed) return;
    if (!state->started) start(state);
    settings_begin_graph();
}

/* ---- Making and freeing ---- */

static const char *get_name(ggml_backend *backend) {
    (void)backend;
    return PLUGIN_DEVICE;
}

static void free_backend(ggml_backend *backend) {
    backend_state *state = backend->context;
    if (--state->owners) return;
    if (setup.backend == state->number) setup.probing = false; /* its context was never made */
    if (awaiting_cpu == state) awaiting_cpu = NULL;
    ggml_free(state->graph_memory);
    ggml_backend_free(state->cpu);
    ggml_backend_free(state->serial);
    team_free(&state->team);
    kvs_context_free(state->attention.context);
    free(state->attention.unwanted);
    for (int i = 0; i < 2; i++) free(state->attention.masks[i].entries);
    free(state);
}

ggml_backend *backend_create(ggml_device *device, const char *options) {
    static _Atomic uint64_t backends;
    backend_state *state = calloc(1, sizeof *state);
    if (!state) return NULL;
    state->backend = (ggml_backend){.guid = "kvskim backend.",
                                    .name = get_name,
                                    .free = free_backend,
                                    .synchronize = synchronize,
                                    .compute = graph_compute,
                                    .device = &state->device,
                                    .context = state};
    state->owners = 1;
    state->device = *device;
    state->team = (team){wants_node, run_node, .user = state};
    state->attention.context = settings_new_context();
    state->cpu = host.stock_cpu.new_backend(host.cpu, options);
    state->serial = host.stock_cpu.new_backend(host.cpu, options);
    state->graph_memory =
        ggml_init((ggml_arena){ggml_graph_overhead_custom(1, false), .no_data = true});
    if (!state->attention.context || !state->cpu || !state->serial || !state->graph_memory) {
        free_backend(&state->backend);
        return NULL;
    }
    state->one_node = ggml_new_graph_custom(state->graph_memory, 1, false);
    set_threads_of(host.cpu)(state->serial, 1);
    state->weights = weights_open(state->attention.context, &state->backend);
    state->number = ++backends;
    state->bypassed = controls.bypassed;
    if (state->bypassed) state->device.supports_op = device_supports_nothing;
    awaiting_cpu = state->bypassed ? NULL : state;
    setup = (struct context_setup){state->number, .probing = true};
    return &state->backend;
}

static ggml_backend *beside(ggml_backend *wrapper) {
    return (ggml_backend *)((uint8_t *)wrapper - offsetof(backend_state, wrapper));
}

static enum ggml_status compute_wrapped(ggml_backend *wrapper, ggml_cgraph *graph) {
    return graph_compute(beside(wrapper), graph);
}

static void free_wrapper(ggml_backend *wrapper) { free_backend(beside(wrapper)); }

ggml_backend *backend_create_cpu(ggml_device *device, const char *options) {
    backend_state *state = awaiting_cpu;
    if (!state) return host.stock_cpu.new_backend(device, options);
    awaiting_cpu = NULL;
    state->owners++;
    state->device.supports_op = device_supports_beside_cpu;
    state->wrapper = *state->cpu;
    state->wrapper.compute = compute_wrapped;
    state->wrapper.free = free_wrapper;
    return &state->wrapper;
}
