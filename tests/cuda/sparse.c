/* moira, quest and skim: against the CPU's choice and the oracle, and replayed from a graph. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "device_scene.h"
#include "random.h"

static const char *const sparse_policies[] = {"moira,gamma=0.9", "quest,keep=0.25", "skim"};
enum { SPARSE_POLICIES = sizeof sparse_policies / sizeof *sparse_policies };

static size_t out_floats(const scene *self) {
    return (size_t)self->total_queries * self->batch.query_heads * self->view.value_width;
}

static float *copy_of(const float *numbers, size_t count) {
    REQUIRE(count > 0);
    return memcpy(malloc(count * sizeof *numbers), numbers, count * sizeof *numbers);
}

static void scale_queries(scene *self, float factor) {
    for (int i = 0; i < self->total_queries * self->batch.query_heads * self->view.key_width; i++)
        self->queries[i] *= factor;
}

/* Gives each page's keys a centre and a spread of their own, so that the pages' masses differ. */
static scene *varied_scene(shape wanted) {
    scene *self = half_scene(wanted);
    float centre[KVS_CUDA_MAX_WIDTH] = {0}, key[KVS_CUDA_MAX_WIDTH], spread = 0;
    for (int list = 0; list < self->shape.sequences * self->shape.heads; list++) {
        const int sequence = list / self->shape.heads;
        for (int row = 0; row < self->shape.lengths[sequence]; row++) {
            if (row % PAGE == 0) spread = 0.5F + 0.4F * random_signed(&self->random);
            for (int i = 0; i < self->view.key_width; i++) {
                if (row % PAGE == 0) centre[i] = 1.5F * random_signed(&self->random);
                key[i] = centre[i] + spread * random_signed(&self->random);
            }
            scene_set_key(self, sequence, row, list % self->shape.heads, key);
        }
    }
    return self;
}

static void require_the_cpus_step(scene *host, const char *policy) {
    device_scene *self = device_new(host, policy);
    int32_t rows_read[MOST_SEQUENCES * KVS_MAX_KV_HEADS];
    kvs_counters counters = {.size = sizeof counters};
    const int heads = host->total_queries * host->batch.query_heads;
    host->batch.rows_read = rows_read;
    REQUIRE(!scene_try(host, policy) && !kvs_context_take_counters(host->context, &counters));
    float *out = copy_of(host->out, out_floats(host)), *lse = copy_of(host->lse, heads);
    device_attend(self);
    for (int i = 0; i < host->total_queries * host->view.heads; i++)
        REQUIRE(self->rows_read[i] == rows_read[i]);
    for (int i = 0; i < heads; i++) REQUIRE(fabsf(host->lse[i] - lse[i]) < 1e-4);
    for (size_t i = 0; i < out_floats(host); i++)
        REQUIRE(fabsf(host->out[i] - out[i]) <= host->rounding);
    REQUIRE(self->counters.sparse_steps == counters.sparse_steps && counters.sparse_steps > 0);
    REQUIRE(self->counters.bytes_dense == counters.bytes_dense);
    REQUIRE(!memcmp(self->counters.fallbacks, counters.fallbacks, sizeof counters.fallbacks));
    if (host->view.key_width % 32 == 0)
        REQUIRE(self->counters.bytes_read == counters.bytes_read - counters.bytes_summarized);
    free(out);
    free(lse);
    device_free(self);
}

static void moira_and_quest_read_the_pages_that_the_cpu_does(void) {
    static const char *const policies[] = {"moira,gamma=0.9", "quest,budget=500", "moira",
                                           "quest,keep=0.3", "quest,budget=1"};
    static const int widths[] = {32, 128, 40, 256}, groups[] = {1, 4, 7, 11, 2, 8};
    for (int seed = 0; seed < 20; seed++)
        require_the_cpus_step(varied_scene((shape){.key_type = seed % 2 ? KVS_F16 : KVS_BF16,
                                                   .key_width = widths[seed % 4],
                                                   .value_width = 24,
                                                   .heads = 1 + seed % 2,
                                                   .group = groups[seed % 6],
                                                   .block_tokens = seed % 3 * 64,
                                                   .layout = seed / 3 % 3,
                                                   .sequences = 2,
                                                   .lengths = {25 * PAGE + seed * 7, 100},
                                                   .sinks = seed % 3 == 2,
                                                   .softcap = seed % 7 == 0 ? 8 : 0,
                                                   .sliding_window = seed % 4 == 2 ? 1100 : 0,
                                                   .seed = seed}),
                              policies[seed % 5]);
    require_the_cpus_step(varied_scene((shape){.key_width = 8, .lengths = {600 * PAGE}}), "moira");
}

