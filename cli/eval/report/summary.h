/* A finished evaluation as JSON, from which every report is made. */
#ifndef KVSKIM_SUMMARY_H
#define KVSKIM_SUMMARY_H

#include "run.h"

/* Adds stock, dense, policies and cases. A figure that could not be measured is NAN, which prints
 * as null. */
void summarize(const evaluation *job, cJSON *summary);
/* Whether a policy that has had this many contexts fails even if it keeps every later answer. */
bool cannot_pass(const evaluation *job, int runner, int contexts);

#endif
