/* The public header's promises: errors, policy strings, memory and threads. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "attend/lists.h"
#include "scene_asserts.h"

static void policies_parse_to_one_spelling(void **state) {
    (void)state;
    static const struct {
        const char *given, *spelled;
        int lossy;
    } cases[] = {{"dense", "dense", 0},
                 {"auto", "auto", 1},
                 {"moira", "moira,gamma=0.99", 1},
                 {"  MOIRA , Gamma = .95\r\n", "moira,gamma=0.95", 1},
                 {"moira,gamma=1", "moira,gamma=1", 0},
                 {"quest", "quest,budget=2048", 1},
                 {"quest,keep=0.25", "quest,keep=0.25", 1},
                 {"snapkv", "snapkv,budget=2048", 1},
                 {"VestigeKV,keep=0.25", "vestige,keep=0.25", 1},
                 {"graphkv,seed=7,base=random", "graphkv,base=random,budget=2048,seed=7", 1},
                 {"knorm,keep=1", "knorm,keep=1", 0},
                 {"GraphKV,keep=.1,base=SnapKV", "graphkv,base=snapkv,keep=0.1", 1},
                 {"graphkv,archive=.,heads=Adaptive,rounds=2,base=knorm",
                  "graphkv,base=knorm,budget=2048,heads=adaptive,rounds=2,archive=.", 1}};
    kvs_context *context;
    assert_int_equal(kvs_context_create(NULL, &context), KVS_OK);
    for (size_t i = 0; i < 2 * sizeof cases / sizeof *cases; i++) {
        kvs_policy *policy;
        assert_int_equal(
            kvs_policy_parse(context, i % 2 ? cases[i / 2].spelled : cases[i / 2].given, &policy),
            KVS_OK);
        assert_string_equal(kvs_policy_text(policy), cases[i / 2].spelled);
        kvs_policy_info info = {.size = sizeof info};
        assert_int_equal(kvs_policy_describe(context, policy, &info), KVS_OK);
        assert_int_equal(info.lossy, cases[i / 2].lossy);
        kvs_policy_free(policy);
    }
    kvs_context_free(context);
}

static void wrong_policies_name_the_choices(void **state) {
    (void)state;
    static char endless[5000];
    memset(endless, 'a', sizeof endless - 1);
    static const char *const cases[][2] = {
        {"", "auto, dense, moira, quest"},
        {"moria", "unknown policy 'moria' (did you mean moira?); choose from auto, dense, moira"},
        {"ATUO", "did you mean auto?"},
        {"snap,budget=64", "did you mean snapkv?"},
        {"StreamingLLM", "did you mean streaming?"},
        {"best", "unknown policy 'best'; choose from"},
        {"best", "random, vestige"},
        {"graphkv,base=knrom", "unknown base 'knrom' (did you mean knorm?)"},
        {"moira,budget=5", "it takes gamma"},
        {"moira,", "it takes gamma"},
        {"dense,gamma=0.9", "it takes none"},
        {"moira,gamma", "above 0 and at most 1"},
        {"moira,gamma=0", "above 0 and at most 1"},
        {"moira,gamma=99", "above 0 and at most 1"},
        {"moira,gamma=nan", "above 0 and at most 1"},
        {"moira,gamma=0,99", "written like 0.95"},
        {"moira,gamma=0.9x", "'0.9x'"},
        {"moira,gamma=0.9,gamma=0.8", "twice"},
        {"quest,budget=0", "whole number"},
        {"quest,budget=1.5", "whole number"},
        {"quest,budget=1e99", "whole number"},
        {"quest,budget=64,keep=0.5", "not both"},
        {"snapkv,budget=0", "budget is '0'"},
        {"snapkv,budget=31", "below the 32 protected rows"},
        {"streaming,budget=3", "below the 4 protected rows"},
        {"snapkv,window=0", "needs at least 1"},
        {"graphkv,seed=1", "snapkv has no key 'seed'"},
        {"snapkv,pool=4", "must be odd"},
        {"snapkv,heads=some", "choose from equal, adaptive"},
        {"snapkv,archive=", "must name a folder"},
        {"snapkv,archive=/a,b", "name cannot hold a comma"},
        {"vestige,archive=/a,2026", "name cannot hold a comma"},
        {"graphkv,base=moira", "unknown base 'moira'; choose from snapkv"},
        {"graphkv,base=knorm,pool=3", "knorm has no key 'pool'"},
        {endless, "at most 1024 bytes"}};
    kvs_context *context;
    assert_int_equal(kvs_context_create(NULL, &context), KVS_OK);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        kvs_policy *policy = NULL;
        assert_int_equal(kvs_policy_parse(context, cases[i][0], &policy), KVS_ERR_ARGUMENT);
        assert_error_mentions(context, cases[i][1]);
        assert_null(policy);
    }
    kvs_context_free(context);
}

static void assert_refused(scene *self, const char *words) {
    assert_int_equal(scene_try(self, "moira"), KVS_ERR_ARGUMENT);
    assert_error_mentions(self->context, words);
    assert_true(isnan(self->out[0]));
}

#define ASSERT_REFUSES(field, value, words)                                                        \
    do {                                                                                           \
        const scene good = *self;                                                                  \
        self->field = (value);                                                                     \
        assert_refused(self, words);                                                               \
        *self = good;                                                                              \
    } while (0)

static void wrong_views_are_refused(void **state) {
    (void)state;
    scene *self = scene_new((shape){.key_width = 40, .lengths = {100}, .block_tokens = 64});
    ASSERT_REFUSES(view.size, 0, "view.size");
    ASSERT_REFUSES(view.keys, NULL, "NULL");
    ASSERT_REFUSES(view.key_type, (kvs_type)9, "key_type is 9");
    ASSERT_REFUSES(view.value_type, KVS_Q8_0, "multiple of 32");
    ASSERT_REFUSES(view.key_width, KVS_MAX_WIDTH + 1, "from 1 to 4096");
    ASSERT_REFUSES(view.heads, 0, "heads is 0");
    ASSERT_REFUSES(view.heads, KVS_MAX_KV_HEADS + 1, "from 1 to 256");
    ASSERT_REFUSES(view.blocks, KVS_MAX_LENGTH / 64 + 1, "from 1 to 16777216");
    ASSERT_REFUSES(view.blocks, 3, "the index covers 2 blocks");
    ASSERT_REFUSES(view.blocks, 1, "uses block 1");
    scene_free(self);
}

static void wrong_batches_are_refused(void **state) {
    (void)state;
    scene *self = scene_new((shape){.heads = 2, .lengths = {100}, .block_tokens = 64});
    ASSERT_REFUSES(batch.query_heads, 3, "cannot share");
    ASSERT_REFUSES(batch.scale, 0, "scale");
    ASSERT_REFUSES(batch.softcap, NAN, "softcap");
    ASSERT_REFUSES(batch.query_stride, 2, "aligned");
    ASSERT_REFUSES(batch.block_table, NULL, "more than its blocks");
    ASSERT_REFUSES(shape.lengths[0], 129, "more than its blocks");
    ASSERT_REFUSES(shape.lengths[0], -1, "length is -1");
    ASSERT_REFUSES(shape.lengths[0], KVS_MAX_LENGTH + 1, "to 1073741824");
    ASSERT_REFUSES(shape.queries[0], 101, "only 100 positions");
    ASSERT_REFUSES(batch.query_heads, KVS_MAX_QUERY_HEADS + 2, "from 1 to 1024");
    self->batch.bidirectional = 1;
    ASSERT_REFUSES(shape.queries[0], KVS_MAX_LENGTH / 2 + 1, "at most 536870912 queries of 2");
    scene_attend(self, "dense");
    assert_matches_oracle(self);
    scene_free(self);
}

static void marked_prompt_tokens_are_exact_however_few(void **state) {
    (void)state;
    static const char *const policies[] = {"skim,gamma=0.5", "quest,budget=1"};
    for (int i = 0; i < 2; i++) {
        scene *self =
            scene_new((shape){.sequences = 3, .lengths = {1500, 1500, 1500}, .queries = {1, 2, 8}});
        self->batch.scale *= 4; /* sharp, but not too large for skim's codes */
        assert_true(scene_attend(self, policies[i]).sparse_steps > 0);
        assert_false(scene_matches(self, false));

        self->batch.prefill = (const uint8_t[]){1, 1, 1};
        kvs_counters counters = scene_attend(self, policies[i]);
        assert_int_equal(counters.prompt_queries, 11);
        assert_int_equal(counters.decode_steps, 0);
        assert_matches_oracle(self);

        self->batch.prefill = (const uint8_t[]){0, 1, 1};
        counters = scene_attend(self, policies[i]);
        assert_int_equal(counters.prompt_queries, 10);
        assert_int_equal(counters.sparse_steps, 1);
        scene_free(self);
    }
}

