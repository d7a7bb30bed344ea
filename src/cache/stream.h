/* A record's fields on their way out or in. One function lists a part's fields for both
 * directions, and on the way out it changes nothing. */
#ifndef KVS_STREAM_H
#define KVS_STREAM_H

#include "base/context.h"
#include "common/record.h"

typedef struct kvs_stream {
    kvs_context *context;
    bool reads;
    kvs_writer out;
    kvs_reader in;
} kvs_stream;

/* Moves these bytes. With a NULL `field` the caller does, at the place that is returned. That is
 * NULL if the stream has ended, or only counts. */
static inline uint8_t *kvs_transfer(kvs_stream *io, void *field, size_t bytes) {
    return io->reads ? (uint8_t *)kvs_take(&io->in, field, bytes) : kvs_put(&io->out, field, bytes);
}

#define KVS_TRANSFER(io, array, count) kvs_transfer(io, array, sizeof *(array) * (count))

/* An int32. One that is not from 0 to `most` ends a stream that reads, and leaves 0. */
static inline int kvs_transfer_int(kvs_stream *io, int *field, int most) {
    int32_t number = *field;
    if (!KVS_TRANSFER(io, &number, 1) || !io->reads) return io->reads ? (*field = 0) : *field;
    if (number < 0 || number > most) io->in = (kvs_reader){0};
    return *field = io->in.bytes ? number : 0;
}

static inline bool kvs_transfer_flag(kvs_stream *io, bool *field) {
    const bool set = kvs_transfer_int(io, &(int){*field}, 1);
    return io->reads ? (*field = set) : set;
}

/* Whether all that was read is in range, and at least this much is left. */
static inline bool kvs_stream_holds(const kvs_stream *io, size_t bytes) {
    return !io->reads || (io->in.bytes && bytes <= io->in.left);
}

#define KVS_REQUIRE_SOUND(condition) KVS_REQUIRE(condition, "the export is damaged")

#endif
