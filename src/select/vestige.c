/* VestigeKV's second tier: recalls the archived rows whose sketch may beat a head's best kept row.
 */
#include "select/vestige.h"

#include "common/system.h"

kvs_status kvs_vestige_map(kvs_context *context, kvs_vestige_layout *lay_out, kvs_vestige *state,
                           kvs_mapping *mapping) {
    kvs_arena sizes = {0};
    lay_out(&sizes, state);
    uint8_t *memory = kvs_map_memory(sizes.used, KVS_ACCESS_SMALL_PAGES);
    if (!memory) return kvs_fail(context, KVS_ERR_MEMORY, "could not map %zu bytes", sizes.used);
    kvs_populate(memory, sizes.used);
    *mapping = (kvs_mapping){memory, sizes.used};
    lay_out(&(kvs_arena){.memory = memory, .capacity = sizes.used}, state);
    return KVS_OK;
}

void kvs_mapping_free(kvs_mapping *mapping) {
    kvs_unmap(mapping->memory, mapping->bytes);
    *mapping = (kvs_mapping){0};
}

void kvs_vestige_lay_out_calibration(kvs_arena *arena, kvs_vestige *state) {
    kvs_calibration_take(arena, &state->sketch, &state->calibration);
}

typedef struct recall {
    kvs_trigger trigger;
    kvs_tile_scratch *scratch; /* by split */
    kvs_calibrator calibrator; /* if it has a state */
    bool fired;
} recall;

static kvs_status prepare(const kvs_choice *choice) {
    kvs_step *step = choice->step;
    kvs_context *context = step->call->context;
    kvs_vestige *state = step->layer->state;
    if (state->calibrated) return KVS_OK;
    ((recall *)choice->state)->calibrator = (kvs_calibrator){.context = context,
                                                             .state = &state->calibration,
                                                             .sketch = &state->sketch,
                                                             .view = step->candidates.view,
                                                             .kept = state->kept,
                                                             .rows = state->closed};
    if (state->calibration_memory.memory) return KVS_OK;
    state->calibration = kvs_calibration_plan(&state->sketch, step->call->group, step->settings);
    return kvs_vestige_map(context, kvs_vestige_lay_out_calibration, state,
                           &state->calibration_memory);
}

static void take(const kvs_choice *choice, kvs_arena *arena, kvs_arena *scratch) {
    const kvs_step *step = choice->step;
    const kvs_call *call = step->call;
    const kvs_vestige *state = step->layer->state;
    recall *own = choice->state;
    kvs_trigger_take(arena, call->kernels, &state->sketch, call->group, &own->trigger);
    own->scratch = kvs_tile_scratch_take(scratch, call->context, kvs_code_dim(&state->sketch));
    if (own->calibrator.state) kvs_calibrator_take(arena, &own->calibrator);
}

static void open_head(const kvs_choice *choice, int round) {
    kvs_step *step = choice->step;
    (void)round;
    const kvs_call *call = step->call;
    const kvs_vestige *state = step->layer->state;
    const kvs_trigger *trigger = &((recall *)choice->state)->trigger;
    kvs_panels_fill(&trigger->queries, call->batch.queries,
                    call->batch.query_head_stride / sizeof(float), call->batch.scale);
    kvs_trigger_project(&state->sketch, trigger);
    for (int lane = 0; lane < call->group; lane++)
        trigger->limits[lane] = kvs_lane_partial(choice, step->partials, lane)[KVS_PARTIAL_MAX] -
                                (float)step->settings->margin;
    kvs_trigger_arm(&state->sketch, trigger);
}