static void an_index_counts_only_the_summaries_that_it_built(void **state) {
    (void)state;
    scene *self = scene_new((shape){.lengths = {64 * PAGE}});
    const size_t unused = kvs_index_bytes(self->index);
    self->shape.lengths[0] = 8 * PAGE;
    scene_attend(self, "moira");
    const size_t eighth = kvs_index_bytes(self->index) - unused;
    self->shape.lengths[0] = 64 * PAGE;
    scene_attend(self, "moira");
    assert_true(eighth > 0);
    assert_int_equal(kvs_index_bytes(self->index) - unused, 8 * eighth);
    scene_free(self);
}

static void wrong_settings_and_slots_are_refused(void **state) {
    (void)state;
    scene *self = scene_new((shape){.lengths = {100}});
    kvs_context *context = self->context;
    assert_int_equal(kvs_context_set_threads(context, 0), KVS_ERR_ARGUMENT);
    assert_int_equal(kvs_context_set_kernels(context, "sse9"), KVS_ERR_ARGUMENT);
    assert_error_mentions(context, "choose from ref");
    assert_int_equal(kvs_index_update(context, self->index, (int64_t[]){5, 100}, 2),
                     KVS_ERR_ARGUMENT);
    assert_int_equal(kvs_index_invalidate(context, self->index, 99, 2), KVS_ERR_ARGUMENT);
    assert_int_equal(kvs_index_create(context, 1 << 20, 1 << 20, &self->index), KVS_ERR_ARGUMENT);
    assert_int_equal(
        kvs_attention_mass(context, &self->view, &self->batch, self->lse, 99, self->out, NULL),
        KVS_ERR_ARGUMENT);
    assert_int_equal(kvs_attend(NULL, NULL, NULL, &self->view, &self->batch, self->out, NULL),
                     KVS_ERR_ARGUMENT);
    scene_free(self);
}

