/* The portable tier, but with attention on packed pages in plain C that rounds no query or weight.
 * All else on their path can then be held to float rounding. */
#ifndef KVSKIM_TESTS_UNROUNDED_H
#define KVSKIM_TESTS_UNROUNDED_H

#include "kernels/kernels.h"

const kvs_kernels *unrounded_tier(void);

#endif
