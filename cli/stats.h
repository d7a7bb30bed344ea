/* The plug-in's counters, as JSON. */
#ifndef KVSKIM_STATS_H
#define KVSKIM_STATS_H

#include "cli.h"
#include "link.h"

cJSON *stats_json(const plugin_stats *stats);
/* Zeroes the counts of work, and keeps the sizes. */
void stats_restart(plugin_stats *stats);

#endif