static void structs_of_other_releases_work_unless_they_ask_for_more(void **state) {
    (void)state;
    scene *self = scene_new((shape){.lengths = {100}});
    struct {
        kvs_batch batch;
        int64_t later;
    } newer = {.batch = self->batch};
    newer.batch.size = sizeof newer;
    assert_int_equal(
        kvs_attend(self->context, NULL, NULL, &self->view, &newer.batch, self->out, NULL), KVS_OK);
    newer.later = 1;
    assert_int_equal(
        kvs_attend(self->context, NULL, NULL, &self->view, &newer.batch, self->out, NULL),
        KVS_ERR_UNSUPPORTED);

    self->batch.size = offsetof(kvs_batch, softcap);
    self->batch.softcap = 0.1F;
    scene_attend(self, "dense");
    self->batch.softcap = 0;
    assert_matches_oracle(self);
    scene_free(self);
}

typedef struct heap {
    int calls, live, failing_call;
    size_t bytes;
} heap;

static void *counted_allocate(void *user, size_t bytes) {
    heap *counts = user;
    if (++counts->calls == counts->failing_call) return NULL;
    counts->live++;
    counts->bytes += bytes;
    /* Not zeroed, so that scratch which is read before it is written shows. */
    return memset(aligned_alloc(64, (bytes + 63) / 64 * 64), 0xFF, bytes);
}

static void counted_release(void *user, void *memory) {
    ((heap *)user)->live--;
    free(memory);
}

static kvs_status use_heap(scene *self, heap *counts) {
    const kvs_context_options options = {.size = sizeof options,
                                         .user = counts,
                                         .allocate = counted_allocate,
                                         .release = counted_release};
    kvs_context_free(self->context);
    kvs_index_free(self->index);
    self->context = NULL;
    self->index = NULL;
    const kvs_status status = kvs_context_create(&options, &self->context);
    return status ? status
                  : kvs_index_create(self->context, self->view.blocks, self->view.block_tokens,
                                     &self->index);
}

