/* A scene's copy on the device. Results come back to the scene, where its oracle judges them. */
#ifndef KVSKIM_TESTS_DEVICE_SCENE_H
#define KVSKIM_TESTS_DEVICE_SCENE_H

#include <cuda_runtime_api.h>

#include "kvskim_cuda.h"
#include "scene.h"

enum { MOST_ALLOCATIONS = 24 };

typedef struct device_scene {
    scene *host;
    kvs_policy *policy;
    kvs_view view;
    kvs_cuda_batch batch;
    kvs_cuda_buffers buffers;
    void *out;
    float *lse;
    /* Of the latest step. */
    int32_t rows_read[MOST_SEQUENCES * KVS_MAX_KV_HEADS];
    kvs_counters counters;
    void *allocations[MOST_ALLOCATIONS];
    int allocated;
} device_scene;

/* A scene whose values have the keys' type, which is bf16 unless the shape says f16. */
scene *half_scene(shape wanted);
/* Takes over the scene, rounds its queries to the rows' type, and reports all its slots. */
device_scene *device_new(scene *host, const char *policy);
void device_free(device_scene *self);
/* To just what the batch now needs. */
void device_resize_scratch(device_scene *self);

void copy_to_device(const void *to, const void *from, size_t bytes);
/* It is freed with the scene. */
void *device_copy_of(device_scene *self, const void *from, size_t bytes);
/* Copies the host's rows and lengths again, and tells the index nothing. */
void device_refresh(device_scene *self);

kvs_status device_launch(device_scene *self);
/* Fetches the results, and leaves NaN in the outputs and the scratch for the next step. */
void device_collect(device_scene *self);
/* Both, for a step that must succeed. */
void device_attend(device_scene *self);

typedef struct device_test {
    const char *name;
    void (*run)(void);
} device_test;

#define TEST(function)                                                                             \
    { #function, function }

/* Each ends with a NULL name. */
extern const device_test exact_tests[], sparse_tests[], batch_tests[], latent_tests[],
    refusal_tests[];

#endif
