#include "oracle.h"

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

enum { PAGE_ROWS = 64 };

/* How many weights are left after the lightest have used up the allowance. Overwrites them. */
static int count_heaviest(float *weights, int count, double allowance) {
    int kept = 0;
    while (count) {
        const float pivot = weights[count / 2];
        double lighter = 0;
        int equal = 0, heavier = 0;
#pragma omp simd reduction(+ : lighter, equal, heavier)
        for (int i = 0; i < count; i++) {
            lighter += weights[i] < pivot ? weights[i] : 0;
            equal += weights[i] == pivot;
            heavier += weights[i] > pivot;
        }
        const bool among_lighter = lighter > allowance;
        if (among_lighter) {
            kept += equal + heavier;
        } else {
            allowance -= lighter;
            if ((double)equal * pivot > allowance)
                return kept + heavier + equal - (int)(allowance / pivot);
            allowance -= (double)equal * pivot;
        }
        int remaining = 0;
        for (int i = 0; i < count; i++) {
            weights[remaining] = weights[i];
            remaining += among_lighter ? weights[i] < pivot : weights[i] > pivot;
        }
        count = remaining;
    }
    return kept;
}

/* `mass` and `left_out` are sums over the group. `pages` is zeroed scratch. */
static void add_head(float *mass, int positions, float *pages, double left_out, int rows_read,
                     oracle_sums *sums) {
    for (int i = 0; i < positions; i++) pages[i / PAGE_ROWS] += mass[i];
    const int fewest_pages =
        count_heaviest(pages, (positions + PAGE_ROWS - 1) / PAGE_ROWS, left_out);
    /* The policy's own rows qualify, though the mass they miss may be too small for an f32 lse. */
    sums->fewest_page_rows += fmin(fewest_pages * PAGE_ROWS, rows_read);
    sums->fewest_rows += fmin(count_heaviest(mass, positions, left_out), rows_read);
}

kvs_status oracle_add(kvs_context *context, const kvs_view *view, const kvs_batch *step,
                      int rows_seen, const int32_t *rows_read, const float *lse,
                      oracle_sums *sums) {
    const int positions = step->lengths[0], group = step->query_heads / view->heads;
    const size_t head_floats = (size_t)positions + positions / PAGE_ROWS + 1;
    const size_t out_floats = (size_t)step->query_heads * view->value_width;
    float *mass = calloc(view->heads * head_floats + out_floats, sizeof *mass);
    if (!mass) return KVS_ERR_MEMORY;
    float dense_lse[KVS_MAX_QUERY_HEADS];
    kvs_status status =
        kvs_attend(context, NULL, NULL, view, step, mass + view->heads * head_floats, dense_lse);
    if (!status)
        status =
            kvs_attention_mass(context, view, step, dense_lse, (int32_t)head_floats, mass, NULL);

    for (int head = 0; !status && head < view->heads; head++) {
        sums->heads++;
        sums->rows_seen += rows_seen;
        sums->rows_read += rows_read[head];
        if (rows_read[head] == rows_seen) {
            sums->fewest_rows += rows_seen;
            sums->fewest_page_rows += rows_seen;
            continue;
        }
        double left_out = 0;
        for (int i = head * group; i < (head + 1) * group; i++)
            left_out += fmax(0, -expm1((double)lse[i] - dense_lse[i]));
        sums->mass_left_out += left_out / group;
        sums->most_left_out = fmax(sums->most_left_out, left_out / group);
        float *rows = mass + head * head_floats;
        add_head(rows, positions, rows + positions, left_out, rows_read[head], sums);
    }
    free(mass);
    return status;
}
