#include "attend/mass.h"

#include "attend/flash.h"
#include "base/phases.h"

static void add_panel_mass(kvs_flash *flash, const kvs_tile *tile, const kvs_rows *keys,
                           const kvs_lanes *part, const kvs_mass_sums *sums) {
    const size_t head =
        (size_t)flash->run.sequence * flash->call->view.heads + flash->run.first_head + part->head;
    float *mass = sums->mass + head * sums->positions;
    /* No logit is above its lse, so a softmax that starts from it leaves the final weights. */
    for (int lane = 0; lane < part->lanes; lane++) {
        const size_t query = flash->run.first + kvs_query_of_lane(flash, part, lane);
        part->max[lane] = sums->lse[query * flash->call->batch.query_heads +
                                    kvs_query_head_of_lane(flash, part, lane)];
    }
    float rescale[KVS_MOST_PANEL_LANES];
    const int rows = kvs_qk_panel(flash, tile, keys, part);
    flash->call->kernels->softmax(flash->scores, rows, part->padded, part->max, part->sum, rescale);
    for (int row = 0; row < tile->rows; row++) {
        const float *weights = flash->scores + (size_t)row * part->padded;
        if (sums->peaks) {
            float most = mass[tile->positions[row]];
#pragma omp simd reduction(max : most)
            for (int lane = 0; lane < part->lanes; lane++)
                most = weights[lane] > most ? weights[lane] : most;
            mass[tile->positions[row]] = most;
            continue;
        }
        float sum = 0, sum_of_squares = 0;
#pragma omp simd reduction(+ : sum, sum_of_squares)
        for (int lane = 0; lane < part->lanes; lane++) {
            sum += weights[lane];
            sum_of_squares += weights[lane] * weights[lane];
        }
        mass[tile->positions[row]] += sum;
        if (sums->squares)
            sums->squares[head * sums->positions + tile->positions[row]] += sum_of_squares;
    }
}

static void add_list_mass(kvs_flash *flash, const kvs_list *list, const kvs_mass_sums *sums) {
    kvs_tile *tile = flash->tiles;
    kvs_cursor cursor;
    kvs_cursor_open(&cursor, flash->call, list);
    while ((flash->packed ? kvs_next_packed_tile : kvs_next_tile)(&cursor, tile)) {
        if (flash->packed) kvs_place_packed_rows(tile);
        kvs_read_bias(flash, tile);
        for (int i = 0; i < tile->heads.count; i++) {
            const int head = tile->heads.numbers[i];
            kvs_rows keys = {0};
            if (!flash->packed) {
                keys = kvs_tile_rows(&flash->call->view, tile, tile, i, KVS_KEYS);
                kvs_convert(flash, &keys, KVS_KEYS);
            }
            for (int first = 0; first < flash->lanes; first += flash->panel_lanes) {
                const kvs_lanes part = kvs_lanes_at(flash, head - flash->run.first_head, first);
                if (kvs_lanes_see(flash, tile, &part))
                    add_panel_mass(flash, tile, &keys, &part, sums);
            }
        }
    }
}

/* For a list of the view's pages, packed rows included. */
static void add_pages_mass(const kvs_flash_room *room, int worker, const kvs_list *list,
                           const kvs_mass_sums *sums) {
    const kvs_call *call = room->call;
    kvs_flash own, *flash = &own;
    kvs_flash_open(room, worker, list, flash);
    if (list->count) kvs_flash_start(flash, &list->queries);
    add_list_mass(flash, list, sums);
    flash->packed = call->view.pack ? call->packed : NULL;
    if (list->count && flash->packed) kvs_flash_start(flash, &list->queries);
    for (int number = 0; flash->packed && number < list->count; number++) {
        kvs_item items[KVS_PAGE];
        kvs_item seen = kvs_item_seen(call, &list->queries, kvs_page_of(list, number));
        kvs_packed_items found = {items, .room = KVS_PAGE};
        const bool plain = seen.plain;
        seen.plain = false; /* so that each item keeps its positions */
        kvs_list_packed(call->packed, &call->view, seen, &found);
        for (int i = 0; i < found.count; i++) items[i].plain = plain;
        const kvs_pages pages = {&call->view, items, found.count, .splits = 1, .groups = 1};
        const kvs_list packed = kvs_list_of(&pages, &list->queries, 0);
        add_list_mass(flash, &packed, sums);
    }
}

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
            add_pages_mass(&job->room, worker, &list, &job->sums);
        }
    }
}

void kvs_mass_run(kvs_mass_job *job) {
    kvs_run_tasks(job->call->context, job->call->context->threads, add_mass, job);
}