static void of_tied_pages_the_earlier_go_first(void) {
    for (int i = 0; i < 2; i++) {
        scene *host = half_scene((shape){.key_width = 8, .lengths = {301 * PAGE}});
        for (int row = 0; row < 301 * PAGE; row++) scene_fill_key(host, 0, row, 0, 0);
        require_the_cpus_step(host, i ? "quest,budget=1000" : "moira,gamma=0.1");
    }
}

static double mean_left_out(const scene *self) {
    double sum = 0, *weights = malloc(self->positions * sizeof *weights);
    for (int head = 0; head < self->batch.query_heads; head++)
        sum -= expm1(self->lse[head] - oracle_weights(self, 0, head, weights));
    free(weights);
    return sum / self->batch.query_heads;
}

static void skim_leaves_out_what_gamma_allows_for_as_few_rows_as_the_cpu(void) {
    static const shape shapes[] = {
        {.heads = 2, .group = 4, .key_width = 128, .key_type = KVS_F16},
        {.group = 11, .key_width = 256, .value_width = 64, .block_tokens = 128},
        {.heads = 4, .key_width = 80, .value_width = 24, .block_tokens = 64, .sinks = true},
        {.heads = 2, .group = 3, .softcap = 20, .sliding_window = 1500}};
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
        shape wanted = shapes[i];
        wanted.lengths[0] = 32 * PAGE - 5;
        scene *host = i ? half_scene(wanted) : varied_scene(wanted);
        scale_queries(host, 2.5F);
        device_scene *self = device_new(host, "skim,gamma=0.95");
        int32_t rows_read[4];
        host->batch.rows_read = rows_read;
        REQUIRE(!scene_try(host, "skim,gamma=0.95"));
        device_attend(self);
        REQUIRE(mean_left_out(host) > 0.025 && mean_left_out(host) < 0.1);
        for (int head = 0; head < host->view.heads; head++)
            REQUIRE(abs(self->rows_read[head] - rows_read[head]) < rows_read[head] / 10);
        device_free(self);
    }
}

/* The one query head that has such logits is in the second KV head's second panel. */
static void skim_reads_every_row_where_the_logits_are_too_large_for_its_codes(void) {
    scene *host = half_scene((shape){.heads = 2, .group = 10, .lengths = {32 * PAGE}});
    scale_queries(host, 4);
    for (int i = 19 * 64; i < 20 * 64; i++) host->queries[i] *= 8;
    device_scene *self = device_new(host, "skim");
    device_attend(self);
    REQUIRE(self->rows_read[0] < 16 * PAGE && self->rows_read[1] == 32 * PAGE);
    device_free(self);
}

/* Each page's values are one unit vector, so an output is the mass that each page was given. */
static void skims_unread_rows_count_as_their_pages_mean(void) {
    enum { PAGES = 32, ROWS = PAGES * PAGE, GROUP = 5 };
    scene *host = half_scene((shape){.value_width = PAGES, .group = GROUP, .lengths = {ROWS}});
    for (int row = 0; row < ROWS; row++) {
        float value[PAGES] = {0};
        value[row / PAGE] = 1;
        scene_set_value(host, 0, row, 0, value);
    }
    device_scene *self = device_new(host, "skim,gamma=0.6");
    device_attend(self);
    REQUIRE(mean_left_out(host) > 0.3);
    for (int head = 0; head < GROUP; head++) {
        double weights[ROWS], masses[PAGES] = {0}, error = 0;
        oracle_weights(host, 0, head, weights);
        for (int row = 0; row < ROWS; row++) masses[row / PAGE] += weights[row];
        for (int page = 0; page < PAGES; page++)
            error += fabs(host->out[head * PAGES + page] - masses[page]);
        REQUIRE(error < 0.05);
    }
    device_free(self);
}

