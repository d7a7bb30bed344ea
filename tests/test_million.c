/* One layer of a million tokens under each family of policies, beside one of a quarter of that. It
 * prints the times, and asserts nothing of them. */
#include <math.h>
#include <time.h>

#include "base/context.h"
#include "conversation.h"

enum { PIECE = 4096, MILLION = 1 << 20, QUERIES = 12, STEPS = 9 };

typedef struct cost {
    double prompt, step, bytes;
} cost;

static double seconds_since(clock_t start) { return (double)(clock() - start) / CLOCKS_PER_SEC; }

static double bytes_held(const stored *self) {
    const kvs_context *context = self->context;
    return (double)(stored_info(self, 0).bytes_resident + context->plan_scratch.capacity +
                    context->step_scratch.capacity + context->mass_scratch.capacity +
                    context->keep_scratch.capacity + context->pack_scratch.capacity);
}

static void append(stored *self, int first, int count) {
    self->tokens = first;
    stored_append(self, count);
}

static void attend(stored *self, int queries) {
    scene *source = self->scene;
    source->shape.queries[0] = queries;
    assert_ok(kvs_store_attend(self->context, self->store, 0, &source->batch, source->out, NULL));
    /* Only the needle has this value, which its codes hold to within 1 in the mean. */
    if (stored_info(self, 0).bytes_packed) {
        float error = 0;
        for (int i = 0; i < 32; i++) error += fabsf(source->out[i] - 7) / 32;
        assert_true(error < 1);
        return;
    }
    assert_true(fabsf(source->out[0] - source->out[1]) < 0.1F && source->out[0] > 6.5F);
}

/* The same piece again and again, with one needle in the middle that every query points to. */
static cost run(const char *policy, int tokens) {
    stored *self = conversation_new(policy, 0, PIECE + 1);
    scene *source = self->scene;
    self->layers = 1;
    stored_restart(self, policy);
    assert_ok(kvs_context_set_threads(self->context, 1));
    for (int i = 0; i < QUERIES * source->batch.query_heads * source->view.key_width; i++)
        source->queries[i] = 0.5F + source->queries[i] / 8;
    for (int head = 0; head < source->view.heads; head++) {
        scene_fill_value(source, 0, PIECE, head, 7);
        scene_fill_key(source, 0, PIECE, head, 7);
    }

    cost taken;
    clock_t start = clock();
    for (int done = 0; done < tokens; done += PIECE) append(self, done == tokens / 2, PIECE);
    attend(self, QUERIES);
    stored_evict(self, NULL);
    append(self, 0, 1);
    attend(self, 1);
    taken.prompt = seconds_since(start);
    start = clock();
    for (int step = 0; step < STEPS; step++) attend(self, 1);
    taken.step = seconds_since(start) / STEPS;
    taken.bytes = bytes_held(self);
    stored_free(self);
    return taken;
}

static void a_needle_is_found_in_linear_memory(void **state) {
    (void)state;
    static const char *const policies[] = {"dense",
                                           "moira",
                                           "skim",
                                           "pack,gamma=0.97",
                                           "graphkv,budget=256",
                                           "knorm,budget=256,recall=skim",
                                           "vestige"};
    for (size_t i = 0; i < sizeof policies / sizeof *policies; i++) {
        const cost quarter = run(policies[i], MILLION / 4), whole = run(policies[i], MILLION);
        print_message("%-29s prompt %4.2f s (%.1fx), step %5.2f ms (%.1fx), %3.0f MB (%.1fx)\n",
                      policies[i], whole.prompt, whole.prompt / quarter.prompt, whole.step * 1e3,
                      whole.step / quarter.step, whole.bytes / 1e6, whole.bytes / quarter.bytes);
        assert_true(whole.bytes <= 4.2 * quarter.bytes);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_needle_is_found_in_linear_memory)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
