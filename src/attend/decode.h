/* Attention for sequences with one query, over the rows that a policy picks. */
#ifndef KVS_DECODE_H
#define KVS_DECODE_H

#include "attend/call.h"

/* Writes no output unless it succeeds. */
kvs_status kvs_decode(const kvs_call *call, const kvs_policy *policy, kvs_index *index);

#endif
