/* Cuts prompt chunks into blocks of queries, and blocks into tasks. */
#include "attend/prompt.h"

#include "attend/merge.h"

enum {
    /* Enough lanes to hide the widening of a tile, few enough to stay in the L2 cache. */
    BLOCK_LANES = 384,
    TASKS_PER_THREAD = 4,
    LEAST_PAGES_PER_TASK = 8
};

/* Lists the blocks if there is a list, and counts them in any case. A long chunk gets one KV head
 * in each block. A short one is bound by memory, so it gets many, whose rows lie side by side. */
static void cut_blocks(kvs_prompt *prompt) {
    const kvs_call *call = prompt->call;
    prompt->blocks = 0;
    for (int sequence = 0, end = 0; sequence < call->batch.sequences; sequence++) {
        const int count = kvs_query_count(call, sequence);
        end += count;
        if (count < (kvs_is_prefill(call, sequence) ? 1 : prompt->least_queries)) continue;
        const int queries = kvs_min(count, kvs_max(BLOCK_LANES / call->group, 1));
        const int lanes = kvs_padded_lanes(call, queries);
        const int heads =
            call->head_lengths ? 1 : kvs_min(kvs_max(BLOCK_LANES / lanes, 1), call->view.heads);
        prompt->most_queries = kvs_max(prompt->most_queries, queries);
        prompt->most_lanes = kvs_max(prompt->most_lanes, lanes * heads);
        /* Later queries see more rows, so they go first and the short tasks fill in at the end. */
        for (int done = 0; done < count; done += queries) {
            const int size = kvs_min(queries, count - done);
            for (int head = 0; head < call->view.heads; head += heads, prompt->blocks++) {
                if (!prompt->block_list) continue;
                const int length =
                    call->head_lengths ? call->head_lengths[head] : call->batch.lengths[sequence];
                prompt->block_list[prompt->blocks] =
                    (kvs_block){.sequence = sequence,
                                .length = length,
                                .first_query = end - done - size,
                                .queries = size,
                                .first_position = length - done - size,
                                .first_head = head,
                                .heads = kvs_min(heads, call->view.heads - head)};
            }
        }
    }
}

static int most_parts(const kvs_prompt *prompt) {
    const int threads = prompt->call->context->threads;
    return threads == 1 ? 1 : kvs_divide_up(threads * TASKS_PER_THREAD, prompt->blocks);
}

static size_t part_floats(const kvs_prompt *prompt) {
    return prompt->most_lanes * kvs_partial_floats(prompt->call);
}

static void lay_out(kvs_arena *arena, void *job) {
    kvs_prompt *prompt = job;
    const size_t parts = most_parts(prompt);
    KVS_TAKE(arena, prompt->block_list, prompt->blocks);
    KVS_TAKE(arena, prompt->partials, parts > 1 ? prompt->blocks * parts * part_floats(prompt) : 0);
    prompt->sweeps = kvs_sweeps_take(arena, prompt->call, prompt->most_queries, prompt->most_lanes);
}

kvs_status kvs_prompt_plan(const kvs_call *call, int least_queries, kvs_prompt *prompt) {
    *prompt = (kvs_prompt){.call = call, .least_queries = least_queries, .parts = 1};
    cut_blocks(prompt);
    if (!prompt->blocks) return KVS_OK;
    const kvs_status status =
        kvs_arena_lay_out(call->context, &call->context->prompt_scratch, lay_out, prompt);
    if (status) return status;
    cut_blocks(prompt);
    for (int i = 0; i < prompt->blocks; i++) {
        const int pages = kvs_pages(call, prompt->block_list[i].length);
        prompt->parts =
            kvs_max(prompt->parts, kvs_min(pages / LEAST_PAGES_PER_TASK, most_parts(prompt)));
    }
    return KVS_OK;
}

static kvs_tile_source part_of_pages(const kvs_call *call, const kvs_block *block, int part,
                                     int parts) {
    const int64_t pages = kvs_pages(call, block->length);
    return (kvs_tile_source){.next = (int)(pages * part / parts),
                             .end = (int)(pages * (part + 1) / parts)};
}

