/* What follows from a call's policy and shapes alone. */
#ifndef KVS_CUDA_PLAN_H
#define KVS_CUDA_PLAN_H

#include "cuda/step.h"
#include "policy/policy.h"

enum { KVS_CUDA_ALIGNMENT = 16 };

/* Starts the step afresh. */
kvs_status kvs_plan_view(kvs_context *context, const kvs_policy *policy, const kvs_view *view,
                         kvs_step *step);
kvs_status kvs_plan_batch(kvs_context *context, const kvs_cuda_batch *batch, kvs_step *step);
size_t kvs_plan_index_bytes(const kvs_step *step);
/* Sizes the grids, cuts the scratch into its arrays unless it is NULL, and returns its bytes. */
size_t kvs_plan_scratch(const kvs_device *device, void *scratch, kvs_step *step);

#endif
