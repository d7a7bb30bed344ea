/* Many vectors times a tile of rows, through the `gemm` kernel. */
#ifndef KVS_PANELS_H
#define KVS_PANELS_H

#include "base/phases.h"
#include "kernels/kernels.h"

enum { KVS_PANEL_LANES = 32 }; /* at most */

/* Each vector is a lane, and each panel is [dim][its lanes]. Spare lanes are zero. */
typedef struct kvs_panels {
    const kvs_kernels *kernels;
    float *numbers;
    int count, dim;
} kvs_panels;

typedef struct kvs_panel {
    float *numbers;
    int first, count; /* of the vectors; count is 0 past the last panel */
    int lanes;        /* with the spare ones */
} kvs_panel;

/* One thread's scratch. */
typedef struct kvs_tile_scratch {
    float *rows; /* [KVS_PAGE][padded dim] */
    float *dots; /* [KVS_PAGE][KVS_PANEL_LANES] */
} kvs_tile_scratch;

void kvs_panels_take(kvs_arena *arena, const kvs_kernels *kernels, int count, int dim,
                     kvs_panels *panels);
/* One for each thread. */
kvs_tile_scratch *kvs_tile_scratch_take(kvs_arena *arena, const kvs_context *context, int dim);

static inline kvs_panel kvs_panel_at(const kvs_panels *panels, int first) {
    const int vector = panels->kernels->vector, count = kvs_min(2 * vector, panels->count - first);
    return (kvs_panel){.numbers = count ? panels->numbers + (size_t)first * panels->dim : NULL,
                       .first = first,
                       .count = count,
                       .lanes = kvs_round_up(count, vector)};
}

#define KVS_FOR_PANELS(panel, panels)                                                              \
    for (kvs_panel panel = kvs_panel_at(panels, 0); (panel).count;                                 \
         (panel) = kvs_panel_at(panels, (panel).first + (panel).count))

/* Vector i starts at vectors[i * stride]. */
void kvs_panels_fill(const kvs_panels *panels, const float *vectors, size_t stride, float factor);
/* dots[count][lanes] = the first `depth` numbers of each row times the panel's. Rows and dots are
 * padded to KVS_STRIP. */
void kvs_panel_multiply(const kvs_kernels *kernels, const kvs_panel *panel, int depth,
                        const float *rows, size_t stride, int count, float *dots);

float kvs_dot(const float *a, const float *b, int dim);

#endif
