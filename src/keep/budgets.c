/* How a budget is spread over layers. No budget is below the protected rows, or below one row. */
#include <math.h>

#include "keep/scoring.h"

/* 0.29 * 100 is just short of 29. */
static int whole_rows(double rows) { return (int)fmin(rows * (1 + 1e-12), KVS_MAX_LENGTH); }

static double mean_rows(const kvs_settings *settings, int tokens) {
    const double rows = settings->keep ? settings->keep * tokens : settings->budget;
    return fmax(rows, kvs_max(kvs_protected_rows(settings), 1));
}

int kvs_top_whole_tokens(const kvs_settings *settings) {
    return whole_rows(mean_rows(settings, 0));
}

int kvs_layer_budget(const kvs_layer *layer) {
    return whole_rows(mean_rows(layer->sequence->settings, layer->tokens));
}

int kvs_pyramid_budget(const kvs_layer *layer) {
    enum { BETA = 20 };
    const kvs_settings *settings = layer->sequence->settings;
    const int layers = layer->sequence->layer_count;
    const double mean = mean_rows(settings, layer->tokens);
    const double least = fmax(mean / BETA, kvs_protected_rows(settings));
    const double first = fmin(2 * mean - least, layer->tokens - settings->window);
    if (layers == 1 || first <= mean) return (int)nearbyint(mean);
    return (int)nearbyint(first - 2 * (first - mean) * layer->number / (layers - 1));
}

/* A layer with no claim, or one that is not a number, gets its protected rows. */
static double claim_of(const kvs_layer *layer) { return fmax(layer->preference, 1e-100); }

void kvs_cake_shares(kvs_layer *last) {
    const kvs_sequence *sequence = last->sequence;
    const int least = kvs_protected_rows(sequence->settings);
    const double most = (double)(last->tokens - least) / kvs_max(kvs_layer_budget(last) - least, 1);
    for (kvs_layer *layer = sequence->layers; layer <= last; layer++) layer->share = 0;
    /* What a layer has no rows for goes to the others, in proportion. */
    for (bool settled = false; !settled;) {
        double left = sequence->layer_count, claims = 0;
        for (const kvs_layer *layer = sequence->layers; layer <= last; layer++) {
            left -= layer->share < most ? 0 : most;
            claims += layer->share < most ? claim_of(layer) : 0;
        }
        settled = true;
        for (kvs_layer *layer = sequence->layers; layer <= last; layer++) {
            if (layer->share >= most) continue;
            layer->share = fmin(left * claim_of(layer) / claims, most);
            settled &= layer->share < most;
        }
    }
}

int kvs_shared_budget(const kvs_layer *layer) {
    const int least = kvs_protected_rows(layer->sequence->settings);
    return least + whole_rows(layer->share * (kvs_layer_budget(layer) - least));
}
