/* VestigeKV's first tier: keeps the most salient rows of each closed block, and sketches all. */
#include <string.h>

#include "keep/keeper.h"
#include "keep/salience.h"
#include "kernels/cut.h"
#include "select/vestige.h"

static kvs_status check(kvs_context *context, const kvs_view *rows, const kvs_batch *batch) {
    KVS_REFUSE_IF(rows->heads != 1 || !kvs_value_is_in_key(rows) ||
                      rows->value_width == rows->key_width,
                  "vestige needs an MLA cache: one KV head, whose value is the front of its key");
    KVS_REFUSE_IF(batch && (batch->softcap || batch->sliding_window),
                  "vestige takes no soft-cap or sliding window");
    return KVS_OK;
}

/* ---- Memory ---- */

static void lay_out_index(kvs_arena *arena, kvs_vestige *state) {
    const size_t rows = state->closed;
    kvs_sketch *sketch = &state->sketch;
    KVS_TAKE(arena, state->salience, rows);
    KVS_TAKE(arena, state->kept, rows / KVS_PAGE);
    KVS_TAKE(arena, state->recalled, rows / KVS_PAGE);
    if (!sketch->rank) return;
    KVS_TAKE(arena, sketch->basis, kvs_basis_floats(sketch));
    KVS_TAKE(arena, sketch->codes, rows * kvs_code_dim(sketch));
    KVS_TAKE(arena, sketch->residuals, rows);
}

/* NULL if memory ran out. */
static kvs_vestige *make_state(kvs_context *context, kvs_layer *layer) {
    if (layer->state) return layer->state;
    layer->state = kvs_allocate(context, &layer->sequence->allocator, sizeof(kvs_vestige));
    if (layer->state) *(kvs_vestige *)layer->state = (kvs_vestige){0};
    return layer->state;
}

static kvs_status transfer_calibration(kvs_stream *io, kvs_vestige *state) {
    enum { MOST_SLICES = 64, MOST_SAMPLES = 64 * KVS_MAX_QUERY_HEADS };
    kvs_context *context = io->context;
    const kvs_sketch *sketch = &state->sketch;
    kvs_calibration *own = &state->calibration;
    if (!kvs_transfer_flag(io, &(bool){state->calibration_memory.memory})) return KVS_OK;
    KVS_TRANSFER(io, &own->coverage, 1);
    kvs_transfer_int(io, &own->wanted, MOST_SAMPLES);
    kvs_transfer_int(io, &own->count, own->wanted);
    kvs_transfer_int(io, &own->slices, MOST_SLICES);
    kvs_transfer_int(io, &own->stage, own->slices);
    const size_t floats = (size_t)own->wanted * (sketch->content + sketch->branch);
    KVS_REQUIRE_SOUND(own->coverage >= 0 && own->coverage <= 1 && own->wanted && own->slices &&
                      kvs_stream_holds(io, floats * sizeof(float)));
    if (io->reads && kvs_vestige_map(context, kvs_vestige_lay_out_calibration, state,
                                     &state->calibration_memory))
        return KVS_ERR_MEMORY;
    KVS_TRANSFER(io, own->samples, floats);
    KVS_TRANSFER(io, own->basis, (size_t)sketch->rank * sketch->content);
    for (kvs_best_row *best = own->bests; best < own->bests + own->count; best++) {
        KVS_TRANSFER(io, &best->logit, 1);
        KVS_TRANSFER(io, &best->row, 1);
        KVS_REQUIRE_SOUND(best->row < state->closed);
    }
    return KVS_OK;
}

static kvs_status transfer_state(kvs_stream *io, kvs_layer *layer) {
    kvs_context *context = io->context;
    const kvs_settings *settings = layer->sequence->settings;
    kvs_vestige *state = make_state(context, layer);
    if (!state) return KVS_ERR_MEMORY;
    const size_t rows = kvs_transfer_int(io, &state->closed, layer->tokens);
    if (!rows) return KVS_OK; /* its first eviction failed */
    kvs_sketch *sketch = &state->sketch;
    if (io->reads) *sketch = kvs_sketch_shape(settings, &layer->rows.view);
    const int rank = kvs_transfer_int(io, &(int){sketch->rank}, KVS_MAX_WIDTH);
    KVS_REQUIRE_SOUND(kvs_stream_holds(io, rows * sizeof *state->salience) &&
                      (!kvs_has_archive(layer) || state->closed <= layer->archived));
    KVS_REQUIRE(rank == sketch->rank && rows % (size_t)settings->block == 0,
                "the export needs vestige with rank %d, and a block that divides %zu", rank, rows);
    if (io->reads) {
        if (kvs_vestige_map(context, lay_out_index, state, &state->index_memory))
            return KVS_ERR_MEMORY;
        layer->closed = state->closed;
        /* Unless a prompt has brought the archived rows back. */
        if (layer->evicted_at || !kvs_has_archive(layer)) layer->kept = state->kept;
    }
    KVS_TRANSFER(io, state->salience, rows);
    KVS_TRANSFER(io, state->kept, rows / KVS_PAGE);
    KVS_TRANSFER(io, state->recalled, rows / KVS_PAGE);
    if (!rank) return KVS_OK;
    kvs_transfer_flag(io, &state->calibrated);
    KVS_TRANSFER(io, &sketch->longest, 1);
    KVS_TRANSFER(io, &sketch->trust, 1);
    KVS_TRANSFER(io, sketch->basis, (size_t)rank * sketch->content);
    KVS_TRANSFER(io, sketch->codes, rows * kvs_code_dim(sketch));
    KVS_TRANSFER(io, sketch->residuals, rows);
    const kvs_status status = transfer_calibration(io, state);
    /* A record ends before a count of 0. */
    if (io->reads ? io->in.left : (size_t)state->overflows)
        kvs_transfer_int(io, &state->overflows, KVS_MAX_LENGTH);
    return status;
}

