/* The policy and counters, which every backend in the process shares. */
#ifndef KVSKIM_SETTINGS_H
#define KVSKIM_SETTINGS_H

#include "util/controls.h"

extern plugin_controls controls;

void settings_load(void);
bool settings_are_loaded(void);
/* Whether the process must end if its attention cannot reach us. */
bool settings_require_attention(void);
const kvs_policy *settings_policy(void);
const kvs_policy_info *settings_info(void);
/* The policy less its archive, which here is the cache itself, unless its store recalls rows. */
const kvs_policy *settings_store_policy(void);
/* A context with the environment's settings, or NULL. */
kvs_context *settings_new_context(void);
void settings_count_fallbacks(kvs_fallback reason, uint64_t steps);
/* Moves the context's counts to controls.stats, and returns them. With `by_mask`, steps that had no
 * index are counted as having no pages. */
kvs_counters settings_collect(kvs_context *context, bool by_mask);
/* Call it once for each graph. */
void settings_begin_graph(void);

#endif
