/* Bad input and failing devices give a status and a message, and leave the next step right. */
#include <stdio.h>
#include <string.h>

#include "device_scene.h"

static device_scene *plain_scene(const char *policy) {
    return device_new(half_scene((shape){.block_tokens = 64, .sequences = 2, .lengths = {300, 9}}),
                      policy);
}

static bool refuses(device_scene *self, kvs_status status, const char *words) {
    const bool refused = device_launch(self) == status;
    const char *message = kvs_context_error(self->host->context);
    if (refused && strstr(message, words)) return true;
    fprintf(stderr, "wanted '%s', and the last message is '%s'\n", words, message);
    return false;
}

#define REFUSES(change, status, words)                                                             \
    do {                                                                                           \
        device_scene changed = *self;                                                              \
        changed.change;                                                                            \
        REQUIRE(refuses(&changed, status, words));                                                 \
    } while (0)

static void wrong_pointers_and_shapes_are_refused(void) {
    device_scene *self = plain_scene("quest");
    static _Alignas(16) int32_t on_host[4];
    REFUSES(view.keys = on_host, KVS_ERR_ARGUMENT, "view->keys is in host memory");
    REFUSES(batch.lengths = on_host, KVS_ERR_ARGUMENT, "batch->lengths is in host memory");
    REFUSES(out = on_host, KVS_ERR_ARGUMENT, "out is in host memory");
    REFUSES(batch.queries = NULL, KVS_ERR_ARGUMENT, "batch->queries is NULL");
    REFUSES(buffers.index = NULL, KVS_ERR_ARGUMENT, "buffers->index is NULL");
    REFUSES(buffers.index_bytes--, KVS_ERR_ARGUMENT, "the index has");
    REFUSES(buffers.scratch_bytes--, KVS_ERR_ARGUMENT, "the scratch has");
    REFUSES(out = (char *)self->out + 2, KVS_ERR_ARGUMENT, "out must be aligned");
    REFUSES(batch.query_stride += 2, KVS_ERR_ARGUMENT, "aligned to 16");
    REFUSES(batch.scale = 0, KVS_ERR_ARGUMENT, "scale");
    REFUSES(batch.sequences = KVS_CUDA_MAX_LISTS + 1, KVS_ERR_ARGUMENT, "to 262144");
    REFUSES(batch.table_width = 0, KVS_ERR_ARGUMENT, "table_width");
    REFUSES(batch.kept = self->batch.lengths, KVS_ERR_ARGUMENT, "a policy that evicts");
    REFUSES(view.slot_map = self->batch.lengths, KVS_ERR_UNSUPPORTED, "slot_map");
    REFUSES(view.values = self->view.keys, KVS_ERR_UNSUPPORTED, "take no MLA");
    REFUSES(batch.scratch_tokens = -1, KVS_ERR_ARGUMENT, "scratch_tokens");
    REFUSES(view.key_type = KVS_Q8_0, KVS_ERR_UNSUPPORTED, "fp8 or quantised");
    REFUSES(view.value_type = KVS_F16, KVS_ERR_UNSUPPORTED, "both f16 or both bf16");
    REFUSES(view.key_width = 264, KVS_ERR_UNSUPPORTED, "up to 256");
    REFUSES(view.value_width = 20, KVS_ERR_UNSUPPORTED, "multiple of 8");
    REFUSES(view.key_token_stride += 8, KVS_ERR_UNSUPPORTED, "aligned to 16");
    REFUSES(view.block_tokens = 16, KVS_ERR_UNSUPPORTED, "multiple of 64");
    REQUIRE(kvs_cuda_update(self->host->context, self->policy, &self->view, (int64_t[]){0}, 1,
                            &self->buffers) == KVS_ERR_ARGUMENT);
    REQUIRE(kvs_cuda_attend(NULL, NULL, NULL, NULL, NULL, NULL, NULL) == KVS_ERR_ARGUMENT);
    device_attend(self);
    REQUIRE(scene_matches(self->host, true));
    device_free(self);
}

static void policies_that_need_the_cpu_are_refused_by_name(void) {
    static const char *const cases[][2] = {{"vestige", "vestige needs an MLA cache"},
                                           {"vestige,refit=8", "refit does not run"},
                                           {"vestige,calibrate=both", "calibrate=steps"},
                                           {"skim,certify=0.1", "certify"},
                                           {"snapkv,recall=skim", "recall=skim"},
                                           {"pack", "pack does not run"},
                                           {"snapkv,archive=.", "archive"}};
    device_scene *self = plain_scene("dense");
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        kvs_policy *policy;
        REQUIRE(!kvs_policy_parse(self->host->context, cases[i][0], &policy));
        REFUSES(policy = policy, KVS_ERR_UNSUPPORTED, cases[i][1]);
        kvs_policy_free(policy);
    }
    device_free(self);
}

#ifdef SHIMMED
static void every_cuda_call_is_checked(void) {
    static const char *const policies[] = {"quest", "skim,gamma=0.999999"};
    for (int i = 0; i < 2; i++) {
        device_scene *self = plain_scene(policies[i]);
        shim.failure = cudaErrorMemoryAllocation;
        shim.calls_to_failure = 1000;
        device_attend(self);
        const int calls = 1000 - shim.calls_to_failure;
        REQUIRE(calls > 10);
        for (int call = 1; call <= calls; call++) {
            shim.calls_to_failure = call;
            REQUIRE(refuses(self, KVS_ERR_MEMORY, "CUDA: out of memory"));
        }
        shim.failure = cudaErrorNoDevice;
        shim.calls_to_failure = 1;
        REQUIRE(refuses(self, KVS_ERR_DEVICE, "there is no GPU"));
        shim.major = 7;
        REQUIRE(refuses(self, KVS_ERR_UNSUPPORTED, "compute capability 7.0"));
        shim.major = 9;
        device_attend(self);
        REQUIRE(scene_matches(self->host, true));
        device_free(self);
    }
}

static void the_grid_of_a_large_gpu_gives_the_same(void) {
    const int processors = shim.processors;
    shim.processors = 132;
    for (int i = 0; i < 2; i++) {
        device_scene *self = device_new(half_scene((shape){.key_width = 8, .lengths = {20000}}),
                                        i ? "skim,gamma=0.9999999" : "dense");
        device_attend(self);
        REQUIRE(scene_matches(self->host, true));
        device_free(self);
    }
    shim.processors = processors;
}
#endif

const device_test refusal_tests[] = {TEST(wrong_pointers_and_shapes_are_refused),
                                     TEST(policies_that_need_the_cpu_are_refused_by_name),
#ifdef SHIMMED
                                     TEST(every_cuda_call_is_checked),
                                     TEST(the_grid_of_a_large_gpu_gives_the_same),
#endif
                                     {0}};
