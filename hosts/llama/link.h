/* What the plug-in and the kvskim program share. Both come from one build, so it is not an API. */
#ifndef KVSKIM_LINK_H
#define KVSKIM_LINK_H

#include <stdatomic.h>
#include <stdbool.h>

#include "kvskim.h"

#define PLUGIN_DEVICE "KVSKIM"
#define PLUGIN_FILE "libggml-kvskim.so"
/* Names a file of sizeof(plugin_stats) that the plug-in maps and counts in. `kvskim exec` reads it
 * from outside, so the counts survive however the host ends. */
#define PLUGIN_STATS_VARIABLE "KVSKIM_SHARED_STATS"
/* The name of the plugin_controls for ggml_backend_reg_get_proc_address. */
#define PLUGIN_CONTROLS "kvskim_controls"

#define PLUGIN_BYPASS_CAUSES "flash attention is off, -ngl is 0, or the model has no attention"

typedef struct plugin_stats {
    _Atomic uint64_t backends;        /* times that the host took the device */
    _Atomic uint64_t host_graphs;     /* graphs that the host ran while it had the device */
    _Atomic uint64_t attention_nodes; /* run by our kernels */
    _Atomic uint64_t forwarded_nodes; /* attention that ggml's CPU backend ran for us */

    _Atomic uint64_t bytes_read, bytes_dense, decode_steps, sparse_steps, prompt_queries;
    _Atomic uint64_t fallbacks[KVS_FALLBACK_SLOTS];

    /* The cache up to its last written cell, and its index. They keep their values when the cache
     * is freed, so that a report at exit still has them. */
    _Atomic uint64_t bytes_resident, bytes_index;
} plugin_stats;

typedef struct plugin_controls {
    plugin_stats *stats;
    /* Call it between graphs. Returns false if the text is no policy. */
    bool (*set_policy)(const char *text);
} plugin_controls;

#endif
