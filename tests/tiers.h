/* For tests that run once on each kernel tier. TIER=avx2 chooses one. */
#ifndef KVSKIM_TESTS_TIERS_H
#define KVSKIM_TESTS_TIERS_H

#include "scene_asserts.h"

extern const kvs_kernels *tier;

/* Moves `tier` on, and names it. Returns false after the last. */
bool next_tier(void);
/* A scene on `tier`. Skips the test if this CPU does not run it. */
scene *open_scene(shape wanted, int threads);

#endif
