/* The plug-in's counters, as JSON. */
#ifndef KVSKIM_STATS_JSON_H
#define KVSKIM_STATS_JSON_H

#include "cli.h"
#include "util/stats.h"

/* The caller frees it. */
char *stats_json(const plugin_stats *stats, const cache_bytes *bytes);
/* Whether the file is one that this wrote. */
bool is_stats_file(const char *path);

#endif
