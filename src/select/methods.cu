/* The methods that run on a GPU. */
#include "select/selection.cuh"

const kvs_gpu_selector *kvs_gpu_selector_of(kvs_gpu_method method) {
    switch (method) {
    case KVS_GPU_MOIRA: return &kvs::moira_selector;
    case KVS_GPU_QUEST: return &kvs::quest_selector;
    case KVS_GPU_SKIM: return &kvs::skim_selector;
    case KVS_GPU_VESTIGE: return &kvs::vestige_selector;
    case KVS_GPU_NONE:
    case KVS_GPU_DENSE: break;
    }
    return nullptr;
}