/* Queries are 1 and keys -4, but for one page of 4. The rest weigh less than rounding. */
static scene *one_page_scene(int page) {
    scene *host = half_scene((shape){.key_type = KVS_F16, .group = 2, .lengths = {16 * PAGE}});
    scene_fill_queries(host, 1);
    for (int row = 0; row < 16 * PAGE; row++)
        scene_fill_key(host, 0, row, 0, row / PAGE == page ? 4 : -4);
    return host;
}

static bool is_in_page_seven(const scene *self, int head, int position) {
    (void)self, (void)head;
    return position / PAGE == 7;
}

static void rows_that_were_not_chosen_are_not_read(void) {
    static const char *const policies[] = {"moira", "quest,budget=192", "skim"};
    for (int i = 0; i < 3; i++) {
        device_scene *self = device_new(one_page_scene(7), policies[i]);
        for (int row = PAGE; row < 15 * PAGE; row++) {
            if (row / PAGE != 7) scene_poison(self->host, 0, row);
        }
        device_refresh(self);
        device_attend(self);
        self->host->reads = is_in_page_seven;
        REQUIRE(scene_matches(self->host, true) && self->rows_read[0] == 3 * PAGE);
        device_free(self);
    }
}

enum { SCATTERED_PAGES = 900, SCATTERED_ROWS = SCATTERED_PAGES * PAGE - 3 };

/* Runs of pages with one row each, with none, and with many. */
static bool is_scattered(const scene *self, int head, int position) {
    (void)self;
    const int page = position / PAGE, row = position % PAGE, run = (page / 40 + head) % 5;
    return run < 3 ? row == page * 7 % PAGE : run == 3 && (row + page) % (1 + page % 9) == 0;
}

static void scattered_rows_are_each_read_once(void) {
    for (int i = 0; i < 2; i++) {
        const int window = i ? SCATTERED_ROWS - 100 : 0, start = i ? 100 : 0;
        scene *host = half_scene((shape){.key_type = KVS_F16,
                                         .key_width = 8,
                                         .heads = 2,
                                         .block_tokens = i * 128,
                                         .sliding_window = window,
                                         .lengths = {SCATTERED_ROWS}});
        scene_fill_queries(host, 1);
        int rows[2] = {0};
        for (int row = 0; row < SCATTERED_ROWS; row++) {
            const bool fixed = row / PAGE == start / PAGE || row / PAGE == SCATTERED_PAGES - 1;
            for (int head = 0; head < 2; head++) {
                const bool heavy = is_scattered(host, head, row);
                scene_fill_key(host, 0, row, head, heavy ? 8 : -8);
                scene_fill_value(host, 0, row, head, heavy ? random_signed(&host->random) : 100);
                rows[head] += row >= start && (heavy || fixed);
            }
        }
        device_scene *self = device_new(host, "skim,gamma=0.99999");
        device_attend(self);
        REQUIRE(self->rows_read[0] == rows[0] && self->rows_read[1] == rows[1]);
        REQUIRE(scene_matches(host, true));
        device_free(self);
    }
}

static void a_write_inside_a_full_page_is_followed_and_a_nan_is_not_hidden(void) {
    for (int i = 0; i < 2 * SPARSE_POLICIES; i++) {
        device_scene *self = device_new(one_page_scene(7), sparse_policies[i / 2]);
        scene *host = self->host;
        scene_fill_key(host, 0, 200, 0, i % 2 ? NAN : 400);
        device_refresh(self);
        const int64_t slots[] = {-1, 200, 1 << 20};
        REQUIRE(!kvs_cuda_update(host->context, self->policy, &self->view,
                                 device_copy_of(self, slots, sizeof slots), 3, &self->buffers));
        device_attend(self);
        REQUIRE(i % 2 ? isnan(host->out[0]) : fabsf(host->lse[0] - 3200) < 1e-2);
        REQUIRE(self->counters.bytes_summarized == (i < 4 ? 1 : 2) * sizeof(uint16_t) * PAGE * 64);
        device_free(self);
    }
}