static void truncate_state(kvs_layer *layer, int tokens) {
    kvs_vestige *state = layer->state;
    if (tokens && tokens >= state->closed) return;
    kvs_mapping_free(&state->index_memory);
    kvs_mapping_free(&state->calibration_memory);
    kvs_release(&layer->sequence->allocator, state);
    layer->state = NULL;
    layer->kept = NULL;
}

static void describe(const kvs_layer *layer, kvs_store_info *info) {
    const kvs_vestige *state = layer->state;
    info->bytes_resident += state->index_memory.bytes + state->calibration_memory.bytes;
    if (!layer->kept) return;
    info->closed = state->closed;
    info->kept = state->kept;
    info->recalled = state->recalled;
    info->calibrating = state->sketch.rank && !state->calibrated;
}

/* ---- Choosing ---- */

static int whole_tokens(const kvs_settings *settings) {
    return kvs_round_up(kvs_max((int)settings->min_tokens, 1), (int)settings->block) - 1;
}

static int closable(const kvs_layer *layer) {
    const kvs_settings *settings = layer->sequence->settings;
    if (layer->tokens <= whole_tokens(settings)) return 0;
    return layer->tokens - layer->tokens % (int)settings->block;
}

static bool is_due(const kvs_keeper *keeper, const kvs_layer *layer) {
    (void)keeper;
    return closable(layer) > (layer->kept ? layer->closed : 0);
}

typedef struct rebalance {
    kvs_context *context;
    const kvs_settings *settings;
    const kvs_layer *layer;
    kvs_vestige next;
    kvs_salience salience;
    kvs_coder coder;
    uint32_t *sort_keys;         /* [tokens] */
    kvs_calibration calibration; /* on the window's queries, if it wants any */
    kvs_calibrator calibrator;
} rebalance;

static void lay_out(kvs_arena *arena, void *argument) {
    rebalance *job = argument;
    kvs_salience_take(arena, &job->salience);
    kvs_coder_take(arena, job->context, &job->next.sketch, &job->coder);
    KVS_TAKE(arena, job->sort_keys, job->layer->tokens);
    if (!job->calibration.wanted) return;
    job->calibrator = (kvs_calibrator){.context = job->context,
                                       .state = &job->calibration,
                                       .sketch = &job->next.sketch,
                                       .view = &job->layer->rows.view,
                                       .rows = job->next.closed};
    kvs_calibration_take(arena, &job->next.sketch, &job->calibration);
    kvs_calibrator_take(arena, &job->calibrator);
}

static void count_rows(const rebalance *job, size_t rows) {
    job->context->counters.bytes_read += rows * job->layer->rows.view.key_token_stride;
    job->context->counters.bytes_summarized += rows * job->layer->rows.view.key_token_stride;
}

static void close_blocks(rebalance *job) {
    const kvs_vestige *old = job->layer->state;
    const kvs_resident *rows = &job->layer->rows;
    kvs_vestige *next = &job->next;
    const size_t first = old->closed, added = next->closed - first;
    const int slot = rows->lengths[0] - job->layer->tokens + old->closed;
    if (first) memcpy(next->salience, old->salience, first * sizeof *old->salience);
    kvs_salience_score(&job->salience, slot, (int)added, next->salience + first);
    count_rows(job, added);

    kvs_sketch *sketch = &next->sketch;
    if (!sketch->rank) return;
    if (first) {
        memcpy(sketch->basis, old->sketch.basis, kvs_basis_floats(sketch) * sizeof *sketch->basis);
        memcpy(sketch->codes, old->sketch.codes,
               first * kvs_code_dim(sketch) * sizeof *sketch->codes);
        memcpy(sketch->residuals, old->sketch.residuals, first * sizeof *sketch->residuals);
    } else {
        kvs_sketch_start(sketch, job->settings->recall == KVS_RECALL_SOUND);
    }
    if (!job->calibration.wanted) /* or its last stage codes them, in a better basis */
        kvs_sketch_rows(&job->coder, &rows->view, slot, old->closed, next->closed, sketch);
}

