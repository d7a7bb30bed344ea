/* A backend is not told which cells llama.cpp frees. Saved state lists those in use, so two saves
 * that copy no rows tell what a removal has freed. */
#ifndef KVSKIM_REMOVAL_H
#define KVSKIM_REMOVAL_H

#include "util/controls.h"

void removal_run(const host_state *whole, void (*remove)(void *user), void *user);

#endif
