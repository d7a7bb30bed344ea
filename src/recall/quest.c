/* Quest (arXiv 2406.10774): read a fixed number of pages, those whose logits could be highest. */
#include <math.h>
#include <string.h>

#include "recall/recall.h"

/* No logit in a page is above the sum over channels of max(q * highest, q * lowest). */
static void probe(float query, float *highest, float *lowest) {
    *highest = query > 0 ? query : 0;
    *lowest = query - *highest;
}

static int pages_in_budget(const kvs_choice *choice) {
    int rows = choice->fixed_rows, page_rows = 1;
    for (int page = 0; page < choice->pages; page++) {
        rows += choice->page_rows[page];
        page_rows = kvs_max(page_rows, choice->page_rows[page]);
    }
    const kvs_settings *settings = choice->settings;
    const int budget = (int)(settings->keep > 0 ? ceil(settings->keep * rows) : settings->budget);
    return budget >= rows ? choice->pages : kvs_max(budget - choice->fixed_rows, 0) / page_rows;
}

/* A softmax ignores each head's offset, so a page ranks by how close it comes to the best bound of
 * any one head in the group. */
static void choose(const kvs_choice *choice) {
    const float *bounds = choice->scores;
    memset(choice->weights, 0, choice->pages * sizeof *choice->weights);
    for (int first = 0; first < choice->group; first += KVS_QUAD) {
        const int lanes = kvs_score_pages(choice, first, probe);
        for (int lane = 0; lane < lanes; lane++) {
            float best = -INFINITY;
            for (int page = 0; page < choice->pages; page++) {
                if (bounds[page * KVS_QUAD + lane] > best) best = bounds[page * KVS_QUAD + lane];
            }
            for (int page = 0; page < choice->pages; page++) {
                const float closeness = 1 / (1 + (best - bounds[page * KVS_QUAD + lane]));
                if (closeness > choice->weights[page]) choice->weights[page] = closeness;
            }
        }
    }
    kvs_drop_lightest(choice, choice->pages - pages_in_budget(choice), true);
}

const kvs_recall kvs_recall_quest = {KVS_SUMMARY_BOUNDS, choose};
