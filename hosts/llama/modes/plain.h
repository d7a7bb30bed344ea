/* Attention over rows that stay in their cells, which the other modes fall back on. */
#ifndef KVSKIM_PLAIN_H
#define KVSKIM_PLAIN_H

#include "modes/mode.h"

bool is_decode(const sequence_call *call);
/* Also takes what the call is to observe. */
kvs_status attend_cells(sequence_call call, const kvs_policy *policy);
/* Exactly, and counts its steps under the reason. */
kvs_status attend_all_cells(sequence_call call, kvs_fallback reason);

#endif