static void each_failed_allocation_is_an_error_and_nothing_worse(void **state) {
    (void)state;
    int failures = 0;
    for (bool failed = true; failed; failures += failed) {
        heap counts = {.failing_call = failures + 1};
        scene *self = scene_new((shape){.sequences = 2, .lengths = {600, 50}, .queries = {1, 7}});
        kvs_status status = use_heap(self, &counts);
        if (!status && (status = scene_try(self, "quest,budget=599"))) {
            assert_true(isnan(self->out[0]) && isnan(self->out[64]));
            assert_int_equal(scene_attend(self, "quest,budget=599").sparse_steps, 1);
        }
        failed = counts.calls >= counts.failing_call;
        assert_int_equal(status, failed ? KVS_ERR_MEMORY : KVS_OK);
        scene_free(self);
        assert_int_equal(counts.live, 0);
    }
    assert_true(failures >= 6);
}

static void a_growing_sequence_allocates_nothing(void **state) {
    (void)state;
    heap counts = {0};
    scene *self = scene_new((shape){.heads = 2, .lengths = {3000}});
    kvs_policy *policy;
    assert_int_equal(use_heap(self, &counts), KVS_OK);
    assert_int_equal(kvs_policy_parse(self->context, "moira", &policy), KVS_OK);
    int calls_after_first = 0;
    for (int32_t *length = &self->shape.lengths[0], next = 2500; next <= 3000; next++) {
        *length = next;
        assert_int_equal(kvs_index_update(self->context, self->index, &(int64_t){next - 1}, 1),
                         KVS_OK);
        assert_int_equal(kvs_attend(self->context, policy, self->index, &self->view, &self->batch,
                                    self->out, NULL),
                         KVS_OK);
        if (next == 2500) calls_after_first = counts.calls;
    }
    assert_int_equal(counts.calls, calls_after_first);
    kvs_policy_free(policy);
    scene_free(self);
}

static void a_prompts_scratch_does_not_grow_with_the_context(void **state) {
    (void)state;
    for (int queries = 2; queries <= 200; queries *= 10) {
        size_t bytes[2];
        for (int i = 0; i < 2; i++) {
            heap counts = {0};
            scene *self = scene_new(
                (shape){.key_width = 8, .lengths = {i ? 65536 : 256}, .queries = {queries}});
            assert_int_equal(use_heap(self, &counts), KVS_OK);
            counts.bytes = 0;
            scene_attend(self, "dense");
            bytes[i] = counts.bytes;
            scene_free(self);
        }
        assert_int_equal(bytes[0], bytes[1]);
    }
}

static void run_backwards(void *user, int32_t count, void (*work)(void *job, int32_t i),
                          void *job) {
    *(int *)user += count;
    while (count--) work(job, count);
}

static void the_callers_parallel_for_runs_the_work(void **state) {
    (void)state;
    int workers = 0;
    scene *self =
        scene_new((shape){.group = 4, .sequences = 2, .lengths = {2000, 1500}, .queries = {1, 3}});
    const kvs_context_options options = {
        .size = sizeof options, .user = &workers, .parallel_for = run_backwards};
    kvs_context_free(self->context);
    assert_int_equal(kvs_context_create(&options, &self->context), KVS_OK);
    assert_int_equal(kvs_context_set_threads(self->context, 5), KVS_OK);
    scene_attend(self, "dense");
    assert_matches_oracle(self);
    assert_true(workers >= 5);
    scene_free(self);
}