static void attend_part(void *job, int task, int worker) {
    const kvs_prompt *prompt = job;
    const kvs_call *call = prompt->call;
    const kvs_block *block = &prompt->block_list[task / prompt->parts];
    kvs_sweep *sweep = &prompt->sweeps[worker];
    kvs_tile_source source = part_of_pages(call, block, task % prompt->parts, prompt->parts);
    kvs_sweep_attend(sweep, block, &source);

    const bool whole = prompt->parts == 1;
    float *partial = whole ? sweep->partial : prompt->partials + task * part_floats(prompt);
    for (int query = 0; query < block->queries; query++) {
        for (int head = 0; head < block->heads * call->group; head++) {
            kvs_sweep_partial(sweep, query, head, partial);
            if (whole) {
                kvs_partial_finish(call, partial, block->first_query + query,
                                   block->first_head * call->group + head);
            } else {
                partial += kvs_partial_floats(call);
            }
        }
    }
}

static void merge_parts(void *job, int task, int worker) {
    (void)worker;
    const kvs_prompt *prompt = job;
    const kvs_call *call = prompt->call;
    const kvs_block *block = &prompt->block_list[task];
    float *partial = prompt->partials + (size_t)task * prompt->parts * part_floats(prompt);
    for (int query = 0; query < block->queries; query++) {
        for (int head = 0; head < block->heads * call->group; head++) {
            for (int part = 1; part < prompt->parts; part++)
                kvs_partial_add(call, partial, partial + part * part_floats(prompt));
            kvs_partial_finish(call, partial, block->first_query + query,
                               block->first_head * call->group + head);
            partial += kvs_partial_floats(call);
        }
    }
}

void kvs_prompt_run(kvs_prompt *prompt) {
    kvs_context *context = prompt->call->context;
    kvs_run_tasks(context, prompt->blocks * prompt->parts, attend_part, prompt);
    if (prompt->parts > 1) kvs_run_tasks(context, prompt->blocks, merge_parts, prompt);
    for (int i = 0; i < prompt->blocks; i++) {
        const kvs_block *block = &prompt->block_list[i];
        if (block->first_head == 0) context->counters.prompt_queries += block->queries;
    }
}

typedef struct mass_job {
    const kvs_prompt *prompt;
    int parts;
    const float *lse;
    size_t positions;
    float *mass, *squares;
} mass_job;

/* Each task owns a range of every sequence's rows, so no two add to the same place. */
static void add_mass(void *argument, int task, int worker) {
    const mass_job *job = argument;
    const kvs_call *call = job->prompt->call;
    for (int i = 0; i < job->prompt->blocks; i++) {
        const kvs_block *block = &job->prompt->block_list[i];
        const size_t start = (size_t)block->sequence * call->view.heads * job->positions;
        kvs_tile_source source = part_of_pages(call, block, task, job->parts);
        if (source.next == source.end) continue;
        kvs_sweep_mass(&job->prompt->sweeps[worker], block, &source, job->lse, job->positions,
                       job->mass + start, job->squares ? job->squares + start : NULL);
    }
}

void kvs_prompt_add_mass(const kvs_prompt *prompt, const float *lse, size_t positions, float *mass,
                         float *squares) {
    const kvs_context *context = prompt->call->context;
    mass_job job = {.prompt = prompt,
                    .parts = context->threads * TASKS_PER_THREAD,
                    .lse = lse,
                    .positions = positions};
    job.mass = mass;
    job.squares = squares;
    kvs_run_tasks(context, job.parts, add_mass, &job);
}

kvs_status kvs_attention_mass(kvs_context *context, const kvs_view *view, const kvs_batch *batch,
                              const float *lse, int32_t positions, float *mass, float *squares) {
    kvs_call call;
    kvs_status status = kvs_call_open(context, view, batch, &call);
    if (status) return status;
    if (!lse || !mass) return kvs_fail(context, KVS_ERR_ARGUMENT, "lse or mass is NULL");
    for (int i = 0; i < call.batch.sequences; i++) {
        if (call.batch.lengths[i] > positions)
            return kvs_fail(context, KVS_ERR_ARGUMENT,
                            "sequence %d has %d positions, and mass has room for %d", i,
                            call.batch.lengths[i], positions);
    }
    kvs_prompt prompt;
    status = kvs_prompt_plan(&call, 1, &prompt);
    if (!status) kvs_prompt_add_mass(&prompt, lse, positions, mass, squares);
    return status;
}
