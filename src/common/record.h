/* The format of packed state: a series of records, each a header and then its fields, little-endian
 * and unaligned. Fields hold no pointers. A checksum catches damage, but anyone can make one, so a
 * reader still checks each field. */
#ifndef KVS_RECORD_H
#define KVS_RECORD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Raise it whenever the fields of any kind change, or the layout of a packed page. Users' saved
 * caches hold layers and pages of version 3, which every later one must go on reading. */
enum { KVS_RECORD_VERSION = 3 };

typedef enum kvs_record_kind {
    KVS_RECORD_PAGES = 1,       /* src/pack/export.c */
    KVS_RECORD_LLAMA_STATE = 2, /* hosts/llama/state/prompt_cache.c */
    KVS_RECORD_LLAMA_CELLS = 3, /* hosts/llama/modes/packed.c */
    KVS_RECORD_LAYER = 16       /* src/api/transfer.c */
} kvs_record_kind;

typedef struct kvs_record_header {
    char magic[4]; /* "KVSK" */
    uint16_t version, kind;
    uint64_t bytes;       /* of the fields */
    uint64_t checksum[4]; /* of the fields, by Fletcher-4 as in ZFS */
} kvs_record_header;

/* With no bytes, or past their room, it only counts. */
typedef struct kvs_writer {
    uint8_t *bytes;
    size_t room, used;
} kvs_writer;

/* Returns their place, or NULL if they have none. With a NULL `from` the caller fills it. */
uint8_t *kvs_put(kvs_writer *out, const void *from, size_t count);
/* Returns the `start` for kvs_end_record. */
size_t kvs_begin_record(kvs_writer *out);
void kvs_end_record(const kvs_writer *out, size_t start, kvs_record_kind kind);

/* `bytes` is NULL once anything has failed, and all later calls then fail too. */
typedef struct kvs_reader {
    const uint8_t *bytes;
    size_t left;
} kvs_reader;

/* Returns their place, or NULL if too few are left. They are copied unless `to` is NULL. */
const uint8_t *kvs_take(kvs_reader *in, void *to, size_t count);
/* The next record, with its header. Only its length is checked. */
kvs_reader kvs_take_record(kvs_reader *in);
/* The next record's fields, if it is whole and of this version and kind. */
kvs_reader kvs_open_record(kvs_reader *in, kvs_record_kind kind);
/* Whether the bytes start as a record does, of any version. */
bool kvs_is_record(kvs_reader in);

static inline bool kvs_is_all_read(kvs_reader in) { return in.bytes && !in.left; }

#endif
