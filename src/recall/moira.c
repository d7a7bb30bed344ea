/* MOIRA (arXiv 2610.04313): read pages until their estimated attention mass reaches gamma. */
#include <math.h>
#include <string.h>

#include "recall/recall.h"

/* For Gaussian keys with independent channels, log E[exp(q.k)] = q.mean + q^2.variance / 2. */
static void probe(float query, float *mean, float *variance) {
    *mean = query;
    *variance = query * query / 2;
}

/* Turns each page's log mass per row into its log mass, and hides the padding. */
static void add_log_rows(const kvs_choice *choice, int padded) {
    int rows = 0;
    float log_rows = 0;
    for (int page = 0; page < padded; page++) {
        float *scores = choice->scores + (size_t)page * KVS_QUAD;
        if (page < choice->pages && choice->page_rows[page] != rows) {
            rows = choice->page_rows[page];
            log_rows = logf((float)rows);
        }
        for (int lane = 0; lane < KVS_QUAD; lane++)
            scores[lane] = page < choice->pages ? scores[lane] + log_rows : -INFINITY;
    }
}

static void choose(const kvs_choice *choice) {
    const int padded = kvs_round_up(choice->pages, KVS_STRIP);
    memset(choice->weights, 0, choice->pages * sizeof *choice->weights);
    for (int first = 0; first < choice->group; first += KVS_QUAD) {
        const int lanes = kvs_score_pages(choice, first, probe);
        if (choice->softcap > 0)
            choice->kernels->softcap(choice->scores, (size_t)padded * KVS_QUAD, choice->softcap);
        add_log_rows(choice, padded);

        /* The fixed rows open each head's softmax, so they count toward gamma. */
        float max[KVS_QUAD] = {0}, sum[KVS_QUAD] = {1, 1, 1, 1}, rescale[KVS_QUAD];
        memcpy(max, choice->fixed_mass + first, lanes * sizeof *max);
        choice->kernels->softmax(choice->scores, padded, KVS_QUAD, max, sum, rescale);

        float shares[KVS_QUAD] = {0};
        for (int lane = 0; lane < lanes; lane++)
            shares[lane] = 1 / (sum[lane] * (float)choice->group);
        for (int page = 0; page < choice->pages; page++) {
            const float *mass = choice->scores + (size_t)page * KVS_QUAD;
            choice->weights[page] += (mass[0] * shares[0] + mass[1] * shares[1]) +
                                     (mass[2] * shares[2] + mass[3] * shares[3]);
        }
    }
    kvs_drop_lightest(choice, 1 - choice->settings->gamma, false);
}

const kvs_recall kvs_recall_moira = {KVS_SUMMARY_MOMENTS, choose};
