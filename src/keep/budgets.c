/* How a budget is spread over layers. No budget is below the protected rows, or below one row. */
#include <math.h>

#include "keep/scoring.h"

/* 0.29 * 100 is just short of 29. */
static int whole_rows(double rows) { return (int)fmin(rows * (1 + 1e-12), KVS_MAX_LENGTH); }

static double mean_rows(const kvs_settings *settings, int tokens) {
    const double rows = settings->keep ? settings->keep * tokens : settings->budget;
    return fmax(rows, kvs_max(kvs_protected_rows(settings), 1));
}

int kvs_mean_budget(const kvs_settings *settings, int tokens) {
    return whole_rows(mean_rows(settings, tokens));
}

int kvs_pyramid_budget(const kvs_settings *settings, int tokens, int layer, int layers) {
    enum { BETA = 20 };
    const double mean = mean_rows(settings, tokens);
    const double least = fmax(mean / BETA, kvs_protected_rows(settings));
    const double first = fmin(2 * mean - least, tokens - settings->window);
    if (layers == 1 || first <= mean) return (int)nearbyint(mean);
    return (int)nearbyint(first - 2 * (first - mean) * layer / (layers - 1));
}

static int unprotected_rows(const kvs_settings *settings, int tokens) {
    return kvs_mean_budget(settings, tokens) - kvs_protected_rows(settings);
}

void kvs_cake_shares(const kvs_settings *settings, int tokens, const double *preferences, int count,
                     int layers, double *shares) {
    const double most = (double)(tokens - kvs_protected_rows(settings)) /
                        kvs_max(unprotected_rows(settings, tokens), 1);
    for (int i = 0; i < count; i++) shares[i] = 0;
    /* What a layer has no rows for goes to the others, in proportion. */
    for (bool settled = false; !settled;) {
        double left = layers, claims = 0;
        for (int i = 0; i < count; i++) {
            left -= shares[i] < most ? 0 : most;
            claims += shares[i] < most ? preferences[i] : 0;
        }
        settled = true;
        for (int i = 0; i < count; i++) {
            if (shares[i] >= most) continue;
            shares[i] = fmin(left * preferences[i] / claims, most);
            settled &= shares[i] < most;
        }
    }
}

int kvs_shared_budget(const kvs_settings *settings, int tokens, double share) {
    return kvs_protected_rows(settings) + whole_rows(share * unprotected_rows(settings, tokens));
}
