/* The summary as one HTML page, with no script and nothing to fetch. */
#ifndef KVSKIM_PAGE_H
#define KVSKIM_PAGE_H

#include "cli.h"
#include "json.h"

/* The caller frees it. */
char *page_html(const cJSON *summary);

/* ---- charts.c. Series n is drawn in the colour of the class cn: stock, dense, each policy. ----
 */

/* `measure` names an interval of each policy, and `gate` is the limit on its mean. */
void chart_quality(FILE *out, const cJSON *summary, const char *measure, const char *label,
                   double gate);
void chart_times(FILE *out, const cJSON *summary);
void chart_heads(FILE *out, const cJSON *policy);

#endif
