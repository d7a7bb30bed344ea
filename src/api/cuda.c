/* The public calls for a GPU. Each checks the device and every pointer before it launches. */
#include <string.h>

#include "api/store.h"
#include "cuda/step.h"
#include "select/vestige.h"

typedef struct argument {
    const char *name;
    const void *pointer;
    size_t alignment;
    bool needed;
} argument;

static kvs_status read_policy(kvs_context *context, const kvs_policy *policy, kvs_gpu_policy *own) {
    const kvs_settings *settings = &policy->settings;
    const bool tiered = policy->keeper->recalls;
    *own = (kvs_gpu_policy){.method = tiered             ? KVS_GPU_VESTIGE
                                      : policy->selector ? policy->selector->gpu
                                                         : KVS_GPU_DENSE,
                            .lossy = policy->lossy,
                            .evicts = policy->evicts && !tiered,
                            .limit = (int)settings->limit,
                            .margin = (float)settings->margin,
                            .budget = (int)settings->budget,
                            .allowance = (float)(1 - settings->gamma),
                            .keep = settings->keep};
    const char *name = settings->certify ? "certify"
                       : settings->skims ? "recall=skim"
                                         : policy->text;
    KVS_REFUSE_IF(own->method == KVS_GPU_NONE || settings->skims || policy->packs,
                  "%.*s does not run on a GPU", (int)strcspn(name, ","), name);
    KVS_REFUSE_IF(settings->refit, "refit does not run on a GPU");
    KVS_REFUSE_IF(settings->calibrate != KVS_ON_STEPS, "on a GPU, vestige needs calibrate=steps");
    KVS_REFUSE_IF(*policy->archive, "an archive does not serve a GPU");
    return KVS_OK;
}

static kvs_status read_sketch(kvs_context *context, const kvs_policy *policy, kvs_gpu_step *step) {
    const kvs_status status = policy->keeper->check(context, &step->view, NULL);
    if (status) return status;
    const kvs_sketch sketch = kvs_sketch_shape(&policy->settings, &step->view);
    KVS_REFUSE_IF(sketch.rank && kvs_code_dim(&sketch) > KVS_CUDA_MAX_WIDTH,
                  "on a GPU, vestige's rank and a row's branch add up to at most %d",
                  KVS_CUDA_MAX_WIDTH);
    step->policy.rank = sketch.rank;
    return KVS_OK;
}

static kvs_status report(kvs_context *context, kvs_outcome outcome) {
    return outcome.status ? kvs_fail(context, outcome.status, "CUDA: %s", outcome.why) : KVS_OK;
}

/* Checks all that lies in host memory. */
static kvs_status open_step(kvs_context *context, const kvs_policy *policy, const kvs_view *view,
                            const kvs_cuda_batch *batch, bool has_batch,
                            const kvs_cuda_buffers *buffers, kvs_gpu_step *step) {
    enum { OLDEST_MAJOR = 8 };
    if (!context) return KVS_ERR_ARGUMENT;
    *step = (kvs_gpu_step){.policy.method = KVS_GPU_DENSE};
    kvs_device *device = &step->device;
    kvs_status status = policy ? read_policy(context, policy, &step->policy) : KVS_OK;
    if (!status) status = kvs_gpu_plan_view(context, view, step);
    if (!status && policy && step->policy.method == KVS_GPU_VESTIGE)
        status = read_sketch(context, policy, step);
    if (!status && has_batch) status = kvs_gpu_plan_batch(context, batch, step);
    if (!status)
        status = kvs_copy_sized(context, "buffers", buffers, &step->buffers, sizeof *buffers);
    if (!status) status = report(context, kvs_current_device(device));
    if (status) return status;
    KVS_REFUSE_IF(device->major < OLDEST_MAJOR,
                  "GPU %d has compute capability %d.%d; kvskim needs %d.0", device->number,
                  device->major, device->minor, OLDEST_MAJOR);
    kvs_gpu_plan_buffers(step);
    return KVS_OK;
}

/* The list ends with a NULL name. */
static kvs_status check_pointers(kvs_context *context, const kvs_gpu_step *step,
                                 const argument *given) {
    for (; given->name; given++) {
        KVS_REQUIRE(given->pointer || !given->needed, "%s is NULL", given->name);
        if (!given->pointer) continue;
        KVS_REQUIRE((uintptr_t)given->pointer % given->alignment == 0,
                    "%s must be aligned to %zu bytes", given->name, given->alignment);
        int number = -1;
        const kvs_status status = report(context, kvs_device_of(given->pointer, &number));
        if (status) return status;
        KVS_REQUIRE(number >= 0, "%s is in host memory; it must be on the GPU", given->name);
        KVS_REQUIRE(number == step->device.number, "%s is on GPU %d, and the current one is %d",
                    given->name, number, step->device.number);
    }
    return KVS_OK;
}

