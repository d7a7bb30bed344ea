/* What eviction takes from the packed mode, besides its table. */
#ifndef KVSKIM_PACKED_H
#define KVSKIM_PACKED_H

#include "modes/mode.h"

/* Packs what is old enough of a sequence's first tokens, for these queries, if the layer is fit to.
 * Sets *any if some are now packed. */
kvs_status pack_sequence(kvs_context *context, const cache_tensor *keys, const sequence *own,
                         int tokens, const kvs_batch *queries, bool *any);

#endif
