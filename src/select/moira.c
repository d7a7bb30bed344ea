/* MOIRA (arXiv 2610.04313): read pages until their estimated attention mass reaches gamma.
 *
 * Our choices, where the paper is silent: the variance is divided by the number of rows, a soft-cap
 * applies before ln(rows), sinks count as pinned mass, and of tied pages the earlier go first. */
#include "select/pages.h"

/* For Gaussian keys with independent channels, log E[exp(q.k)] = q.mean + q^2.variance / 2. */
static void terms(float *of_mean, float *of_variance, int dim) {
    for (int i = 0; i < dim; i++) of_variance[i] = of_mean[i] * of_mean[i] / 2;
}

static void open_head(const kvs_choice *choice, int round) {
    (void)round;
    kvs_pages_open(choice, terms);
}

/* Turns each page's log mass per row into its log mass, and hides the padding. */
static void add_log_rows(const kvs_pages *pages, int padded, float *scores) {
    uint64_t rows = 0;
    float log_rows = 0;
    for (int page = 0; page < padded; page++, scores += KVS_QUAD) {
        if (page < pages->count && pages->items[page].rows != rows) {
            rows = pages->items[page].rows;
            log_rows = logf((float)kvs_count_bits(rows));
        }
        for (int lane = 0; lane < KVS_QUAD; lane++)
            scores[lane] = page < pages->count ? scores[lane] + log_rows : -INFINITY;
    }
}

static void cut(const kvs_choice *choice) {
    const kvs_step *step = choice->step;
    const kvs_call *call = step->call;
    const int pages = step->candidates.count, padded = kvs_round_up(pages, KVS_STRIP);
    float *weights = kvs_page_weights(choice);
    for (int first = 0; first < call->group; first += KVS_QUAD) {
        const int lanes = kvs_min(KVS_QUAD, call->group - first);
        float *scores = kvs_page_scores(choice, first);
        if (call->batch.softcap > 0)
            call->kernels->softcap(scores, (size_t)padded * KVS_QUAD, call->batch.softcap);
        add_log_rows(&step->candidates, padded, scores);

        /* The pinned rows open each head's softmax, so they count toward gamma. */
        float max[KVS_QUAD] = {0}, sum[KVS_QUAD] = {1, 1, 1, 1}, rescale[KVS_QUAD];
        for (int lane = 0; lane < lanes; lane++) max[lane] = kvs_mass_read(choice, first + lane);
        call->kernels->softmax(scores, padded, KVS_QUAD, max, sum, rescale);

        float shares[KVS_QUAD] = {0};
        for (int lane = 0; lane < lanes; lane++)
            shares[lane] = 1 / (sum[lane] * (float)call->group);
        for (int page = 0; page < pages; page++, scores += KVS_QUAD)
            weights[page] += (scores[0] * shares[0] + scores[1] * shares[1]) +
                             (scores[2] * shares[2] + scores[3] * shares[3]);
    }
    kvs_top_p(kvs_page_keys(choice), pages, 1 - step->settings->gamma);
}

const kvs_selector kvs_select_moira = {.summary = &kvs_format_moments,
                                       .gpu = KVS_GPU_MOIRA,
                                       KVS_SELECTS_PAGES,
                                       .open = open_head,

                                       .cut = cut};
