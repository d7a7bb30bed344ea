/* In place of the kernels, in a build without CUDA. */
#include "cuda/step.h"

static const kvs_outcome absent = {
    KVS_ERR_UNSUPPORTED, "this kvskim was built without CUDA; build it with nvcc on PATH"};

kvs_outcome kvs_current_device(kvs_device *device) {
    (void)device;
    return absent;
}

kvs_outcome kvs_device_of(const void *pointer, int *number) {
    (void)pointer, (void)number;
    return absent;
}

const kvs_gpu_selector *kvs_gpu_selector_of(kvs_gpu_method method) {
    (void)method;
    return NULL;
}

kvs_outcome kvs_launch_attend(const kvs_gpu_step *step) {
    (void)step;
    return absent;
}

kvs_outcome kvs_launch_merge(const kvs_gpu_step *step) { return kvs_launch_attend(step); }
