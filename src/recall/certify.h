/* The proof that a head left out at most `certify` of its mass, as docs/skim.md gives it. */
#ifndef KVS_CERTIFY_H
#define KVS_CERTIFY_H

#include "recall/skim.h"

float kvs_longest_fixed_key(const kvs_skim_head *head, kvs_sweep *sweep);
/* The most, in nats, that rounding can add to the odds of the unread rows against the read. */
float kvs_certify_rounding(const kvs_skim *skim);
/* The largest share that any of the head's query heads can have left out. */
double kvs_certified_bound(const kvs_call *call, const kvs_skim_head *head);

#endif
