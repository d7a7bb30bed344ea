/* Tier 1, and the memory of both tiers. All that can fail comes before the first change. */
#include <math.h>
#include <string.h>

#include "core/system.h"
#include "keep/salience.h"
#include "store/store.h"

kvs_status kvs_vestige_check_rows(kvs_context *context, const kvs_view *rows) {
    if (rows->heads == 1 && kvs_value_is_in_key(rows) && rows->value_width < rows->key_width)
        return KVS_OK;
    return kvs_fail(context, KVS_ERR_UNSUPPORTED,
                    "vestige needs an MLA cache: one KV head, whose value is the front of its key");
}

/* ---- Memory ---- */

static void lay_out_index(kvs_arena *arena, kvs_vestige *state) {
    const size_t rows = state->closed;
    kvs_sketch *sketch = &state->sketch;
    KVS_TAKE(arena, state->salience, rows);
    KVS_TAKE(arena, state->kept, rows / KVS_TILE);
    KVS_TAKE(arena, state->recalled, rows / KVS_TILE);
    if (!sketch->rank) return;
    KVS_TAKE(arena, sketch->basis, kvs_basis_floats(sketch));
    KVS_TAKE(arena, sketch->codes, rows * kvs_code_width(sketch));
    KVS_TAKE(arena, sketch->residuals, rows);
}

static void lay_out_calibration(kvs_arena *arena, kvs_vestige *state) {
    kvs_calibration_take(arena, &state->sketch, &state->calibration);
}

static kvs_status allocate(kvs_context *context, void (*lay_out)(kvs_arena *, kvs_vestige *),
                           kvs_vestige *state, kvs_owned *owned) {
    kvs_arena sizes = {0};
    lay_out(&sizes, state);
    uint8_t *memory = kvs_map_memory(sizes.used);
    if (!memory) return kvs_fail(context, KVS_ERR_MEMORY, "could not map %zu bytes", sizes.used);
    kvs_populate(memory, sizes.used);
    *owned = (kvs_owned){memory, sizes.used};
    lay_out(&(kvs_arena){.memory = memory, .capacity = sizes.used}, state);
    return KVS_OK;
}

void kvs_owned_free(kvs_owned *owned) {
    kvs_unmap(owned->memory, owned->bytes);
    *owned = (kvs_owned){0};
}

kvs_status kvs_vestige_start_calibration(kvs_context *context, const kvs_settings *settings,
                                         int heads, kvs_vestige *state) {
    /* The paper leaves half of the misses to an entropy gate, which in its runs never shuts. */
    const double coverage = 2 * settings->tau / (1 + settings->tau);
    state->calibration = kvs_calibration_plan(
        &state->sketch, heads, settings->trigger == KVS_TRIGGER_SOUND ? 0 : coverage);
    return allocate(context, lay_out_calibration, state, &state->calibration_memory);
}

static kvs_status copy_part(kvs_context *context, void (*lay_out)(kvs_arena *, kvs_vestige *),
                            const kvs_owned *from, kvs_vestige *copy, kvs_owned *to) {
    if (!from->memory) return KVS_OK;
    const kvs_status status = allocate(context, lay_out, copy, to);
    if (to->memory) memcpy(to->memory, from->memory, from->bytes);
    return status;
}

kvs_status kvs_vestige_copy(kvs_context *context, const kvs_vestige *state, kvs_vestige *copy) {
    *copy = *state;
    copy->index_memory = copy->calibration_memory = (kvs_owned){0};
    const kvs_status status =
        copy_part(context, lay_out_index, &state->index_memory, copy, &copy->index_memory);
    return status ? status
                  : copy_part(context, lay_out_calibration, &state->calibration_memory, copy,
                              &copy->calibration_memory);
}

void kvs_vestige_free(kvs_vestige *state) {
    kvs_owned_free(&state->index_memory);
    kvs_owned_free(&state->calibration_memory);
    *state = (kvs_vestige){0};
}

/* ---- Tier 1 ---- */

static int closable(const kvs_policy *policy, int tokens) {
    return tokens - tokens % (int)policy->settings.block;
}

bool kvs_vestige_is_due(const kvs_policy *policy, const kvs_vestige *state, int tokens) {
    return closable(policy, tokens) > (state->chosen ? state->closed : 0);
}

typedef struct rebalance {
    kvs_context *context;
    const kvs_settings *settings;
    const kvs_layer *layer;
    kvs_vestige next;
    kvs_salience salience;
    kvs_coder coder;
    uint32_t *ranks; /* [tokens] */
} rebalance;

static void lay_out(kvs_arena *arena, void *argument) {
    rebalance *job = argument;
    kvs_salience_take(arena, &job->salience);
    kvs_coder_take(arena, job->context, &job->next.sketch, &job->coder);
    KVS_TAKE(arena, job->ranks, job->layer->tokens);
}

