/* How a buffer holds its rows. Only a mode knows where they are, so all that reads or writes a
 * cache asks it, by way of events.h. A call that is NULL has nothing to do. */
#ifndef KVSKIM_MODE_H
#define KVSKIM_MODE_H

#include "common/record.h"
#include "memory/cache.h"

/* A run's queries in one layer. Unless the mode attends one run at a time, the batch holds the
 * following runs too. */
typedef struct sequence_call {
    kvs_context *context;
    const kvs_view *view;
    kvs_batch batch; /* causal over the sequence's pages, or with a mask over the cache's cells */
    float *out;
    cache_tensor *cache; /* NULL for rows that are in no cache */
    run *run;            /* NULL under a mask */
    bool observes;       /* a scorer needs these queries */
} sequence_call;

typedef struct cache_mode {
    void (*open)(cache_buffer *buffer);
    void (*close)(cache_buffer *buffer); /* rows that are not in their cells are lost */
    void (*count_bytes)(cache_buffer *buffer);

    /* Puts all the layer's rows in their cells, for code that reads or writes them by address. */
    void (*expose)(cache_tensor *cache);
    /* Copies rows out. Without it, they are exposed and copied from their cells. */
    void (*read)(cache_tensor *cache, slot_range slots, uint8_t *to);
    /* These two return false after a message. `restored` rows may have come from `read`. */
    bool (*before_tokens)(cache_buffer *buffer, size_t tokens);
    bool (*before_write)(cache_tensor *cache, slot_range slots, bool restored);
    /* These cells now hold rows from llama.cpp's saved state. */
    void (*after_restore)(cache_tensor *cache, slot_range slots);
    /* No sequence has these slots of a packed layer any more. */
    void (*free_cells)(cache_tensor *keys, const int32_t *slots, int count);
    /* Runs a node that rewrites keys. If it returns false, they are exposed for the host to. */
    bool (*shift)(cache_tensor *keys, const ggml_tensor *node);
    /* Some slots' rows as they are held, in records. A layer's keys go before its values. */
    bool (*save)(cache_tensor *cache, const int32_t *slots, int count, kvs_writer *out);
    bool (*restore)(cache_tensor *cache, const int32_t *slots, int count, kvs_reader *in);

    /* Once for each node, when keys->view is set. `values` may be NULL. */
    void (*before_attention)(cache_tensor *keys, cache_tensor *values);
    kvs_status (*attend)(sequence_call call);
    bool attends_one_run; /* or else a call may hold several */
    /* For each run that has a sequence: before the node's first call, and after its last. */
    kvs_status (*age)(const sequence_call *call, bool attended);
} cache_mode;

extern const cache_mode plain_mode, packed_mode, evicting_mode;
/* Eviction on top of the packed mode, for recall=skim. */
extern cache_mode recalling_mode;

#endif
