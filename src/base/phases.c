#include "base/phases.h"

#include "common/system.h"

#ifdef _OPENMP
#include <omp.h>
#include <pthread.h>

/* A child of fork inherits libgomp's record of the caller's threads without the threads, and its
 * first region waits for them for ever. So they end before a fork, whoever started them, and each
 * process starts its own at its next region. */
static void end_idle_threads(void) { omp_pause_resource_all(omp_pause_soft); }

__attribute__((constructor)) static void prepare_for_forks(void) {
    pthread_atfork(end_idle_threads, NULL, NULL);
}
#endif

static void take_tasks(kvs_phase *phase, int worker, int workers) {
    for (int task = worker; task < phase->tasks;) {
        phase->run(phase->job, task, worker);
        task = workers + (phase->tasks > workers ? atomic_fetch_add(&phase->taken, 1) : 0);
    }
}

typedef struct team {
    kvs_phase *phase;
    int workers;
} team;

static void join_team(void *job, int32_t worker) {
    const team *own = job;
    take_tasks(own->phase, worker, own->workers);
}

void kvs_run_phases(const kvs_context *context, kvs_phase *phases, int count) {
    const kvs_context_options *options = &context->options;
#ifdef _OPENMP
    bool forks = false;
    for (int i = 0; i < count; i++) forks |= phases[i].tasks > 1;
    if (forks && context->threads > 1 && !options->parallel_for) {
        /* Always the whole team: libgomp ends the threads that a smaller region leaves out. */
#pragma omp parallel num_threads(context->threads)
        for (int i = 0; i < count; i++) {
            if (i) {
#pragma omp barrier
            }
            take_tasks(&phases[i], omp_get_thread_num(), omp_get_num_threads());
        }
        return;
    }
#endif
    for (kvs_phase *phase = phases; phase < phases + count; phase++) {
        const int workers = kvs_min(phase->tasks, context->threads);
        if (workers > 1 && options->parallel_for) {
            options->parallel_for(options->user, workers, join_team, &(team){phase, workers});
        } else {
            take_tasks(phase, 0, 1);
        }
    }
}

void kvs_run_tasks(const kvs_context *context, int tasks, kvs_task *run, void *job) {
    kvs_run_phases(context, &(kvs_phase){.run = run, .job = job, .tasks = tasks}, 1);
}

int kvs_default_threads(const kvs_context_options *options) {
    /* Merely asking LLVM's OpenMP can pin the caller to a core. */
    if (options->parallel_for) return kvs_min(kvs_core_count(), KVS_MAX_THREADS);
#ifdef _OPENMP
    return kvs_min(omp_get_max_threads(), KVS_MAX_THREADS);
#else
    return 1;
#endif
}