static kvs_sketch shape_of_sketch(const kvs_settings *settings, const kvs_view *rows) {
    enum { CONTENT_PER_RANK = 8 };
    const int content = rows->value_width;
    const int rank =
        settings->rank ? (int)settings->rank : kvs_divide_up(content, CONTENT_PER_RANK);
    return (kvs_sketch){.content = content,
                        .branch = rows->key_width - content,
                        .rank = settings->trigger == KVS_TRIGGER_NONE ? 0 : kvs_min(rank, content)};
}

static void close_blocks(rebalance *job) {
    const kvs_vestige *old = &job->layer->vestige;
    const kvs_packed *rows = &job->layer->rows;
    kvs_vestige *next = &job->next;
    const size_t first = old->closed, added = next->closed - first;
    const int slot = rows->lengths[0] - job->layer->tokens + old->closed;
    if (first) memcpy(next->salience, old->salience, first * sizeof *old->salience);
    kvs_salience_score(&job->salience, slot, (int)added, next->salience + first);
    job->context->counters.bytes_read += added * rows->view.key_token_stride;
    job->context->counters.bytes_summarized += added * rows->view.key_token_stride;

    kvs_sketch *sketch = &next->sketch;
    if (!sketch->rank) return;
    if (first) {
        memcpy(sketch->basis, old->sketch.basis, kvs_basis_floats(sketch) * sizeof *sketch->basis);
        memcpy(sketch->codes, old->sketch.codes,
               first * kvs_code_width(sketch) * sizeof *sketch->codes);
        memcpy(sketch->residuals, old->sketch.residuals, first * sizeof *sketch->residuals);
    } else {
        kvs_sketch_start(sketch, job->settings->trigger == KVS_TRIGGER_SOUND);
    }
    kvs_sketch_rows(&job->coder, &rows->view, slot, old->closed, next->closed, sketch);
}

/* Leaves a rank of KVS_KEPT for each token that is kept or open. */
static void choose(rebalance *job) {
    kvs_vestige *next = &job->next;
    const double share = job->settings->keep;
    for (int row = 0; row < next->closed; row++) job->ranks[row] = kvs_rank_of(next->salience[row]);
    kvs_keep_highest(job->ranks, next->closed,
                     share ? (size_t)fmax(nearbyint(share * next->closed), 1) : 0);
    memset(next->kept, 0, next->closed / KVS_TILE * sizeof *next->kept);
    memset(next->recalled, 0, next->closed / KVS_TILE * sizeof *next->recalled);
    for (int row = 0; row < job->layer->tokens; row++) {
        if (row < job->settings->sinks || row >= next->closed) job->ranks[row] = KVS_KEPT;
        if (row < next->closed && job->ranks[row] == KVS_KEPT)
            next->kept[row / KVS_TILE] |= UINT64_C(1) << row % KVS_TILE;
    }
    next->chosen = true;
}

/* Rows move both ways between memory and the file. */
static void offload(const rebalance *job, const kvs_archive *archive, int number,
                    kvs_layer *layer) {
    const int32_t *positions = kvs_packed_at(&layer->rows, KVS_PART_POSITIONS, 0, 0);
    for (int row = 0; row < layer->rows.lengths[0]; row++)
        job->ranks[row] = job->ranks[positions[row]];
    kvs_packed_compact(job->context, &layer->rows, job->ranks, 0);
    kvs_archive_fetch(archive, number, &layer->rows, layer->vestige.kept, layer->vestige.closed);
    layer->evicted_at = layer->archived = layer->tokens;
}

kvs_status kvs_vestige_rebalance(kvs_context *context, kvs_store *store, int number) {
    kvs_layer *layer = &store->layers[number];
    const kvs_settings *settings = &store->policy.settings;
    if (!kvs_vestige_is_due(&store->policy, &layer->vestige, layer->tokens)) return KVS_OK;
    rebalance job = {
        .context = context,
        .settings = settings,
        .layer = layer,
        .next = layer->vestige,
        .salience = {.context = context, .rows = &layer->rows.view, .block = (int)settings->block}};
    kvs_vestige *next = &job.next;
    if (!next->closed) next->sketch = shape_of_sketch(settings, &layer->rows.view);
    next->closed = closable(&store->policy, layer->tokens);
    const bool grows = next->closed > layer->vestige.closed, files = store->archive.file >= 0;

    kvs_status status = kvs_arena_lay_out(context, &context->keep_scratch, lay_out, &job);
    if (!status && files)
        status = kvs_archive_write(context, &store->archive, number, &layer->rows, layer->archived,
                                   layer->tokens);
    if (!status && grows) status = allocate(context, lay_out_index, next, &next->index_memory);
    if (status) return status;

    if (grows) {
        close_blocks(&job);
        kvs_owned_free(&layer->vestige.index_memory);
    }
    choose(&job);
    layer->vestige = *next;
    if (files) offload(&job, &store->archive, number, layer);
    context->counters.evictions++;
    return KVS_OK;
}
