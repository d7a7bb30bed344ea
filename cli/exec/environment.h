/* The variables by which a program that exec starts finds the plug-in. Failures exit. */
#ifndef KVSKIM_ENVIRONMENT_H
#define KVSKIM_ENVIRONMENT_H

#include "util/controls.h"

/* Makes the cache folder. Call it before environment_attach. */
void environment_name_cache(const char *folder, double gigabytes);
void environment_attach(const char *policy);
/* Call it once the program has ended. */
void environment_clean_up(void);
/* The counters that the plug-in will count in. */
plugin_stats *environment_share_stats(void);

#endif
