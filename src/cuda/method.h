/* The methods that have kernels on a GPU. Each selector names its own. */
#ifndef KVS_GPU_METHOD_H
#define KVS_GPU_METHOD_H

typedef enum kvs_gpu_method {
    KVS_GPU_NONE, /* refused by name */
    KVS_GPU_DENSE,
    KVS_GPU_MOIRA,
    KVS_GPU_QUEST,
    KVS_GPU_SKIM,
    KVS_GPU_VESTIGE
} kvs_gpu_method;

#endif