/* Leaves a sort key of KVS_KEPT for each token that is kept or open. */
static void choose(rebalance *job) {
    kvs_vestige *next = &job->next;
    const double share = job->settings->keep;
    for (int row = 0; row < next->closed; row++)
        job->sort_keys[row] = kvs_sort_key(next->salience[row]);
    kvs_top_k(job->sort_keys, next->closed,
              share ? (size_t)fmax(nearbyint(share * next->closed), 1) : 0);
    memset(next->kept, 0, next->closed / KVS_PAGE * sizeof *next->kept);
    memset(next->recalled, 0, next->closed / KVS_PAGE * sizeof *next->recalled);
    for (int row = 0; row < job->layer->tokens; row++) {
        if (row < job->settings->sinks || row >= next->closed) job->sort_keys[row] = KVS_KEPT;
        if (row < next->closed && job->sort_keys[row] == KVS_KEPT)
            next->kept[row / KVS_PAGE] |= UINT64_C(1) << row % KVS_PAGE;
    }
}

/* Wants nothing if the window has too few queries. Steps then calibrate. */
static kvs_calibration plan_on_window(const rebalance *job) {
    const kvs_window *window = job->layer->window;
    if (!window) return (kvs_calibration){0};
    const kvs_calibration plan =
        kvs_calibration_plan(&job->next.sketch, window->heads, job->settings);
    return plan.wanted / window->heads <= window->end - window->first ? plan : (kvs_calibration){0};
}

static void calibrate_on_window(rebalance *job) {
    const kvs_window *window = job->layer->window;
    kvs_batch step = {.query_head_stride = window->dim * sizeof(float),
                      .query_heads = window->heads,
                      .scale = window->scale};
    for (int token = window->end - job->calibration.wanted / window->heads; token < window->end;
         token++) {
        step.queries = kvs_window_queries(window, token);
        kvs_calibration_sample(&job->calibration, &job->next.sketch, &step);
    }
    job->calibrator.kept = job->next.kept;
    do {
        int first, end;
        kvs_calibrator_reads(&job->calibrator, &first, &end);
        count_rows(job, end - first);
    } while (!kvs_calibrator_run(&job->calibrator));
    job->next.calibrated = job->settings->calibrate == KVS_ON_PROMPT;
}

/* Rows move both ways between memory and the file. */
static void offload(const rebalance *job, kvs_layer *layer) {
    const int32_t *positions = kvs_resident_at(&layer->rows, KVS_PART_POSITIONS, 0, 0);
    for (int row = 0; row < layer->rows.lengths[0]; row++)
        job->sort_keys[row] = job->sort_keys[positions[row]];
    kvs_resident_compact(job->context, &layer->rows, job->sort_keys, 0);
    kvs_archive_fetch(&layer->sequence->archive, layer->number, &layer->rows, layer->kept,
                      layer->closed);
    layer->evicted_at = layer->archived = layer->tokens;
}

/* Closes the layer's full blocks, and chooses the kept rows afresh among all that are closed. */
static kvs_status evict(kvs_context *context, const kvs_keeper *keeper, kvs_layer *layer,
                        const kvs_ranking *ranking) {
    const kvs_settings *settings = layer->sequence->settings;
    KVS_REQUIRE(!ranking->scores, "vestige ranks rows by their salience, and takes no scores");
    kvs_take_window(layer, ranking); /* if the eviction fails, taking them again does no harm */
    if (!is_due(keeper, layer)) return KVS_OK;
    kvs_vestige *state = make_state(context, layer);
    if (!state) return KVS_ERR_MEMORY;
    rebalance job = {
        .context = context,
        .settings = settings,
        .layer = layer,
        .next = *state,
        .salience = {.context = context, .rows = &layer->rows.view, .block = (int)settings->block}};
    kvs_vestige *next = &job.next;
    if (!next->closed) {
        next->sketch = kvs_sketch_shape(settings, &layer->rows.view);
        job.calibration = plan_on_window(&job);
    }
    next->closed = closable(layer);
    const bool grows = next->closed > state->closed;

    kvs_status status = kvs_arena_lay_out(context, &context->keep_scratch, lay_out, &job);
    if (!status && kvs_has_archive(layer))
        status = kvs_archive_write(context, &layer->sequence->archive, layer->number, &layer->rows,
                                   layer->archived, layer->tokens);
    if (!status && grows)
        status = kvs_vestige_map(context, lay_out_index, next, &next->index_memory);
    if (status) return status;

    if (grows) {
        close_blocks(&job);
        kvs_mapping_free(&state->index_memory);
    }
    choose(&job);
    if (job.calibration.wanted) calibrate_on_window(&job);
    *state = *next;
    layer->kept = state->kept;
    layer->closed = state->closed;
    if (kvs_has_archive(layer)) offload(&job, layer);
    context->counters.evictions++;
    return KVS_OK;
}

const kvs_keeper kvs_keep_salient = {whole_tokens,
                                     is_due,
                                     evict,
                                     .least_queries = 1,
                                     .recalls = true,
                                     .check = check,
                                     .transfer = transfer_state,
                                     .truncate = truncate_state,
                                     .describe = describe};
