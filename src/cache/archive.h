/* A private file with every row of a store's layers, from their first token to their latest
 * eviction. It is in memory only while it is written or read. */
#ifndef KVS_ARCHIVE_H
#define KVS_ARCHIVE_H

#include "cache/resident.h"

typedef struct kvs_archive {
    int file; /* -1 if the store has no archive */
    int layers;
    uint8_t *memory;
    size_t mapped;
} kvs_archive;

/* With an empty folder name there is no archive. */
kvs_status kvs_archive_open(kvs_context *context, const char *folder, int layers,
                            kvs_archive *archive);
void kvs_archive_close(kvs_archive *archive);
/* Adds the tokens from `first` up to `end`, which are the last rows of every head. */
kvs_status kvs_archive_write(kvs_context *context, kvs_archive *archive, int layer,
                             const kvs_resident *rows, int first, int end);
/* A layer's first `archived` tokens, as [keys, values][heads][archived] rows. */
kvs_status kvs_archive_transfer(kvs_stream *io, kvs_archive *archive, int layer,
                                const kvs_resident *rows, int archived);
/* Makes the rows whole again: the first `archived` tokens from the file, then each head's last
 * `newer` rows. There is room for them. Rows that were held keep their scores. */
void kvs_archive_restore(const kvs_archive *archive, int layer, kvs_resident *rows, int archived,
                         int newer);
/* The layer's rows in the file, each at the slot of its token. */
kvs_view kvs_archive_view(const kvs_archive *archive, int layer, const kvs_resident *rows);

/* ---- Single MLA rows. `wanted` has a bit for each token. ---- */

/* Starts to read the wanted tokens from `first` up to `end`, or all if it is NULL. The disk then
 * works on many at once, and brings in no neighbours. */
void kvs_archive_request(const kvs_archive *archive, int layer, const kvs_resident *rows, int first,
                         int end, const uint64_t *wanted);
/* Frees the memory that reading has taken. */
void kvs_archive_release(const kvs_archive *archive);
/* Adds the wanted tokens before `end` that the rows lack. They hold no others before it. */
void kvs_archive_fetch(const kvs_archive *archive, int layer, kvs_resident *rows,
                       const uint64_t *wanted, int end);

#endif
