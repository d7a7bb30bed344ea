/* The public calls for a GPU. Each checks the device and every pointer before it launches. */
#include "cuda/plan.h"

typedef struct argument {
    const char *name;
    const void *pointer;
    size_t alignment;
    bool needed;
} argument;

static kvs_status report(kvs_context *context, kvs_outcome outcome) {
    return outcome.status ? kvs_fail(context, outcome.status, "CUDA: %s", outcome.why) : KVS_OK;
}

static kvs_status find_device(kvs_context *context, kvs_device *device) {
    enum { OLDEST_MAJOR = 8 };
    const kvs_status status = report(context, kvs_current_device(device));
    if (status || device->major >= OLDEST_MAJOR) return status;
    return kvs_fail(context, KVS_ERR_UNSUPPORTED,
                    "GPU %d has compute capability %d.%d; kvskim needs %d.0", device->number,
                    device->major, device->minor, OLDEST_MAJOR);
}

/* The list ends with a NULL name. */
static kvs_status check_pointers(kvs_context *context, const kvs_device *device,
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
        KVS_REQUIRE(number == device->number, "%s is on GPU %d, and the current one is %d",
                    given->name, number, device->number);
    }
    return KVS_OK;
}

static kvs_status open_buffers(kvs_context *context, const kvs_cuda_buffers *given,
                               kvs_cuda_buffers *buffers, kvs_device *device, kvs_step *step) {
    kvs_status status = kvs_copy_sized(context, "buffers", given, buffers, sizeof *buffers);
    if (!status) status = find_device(context, device);
    if (status) return status;
    KVS_REQUIRE(buffers->index_bytes >= kvs_plan_index_bytes(step),
                "the index has %zu bytes, and needs %zu", buffers->index_bytes,
                kvs_plan_index_bytes(step));
    step->index = buffers->index;
    step->counters = buffers->counters;
    return check_pointers(
        context, device,
        (argument[]){{"view->keys", step->view.keys, KVS_CUDA_ALIGNMENT, true},
                     {"view->values", step->view.values, KVS_CUDA_ALIGNMENT, true},
                     {"buffers->index", step->index, KVS_CUDA_ALIGNMENT, step->entry_bytes},
                     {"buffers->counters", step->counters, sizeof(uint64_t), false},
                     {0}});
}

kvs_status kvs_cuda_size_buffers(kvs_context *context, const kvs_policy *policy,
                                 const kvs_view *view, const kvs_cuda_batch *batch,
                                 kvs_cuda_buffers *buffers) {
    kvs_step step;
    kvs_device device;
    kvs_cuda_buffers own;
    kvs_status status = kvs_plan_view(context, policy, view, &step);
    if (!status && batch) status = kvs_plan_batch(context, batch, &step);
    if (!status) status = kvs_copy_sized(context, "buffers", buffers, &own, sizeof own);
    if (!status) status = find_device(context, &device);
    if (status) return status;
    own.index_bytes = kvs_plan_index_bytes(&step);
    if (batch) own.scratch_bytes = kvs_plan_scratch(&device, NULL, &step);
    return kvs_return_sized(context, "buffers", &own, sizeof own, buffers);
}

kvs_status kvs_cuda_update(kvs_context *context, const kvs_policy *policy, const kvs_view *view,
                           const int64_t *slots, size_t count, const kvs_cuda_buffers *buffers) {
    kvs_step step;
    kvs_device device;
    kvs_cuda_buffers own;
    kvs_status status = kvs_plan_view(context, policy, view, &step);
    if (!status) status = open_buffers(context, buffers, &own, &device, &step);
    if (!status)
        status = check_pointers(context, &device,
                                (argument[]){{"slots", slots, sizeof *slots, count}, {0}});
    if (status || !count || !step.entry_bytes) return status;
    return report(context, kvs_launch_update(&step, slots, count, own.stream));
}

static kvs_status check_batch_pointers(kvs_context *context, const kvs_device *device,
                                       const kvs_step *step, const void *scratch) {
    enum { WORD = sizeof(int32_t) };
    const kvs_cuda_batch *batch = &step->batch;
    return check_pointers(context, device,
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
    kvs_step step;
    kvs_device device;
    kvs_cuda_buffers own;
    kvs_status status = kvs_plan_view(context, policy, view, &step);
    if (!status) status = kvs_plan_batch(context, batch, &step);
    if (!status) status = open_buffers(context, buffers, &own, &device, &step);
    if (status || !step.lists) return status;
    step.out = out;
    step.lse = lse;
    const size_t bytes = kvs_plan_scratch(&device, NULL, &step);
    KVS_REQUIRE(own.scratch_bytes >= bytes, "the scratch has %zu bytes, and needs %zu",
                own.scratch_bytes, bytes);
    status = check_batch_pointers(context, &device, &step, own.scratch);
    if (status) return status;
    kvs_plan_scratch(&device, own.scratch, &step);
    return report(context, kvs_launch_step(&step, own.stream));
}
