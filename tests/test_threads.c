/* Independent caches on different threads, each with workers of its own. `make test-sanitize` also
 * runs this under the thread sanitizer, which cannot see into OpenMP, so the workers are pthreads.
 */
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/context.h"
#include "conversation.h"

enum { CALLERS = 3, WORKERS = 3 };

typedef struct task {
    void (*work)(void *job, int32_t i);
    void *job;
    int32_t number;
} task;

static void *run_task(void *argument) {
    const task *own = argument;
    own->work(own->job, own->number);
    return NULL;
}

static void on_threads(void *user, int32_t count, void (*work)(void *job, int32_t i), void *job) {
    (void)user;
    pthread_t threads[WORKERS];
    task tasks[WORKERS];
    for (int i = 0; i < count; i++) {
        tasks[i] = (task){work, job, i};
        REQUIRE(pthread_create(&threads[i], NULL, run_task, &tasks[i]) == 0);
    }
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
}

static void in_turn(void *user, int32_t count, void (*work)(void *job, int32_t i), void *job) {
    (void)user;
    for (int i = 0; i < count; i++) work(job, i);
}

typedef struct callers {
    const char *policy;
    bool threaded;
    uint64_t hashes[CALLERS];
} callers;

static void call(void *argument, int32_t number) {
    callers *all = argument;
    stored *self = conversation_new(all->policy, number, 2600);
    self->context->options.parallel_for = all->threaded ? on_threads : in_turn;
    assert_ok(kvs_context_set_threads(self->context, WORKERS));
    stored_append(self, number ? 0 : 2000); /* enough for a step to be split */
    all->hashes[number] = converse(self, 16, NULL);
    stored_free(self);
}

static void each_cache_gets_what_it_gets_alone(void **state) {
    (void)state;
    for (const char *const *policy = every_policy; *policy; policy++) {
        callers alone = {.policy = *policy}, together = {.policy = *policy, .threaded = true};
        on_threads(NULL, CALLERS, call, &together);
        in_turn(NULL, CALLERS, call, &alone);
        assert_memory_equal(alone.hashes, together.hashes, sizeof alone.hashes);
    }
}

static uint64_t converse_on_default_threads(void) {
    stored *self = conversation_new("dense", 0, 2600);
    assert_ok(kvs_context_set_threads(self->context, WORKERS));
    stored_append(self, 2000);
    const uint64_t hash = converse(self, 4, NULL);
    stored_free(self);
    return hash;
}

static void both_sides_of_a_fork_go_on_attending(void **state) {
    (void)state;
    enum { HUNG_SECONDS = 120 };
    const uint64_t expected = converse_on_default_threads();
    const pid_t child = fork();
    if (child == 0) {
        alarm(HUNG_SECONDS);
        _exit(converse_on_default_threads() != expected);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_int_equal(converse_on_default_threads(), expected);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_cache_gets_what_it_gets_alone),
                                       cmocka_unit_test(both_sides_of_a_fork_go_on_attending)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
