#include "unrounded.h"

static void score_codes(const kvs_matrix *keys, const uint8_t *entry, const float *query,
                        float *logits) {
    for (int row = 0; row < keys->outputs; row++) {
        double logit = 0;
        for (int i = 0; i < keys->depth; i++)
            logit += query[i] * (kvs_number_at(entry, KVS_F16, i) +
                                 (double)kvs_number_at(entry, KVS_F16, keys->depth + i) *
                                     kvs_code_at(keys, entry + kvs_grid_bytes(keys), i, row));
        logits[row] = (float)logit;
    }
}

static void fold_packed(kvs_page_lanes *page) { (void)page; }

static void qk_packed(kvs_page_lanes *page) {
    const kvs_matrix *keys = &page->entry.shape->keys;
    for (size_t lane = 0; lane < (size_t)page->lanes; lane++)
        score_codes(keys, page->entry.front, page->queries + lane * keys->depth,
                    page->scores[lane]);
}

static bool weigh_packed(kvs_page_lanes *page, const float *max, const float *limits) {
    const size_t scales_at = page->entry.shape->scales_at;
    const uint8_t *scales = page->entry.front + scales_at;
    for (int i = 0; i < page->lanes * KVS_PAGE; i++) {
        if (page->scores[i / KVS_PAGE][i % KVS_PAGE] - max[i / KVS_PAGE] > KVS_HEADROOM)
            return false;
    }
    page->runs = 0;
    memset(page->masses, 0, sizeof page->masses);
    for (int lane = 0; lane < page->lanes; lane++) {
        for (int run = 0; run < KVS_RUNS; run++) {
            float mass = 0;
            for (int row = run * KVS_RUN; row < (run + 1) * KVS_RUN; row++) {
                const float weight = expf(page->scores[lane][row] - max[lane]);
                page->scores[lane][row] =
                    weight * (scales_at ? kvs_number_at(scales, KVS_BF16, row) : 1);
                mass += weight;
            }
            page->runs |= (unsigned)(mass > limits[lane]) << run;
            page->masses[lane] += mass;
        }
    }
    return true;
}

static void pv_packed(kvs_page_lanes *page, float *sums) {
    const kvs_packed_shape *shape = page->entry.shape;
    const kvs_matrix *values = &shape->values;
    for (int lane = 0; lane < page->lanes; lane++) {
        for (int i = 0; i < values->outputs; i++, sums++) {
            *sums +=
                page->masses[lane] * kvs_number_at(page->entry.front + shape->mean_at, KVS_BF16, i);
            for (int row = 0; row < KVS_PAGE; row++) {
                if (!(page->runs >> row / KVS_RUN & 1)) continue;
                const uint8_t *run = page->entry.values + row / KVS_RUN * shape->run_bytes;
                *sums += page->scores[lane][row] * (kvs_code_at(values, run, row % KVS_RUN, i) -
                                                    kvs_middle_code(values->bits));
            }
        }
    }
}

static void pv_latent(const kvs_page_lanes *page, const kvs_byte_tile *tile, float *sums) {
    const kvs_matrix *keys = &page->entry.shape->keys;
    const uint8_t *grid = page->entry.front;
    for (int i = 0; i < tile->value_dim; i++) {
        const double low = kvs_number_at(grid, KVS_F16, i);
        const double step = kvs_number_at(grid, KVS_F16, keys->depth + i);
        double values[KVS_PAGE], mean = 0;
        for (int row = 0; row < KVS_PAGE; row++) {
            values[row] = low + step * kvs_code_at(keys, grid + kvs_grid_bytes(keys), i, row);
            mean += values[row] / KVS_PAGE;
        }
        for (int lane = 0; lane < page->lanes; lane++) {
            double sum = 0;
            for (int row = 0; row < KVS_PAGE; row++)
                sum += page->scores[lane][row] *
                       (page->runs >> row / KVS_RUN & 1 ? values[row] : mean);
            sums[lane * tile->value_dim + i] += (float)sum;
        }
    }
}

const kvs_kernels *unrounded_tier(void) {
    static kvs_kernels own;
    own = kvs_kernels_ref;
    own.name = "unrounded";
    own.fold_packed = fold_packed;
    own.qk_packed = qk_packed;
    own.weigh_packed = weigh_packed;
    own.pv_packed = pv_packed;
    own.pv_latent = pv_latent;
    return &own;
}
