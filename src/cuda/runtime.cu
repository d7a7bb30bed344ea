/* Asks the CUDA runtime about the device, launches a step's kernels in order, and words its errors.
 */
#include "cuda/launch.cuh"

static kvs_outcome outcome_of(cudaError_t error) {
    if (error == cudaSuccess) return {KVS_OK, nullptr};
    if (error == cudaErrorNoDevice || error == cudaErrorInsufficientDriver)
        return {KVS_ERR_DEVICE, "there is no GPU, or its driver is too old for this build"};
    return {error == cudaErrorMemoryAllocation ? KVS_ERR_MEMORY : KVS_ERR_DEVICE,
            cudaGetErrorString(error)};
}

kvs_outcome kvs_current_device(kvs_device *device) {
    cudaError_t error = cudaGetDevice(&device->number);
    const auto ask = [&](int *value, cudaDeviceAttr attribute) {
        if (!error) error = cudaDeviceGetAttribute(value, attribute, device->number);
    };
    ask(&device->major, cudaDevAttrComputeCapabilityMajor);
    ask(&device->minor, cudaDevAttrComputeCapabilityMinor);
    ask(&device->processors, cudaDevAttrMultiProcessorCount);
    return outcome_of(error);
}

kvs_outcome kvs_device_of(const void *pointer, int *number) {
    cudaPointerAttributes found = {};
    const cudaError_t error = cudaPointerGetAttributes(&found, pointer);
    const bool on_device =
        found.type == cudaMemoryTypeDevice || found.type == cudaMemoryTypeManaged;
    *number = on_device ? found.device : -1;
    return outcome_of(error);
}

kvs_outcome kvs_launch_update(const kvs_step *step, const int64_t *slots, size_t count,
                              void *stream) {
    return outcome_of(kvs::update_index(*step, slots, count, static_cast<cudaStream_t>(stream)));
}

kvs_outcome kvs_launch_step(const kvs_step *step, void *stream) {
    cudaError_t error = cudaSuccess;
    const auto run = [&](cudaError_t (*stage)(const kvs_step &, cudaStream_t)) {
        if (!error) error = stage(*step, static_cast<cudaStream_t>(stream));
    };
    if (step->rule == KVS_RULE_SKIM) {
        run(kvs::scan_codes);
        run(kvs::choose_rows);
    } else if (step->rule >= KVS_RULE_MOIRA) {
        run(kvs::choose_pages);
    }
    run(kvs::attend_lists);
    run(kvs::merge_partials);
    return outcome_of(error);
}
