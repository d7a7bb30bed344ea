#include "device/claims.h"

#include "ops/node.h"
#include "settings/settings.h"
#include "util/util.h"

_Thread_local struct context_setup setup;

/* The buffer of the nearest weights that the tensor is computed from, or NULL. */
// NOLINTNEXTLINE(misc-no-recursion): the depth is bounded
static ggml_buffer *weights_behind(const ggml_tensor *tensor, int depth) {
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        ggml_buffer *buffer = tensor->src[i] ? tensor->src[i]->buffer : NULL;
        if (buffer && fields_of(buffer)->usage == GGML_BUFFER_OF_WEIGHTS) return buffer;
    }
    ggml_buffer *found = NULL;
    for (int i = 0; depth && !found && i < GGML_MAX_SRC; i++) {
        if (tensor->src[i]) found = weights_behind(tensor->src[i], depth - 1);
    }
    return found;
}

/* Where the weights of the node's layer are. */
static enum ggml_device_type place_of(const ggml_tensor *node) {
    enum { MOST_NODES = 16 };
    ggml_buffer *weights = weights_behind(node, MOST_NODES);
    ggml_buffer_type *type = weights ? fields_of(weights)->type : NULL;
    ggml_device *device = type ? ggml_backend_buft_get_device(type) : NULL;
    return !device || ggml_backend_buft_is_host(type) ? GGML_DEVICE_CPU
                                                      : ggml_backend_dev_type(device);
}

/* Its heads are shared among GPUs, and llama.cpp aborts if they come from elsewhere. */
static bool decline_split_layer(void) {
    static const char cause[] =
        "under `-sm tensor` llama.cpp keeps the attention of layers on GPUs";
    static atomic_flag said = ATOMIC_FLAG_INIT;
    if (settings_info()->packs) refuse("pack cannot run: %s", cause);
    setup.has_attention = true; /* or it would be stopped for want of any */
    if (!atomic_flag_test_and_set(&said)) say("%s, so no policy applies to those", cause);
    return false;
}

/* Notes that the context has such a node. */
static bool is_attention_in_ram(const ggml_tensor *node) {
    if (node->op != host.ops.attention || setup.probing) return false;
    const ggml_tensor *keys = root_of(node->src[KEYS]);
    if (keys->buffer && !buffer_of(keys)) return false;
    setup.has_attention = true;
    return true;
}

bool claims_alone(ggml_device *device UNUSED, const ggml_tensor *node) {
    if (is_view_op(node->op)) return true;
    if (node->op != host.ops.attention)
        return cache_of(node) && host.stock_cpu.supports_op(host.cpu, node);
    if (!is_attention_in_ram(node)) return false;
    node_check_model(node);
    return host.stock_cpu.supports_op(host.cpu, node);
}

/* The scheduler offers us attention before a GPU only if we took the writes just before it.
 *
 * One upload of the cache serves all of a batch's queries, and from LEAST_QUERIES on ggml itself
 * finds that worth it for weights. So a prompt goes where stock sends it, unless the policy packs
 * or evicts, and has to see it. */
bool claims_beside_cpu(ggml_device *device, const ggml_tensor *node) {
    enum { LEAST_QUERIES = 32 };
    const kvs_policy_info *policy = settings_info();
    if (!claims_alone(device, node)) return false;
    if (is_view_op(node->op)) return true;
    if (!host_has_gpu()) return false;
    const enum ggml_device_type place = place_of(node);
    if (place == GGML_DEVICE_META) return decline_split_layer();
    if (policy->packs || policy->evicts) return true;
    if (node->op == host.ops.attention && node->src[QUERIES]->ne[TOKENS] >= LEAST_QUERIES)
        return false;
    return policy->lossy || place != GGML_DEVICE_CPU;
}

/* Beside a GPU, the scheduler may give attention to the CPU and never ask us. */
bool claims_of_cpu(ggml_device *cpu, const ggml_tensor *node) {
    is_attention_in_ram(node);
    return host.stock_cpu.supports_op(cpu, node);
}
