/* Which of a layer's rows are worth keeping: scores, graph decay, then a cut to the budget. */
#ifndef KVS_KEEP_H
#define KVS_KEEP_H

#include "keep/keeper.h"
#include "keep/moments.h"
#include "kernels/cut.h"
#include "kernels/panels.h"

/* One thread's scratch. */
typedef struct kvs_scoring_worker {
    float *keys;   /* [KVS_PAGE][padded dim] */
    float *panels; /* vectors to multiply the keys by: [panel][dim][lanes] */
    float *dots;   /* [2][KVS_PAGE][lanes] */
    float *lanes;  /* one number for each lane of each panel */
} kvs_scoring_worker;

typedef struct kvs_edge {
    float cosine;
    int row;
} kvs_edge;

/* One layer's choice. A head's candidates are its rows that are not protected. */
typedef struct kvs_scoring {
    kvs_context *context;
    const kvs_layer *layer;
    const kvs_settings *settings;
    const kvs_view *rows; /* oldest first */
    const int32_t *lengths;
    const kvs_window *window;   /* or NULL. Its queries see every row that is not protected */
    const kvs_moments *moments; /* or NULL */
    int most_sources;           /* of a head */

    size_t stride;       /* the longest head's rows */
    float *scores;       /* [heads][stride] */
    uint32_t *sort_keys; /* [heads][stride]; KVS_KEPT in the end for the rows that stay */
    double preference;   /* CAKE's claim of this layer on the budget */

    float *spare;      /* [heads][stride] */
    double *task_sums; /* [tasks][2] */
    int *sources;      /* [heads][most_sources] */
    kvs_edge *edges;   /* [heads][most_sources][neighbours] */
    kvs_scoring_worker *workers;
} kvs_scoring;

/* The hooks of a keeper that keeps the top scores. */
int kvs_top_whole_tokens(const kvs_settings *settings);
bool kvs_top_is_due(const kvs_keeper *keeper, const kvs_layer *layer);
kvs_status kvs_top_evict(kvs_context *context, const kvs_keeper *keeper, kvs_layer *layer,
                         const kvs_ranking *ranking);
#define KVS_KEEPS_TOP(scorer) kvs_top_whole_tokens, kvs_top_is_due, kvs_top_evict, .score = (scorer)

/* Takes the saved scores. */
void kvs_saved_scores(kvs_scoring *job);
/* Leaves scores[heads][stride] with the rows, to be taken later. */
void kvs_save_scores(const float *scores, size_t stride, kvs_resident *rows);
/* With no window, no sources and no scratch. */
kvs_scoring kvs_scoring_of(kvs_context *context, const kvs_layer *layer);
void kvs_count_eviction(const kvs_scoring *job, int key_passes);

enum {
    KVS_TASK_ROWS = 1024, /* fixed, so that sums do not depend on the number of threads */
    KVS_TASK_SOURCES = 192
};

static inline int kvs_candidates_end(const kvs_scoring *job, int head) {
    return kvs_max(job->lengths[head] - (int)job->settings->window, 0);
}

static inline int kvs_candidates_start(const kvs_scoring *job, int head) {
    return kvs_min((int)job->settings->sinks, kvs_candidates_end(job, head));
}

static inline int kvs_head_tasks(const kvs_scoring *job) {
    return kvs_divide_up((int)job->stride, KVS_TASK_ROWS);
}

/* Two vectors of lanes keep every tier's multipliers busy. */
static inline int kvs_panel_lanes(const kvs_scoring *job) {
    return 2 * job->context->kernels->vector;
}

/* ---- scoring.c ---- */

/* Takes scratch for the job's inputs. */
kvs_status kvs_scoring_open(kvs_scoring *job);
/* Dequantises up to KVS_PAGE keys, from `first` up to `end`, and returns how many. */
int kvs_dequantise_keys(const kvs_scoring *job, int head, int first, int end, float *keys);
/* dots[KVS_PAGE][lanes] = the dequantised keys times one panel. */
void kvs_multiply_keys(const kvs_scoring *job, const float *keys, int rows, const float *panel,
                       float *dots);
/* 1 / |key|, or 0 for a key with no direction. */
float kvs_inverse_norm(const float *key, int dim);
/* Orders one head's rows by their scores, with the protected rows KVS_KEPT. */
void kvs_sort_head(const kvs_scoring *job, int head);
/* From scores to kept rows: `budget` for each head, or that many on average. */
void kvs_cut_heads(const kvs_scoring *job, int budget);

/* ---- graph.c ---- */

int kvs_source_count(const kvs_scoring *job, int budget);
void kvs_decay(kvs_scoring *job);

/* ---- budgets.c: rows for each KV head ---- */

int kvs_layer_budget(const kvs_layer *layer); /* the mean over layers */
int kvs_pyramid_budget(const kvs_layer *layer);
/* CAKE's cascade: splits the budget of all layers among those up to `last`, by their preferences.
 * A share is of the mean budget's unprotected rows. It can only fall as later layers claim theirs,
 * so it is safe to cut to. */
void kvs_cake_shares(kvs_layer *last);
int kvs_shared_budget(const kvs_layer *layer);

#endif
