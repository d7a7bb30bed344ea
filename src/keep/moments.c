#include "keep/moments.h"

#include <math.h>
#include <string.h>

enum {
    OUTLYING_TOKENS = 4,        /* the first ones, whose queries are unlike all that follow */
    BLOCK_TOKENS = KVS_PAGE - 1 /* a tile, but for the sample that merges it */
};

struct kvs_moments_worker {
    float *samples; /* [dim][KVS_PAGE] */
    kvs_panels panels;
    float *dots; /* [KVS_STRIP][KVS_PANEL_LANES] */
};

size_t kvs_moments_bytes(int32_t query_heads, int32_t key_width) {
    return sizeof(kvs_moments) + sizeof(float) * query_heads * key_width * (key_width + 1);
}

static size_t bytes_of(const kvs_moments *moments) {
    return kvs_moments_bytes(moments->heads, moments->dim);
}

static void advance(kvs_rotor *turn, const kvs_rotor *step, int pairs) {
#pragma omp simd
    for (int i = 0; i < pairs; i++) {
        const float real = turn->cosines[i];
        turn->cosines[i] = real * step->cosines[i] - turn->sines[i] * step->sines[i];
        turn->sines[i] = real * step->sines[i] + turn->sines[i] * step->cosines[i];
    }
}

static int first_query_token(const kvs_moments_job *job) {
    return job->tokens - kvs_query_count(job->call, 0);
}

static int first_new_token(const kvs_moments_job *job) {
    return kvs_max(first_query_token(job), kvs_max(job->moments->end, OUTLYING_TOKENS));
}

static void gather(const kvs_moments_job *job, int head, int first, int count, float *samples) {
    const kvs_moments *moments = job->moments;
    const kvs_batch *batch = &job->call->batch;
    const uint8_t *from = (const uint8_t *)batch->queries + head * batch->query_head_stride +
                          (first - first_query_token(job)) * batch->query_stride;
    kvs_rotor turn, step;
    kvs_set_rotor(&job->rotation, -first, &turn);
    kvs_set_rotor(&job->rotation, -1, &step);
    for (int token = 0; token < count; token++, from += batch->query_stride) {
        float query[KVS_MOST_FITTED_DIM];
        memcpy(query, from, moments->dim * sizeof *query);
        kvs_apply_rotor(&job->rotation, &turn, 1, query);
        advance(&turn, &step, moments->pairs);
        for (size_t i = 0; i < (size_t)moments->dim; i++) samples[i * KVS_PAGE + token] = query[i];
    }
}

/* Chan's update, which stays accurate where a mean is far larger than the spread. The samples are
 * centred, and one more stands for the distance between their mean and the earlier one. */
static void centre(float *samples, int dim, int count, int earlier, float *mean) {
    const float share = (float)count / (float)(earlier + count);
    const float weight = sqrtf((float)earlier * share);
    for (int i = 0; i < dim; i++, samples += KVS_PAGE) {
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int token = 0; token < count; token++) sum += samples[token];
        const float own = sum / (float)count;
        for (int token = 0; token < count; token++) samples[token] -= own;
        samples[count] = weight * (own - mean[i]);
        mean[i] += share * (own - mean[i]);
    }
}

static void add_products(const struct kvs_moments_worker *scratch, int depth, float *scatter) {
    kvs_panels panels = scratch->panels;
    const int dim = panels.count;
    panels.dim = depth;
    kvs_panels_fill(&panels, scratch->samples, KVS_PAGE, 1);
    KVS_FOR_PANELS (panel, &panels) {
        for (int row = 0; row < dim; row++) {
            if (row % KVS_STRIP == 0)
                kvs_panel_multiply(panels.kernels, &panel, depth,
                                   scratch->samples + (size_t)row * KVS_PAGE, KVS_PAGE, KVS_STRIP,
                                   scratch->dots);
            const float *dots = scratch->dots + (size_t)(row % KVS_STRIP) * panel.lanes;
            float *sums = scatter + (size_t)row * dim + panel.first;
#pragma omp simd
            for (int lane = 0; lane < panel.count; lane++) sums[lane] += dots[lane];
        }
    }
}

static void add_head(void *argument, int head, int worker) {
    const kvs_moments_job *job = argument;
    const kvs_moments *moments = job->moments;
    const struct kvs_moments_worker *scratch = &job->workers[worker];
    const int start = first_new_token(job);
    memset(scratch->samples, 0, kvs_padded(moments->dim) * KVS_PAGE * sizeof(float));
    for (int first = start; first < job->tokens; first += BLOCK_TOKENS) {
        const int count = kvs_min(job->tokens - first, BLOCK_TOKENS);
        gather(job, head, first, count, scratch->samples);
        centre(scratch->samples, moments->dim, count, moments->count + first - start,
               kvs_moments_mean(moments, head));
        add_products(scratch, count + 1, kvs_moments_scatter(moments, head));
    }
}

static void lay_out(kvs_arena *arena, void *argument) {
    kvs_moments_job *job = argument;
    const kvs_context *context = job->call->context;
    const int dim = job->call->view.key_width;
    KVS_TAKE(arena, job->workers, context->threads);
    for (int i = 0; i < context->threads; i++) {
        struct kvs_moments_worker unplaced, *worker = job->workers ? &job->workers[i] : &unplaced;
        KVS_TAKE(arena, worker->samples, kvs_padded(dim) * KVS_PAGE);
        kvs_panels_take(arena, context->kernels, dim, KVS_PAGE, &worker->panels);
        KVS_TAKE(arena, worker->dots, (size_t)KVS_STRIP * KVS_PANEL_LANES);
    }
}

