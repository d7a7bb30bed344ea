/* Spreads tasks over OpenMP's threads or the caller's. */
#include <stdatomic.h>

#ifdef _OPENMP
#include <omp.h>
#include <pthread.h>
#endif

#include "core/context.h"

#ifdef _OPENMP
/* A child of fork inherits libgomp's record of the caller's threads without the threads, and its
 * first region waits for them for ever. So they end before a fork, whoever started them, and each
 * process starts its own at its next region. */
static void end_idle_threads(void) { omp_pause_resource_all(omp_pause_soft); }

__attribute__((constructor)) static void prepare_for_forks(void) {
    pthread_atfork(end_idle_threads, NULL, NULL);
}
#endif

typedef struct task_queue {
    void (*run)(void *job, int task, int worker);
    void *job;
    int tasks;
    atomic_int next;
} task_queue;

static void drain(void *argument, int32_t worker) {
    task_queue *queue = argument;
    for (int task; (task = atomic_fetch_add(&queue->next, 1)) < queue->tasks;)
        queue->run(queue->job, task, worker);
}

void kvs_run_tasks(const kvs_context *context, int tasks,
                   void (*run)(void *job, int task, int worker), void *job) {
    task_queue queue = {.run = run, .job = job, .tasks = tasks};
    if (tasks <= 1 || context->threads == 1) {
        drain(&queue, 0);
    } else if (context->options.parallel_for) {
        context->options.parallel_for(context->options.user, kvs_min(tasks, context->threads),
                                      drain, &queue);
    } else {
#ifdef _OPENMP
        /* Always the whole team: libgomp ends the threads that a smaller region leaves out. */
#pragma omp parallel num_threads(context->threads)
        drain(&queue, omp_get_thread_num());
#else
        drain(&queue, 0);
#endif
    }
}

int kvs_default_threads(void) {
#ifdef _OPENMP
    return kvs_min(omp_get_max_threads(), KVS_MAX_THREADS);
#else
    return 1;
#endif
}
