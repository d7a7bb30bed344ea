/* Batches as a server makes them: large, ragged, and growing a token at a time. */
#include <math.h>
#include <string.h>

#include "cuda/step.h"
#include "device_scene.h"
#include "numbers.h"

static const char *const policies[] = {"moira,gamma=0.8", "quest,keep=0.25", "skim,gamma=0.8"};
enum { POLICIES = sizeof policies / sizeof *policies };

/* With vLLM's default of 1,024 sequences, of 128k tokens. No call reads the pointers. */
static size_t scratch_of_server(const char *text, int heads, int group) {
    scene *host =
        half_scene((shape){.key_width = 128, .heads = heads, .block_tokens = 64, .lengths = {1}});
    const kvs_cuda_batch batch = {.size = sizeof batch,
                                  .block_table = host->batch.block_table,
                                  .sequences = 1024,
                                  .table_width = 131072 / 64,
                                  .query_heads = heads * group,
                                  .scale = 1};
    kvs_cuda_buffers buffers = {.size = sizeof buffers};
    kvs_policy *policy;
    REQUIRE(!kvs_policy_parse(host->context, text, &policy));
    REQUIRE(!kvs_cuda_size_buffers(host->context, policy, &host->view, &batch, &buffers));
    kvs_policy_free(policy);
    scene_free(host);
    return buffers.scratch_bytes;
}

static void a_servers_largest_batch_takes_under_a_gibibyte(void) {
    for (int i = 0; i <= POLICIES; i++) {
        const char *policy = i ? policies[i - 1] : "dense";
        REQUIRE(scratch_of_server(policy, 8, 4) < 1 << 30);  /* Llama-3.1-8B */
        REQUIRE(scratch_of_server(policy, 32, 1) < 1 << 30); /* Llama-2-7B */
    }
}

static scene *ragged_scene(void) {
    return half_scene((shape){.key_width = 8,
                              .heads = 2,
                              .group = 2,
                              .block_tokens = 64,
                              .sequences = 6,
                              .lengths = {300, 0, 200 * PAGE, 90, 20 * PAGE + 1, 200}});
}

/* The plan is the first thing in the scratch. */
static void a_long_sequence_gets_most_of_the_pieces(void) {
    device_scene *self = device_new(ragged_scene(), "skim");
    kvs_span spans[6];
    REQUIRE(!device_launch(self) && !cudaDeviceSynchronize());
    REQUIRE(!cudaMemcpy(spans, self->buffers.scratch, sizeof spans, cudaMemcpyDeviceToHost));
    REQUIRE(spans[2].optional == 198 && !spans[1].pieces && !spans[3].pieces &&
            spans[0].pieces == 1);
    REQUIRE(spans[2].pieces > spans[0].pieces + spans[4].pieces + spans[5].pieces);
    device_free(self);
}

static void sequences_past_the_scratch_are_exact_and_counted(void) {
    for (int i = 0; i < POLICIES; i++) {
        device_scene *self = device_new(ragged_scene(), policies[i]);
        int32_t roomy[12];
        device_attend(self);
        memcpy(roomy, self->rows_read, sizeof roomy);
        REQUIRE(roomy[4] < 200 * PAGE && roomy[8] < 20 * PAGE &&
                !self->counters.fallbacks[KVS_FALLBACK_OVERFLOW]);
        const size_t bytes = self->buffers.scratch_bytes;
        self->batch.scratch_tokens = 210 * (int64_t)PAGE;
        device_resize_scratch(self);
        REQUIRE(self->buffers.scratch_bytes < bytes);
        device_attend(self);
        REQUIRE(!memcmp(self->rows_read, roomy, 8 * sizeof *roomy));
        REQUIRE(self->rows_read[8] == 20 * PAGE + 1 && self->rows_read[11] == 200);
        REQUIRE(self->counters.fallbacks[KVS_FALLBACK_OVERFLOW] == 2);
        device_free(self);
    }
}

/* More of them than a thread block has threads, all on the same blocks. */
static void many_sequences_each_get_what_one_does(void) {
    enum { MANY = 300, WIDTH = 8, BLOCKS = 5 };
    device_scene *self = device_new(
        half_scene((shape){.key_width = WIDTH, .block_tokens = 64, .lengths = {BLOCKS * PAGE}}),
        "skim,gamma=0.8");
    device_attend(self);
    REQUIRE(self->rows_read[0] < BLOCKS * PAGE);

    static int32_t lengths[MANY], rows_read[MANY], table[MANY][BLOCKS];
    static uint16_t out[MANY][WIDTH];
    for (int i = 0; i < MANY; i++) {
        lengths[i] = i % 50 == 7 ? BLOCKS * PAGE : 0;
        memcpy(table[i], self->host->batch.block_table, sizeof *table);
    }
    self->batch.sequences = MANY;
    self->batch.query_stride = 0;
    self->batch.table_width = BLOCKS;
    self->batch.lengths = device_copy_of(self, lengths, sizeof lengths);
    self->batch.block_table = device_copy_of(self, table, sizeof table);
    self->batch.rows_read = device_copy_of(self, rows_read, sizeof rows_read);
    self->out = device_copy_of(self, out, sizeof out);
    self->lse = NULL;
    device_resize_scratch(self);
    REQUIRE(!device_launch(self) && !cudaDeviceSynchronize());
    REQUIRE(!cudaMemcpy(out, self->out, sizeof out, cudaMemcpyDeviceToHost));
    REQUIRE(
        !cudaMemcpy(rows_read, self->batch.rows_read, sizeof rows_read, cudaMemcpyDeviceToHost));
    for (int i = 7; i < MANY; i += 50) {
        REQUIRE(rows_read[i] == self->rows_read[0]);
        /* The rows are split otherwise, and so the weights are rounded otherwise. */
        for (int j = 0; j < WIDTH; j++)
            REQUIRE(fabs(decode_number(KVS_BF16, (const uint8_t *)out[i], j) -
                         self->host->out[j]) <= self->host->rounding);
    }
    device_free(self);
}

static void only_a_pages_last_token_builds_its_entry(void) {
    for (int i = 0; i < POLICIES; i++) {
        device_scene *self = device_new(half_scene((shape){.lengths = {4 * PAGE}}), policies[i]);
        const int64_t *slots = device_copy_of(
            self, (int64_t[]){PAGE, 2 * PAGE - 2, -1, 2 * PAGE - 1}, 4 * sizeof *slots);
        for (size_t count = 3; count <= 4; count++) {
            REQUIRE(!kvs_cuda_append(self->host->context, self->policy, &self->view, slots, count,
                                     &self->buffers));
            device_attend(self);
            REQUIRE((self->counters.bytes_summarized > 0) == (count == 4));
        }
        device_free(self);
    }
}

const device_test batch_tests[] = {TEST(a_servers_largest_batch_takes_under_a_gibibyte),
                                   TEST(a_long_sequence_gets_most_of_the_pieces),
                                   TEST(sequences_past_the_scratch_are_exact_and_counted),
                                   TEST(many_sequences_each_get_what_one_does),
                                   TEST(only_a_pages_last_token_builds_its_entry),
                                   {0}};
