/* What follows from a call's policy and shapes alone. */
#ifndef KVS_CUDA_PLAN_H
#define KVS_CUDA_PLAN_H

#include "core/context.h"
#include "cuda/step.h"

#define KVS_REFUSE_IF(condition, ...)                                                              \
    do {                                                                                           \
        if (condition) return kvs_fail(context, KVS_ERR_UNSUPPORTED, __VA_ARGS__);                 \
    } while (0)

kvs_status kvs_plan_view(kvs_context *context, const kvs_view *view, kvs_step *step);
kvs_status kvs_plan_batch(kvs_context *context, const kvs_cuda_batch *batch, kvs_step *step);
/* Sizes the index, the grids and the scratch for the device, and cuts the scratch into arrays. */
void kvs_plan_buffers(kvs_step *step);

#endif
