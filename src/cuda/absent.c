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

int kvs_resident_blocks(const kvs_view *view) {
    (void)view;
    return 0;
}

kvs_outcome kvs_launch_update(const kvs_step *step, const int64_t *slots, size_t count,
                              void *stream) {
    (void)step, (void)slots, (void)count, (void)stream;
    return absent;
}

kvs_outcome kvs_launch_step(const kvs_step *step, void *stream) {
    (void)step, (void)stream;
    return absent;
}
