/* MLA rows: dense against the oracle, and vestige against a store on the CPU. */
#include <stdlib.h>
#include <string.h>

#include "device_scene.h"
#include "random.h"

static void mla_rows_equal_the_oracle(void) {
    static const int shapes[][3] = {
        {512, 64, 32}, {512, 64, 5}, {256, 32, 40}, {32, 8, 4}, {312, 24, 17}};
    for (int i = 0; i < 5; i++) {
        scene *host = half_scene((shape){.key_type = i % 2 ? KVS_F16 : KVS_BF16,
                                         .key_width = shapes[i][0] + shapes[i][1],
                                         .value_width = shapes[i][0],
                                         .values_in_keys = true,
                                         .group = shapes[i][2],
                                         .block_tokens = i % 3 * 16,
                                         .sequences = 4,
                                         .lengths = {17 + i, 0, 300 + 9 * i, 1},
                                         .sinks = i == 2,
                                         .softcap = i == 3 ? 3 : 0,
                                         .sliding_window = i == 4 ? 100 : 0,
                                         .seed = i});
        device_scene *self = device_new(host, "dense");
        device_attend(self);
        REQUIRE(scene_matches(host, true));
        REQUIRE(self->counters.bytes_read == self->counters.bytes_dense);
        REQUIRE(i == 4 || self->counters.bytes_read ==
                              (318U + 10 * i) * sizeof(uint16_t) * host->view.key_width);
        device_free(self);
    }
}

static bool has(const uint64_t *bits, int token) { return bits[token / PAGE] >> token % PAGE & 1; }

static bool is_attended(const scene *self, int head, int position) {
    (void)head;
    const kvs_store_info *info = self->user;
    return position >= info->closed || has(info->kept, position) || has(info->recalled, position);
}

/* Small rows, and here and there one that points along a head's query. Half of those have no
 * branch, and so no salience. No row's bound is near a limit, so rounding cannot change the choice.
 */
static scene *planted_scene(int content, int branch, int heads, int length) {
    scene *host = half_scene((shape){.key_width = content + branch,
                                     .value_width = content,
                                     .values_in_keys = true,
                                     .group = heads,
                                     .block_tokens = content % 64 ? 0 : 128,
                                     .lengths = {length}});
    float row[KVS_CUDA_MAX_LATENT + 64];
    for (int token = 0; token < length; token++) {
        const bool early = token < heads, planted = token % 37 == 20 && token >= heads;
        const float *query = host->queries + (size_t)(token % heads) * (content + branch);
        for (int i = 0; i < content + branch; i++) {
            row[i] = 0.001F * random_signed(&host->random);
            if (early) row[i] += 0.2F * query[i];
            if (planted && (i < content || token % 2)) row[i] += 0.4F * query[i];
        }
        scene_set_key(host, 0, token, 0, row);
    }
    return host;
}

static void upload_tiers(device_scene *self, const kvs_store *store) {
    kvs_context *context = self->host->context;
    size_t size = 0;
    REQUIRE(!kvs_cuda_export_tiers(context, store, 0, NULL, &size) &&
            size <= self->buffers.index_bytes);
    void *bytes = malloc(size);
    REQUIRE(kvs_cuda_export_tiers(context, store, 0, bytes, &(size_t){size - 1}) ==
            KVS_ERR_ARGUMENT);
    REQUIRE(!kvs_cuda_export_tiers(context, store, 0, bytes, &size));
    copy_to_device(self->buffers.index, bytes, size);
    free(bytes);
}

/* Returns the step's counters. */
static kvs_counters require_the_stores_step(scene *host, const char *policy) {
    device_scene *self = device_new(host, policy);
    kvs_context *context = host->context;
    kvs_store *store;
    kvs_store_info info = {.size = sizeof info};
    kvs_counters expected = {.size = sizeof expected};
    REQUIRE(!kvs_store_create(context, self->policy, 1, &store));
    for (int token = 0; token < host->shape.lengths[0]; token++)
        REQUIRE(!kvs_store_append(context, store, 0, &host->view,
                                  &(int64_t){scene_slot(host, 0, token)}, 1));
    REQUIRE(!kvs_store_evict(context, store, 0, NULL));
    for (bool calibrating = true; calibrating;) {
        REQUIRE(!kvs_store_describe(context, store, 0, &info));
        calibrating = info.calibrating;
        REQUIRE(!kvs_context_take_counters(context, &expected));
        REQUIRE(!kvs_store_attend(context, store, 0, &host->batch, host->out, NULL));
    }
    REQUIRE(!kvs_context_take_counters(context, &expected));
    upload_tiers(self, store);
    device_attend(self);
    host->reads = is_attended;
    host->user = &info;
    REQUIRE(scene_matches(host, true));
    int rows = 0;
    for (int token = 0; token < host->shape.lengths[0]; token++)
        rows += is_attended(host, 0, token);
    const kvs_counters got = self->counters;
    REQUIRE(self->rows_read[0] == rows && got.rows_recalled == expected.rows_recalled);
    REQUIRE(got.sparse_steps == expected.sparse_steps && got.bytes_dense == expected.bytes_dense);
    REQUIRE(!memcmp(got.fallbacks, expected.fallbacks, sizeof got.fallbacks));
    kvs_store_free(store);
    device_free(self);
    return got;
}

static void vestige_recalls_the_rows_that_a_store_does(void) {
    const kvs_counters kimi = require_the_stores_step(planted_scene(512, 64, 12, 700),
                                                      "vestige,block=128,sinks=12,keep=0.01");
    REQUIRE(kimi.rows_recalled > 3 && kimi.bytes_read < kimi.bytes_dense / 2);
    REQUIRE(require_the_stores_step(planted_scene(32, 8, 3, 300 * PAGE),
                                    "vestige,block=64,keep=0,recall=sound,rank=5")
                .rows_recalled > 300);
}

static void vestige_overflows_waits_for_a_block_and_can_do_without_recall(void) {
    REQUIRE(require_the_stores_step(planted_scene(32, 8, 3, 500),
                                    "vestige,block=64,keep=0,recall=sound,limit=2")
                .fallbacks[KVS_FALLBACK_OVERFLOW]);
    REQUIRE(require_the_stores_step(planted_scene(32, 8, 3, 100), "vestige,block=128")
                .fallbacks[KVS_FALLBACK_SHORT]);
    REQUIRE(require_the_stores_step(planted_scene(32, 8, 3, 100), "vestige,block=64,min_tokens=65")
                .fallbacks[KVS_FALLBACK_SHORT]);
    REQUIRE(require_the_stores_step(planted_scene(32, 8, 3, 500), "vestige,block=64,recall=none")
                .sparse_steps);
    REQUIRE(
        require_the_stores_step(planted_scene(32, 8, 3, 128), "vestige,block=64,keep=0,margin=99")
            .rows_recalled == 124);
    /* With no row kept or open, there is no logit to beat. */
    REQUIRE(require_the_stores_step(planted_scene(32, 8, 3, 128), "vestige,block=64,keep=0,sinks=0")
                .rows_recalled == 128);
}

const device_test latent_tests[] = {
    TEST(mla_rows_equal_the_oracle),
    TEST(vestige_recalls_the_rows_that_a_store_does),
    TEST(vestige_overflows_waits_for_a_block_and_can_do_without_recall),
    {0}};