static void score(const kvs_choice *choice, kvs_list *list) {
    kvs_step *step = choice->step;
    const kvs_vestige *state = step->layer->state;
    const recall *own = choice->state;
    uint64_t *masks = kvs_masks(list->pages, list->split, 0);
    for (int i = 0; i < list->count; i++) {
        const int page = kvs_page_of(list, i),
                  next = kvs_page_of(list, kvs_min(i + 1, list->count - 1));
        masks[i] = ~state->kept[page] & kvs_trigger_scan(&state->sketch, &own->trigger, page, next,
                                                         &own->scratch[list->split]);
    }
    list->summary_bytes += kvs_sketch_row_bytes(&state->sketch) * KVS_PAGE * list->count;
}

static void request(const kvs_layer *layer, int first, int end, const uint64_t *wanted) {
    if (kvs_has_archive(layer))
        kvs_archive_request(&layer->sequence->archive, layer->number, &layer->rows, first, end,
                            wanted);
}

/* If too many rows fire, every archived row is read. */
static void cut(const kvs_choice *choice) {
    kvs_step *step = choice->step;
    const kvs_vestige *state = step->layer->state;
    const kvs_pages *pages = &step->candidates;
    int fired = 0;
    for (const kvs_list *list = step->lists; list < step->lists + pages->splits; list++) {
        const uint64_t *masks = kvs_masks(pages, list->split, 0);
        for (int i = 0; i < list->count; i++) {
            state->recalled[kvs_page_of(list, i)] = masks[i];
            if (masks[i]) fired += kvs_count_bits(masks[i]);
        }
    }
    const bool overflows = fired > step->settings->limit;
    for (const kvs_list *list = step->lists; overflows && list < step->lists + pages->splits;
         list++) {
        uint64_t *masks = kvs_masks(pages, list->split, 0);
        for (int i = 0; i < list->count; i++)
            masks[i] = state->recalled[kvs_page_of(list, i)] = ~state->kept[kvs_page_of(list, i)];
    }
    if (overflows) step->fallback = KVS_FALLBACK_OVERFLOW;
    if (fired) request(step->layer, 0, state->closed, overflows ? NULL : state->recalled);
    ((recall *)choice->state)->fired = fired;
}

/* Returns the rows that it read. */
static int calibrate(const kvs_step *step, const kvs_calibrator *calibrator) {
    kvs_vestige *state = step->layer->state;
    if (state->calibration.count < state->calibration.wanted) {
        kvs_calibration_sample(&state->calibration, &state->sketch, &step->call->batch);
        return 0;
    }
    int first, end;
    kvs_calibrator_reads(calibrator, &first, &end);
    request(step->layer, first, end, NULL);
    state->calibrated = kvs_calibrator_run(calibrator);
    if (state->calibrated) kvs_mapping_free(&state->calibration_memory);
    return end - first;
}

/* Refits when the count reaches `first`, and each time that it doubles, so that those which do not
 * help become rare. */
static void count_overflow(kvs_vestige *state, int first) {
    state->overflows += state->overflows < KVS_MAX_LENGTH;
    if (state->overflows % first == 0 && kvs_count_bits(state->overflows / first) == 1)
        state->calibrated = false;
}

static void close_head(const kvs_choice *choice) {
    kvs_step *step = choice->step;
    const recall *own = choice->state;
    kvs_counters *counters = &step->call->context->counters;
    const uint64_t rows = own->calibrator.state ? calibrate(step, &own->calibrator) : 0;
    counters->bytes_read += rows * kvs_head_row_bytes(&step->call->view);
    counters->bytes_summarized += rows * kvs_head_row_bytes(&step->call->view);
    if (step->settings->refit && step->fallback == KVS_FALLBACK_OVERFLOW && !own->calibrator.state)
        count_overflow(step->layer->state, (int)step->settings->refit);
    if (kvs_has_archive(step->layer) && (own->fired || rows))
        kvs_archive_release(&step->layer->sequence->archive);
}

const kvs_selector kvs_select_vestige = {.state_bytes = sizeof(recall),
                                         .prepare = prepare,
                                         .take = take,
                                         .open = open_head,
                                         .score = score,
                                         .cut = cut,
                                         .close = close_head};
