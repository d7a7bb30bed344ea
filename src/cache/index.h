/* The index: a summary of each page of a view, and the order in which its slots were written. */
#ifndef KVS_INDEX_H
#define KVS_INDEX_H

#include "cache/format.h"

typedef enum kvs_page_state {
    KVS_PAGE_STALE,
    KVS_PAGE_READY,
    KVS_PAGE_UNBOUNDED /* its summary does not fit an f16, so its rows are always read */
} kvs_page_state;

typedef struct kvs_page {
    uint32_t oldest, newest; /* of its rows' stamps, unless the page is stale */
    uint8_t state;
    bool queued; /* to be rebuilt or checked by the running call */
    bool built;  /* its entries have been written, so they take memory */
} kvs_page;

struct kvs_index {
    kvs_allocator allocator;
    int blocks, block_tokens, block_pages;
    uint32_t clock;   /* counts new tokens, and wraps */
    uint32_t *stamps; /* [slots] the clock when each token was written */
    kvs_page *pages;
    int *queue; /* [pages] */
    int queued;
    uint8_t *summaries; /* [heads][pages] entries, or NULL before the first use */
    size_t entry_bytes, built_pages;
    const kvs_format *format;
    kvs_view view; /* the rows that the summaries describe */
};

static inline size_t kvs_index_pages(const kvs_index *index) {
    return (size_t)index->blocks * index->block_pages;
}

static inline int kvs_index_page(const kvs_index *index, int slot) {
    const int tokens = index->block_tokens;
    return tokens % KVS_PAGE ? slot / tokens * index->block_pages + slot % tokens / KVS_PAGE
                             : slot / KVS_PAGE;
}

static inline bool kvs_index_has_summary(const kvs_index *index, int slot) {
    return index->pages[kvs_index_page(index, slot)].state == KVS_PAGE_READY;
}

static inline uint8_t *kvs_index_entry(const kvs_index *index, int head, int page) {
    return index->summaries + (head * kvs_index_pages(index) + page) * index->entry_bytes;
}

/* In tokens written since. */
typedef struct kvs_ages {
    uint32_t oldest, newest;
} kvs_ages;

/* Of some rows of the page that starts at this slot. */
kvs_ages kvs_index_ages(const kvs_index *index, int slot, uint64_t rows);

/* Makes room for this view's summaries, and drops any of another view or format. */
kvs_status kvs_index_bind(kvs_context *context, kvs_index *index, const kvs_view *view,
                          const kvs_format *format);
/* Has the next refresh build the summaries of this slot's page, if they are stale, or else with
 * `checks` compare them with its rows. */
void kvs_index_queue(kvs_index *index, int slot, bool checks);
kvs_status kvs_index_refresh(kvs_context *context, kvs_index *index);

#endif
