/* What programs built with the first release rely on. No number here may change. */
#include "kvskim_cuda.h"

#define ENDS_WITH(type, field, offset) _Static_assert(offsetof(type, field) == (offset), #type)

ENDS_WITH(kvs_context_options, check_index, 40);
ENDS_WITH(kvs_counters, certified_bound, 200);
ENDS_WITH(kvs_policy_info, recalls, 32);
ENDS_WITH(kvs_view, heads, 96);
ENDS_WITH(kvs_batch, sliding_window, 124);
ENDS_WITH(kvs_ranking, lse, 32);
ENDS_WITH(kvs_store_info, recalled, 88);
ENDS_WITH(kvs_cuda_batch, softcap, 112);
ENDS_WITH(kvs_cuda_buffers, counters, 48);

_Static_assert(KVS_ERR_DEVICE == 6 && KVS_Q4_0 == 4 && KVS_FALLBACK_OVERFLOW == 6, "enumerations");
