/* A decode step over every row of one sequence whose heads differ in length. */
#ifndef KVS_UNEVEN_H
#define KVS_UNEVEN_H

#include "attend/call.h"

/* `tokens` is what a dense step would read. Writes no output unless it succeeds. */
kvs_status kvs_decode_uneven(const kvs_call *call, int tokens);

#endif
