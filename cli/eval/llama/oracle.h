/* How few rows a selector that knew the true attention would have read. */
#ifndef KVSKIM_ORACLE_H
#define KVSKIM_ORACLE_H

#include "kvskim.h"

/* Sums over steps and KV heads. A share is of the step's attention mass, averaged over the group.
 */
typedef struct oracle_sums {
    double heads;
    double rows_seen, rows_read;
    double fewest_rows, fewest_page_rows; /* that hold as much mass as the rows read */
    double mass_left_out, most_left_out;
} oracle_sums;

/* `step` holds one query. rows_read and lse are what a policy gave for it. It runs a dense step,
 * which the context counts. */
kvs_status oracle_add(kvs_context *context, const kvs_view *view, const kvs_batch *step,
                      int rows_seen, const int32_t *rows_read, const float *lse, oracle_sums *sums);

#endif