static void auto_and_a_gamma_of_one_read_every_row(void) {
    for (int i = 0; i < 2; i++) {
        device_scene *self = device_new(one_page_scene(7), i ? "moira,gamma=1" : "auto");
        device_attend(self);
        REQUIRE(self->rows_read[0] == 16 * PAGE && !self->buffers.index_bytes);
        REQUIRE(self->counters.fallbacks[KVS_FALLBACK_NO_INDEX] == (i ? 0 : 1));
        device_free(self);
    }
}

static void set_lengths(device_scene *self, int first, int second) {
    self->host->shape.lengths[0] = first;
    self->host->shape.lengths[1] = second;
    copy_to_device(self->batch.lengths, self->host->shape.lengths, 2 * sizeof(int32_t));
}

static cudaGraphExec_t capture_step(device_scene *self, const int64_t *slot) {
    cudaGraph_t graph;
    cudaGraphExec_t step;
    REQUIRE(!cudaStreamBeginCapture(self->buffers.stream, cudaStreamCaptureModeGlobal));
    REQUIRE(
        !kvs_cuda_update(self->host->context, self->policy, &self->view, slot, 1, &self->buffers));
    REQUIRE(!device_launch(self));
    REQUIRE(!cudaStreamEndCapture(self->buffers.stream, &graph));
    REQUIRE(!cudaGraphInstantiate(&step, graph, 0) && !cudaGraphDestroy(graph));
    return step;
}

static void a_graph_captured_at_one_length_replays_at_others(void) {
    enum { LONGEST = 100000 };
    static const int lengths[][2] = {{LONGEST, 0}, {1, 1024}, {4000, 129}};
    for (int i = 0; i <= SPARSE_POLICIES; i++) {
        scene *host = varied_scene((shape){.key_width = 8,
                                           .group = 2,
                                           .block_tokens = 64,
                                           .sequences = 2,
                                           .lengths = {LONGEST, 1024}});
        device_scene *self = device_new(host, i ? sparse_policies[i - 1] : "dense");
        set_lengths(self, 1024, 1024);
        const int64_t *slot = device_copy_of(self, &(int64_t){-1}, sizeof *slot);
        cudaGraphExec_t step = capture_step(self, slot);
        for (int replay = 0; replay < 3; replay++) {
            set_lengths(self, lengths[replay][0], lengths[replay][1]);
            if (replay == 2)
                copy_to_device(slot, &(int64_t){scene_slot(host, 0, 3999)}, sizeof *slot);
            REQUIRE(!cudaGraphLaunch(step, self->buffers.stream));
            device_collect(self);
            float *replayed = copy_of(host->out, out_floats(host));
            REQUIRE((self->counters.bytes_summarized > 0) == (i && replay == 2));
            REQUIRE(i ? self->counters.sparse_steps > 0 : scene_matches(host, true));
            device_attend(self);
            for (size_t j = 0; j < out_floats(host); j++) REQUIRE(replayed[j] == host->out[j]);
            free(replayed);
        }
        REQUIRE(!cudaGraphExecDestroy(step));
        device_free(self);
    }
}

const device_test sparse_tests[] = {
    TEST(moira_and_quest_read_the_pages_that_the_cpu_does),
    TEST(of_tied_pages_the_earlier_go_first),
    TEST(skim_leaves_out_what_gamma_allows_for_as_few_rows_as_the_cpu),
    TEST(skim_reads_every_row_where_the_logits_are_too_large_for_its_codes),
    TEST(skims_unread_rows_count_as_their_pages_mean),
    TEST(rows_that_were_not_chosen_are_not_read),
    TEST(scattered_rows_are_each_read_once),
    TEST(a_write_inside_a_full_page_is_followed_and_a_nan_is_not_hidden),
    TEST(auto_and_a_gamma_of_one_read_every_row),
    TEST(a_graph_captured_at_one_length_replays_at_others),
    {0}};