kvs_status kvs_moments_check(kvs_context *context, const kvs_view *rows, const kvs_batch *batch) {
    KVS_REFUSE_IF(rows->key_width > KVS_MOST_FITTED_DIM ||
                      (kvs_value_is_in_key(rows) && rows->value_width < rows->key_width),
                  "expected takes no MLA cache, and heads of at most %d: each query head has a "
                  "covariance matrix",
                  KVS_MOST_FITTED_DIM);
    KVS_REQUIRE(!batch || batch->rotation,
                "expected needs the batch's rotation, with no pairs if the model has none");
    return KVS_OK;
}

kvs_status kvs_moments_open(kvs_moments_job *job) {
    const kvs_call *call = job->call;
    kvs_context *context = call->context;
    const kvs_moments *earlier = job->moments;
    kvs_status status = kvs_moments_check(context, &call->view, &call->batch);
    if (!status)
        status = kvs_read_rotation(context, &call->view, call->batch.rotation, &job->rotation);
    if (status) return status;
    KVS_REQUIRE(
        !earlier || !earlier->heads ||
            (earlier->heads == call->batch.query_heads && earlier->dim == call->view.key_width),
        "the batch has %d query heads of %d, and the earlier ones had %d of %d",
        call->batch.query_heads, call->view.key_width, earlier->heads, earlier->dim);
    return kvs_arena_lay_out(context, &context->mass_scratch, lay_out, job);
}

void kvs_moments_run(kvs_moments_job *job) {
    kvs_moments *moments = job->moments;
    const kvs_rotation *rotation = &job->rotation;
    moments->has_batch = true;
    moments->heads = job->call->batch.query_heads;
    moments->dim = job->call->view.key_width;
    moments->scale = job->call->batch.scale;
    moments->first_channel = rotation->first_channel;
    moments->pairs = rotation->pairs;
    moments->interleaved = rotation->interleaved != 0;
    for (int i = 0; i < rotation->pairs; i++) moments->frequencies[i] = rotation->frequencies[i];
    const int added = job->tokens - first_new_token(job);
    if (added <= 0) return;
    kvs_run_tasks(job->call->context, moments->heads, add_head, job);
    moments->count += added;
    moments->end = job->tokens;
}

/* ---- In a store ---- */

static kvs_status make_moments(kvs_context *context, kvs_layer *layer, int heads) {
    if (layer->state) return KVS_OK;
    const kvs_moments shape = {.heads = heads, .dim = layer->rows.view.key_width};
    layer->state = kvs_allocate(context, &layer->sequence->allocator, bytes_of(&shape));
    if (!layer->state) return KVS_ERR_MEMORY;
    *(kvs_moments *)memset(layer->state, 0, bytes_of(&shape)) = shape;
    return KVS_OK;
}

kvs_status kvs_moments_open_in(kvs_layer *layer, const kvs_call *call, kvs_moments_job *job) {
    *job = (kvs_moments_job){.call = call, .tokens = layer->tokens, .moments = layer->state};
    kvs_status status = kvs_moments_open(job);
    if (!status) status = make_moments(call->context, layer, call->batch.query_heads);
    job->moments = layer->state;
    return status;
}

kvs_status kvs_moments_take(kvs_context *context, kvs_layer *layer, const kvs_moments *given) {
    const kvs_view *rows = &layer->rows.view;
    KVS_REQUIRE(rows->heads && given->heads > 0 && given->heads % rows->heads == 0 &&
                    given->dim == rows->key_width,
                "ranking->moments has %d query heads of %d, and the layer %d KV heads of %d",
                given->heads, given->dim, rows->heads, rows->key_width);
    void *copy = kvs_allocate(context, &layer->sequence->allocator, bytes_of(given));
    if (!copy) return KVS_ERR_MEMORY;
    kvs_release(&layer->sequence->allocator, layer->state);
    layer->state = memcpy(copy, given, bytes_of(given));
    return KVS_OK;
}

kvs_status kvs_moments_transfer(kvs_stream *io, kvs_layer *layer) {
    kvs_context *context = io->context;
    const kvs_moments *own = layer->state;
    const int heads = kvs_transfer_int(io, &(int){own ? own->heads : 0}, KVS_MAX_QUERY_HEADS);
    const int dim = layer->rows.view.key_width;
    const size_t floats = (size_t)heads * dim * (dim + 1);
    KVS_REQUIRE_SOUND(heads && heads % layer->rows.view.heads == 0 &&
                      kvs_stream_holds(io, floats * sizeof(float)));
    if (make_moments(context, layer, heads)) return KVS_ERR_MEMORY;
    kvs_moments *moments = layer->state;
    kvs_transfer_int(io, &moments->count, KVS_MAX_LENGTH);
    kvs_transfer_int(io, &moments->end, KVS_MAX_LENGTH);
    kvs_transfer_int(io, &moments->has_batch, 1);
    KVS_TRANSFER(io, &moments->scale, 1);
    kvs_transfer_int(io, &moments->first_channel, dim);
    kvs_transfer_int(io, &moments->pairs, (dim - moments->first_channel) / 2);
    kvs_transfer_int(io, &moments->interleaved, 1);
    KVS_TRANSFER(io, moments->frequencies, moments->pairs);
    KVS_TRANSFER(io, kvs_moments_mean(moments, 0), floats);
    return KVS_OK;
}

/* The lost queries cannot be taken out again, and are as good a sample as any. */
void kvs_moments_truncate(kvs_layer *layer, int tokens) {
    kvs_moments *moments = layer->state;
    moments->end = kvs_min(moments->end, tokens);
    if (tokens) return;
    kvs_release(&layer->sequence->allocator, moments);
    layer->state = NULL;
}

void kvs_moments_describe(const kvs_layer *layer, kvs_store_info *info) {
    info->bytes_resident += bytes_of(layer->state);
}
