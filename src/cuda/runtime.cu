/* Asks the CUDA runtime about the device, and words its errors. */
#include "cuda/launch.cuh"

kvs_outcome kvs::outcome_of(cudaError_t error) {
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
    return kvs::outcome_of(error);
}

kvs_outcome kvs_device_of(const void *pointer, int *number) {
    cudaPointerAttributes found = {};
    const cudaError_t error = cudaPointerGetAttributes(&found, pointer);
    const bool on_device =
        found.type == cudaMemoryTypeDevice || found.type == cudaMemoryTypeManaged;
    *number = on_device ? found.device : -1;
    return kvs::outcome_of(error);
}
