/* The mean and covariance of one layer's queries, which Expected Attention scores by. Each query is
 * first turned back to token 0, so that they are of its content and not of its position. */
#ifndef KVS_MOMENTS_H
#define KVS_MOMENTS_H

#include "attend/call.h"
#include "keep/keeper.h"
#include "kernels/panels.h"

enum { KVS_MOST_FITTED_DIM = 512, KVS_MOST_PAIRS = KVS_MOST_FITTED_DIM / 2 };

/* One flat block of memory, so a copy of its bytes is one too. */
typedef struct kvs_moments {
    int heads, dim; /* 0 before the first batch */
    int count, end; /* of the tokens */
    int has_batch;  /* a layer gets its memory before a batch that may yet fail */
    float scale;
    int first_channel, pairs, interleaved;
    float frequencies[KVS_MOST_PAIRS];
    /* Then for each head mean[dim], and scatter[dim][dim], which is count times the covariance. */
} kvs_moments;

static inline float *kvs_moments_mean(const kvs_moments *moments, int head) {
    return (float *)(moments + 1) + (size_t)head * moments->dim * (moments->dim + 1);
}

static inline float *kvs_moments_scatter(const kvs_moments *moments, int head) {
    return kvs_moments_mean(moments, head) + moments->dim;
}

static inline bool kvs_has_moments(const kvs_layer *layer) {
    return layer->state && ((const kvs_moments *)layer->state)->has_batch;
}

static inline kvs_rotation kvs_moments_rotation(const kvs_moments *moments) {
    return (kvs_rotation){sizeof(kvs_rotation), moments->frequencies, moments->first_channel,
                          moments->pairs, moments->interleaved};
}

typedef struct kvs_moments_job {
    const kvs_call *call; /* of one sequence */
    int tokens;           /* the last query is of the token before this */
    kvs_moments *moments;

    kvs_rotation rotation;
    struct kvs_moments_worker *workers;
} kvs_moments_job;

/* Opening can fail and changes nothing; running cannot fail. */
kvs_status kvs_moments_open(kvs_moments_job *job);
void kvs_moments_run(kvs_moments_job *job);

/* The same for a layer's own moments, which it is given if it has none. */
kvs_status kvs_moments_open_in(kvs_layer *layer, const kvs_call *call, kvs_moments_job *job);
/* Replaces the layer's with a copy of a caller's. */
kvs_status kvs_moments_take(kvs_context *context, kvs_layer *layer, const kvs_moments *given);

/* A keeper's hooks. */
kvs_status kvs_moments_check(kvs_context *context, const kvs_view *rows, const kvs_batch *batch);
kvs_status kvs_moments_transfer(kvs_stream *io, kvs_layer *layer);
void kvs_moments_truncate(kvs_layer *layer, int tokens);
void kvs_moments_describe(const kvs_layer *layer, kvs_store_info *info);

#endif