static void threads_get_equal_shares_of_rows_that_cluster(void **state) {
    (void)state;
    enum { THREADS = 4, PAGES = 101, CHOSEN_FROM = 70 };
    scene *self = scene_new((shape){.key_width = 8, .heads = 2, .lengths = {PAGES * PAGE}});
    kvs_context_set_threads(self->context, THREADS);
    kvs_call call;
    assert_int_equal(kvs_call_open(self->context, &self->view, &self->batch, &call), KVS_OK);
    const kvs_queries query = kvs_queries_of(&call, 0, 1, 0, 1, 0, 2);
    kvs_pages pages = {.view = &call.view, .count = PAGES, .rows = PAGES * PAGE};
    kvs_split_decode(&call, PAGES, true, &pages);
    assert_int_equal(pages.splits * pages.groups, THREADS);
    int dealt[PAGES] = {0};
    for (int number = 0; number < THREADS; number++) {
        const kvs_list list = kvs_list_of(&pages, &query, number);
        int chosen = 0;
        for (int i = 0; i < list.count; i++) {
            dealt[kvs_page_of(&list, i)]++;
            chosen += kvs_page_of(&list, i) >= CHOSEN_FROM;
        }
        assert_in_range(chosen, (PAGES - CHOSEN_FROM) / THREADS,
                        (PAGES - CHOSEN_FROM) / THREADS + 1);
    }
    for (int page = 0; page < PAGES; page++) assert_int_equal(dealt[page], 1);
    scene_free(self);
}

static void written_rows_are_attended_and_their_pages_summarised_again(void **state) {
    (void)state;
    enum { ROWS = 6 * PAGE };
    scene *self = scene_new(
        (shape){.heads = 2, .block_tokens = PAGE, .layout = HEAD_MAJOR, .lengths = {ROWS}});
    scene *new_rows = scene_new((shape){.heads = 2, .lengths = {3}, .seed = 1});
    kvs_context *context = self->context;
    scene_fill_queries(self, 1);
    scene_fill_key(new_rows, 0, 2, 1, 5);
    assert_int_equal(scene_try(self, "quest,budget=192"), KVS_OK);
    const int64_t slots[] = {scene_slot(self, 0, 5), -1, scene_slot(self, 0, 3 * PAGE + 7)};
    const double before = scene_key(self, 0, 5, 0, 0);
    kvs_view rows = new_rows->view;
    assert_int_equal(
        kvs_index_write(context, self->index, &self->view, &rows, slots, rows.block_tokens + 1),
        KVS_ERR_ARGUMENT);
    assert_int_equal(kvs_index_write(context, NULL, &self->view, &rows, slots, 3),
                     KVS_ERR_ARGUMENT);
    const int64_t outside[] = {slots[0], 1 << 20};
    assert_int_equal(kvs_index_write(context, self->index, &self->view, &rows, outside, 2),
                     KVS_ERR_ARGUMENT);
    rows.heads = 1;
    assert_int_equal(kvs_index_write(context, self->index, &self->view, &rows, slots, 3),
                     KVS_ERR_ARGUMENT);
    assert_true(scene_key(self, 0, 5, 0, 0) == before);

    assert_int_equal(kvs_index_write(context, self->index, &self->view, &new_rows->view, slots, 3),
                     KVS_OK);
    assert_true(scene_key(self, 0, 5, 1, 63) == scene_key(new_rows, 0, 0, 1, 63));
    assert_int_equal(scene_try(self, "quest,budget=192"), KVS_OK);
    assert_true(fabsf(self->lse[1] - 40) < 1e-3);
    scene_free(new_rows);
    scene_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(policies_parse_to_one_spelling),
        cmocka_unit_test(wrong_policies_name_the_choices),
        cmocka_unit_test(wrong_views_are_refused),
        cmocka_unit_test(wrong_batches_are_refused),
        cmocka_unit_test(marked_prompt_tokens_are_exact_however_few),
        cmocka_unit_test(an_index_counts_only_the_summaries_that_it_built),
        cmocka_unit_test(written_rows_are_attended_and_their_pages_summarised_again),
        cmocka_unit_test(wrong_settings_and_slots_are_refused),
        cmocka_unit_test(structs_of_other_releases_work_unless_they_ask_for_more),
        cmocka_unit_test(each_failed_allocation_is_an_error_and_nothing_worse),
        cmocka_unit_test(a_growing_sequence_allocates_nothing),
        cmocka_unit_test(a_prompts_scratch_does_not_grow_with_the_context),
        cmocka_unit_test(the_callers_parallel_for_runs_the_work),
        cmocka_unit_test(threads_get_equal_shares_of_rows_that_cluster)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
