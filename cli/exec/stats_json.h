/* The plug-in's counters, as a JSON file. */
#ifndef KVSKIM_STATS_JSON_H
#define KVSKIM_STATS_JSON_H

#include "cli.h"
#include "util/stats.h"

/* Whether the path is a plain file or is free, and not a pipe, a device or a link. */
bool is_replaceable(const char *path);
/* A reader of a plain file sees the old contents or the new, never a part. Sets errno on failure.
 */
bool write_stats(const char *path, const plugin_stats *stats, const cache_bytes *bytes);
/* Exits if the path is a folder, or a file that holds something else. */
void check_stats_path(const char *path);

#endif
