/* Packed rows in a scene or its store, for the oracle.
 *
 * The oracle is given the rows as their codes stand for them, so all that may differ is the
 * rounding of queries and weights to bytes. The reference kernels do none of that. */
#ifndef KVSKIM_TESTS_PACKED_H
#define KVSKIM_TESTS_PACKED_H

#include "kvskim_pack.h"
#include "pack/pack.h"
#include "stored.h"

/* Gives the view a pack, and packs each sequence's aged rows. Those become
 * NaN in the view. */
void scene_pack(scene *self, const char *policy);
/* Writes the packed rows back to the view as their codes stand for them, and allows the oracle the
 * kernels' rounding. */
void scene_unpack(scene *self);
void scene_free_packed(scene *self);

bool stored_packs(const stored *self, int layer, int token);
/* Runs `check` while the scene's rows are those that layer 0 attends: packed where not held. */
void stored_with_packed_rows(stored *self, void (*check)(stored *self));

/* The memory that the system holds, for a range and for a layer's pages. */
size_t resident_bytes(const void *start, size_t bytes);
size_t segment_bytes(const kvs_packed *layer);

#endif