static kvs_status check_cache(kvs_context *context, const kvs_gpu_step *step) {
    const kvs_cuda_buffers *buffers = &step->buffers;
    KVS_REQUIRE(buffers->index_bytes >= step->index_bytes, "the index has %zu bytes, and needs %zu",
                buffers->index_bytes, step->index_bytes);
    return check_pointers(
        context, step,
        (argument[]){{"view->keys", step->view.keys, KVS_CUDA_ALIGNMENT, true},
                     {"view->values", step->view.values, KVS_CUDA_ALIGNMENT, true},
                     {"buffers->index", buffers->index, KVS_CUDA_ALIGNMENT, step->entry_bytes},
                     {"buffers->counters", buffers->counters, sizeof(uint64_t), false},
                     {0}});
}

kvs_status kvs_cuda_size_buffers(kvs_context *context, const kvs_policy *policy,
                                 const kvs_view *view, const kvs_cuda_batch *batch,
                                 kvs_cuda_buffers *buffers) {
    kvs_gpu_step step;
    const kvs_status status =
        open_step(context, policy, view, batch, batch != NULL, buffers, &step);
    if (status) return status;
    step.buffers.index_bytes = step.index_bytes;
    if (batch) step.buffers.scratch_bytes = step.scratch_bytes;
    return kvs_return_sized(context, "buffers", &step.buffers, sizeof *buffers, buffers);
}

static kvs_status update(kvs_context *context, const kvs_policy *policy, const kvs_view *view,
                         const int64_t *slots, size_t count, bool appended,
                         const kvs_cuda_buffers *buffers) {
    kvs_gpu_step step;
    kvs_status status = open_step(context, policy, view, NULL, false, buffers, &step);
    if (!status) status = check_cache(context, &step);
    const argument pointers[] = {{"slots", slots, sizeof *slots, count}, {0}};
    if (!status) status = check_pointers(context, &step, pointers);
    if (status || !count) return status;
    const kvs_gpu_selector *selector = kvs_gpu_selector_of(step.policy.method);
    if (!selector || !selector->update) return KVS_OK;
    return report(context, selector->update(&step, slots, count, appended));
}

kvs_status kvs_cuda_update(kvs_context *context, const kvs_policy *policy, const kvs_view *view,
                           const int64_t *slots, size_t count, const kvs_cuda_buffers *buffers) {
    return update(context, policy, view, slots, count, false, buffers);
}

kvs_status kvs_cuda_append(kvs_context *context, const kvs_policy *policy, const kvs_view *view,
                           const int64_t *slots, size_t count, const kvs_cuda_buffers *buffers) {
    return update(context, policy, view, slots, count, true, buffers);
}

kvs_status kvs_cuda_export_tiers(kvs_context *context, const kvs_store *store, int32_t layer,
                                 void *bytes, size_t *size) {
    const kvs_status status = kvs_check_layer(context, store, layer);
    if (status) return status;
    KVS_REQUIRE(size, "size is NULL");
    KVS_REQUIRE(store->policy.keeper->recalls, "the store's policy is not vestige");
    const kvs_layer *own = &store->layers[layer];
    const kvs_vestige *state = own->kept ? own->state : NULL;
    const size_t needed = kvs_tiers_export(state, NULL);
    KVS_REQUIRE(!bytes || *size >= needed, "there is room for %zu bytes, and the tiers take %zu",
                *size, needed);
    *size = bytes ? kvs_tiers_export(state, bytes) : needed;
    return KVS_OK;
}

static kvs_status check_batch(kvs_context *context, const kvs_gpu_step *step) {
    enum { WORD = sizeof(int32_t) };
    const kvs_cuda_batch *batch = &step->batch;
    const void *scratch = step->buffers.scratch;
    const size_t given = step->buffers.scratch_bytes, bytes = step->scratch_bytes;
    KVS_REQUIRE(given >= bytes, "the scratch has %zu bytes, and needs %zu", given, bytes);
    return check_pointers(context, step,
                          (argument[]){{"batch->queries", batch->queries, KVS_CUDA_ALIGNMENT, true},
                                       {"batch->lengths", batch->lengths, WORD, true},
                                       {"batch->block_table", batch->block_table, WORD, false},
                                       {"batch->sinks", batch->sinks, WORD, false},
                                       {"batch->rows_read", batch->rows_read, WORD, false},
                                       {"batch->kept", batch->kept, WORD, false},
                                       {"batch->kept_lengths", batch->kept_lengths, WORD, false},
                                       {"batch->evicted_at", batch->evicted_at, WORD, false},
                                       {"buffers->scratch", scratch, KVS_CUDA_ALIGNMENT, true},
                                       {"out", step->out, KVS_CUDA_ALIGNMENT, true},
                                       {"lse", step->lse, WORD, false},
                                       {0}});
}

kvs_status kvs_cuda_attend(kvs_context *context, const kvs_policy *policy, const kvs_view *view,
                           const kvs_cuda_batch *batch, const kvs_cuda_buffers *buffers, void *out,
                           float *lse) {
    kvs_gpu_step step;
    kvs_status status = open_step(context, policy, view, batch, true, buffers, &step);
    if (!status) status = check_cache(context, &step);
    if (status || !step.lists) return status;
    step.out = out;
    step.lse = lse;
    status = check_batch(context, &step);
    const kvs_gpu_selector *selector = kvs_gpu_selector_of(step.policy.method);
    if (!status && selector) status = report(context, selector->select(&step));
    if (!status) status = report(context, kvs_launch_attend(&step));
    return status ? status : report(context, kvs_launch_merge(&step));
}
