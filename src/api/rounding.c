#include "api/rounding.h"

enum { ROUNDING_PHASES = 2, TASK_TILES = 4, RUNS_PER_THREAD = 2, WAVE_BYTES = 32 << 20 };

static int tile_count(const kvs_far_pages *far) { return far->packed_tiles + far->exact_tiles; }

/* From this step to the first of another chunk, or of the next `heads` KV heads. */
static int count_steps(const kvs_plan *plan, int first, int heads) {
    const kvs_queries *own = &plan->steps[first].queries;
    int end = first + 1;
    while (end < plan->integer_count && plan->steps[end].queries.sequence == own->sequence &&
           plan->steps[end].queries.first_head < own->first_head + heads)
        end++;
    return end - first;
}

/* Enough for every thread to have runs. Beyond that, a host's heads stream faster together, since
 * their rows lie side by side; but a packed cache is there to save memory. */
static int heads_of_wave(const kvs_call *call, const kvs_far_pages *far, int head_runs) {
    const size_t tile_bytes =
        kvs_byte_tile_bytes(kvs_padded(call->view.key_width), kvs_padded(call->view.value_width));
    const int fitting = call->packed ? 1 : (int)(WAVE_BYTES / tile_bytes) / (tile_count(far) + 1);
    const int needed = kvs_divide_up(RUNS_PER_THREAD * call->context->threads, head_runs);
    return kvs_min(kvs_max(fitting, needed), call->view.heads);
}

static kvs_tile_wave wave_from(const kvs_plan *plan, int first, kvs_tile_room room) {
    const kvs_step *step = &plan->steps[first];
    const int head = step->queries.first_head;
    room.heads = heads_of_wave(plan->call, &step->far, count_steps(plan, first, 1));
    room.tiles = tile_count(&step->far);
    return (kvs_tile_wave){room,  &step->far,
                           head,  kvs_min(room.heads, plan->call->view.heads - head),
                           first, count_steps(plan, first, room.heads)};
}

size_t kvs_rounding_take(kvs_arena *arena, const kvs_plan *plan, const kvs_flash_room *flash,
                         kvs_rounding *rounding) {
    kvs_tile_room room = {.flash = flash};
    size_t most_tiles = 0;
    *rounding = (kvs_rounding){0};
    for (int first = 0; first < plan->integer_count; rounding->wave_count++) {
        const kvs_tile_wave wave = wave_from(plan, first, room);
        const size_t tiles = (size_t)wave.room.heads * wave.room.tiles;
        if (tiles > most_tiles) most_tiles = tiles;
        first += wave.steps;
    }
    kvs_tile_room_take(arena, most_tiles, &room);
    KVS_TAKE(arena, rounding->waves, rounding->wave_count);
    for (int i = 0, first = 0; rounding->waves && i < rounding->wave_count;
         first += rounding->waves[i++].steps)
        rounding->waves[i] = wave_from(plan, first, room);
    return (size_t)rounding->wave_count * (ROUNDING_PHASES + 1);
}

static void find_balance(void *job, int task, int worker) {
    const kvs_tile_wave *wave = job;
    kvs_find_balance(&wave->room, worker, wave->far, wave->first_head + task);
}

static void round_tiles(void *job, int task, int worker) {
    const kvs_tile_wave *wave = job;
    const int end = kvs_min((task + 1) * TASK_TILES, tile_count(wave->far));
    for (int tile = task * TASK_TILES; tile < end; tile++) {
        for (int head = wave->first_head; head < wave->first_head + wave->heads; head++)
            kvs_round_tile(&wave->room, worker, wave->far, head, tile);
    }
}

int kvs_rounding_phases(kvs_tile_wave *wave, kvs_phase *phases) {
    const int tasks = kvs_divide_up(tile_count(wave->far), TASK_TILES);
    if (!tasks) return 0;
    phases[0] = (kvs_phase){.run = find_balance, .job = wave, .tasks = wave->heads};
    phases[1] = (kvs_phase){.run = round_tiles, .job = wave, .tasks = tasks};
    return ROUNDING_PHASES;
}
