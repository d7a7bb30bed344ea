/* What the preloaded library's files share, also with the cache folder's library. */
#ifndef KVSKIM_ATTACH_H
#define KVSKIM_ATTACH_H

#include "util/controls.h"

/* NULL until libllama has started. */
EXPORTED extern plugin_controls *kvskim_plugin;
/* The code that made the present call, if the cache folder's library is passing it on. */
EXPORTED extern _Thread_local const void *kvskim_caller;

/* The host's function of this name, never ours. */
EXPORTED void *kvskim_hosts_call(const char *name, const void *caller);
#define HOSTS(result, name, ...)                                                                   \
    ((result(*)(__VA_ARGS__))kvskim_hosts_call(#name, __builtin_return_address(0)))

#endif
