/* Which of a layer's rows are worth keeping: scores, graph decay, then a cut to the budget. */
#ifndef KVS_KEEP_H
#define KVS_KEEP_H

#include "attend/panels.h"
#include "policy/policy.h"

/* The latest queries, which see every row that is not protected. */
typedef struct kvs_window {
    int count, heads;
    const float **queries; /* [count], each [heads] of head_stride bytes */
    const float **lse;     /* [count][heads] */
    size_t head_stride;
    float scale, softcap;
} kvs_window;

/* One thread's scratch. */
typedef struct kvs_keep_worker {
    float *keys;   /* [KVS_TILE][padded width] */
    float *panels; /* vectors to multiply the keys by: [panel][width][lanes] */
    float *dots;   /* [2][KVS_TILE][lanes] */
    float *lanes;  /* one number for each lane of each panel */
} kvs_keep_worker;

typedef struct kvs_edge {
    float cosine;
    int row;
} kvs_edge;

/* One layer's choice. A head's candidates are its rows that are not protected. */
typedef struct kvs_keeping {
    kvs_context *context;
    const kvs_settings *settings;
    const kvs_view *rows; /* packed, oldest first */
    const int32_t *lengths;
    kvs_window window;
    const float *saved; /* scores that stay with the rows: [heads][rows->block_tokens] */
    int most_sources;   /* of a head */

    size_t stride;     /* the longest head's rows */
    float *scores;     /* [heads][stride] */
    uint32_t *ranks;   /* [heads][stride]; KVS_KEPT in the end for the rows that stay */
    double preference; /* CAKE's claim of this layer on the budget */

    float *spare;      /* [heads][stride] */
    double *task_sums; /* [tasks][2] */
    int *sources;      /* [heads][most_sources] */
    kvs_edge *edges;   /* [heads][most_sources][neighbours] */
    kvs_keep_worker *workers;
} kvs_keeping;

typedef enum kvs_layer_rule {
    KVS_LAYERS_EQUAL,
    KVS_LAYERS_PYRAMID,
    KVS_LAYERS_CAKE
} kvs_layer_rule;

typedef struct kvs_scorer {
    void (*score)(kvs_keeping *job); /* fills in the candidates' scores */
    int least_queries;               /* in the window; 0 if it needs none */
    int key_passes;
    bool sums_attention;
    kvs_layer_rule layers;
} kvs_scorer;

extern const kvs_scorer kvs_snapkv, kvs_pyramidkv, kvs_cake, kvs_h2o, kvs_knorm, kvs_streaming,
    kvs_keydiff;

/* Takes the saved scores. */
void kvs_saved_scores(kvs_keeping *job);

enum {
    KVS_MAX_WINDOW = 1024,
    KVS_TASK_ROWS = 1024, /* fixed, so that sums do not depend on the number of threads */
    KVS_TASK_SOURCES = 192
};
#define KVS_KEPT UINT32_MAX

static inline int kvs_protected_rows(const kvs_settings *settings) {
    return (int)(settings->window + settings->sinks);
}

static inline int kvs_window_queries(const kvs_policy *policy) {
    return policy->scorer->least_queries ? (int)policy->settings.window : 0;
}

static inline int kvs_candidates_end(const kvs_keeping *job, int head) {
    return kvs_max(job->lengths[head] - (int)job->settings->window, 0);
}

static inline int kvs_candidates_start(const kvs_keeping *job, int head) {
    return kvs_min((int)job->settings->sinks, kvs_candidates_end(job, head));
}

static inline int kvs_head_tasks(const kvs_keeping *job) {
    return kvs_divide_up((int)job->stride, KVS_TASK_ROWS);
}

/* Two vectors of lanes keep every tier's multipliers busy. */
static inline int kvs_panel_lanes(const kvs_keeping *job) {
    return 2 * job->context->kernels->vector;
}

/* ---- keep.c ---- */

/* Takes scratch for the job's inputs. */
kvs_status kvs_keeping_open(kvs_keeping *job);
/* Widens up to KVS_TILE keys, from `first` up to `end`, and returns how many. */
int kvs_widen_keys(const kvs_keeping *job, int head, int first, int end, float *keys);
/* dots[KVS_TILE][lanes] = the widened keys times one panel. */
void kvs_multiply_keys(const kvs_keeping *job, const float *keys, int rows, const float *panel,
                       float *dots);
/* 1 / |key|, or 0 for a key with no direction. */
float kvs_inverse_norm(const float *key, int width);

/* ---- ranks.c ---- */

/* Ranks order as the scores do, and lie strictly between 0 and KVS_KEPT. */
uint32_t kvs_rank_of(float score);
/* Orders one head's rows by their scores, with the protected rows KVS_KEPT. */
void kvs_rank_head(const kvs_keeping *job, int head);
/* Raises the highest ranks to KVS_KEPT until `wanted` are. Later rows win a tie, and a rank of 0 is
 * no row. Linear time, with no sort. */
void kvs_keep_highest(uint32_t *ranks, size_t count, size_t wanted);
/* From scores to kept rows: `budget` for each head, or that many on average. */
void kvs_cut(const kvs_keeping *job, int budget);

/* ---- graph.c ---- */

int kvs_source_count(const kvs_settings *settings, int budget);
void kvs_decay(kvs_keeping *job);

/* ---- budgets.c: rows for each KV head ---- */

int kvs_mean_budget(const kvs_settings *settings, int tokens);
int kvs_pyramid_budget(const kvs_settings *settings, int tokens, int layer, int layers);
/* Splits the budget of all `layers` among the first `count`, by their preferences. A share is of
 * the mean budget's unprotected rows. No share grows when `count` does. */
void kvs_cake_shares(const kvs_settings *settings, int tokens, const double *preferences, int count,
                     int layers, double *shares);
int kvs_shared_budget(const kvs_settings *settings, int tokens, double share);

#endif
