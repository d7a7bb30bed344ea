#include "attend/mass.h"

#include "base/phases.h"

static void lay_out(kvs_arena *arena, void *argument) {
    kvs_mass_job *job = argument;
    job->room = (kvs_flash_room){.call = job->call};
    for (int sequence = 0; sequence < job->call->batch.sequences; sequence++) {
        kvs_queries largest;
        if (kvs_cut_prefill(job->call, sequence, 0, 0, &largest))
            kvs_flash_make_room(&largest, &job->room);
    }
    kvs_flash_take(arena, &job->room);
}

kvs_status kvs_mass_open(kvs_mass_job *job) {
    kvs_context *context = job->call->context;
    return kvs_arena_lay_out(context, &context->mass_scratch, lay_out, job);
}

/* Each task owns a split of every sequence's pages, so no two add to the same place. */
static void add_mass(void *argument, int task, int worker) {
    const kvs_mass_job *job = argument;
    const kvs_call *call = job->call;
    for (int sequence = 0, end = 0; sequence < call->batch.sequences; sequence++) {
        end += kvs_query_count(call, sequence);
        kvs_queries run;
        for (int i = 0; i < kvs_cut_prefill(call, sequence, end, i, &run); i++) {
            const kvs_pages pages = {.view = &call->view,
                                     .count = kvs_page_count(&call->view, run.length),
                                     .splits = call->context->threads,
                                     .groups = 1};
            const kvs_list list = kvs_list_of(&pages, &run, task);
            kvs_flash_mass(&job->room, worker, &list, &job->sums);
        }
    }
}

void kvs_mass_run(kvs_mass_job *job) {
    kvs_run_tasks(job->call->context, job->call->context->threads, add_mass, job);
}
