#include "device/backend.h"

#include "device/claims.h"
#include "modes/events.h"
#include "ops/attention.h"
#include "ops/weights.h"
#include "settings/settings.h"
#include "util/util.h"

typedef struct backend_state {
    ggml_backend backend;
    ggml_backend wrapper; /* a copy of `cpu`, which the context takes for it */
    ggml_backend *cpu;
    int owners;         /* of those first two, that have not been freed */
    ggml_device device; /* the backend's, with what it claims in this context */
    team team;
    attention attention;
    weights weights;
    uint64_t number;
    struct context_setup seen; /* all zero unless a scheduler has used it */
    bool started;
} backend_state;

/* llama.cpp makes a context's CPU backend just after ours, and before it gives ours any threads. */
static _Thread_local backend_state *awaiting_cpu;
static atomic_bool served; /* any context's attention */

/* ---- Nodes ---- */

static bool wants_node(void *user, const ggml_tensor *node) {
    const backend_state *state = user;
    return node->op == host.ops.attention || events_concern(node) ||
           weights_wants(&state->weights, node);
}

static node_outcome run_node(void *user, ggml_tensor *node) {
    backend_state *state = user;
    if (node->op == host.ops.attention) return attention_run(&state->attention, node);
    return events_concern(node) ? events_before_node(node, state->attention.graph)
                                : weights_run(&state->weights, node);
}

static enum ggml_status graph_compute(ggml_backend *backend, ggml_cgraph *graph) {
    backend_state *state = backend->context;
    const enum ggml_status status = team_compute(&state->team, state->cpu, graph);
    events_count_bytes();
    return status;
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
    if (!settings_are_loaded() || atomic_flag_test_and_set(&announced)) return;
    const kvs_policy *policy = settings_policy();
    say("active, with policy %s and %s kernels%s", kvs_policy_text(policy),
        kvs_context_kernels(context),
        settings_info()->lossy
            ? ". Treat this policy as lossy: check it on your model with `kvskim eval`."
            : "");
    if (host_has_gpu())
        say("beside a GPU it serves only the layers whose cache is in RAM, as with -nkvo");
    if (settings_info()->evicts && !settings_info()->archive && !settings_info()->packs_evicted)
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
    if (!served && settings_require_attention()) _Exit(EXIT_FAILURE);
}

/* llama.cpp calls this before each graph, whether or not any of the graph is ours. */
void backend_set_threads(ggml_backend *backend, int threads) {
    static _Atomic uint64_t graphs;
    backend_state *state = backend->context;
    threads = threads < 1 ? 1 : threads > KVS_MAX_THREADS ? KVS_MAX_THREADS : threads;
    if (awaiting_cpu == state) awaiting_cpu = NULL;
    if (!state->wrapper.guid) host_set_threads(state->cpu, threads);
    kvs_context_set_threads(state->attention.context, threads);
    state->attention.graph = ++graphs;
    state->attention.new_graph = true;
    if (!state->started) start(state);
    settings_begin_graph();
}

/* ---- Making and freeing ---- */

static const char *get_name(ggml_backend *backend UNUSED) { return PLUGIN_DEVICE; }

static void free_backend(ggml_backend *backend) {
    backend_state *state = backend->context;
    if (--state->owners) return;
    if (setup.backend == state->number) setup.probing = false; /* its context was never made */
    if (awaiting_cpu == state) awaiting_cpu = NULL;
    ggml_backend_free(state->cpu);
    team_free(&state->team);
    attention_free(&state->attention);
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
    if (!state->attention.context || !state->cpu) {
        free_backend(&state->backend);
        return NULL;
    }
    state->weights = weights_open(state->attention.context);
    state->number = ++backends;
    awaiting_cpu = state;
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
    state->device.supports_op = claims_beside_cpu;
    state->wrapper = *state->cpu;
    state->wrapper.compute = compute_wrapped;
    state->wrapper.free = free_wrapper;
    return &state->wrapper;
}
