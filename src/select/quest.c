/* Quest (arXiv 2406.10774): read a fixed number of pages, those whose logits could be highest. */
#include "select/pages.h"

/* No logit in a page is above the sum over channels of max(q * highest, q * lowest). */
static void terms(float *of_highest, float *of_lowest, int dim) {
    for (int i = 0; i < dim; i++) {
        const float query = of_highest[i];
        of_highest[i] = query > 0 ? query : 0;
        of_lowest[i] = query - of_highest[i];
    }
}

static void open_head(const kvs_choice *choice, int round) {
    (void)round;
    kvs_pages_open(choice, terms);
}

static int pages_in_budget(const kvs_step *step) {
    const kvs_settings *settings = step->settings;
    const int rows = step->dense_rows, page_rows = kvs_min(step->call->view.block_tokens, KVS_PAGE);
    const int budget = (int)(settings->keep > 0 ? ceil(settings->keep * rows) : settings->budget);
    return budget >= rows ? step->candidates.count
                          : kvs_max(budget - step->pinned.rows, 0) / page_rows;
}

/* A softmax ignores each head's offset, so a page ranks by how close it comes to the best bound of
 * any one head in the group. */
static void cut(const kvs_choice *choice) {
    const kvs_step *step = choice->step;
    const int pages = step->candidates.count, group = step->call->group;
    float *weights = kvs_page_weights(choice);
    for (int first = 0; first < group; first += KVS_QUAD) {
        const float *bounds = kvs_page_scores(choice, first);
        for (int lane = 0; lane < kvs_min(KVS_QUAD, group - first); lane++) {
            float best = -INFINITY;
            for (int page = 0; page < pages; page++) {
                if (bounds[page * KVS_QUAD + lane] > best) best = bounds[page * KVS_QUAD + lane];
            }
            for (int page = 0; page < pages; page++) {
                const float closeness = 1 / (1 + (best - bounds[page * KVS_QUAD + lane]));
                weights[page] = closeness > weights[page] ? closeness : weights[page];
            }
        }
    }
    kvs_top_k(kvs_page_keys(choice), pages, pages_in_budget(step));
}

const kvs_selector kvs_select_quest = {.summary = &kvs_format_bounds,
                                       .gpu = KVS_GPU_QUEST,
                                       KVS_SELECTS_PAGES,
                                       .open = open_head,

                                       .cut = cut};
