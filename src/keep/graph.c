/* GraphKV: the strongest rows are sources, and each lowers the scores of the rows most like it.
 *
 * The factors of several sources multiply, as in the paper's equation; its figure adds the cosines,
 * which keeps as many answers. Marking down sources or protected rows keeps fewer, and so do 32
 * neighbours. A negative cosine would raise a score, and is ignored. */
#include <math.h>
#include <string.h>

#include "keep/scoring.h"

int kvs_source_count(const kvs_scoring *job, int budget) {
    const double wanted = job->settings->sources * (budget - kvs_protected_rows(job->settings));
    return kvs_min((int)(wanted + 0.5), (int)job->stride);
}

static int neighbour_count(const kvs_scoring *job) { return (int)job->settings->neighbours; }

static int *sources_of(const kvs_scoring *job, int head) {
    return job->sources + (size_t)head * job->most_sources;
}

static kvs_edge *edges_of(const kvs_scoring *job, int head, int source) {
    return job->edges + ((size_t)head * job->most_sources + source) * neighbour_count(job);
}

/* Marks the sources KVS_KEPT and lists them. A short head's list is padded with -1. */
static void pick_sources(void *argument, int head, int worker) {
    (void)worker;
    const kvs_scoring *job = argument;
    const int start = kvs_candidates_start(job, head), end = kvs_candidates_end(job, head);
    uint32_t *sort_keys = job->sort_keys + head * job->stride;
    int *sources = sources_of(job, head), count = 0;
    kvs_sort_head(job, head);
    kvs_top_k(sort_keys + start, end - start, job->most_sources);
    for (int row = start; row < end; row++) {
        if (sort_keys[row] == KVS_KEPT) sources[count++] = row;
    }
    while (count < job->most_sources) sources[count++] = -1;
}

/* Puts each source's direction in a lane. Spare lanes are zero, and so find no neighbour. */
static void fill_panels(const kvs_scoring *job, int head, const int *sources, int count,
                        const kvs_scoring_worker *scratch) {
    const int dim = job->rows->key_width, lanes = kvs_panel_lanes(job);
    const size_t padded = kvs_round_up(count, lanes);
    memset(scratch->panels, 0, padded * dim * sizeof *scratch->panels);
    memset(scratch->lanes, 0, padded * sizeof *scratch->lanes);
    for (int lane = 0; lane < count && sources[lane] >= 0; lane++) {
        kvs_dequantise_keys(job, head, sources[lane], sources[lane] + 1, scratch->keys);
        const float inverse = kvs_inverse_norm(scratch->keys, dim);
        float *column = scratch->panels + (size_t)(lane - lane % lanes) * dim + lane % lanes;
        for (size_t i = 0; i < (size_t)dim; i++) column[i * lanes] = scratch->keys[i] * inverse;
    }
}

/* A source's edges are in falling order. Returns the cosine that the next one must beat. */
static float add_edge(kvs_edge *edges, int count, kvs_edge added) {
    int at = count - 1;
    for (; at > 0 && edges[at - 1].cosine < added.cosine; at--) edges[at] = edges[at - 1];
    edges[at] = added;
    return edges[count - 1].cosine;
}

static bool beats_any(const float *dots, float inverse, const float *floors, int lanes) {
    int beaten = 0;
#pragma omp simd reduction(| : beaten)
    for (int lane = 0; lane < lanes; lane++) beaten |= dots[lane] * inverse > floors[lane];
    return beaten;
}

static void find_neighbours(void *argument, int task, int worker) {
    const kvs_scoring *job = argument;
    const kvs_scoring_worker *scratch = &job->workers[worker];
    const int head = task % job->rows->heads,
              first_source = task / job->rows->heads * KVS_TASK_SOURCES;
    const int count = kvs_min(KVS_TASK_SOURCES, job->most_sources - first_source);
    const int dim = job->rows->key_width, lanes = kvs_panel_lanes(job);
    const int end = kvs_candidates_end(job, head);
    const uint32_t *sort_keys = job->sort_keys + head * job->stride;
    const int *sources = sources_of(job, head) + first_source;
    fill_panels(job, head, sources, count, scratch);
    memset(edges_of(job, head, first_source), 0, sizeof(kvs_edge) * count * neighbour_count(job));

    for (int first = kvs_candidates_start(job, head); first < end; first += KVS_PAGE) {
        const int rows = kvs_dequantise_keys(job, head, first, end, scratch->keys);
        float inverses[KVS_PAGE]; /* 0 for a source, which is no one's neighbour */
        for (int i = 0; i < rows; i++)
            inverses[i] = sort_keys[first + i] == KVS_KEPT
                              ? 0
                              : kvs_inverse_norm(scratch->keys + i * kvs_padded(dim), dim);
        for (int panel = 0; panel < count; panel += lanes) {
            float *floors = scratch->lanes + panel;
            const float *dots = scratch->dots;
            kvs_multiply_keys(job, scratch->keys, rows, scratch->panels + (size_t)panel * dim,
                              scratch->dots);
            for (int i = 0; i < rows; i++, dots += lanes) {
                if (!beats_any(dots, inverses[i], floors, lanes)) continue;
                for (int lane = 0; lane < lanes; lane++) {
                    const kvs_edge edge = {dots[lane] * inverses[i], first + i};
                    if (!(edge.cosine > floors[lane])) continue;
                    floors[lane] = add_edge(edges_of(job, head, first_source + panel + lane),
                                            neighbour_count(job), edge);
                }
            }
        }
    }
}

static void decay_head(void *argument, int head, int worker) {
    (void)worker;
    const kvs_scoring *job = argument;
    float *scores = job->scores + head * job->stride;
    const kvs_edge *start = edges_of(job, head, 0), *end = edges_of(job, head + 1, 0);
    for (int round = 0; round < job->settings->rounds; round++) {
        for (const kvs_edge *edge = start; edge < end; edge++) {
            float *score = &scores[edge->row]; /* a caller's may be negative, and must fall too */
            if (edge->cosine > 0)
                *score *= *score < 0 ? 1 + edge->cosine : fmaxf(1 - edge->cosine, 0);
        }
    }
}

void kvs_decay(kvs_scoring *job) {
    if (!job->most_sources) return;
    const int heads = job->rows->heads;
    kvs_run_tasks(job->context, heads, pick_sources, job);
    kvs_run_tasks(job->context, heads * kvs_divide_up(job->most_sources, KVS_TASK_SOURCES),
                  find_neighbours, job);
    kvs_run_tasks(job->context, heads, decay_head, job);
}
