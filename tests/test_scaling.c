/* A step on many threads: it reads what one thread reads, and no thread is left most of it. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "revealed.h"

enum { THREADS = 64, HEADS = 2, GROUP = 4, ROWS = 16384, FLOATS = HEADS * GROUP * 64 };

typedef struct phases {
    int count, on_every_thread;
} phases;

static void run_backwards(void *user, int32_t count, void (*work)(void *job, int32_t i),
                          void *job) {
    phases *seen = user;
    seen->count++;
    seen->on_every_thread += count == THREADS;
    while (count--) work(job, count);
}

static scene *sharp_scene(phases *seen) {
    scene *self = scene_new(
        (shape){.key_type = KVS_F16, .heads = HEADS, .group = GROUP, .lengths = {ROWS - 9}});
    scale_queries(self, 2.5F);
    kvs_context_free(self->context);
    const kvs_context_options options = {
        .size = sizeof options, .user = seen, .parallel_for = seen ? run_backwards : NULL};
    assert_int_equal(kvs_context_create(&options, &self->context), KVS_OK);
    return self;
}

static void sixty_four_threads_read_and_return_what_one_does(void **state) {
    (void)state;
    static const char *const policies[] = {"dense", "moira,gamma=0.7", "quest", "skim",
                                           "skim,certify=0.2"};
    for (int own_threads = 0; own_threads < 2; own_threads++) {
        phases seen = {0};
        scene *self = sharp_scene(own_threads ? &seen : NULL);
        for (size_t i = 0; i < sizeof policies / sizeof *policies; i++) {
            int32_t rows[2][HEADS];
            float out[FLOATS];
            for (int many = 0; many < 2; many++) {
                memcpy(out, self->out, sizeof out);
                kvs_context_set_threads(self->context, many ? THREADS : 1);
                self->batch.rows_read = rows[many];
                assert_int_equal(scene_attend(self, policies[i]).sparse_steps, i > 0);
            }
            assert_memory_equal(rows[0], rows[1], sizeof rows[0]);
            for (int j = 0; j < FLOATS; j++) assert_true(fabsf(out[j] - self->out[j]) < 1e-5F);
        }
        scene_free(self);
    }
}

/* With two KV heads, work that is split by heads keeps only two threads busy. */
static void all_work_on_pages_is_spread_over_every_thread(void **state) {
    (void)state;
    static const struct {
        const char *policy;
        int passes; /* over the pages: to score, to count the weights for the cut, to attend */
    } cases[] = {{"dense", 1}, {"moira,gamma=0.7", 2}, {"quest", 2}, {"skim", 3}};
    phases seen;
    scene *self = sharp_scene(&seen);
    kvs_context_set_threads(self->context, THREADS);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        scene_attend(self, cases[i].policy); /* builds the summaries */
        seen = (phases){0};
        scene_attend(self, cases[i].policy);
        assert_in_range(seen.on_every_thread, cases[i].passes, seen.count);
    }
    scene_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sixty_four_threads_read_and_return_what_one_does),
        cmocka_unit_test(all_work_on_pages_is_spread_over_every_thread)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
