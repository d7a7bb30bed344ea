#include "device_scene.h"

#include <stdlib.h>
#include <string.h>

#include "numbers.h"

scene *half_scene(shape wanted) {
    wanted.key_type = wanted.value_type = wanted.key_type == KVS_F16 ? KVS_F16 : KVS_BF16;
    scene *self = scene_new(wanted);
    /* Half a last place for a weight, and the same for the output. */
    self->rounding = wanted.key_type == KVS_F16 ? 0x1p-10 : 0x1p-7;
    return self;
}

void copy_to_device(const void *to, const void *from, size_t bytes) {
    REQUIRE(cudaMemcpy((void *)to, from, bytes, cudaMemcpyHostToDevice) == cudaSuccess);
}

static void copy_to_host(void *to, const void *from, size_t bytes) {
    REQUIRE(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToHost) == cudaSuccess);
}

static void fill(void *to, int byte, size_t bytes) {
    if (!bytes) return;
    void *from = memset(malloc(bytes), byte, bytes);
    copy_to_device(to, from, bytes);
    free(from);
}

/* Full of NaN. */
static void *allocate(device_scene *self, size_t bytes) {
    if (!bytes) return NULL;
    REQUIRE(self->allocated < MOST_ALLOCATIONS);
    void **memory = &self->allocations[self->allocated++];
    REQUIRE(cudaMalloc(memory, bytes) == cudaSuccess);
    fill(*memory, 0xFF, bytes);
    return *memory;
}

void *device_copy_of(device_scene *self, const void *from, size_t bytes) {
    if (!from) return NULL;
    void *memory = allocate(self, bytes);
    copy_to_device(memory, from, bytes);
    return memory;
}

static size_t side_bytes(const kvs_view *view, int width) {
    return row_bytes(view->key_type, width) * view->blocks * view->block_tokens * view->heads;
}

static int head_count(const scene *host) { return host->batch.sequences * host->batch.query_heads; }

static size_t out_bytes(const scene *host) {
    return row_bytes(host->view.value_type, head_count(host) * host->view.value_width);
}

void device_refresh(device_scene *self) {
    const kvs_view *view = &self->host->view;
    copy_to_device(self->view.keys, view->keys, side_bytes(view, view->key_width));
    if (!self->host->shape.values_in_keys)
        copy_to_device(self->view.values, view->values, side_bytes(view, view->value_width));
    copy_to_device(self->batch.lengths, self->host->batch.lengths,
                   sizeof(int32_t) * self->batch.sequences);
}

static const void *round_queries(device_scene *self) {
    const kvs_type type = self->view.key_type;
    const int count = head_count(self->host) * self->view.key_width;
    uint8_t *rounded = malloc(row_bytes(type, count));
    encode_row(type, self->host->queries, count, rounded);
    for (int i = 0; i < count; i++) self->host->queries[i] = (float)decode_number(type, rounded, i);
    const void *copy = device_copy_of(self, rounded, row_bytes(type, count));
    free(rounded);
    return copy;
}

static void make_batch(device_scene *self) {
    const kvs_batch *batch = &self->host->batch;
    const size_t sequence_words = sizeof(int32_t) * batch->sequences;
    self->batch = (kvs_cuda_batch){
        .size = sizeof self->batch,
        .queries = round_queries(self),
        .query_stride = batch->query_stride / 2,
        .query_head_stride = batch->query_head_stride / 2,
        .lengths = allocate(self, sequence_words),
        .block_table =
            device_copy_of(self, batch->block_table, sequence_words * batch->table_width),
        .sinks = device_copy_of(self, batch->sinks, sizeof(float) * batch->query_heads),
        .rows_read = allocate(self, sequence_words * self->view.heads),
        .sequences = batch->sequences,
        .table_width = batch->table_width,
        .query_heads = batch->query_heads,
        .sliding_window = batch->sliding_window,
        .scale = batch->scale,
        .softcap = batch->softcap};
}

static void report_all(device_scene *self) {
    const scene *host = self->host;
    const size_t count = (size_t)host->batch.sequences * host->positions;
    int64_t *slots = malloc(count * sizeof *slots);
    for (int i = 0; i < (int)count; i++) {
        const int sequence = i / host->positions, position = i % host->positions;
        slots[i] =
            position < host->batch.lengths[sequence] ? scene_slot(host, sequence, position) : -1;
    }
    REQUIRE(kvs_cuda_append(host->context, self->policy, &self->view,
                            device_copy_of(self, slots, count * sizeof *slots), count,
                            &self->buffers) == KVS_OK);
    free(slots);
}

void device_resize_scratch(device_scene *self) {
    kvs_cuda_buffers *buffers = &self->buffers;
    REQUIRE(kvs_cuda_size_buffers(self->host->context, self->policy, &self->view, &self->batch,
                                  buffers) == KVS_OK);
    buffers->scratch = allocate(self, buffers->scratch_bytes);
}

device_scene *device_new(scene *host, const char *policy) {
    device_scene *self = calloc(1, sizeof *self);
    self->host = host;
    REQUIRE(kvs_policy_parse(host->context, policy, &self->policy) == KVS_OK);
    self->view = host->view;
    self->view.keys = allocate(self, side_bytes(&host->view, host->view.key_width));
    self->view.values = host->shape.values_in_keys
                            ? self->view.keys
                            : allocate(self, side_bytes(&host->view, host->view.value_width));
    make_batch(self);
    device_refresh(self);
    self->out = allocate(self, out_bytes(host));
    self->lse = allocate(self, sizeof(float) * head_count(host));

    kvs_cuda_buffers *buffers = &self->buffers;
    buffers->size = sizeof *buffers;
    REQUIRE(cudaStreamCreate((cudaStream_t *)&buffers->stream) == cudaSuccess);
    device_resize_scratch(self);
    buffers->index = allocate(self, buffers->index_bytes);
    report_all(self);
    buffers->counters = device_copy_of(self, &self->counters, sizeof self->counters);
    return self;
}

void device_free(device_scene *self) {
    for (int i = 0; i < self->allocated; i++)
        REQUIRE(cudaFree(self->allocations[i]) == cudaSuccess);
    REQUIRE(cudaStreamDestroy(self->buffers.stream) == cudaSuccess);
    kvs_policy_free(self->policy);
    scene_free(self->host);
    free(self);
}

kvs_status device_launch(device_scene *self) {
    return kvs_cuda_attend(self->host->context, self->policy, &self->view, &self->batch,
                           &self->buffers, self->out, self->lse);
}

void device_collect(device_scene *self) {
    scene *host = self->host;
    REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
    uint8_t *out = malloc(out_bytes(host));
    copy_to_host(out, self->out, out_bytes(host));
    for (int i = 0; i < head_count(host) * host->view.value_width; i++)
        host->out[i] = (float)decode_number(host->view.value_type, out, i);
    free(out);
    copy_to_host(host->lse, self->lse, sizeof(float) * head_count(host));
    copy_to_host(self->rows_read, self->batch.rows_read,
                 sizeof(int32_t) * host->batch.sequences * host->view.heads);
    copy_to_host(&self->counters, self->buffers.counters, sizeof self->counters);
    fill(self->buffers.counters, 0, sizeof self->counters);
    fill(self->buffers.scratch, 0xFF, self->buffers.scratch_bytes);
    fill(self->out, 0xFF, out_bytes(host));
    fill(self->lse, 0xFF, sizeof(float) * head_count(host));
}

void device_attend(device_scene *self) {
    REQUIRE(device_launch(self) == KVS_OK);
    device_collect(self);
}
