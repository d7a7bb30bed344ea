/* The row index. A page is up to KVS_TILE consecutive slots of one block. */
#ifndef KVS_INDEX_H
#define KVS_INDEX_H

#include "core/context.h"

typedef enum kvs_page_state {
    KVS_PAGE_STALE,
    KVS_PAGE_QUEUED, /* to be rebuilt or checked by the running call */
    KVS_PAGE_READY,
    KVS_PAGE_UNBOUNDED /* its summary does not fit an f16, so its rows are always read */
} kvs_page_state;

typedef struct kvs_page {
    uint32_t oldest, newest; /* of its rows' stamps, unless the page is stale */
    uint8_t state;
    uint8_t queued_from;
    bool built; /* its entries have been written, so they take memory */
} kvs_page;

struct kvs_index {
    kvs_allocator allocator;
    int blocks, block_tokens, block_pages;
    uint32_t clock;   /* counts new tokens, and wraps */
    uint32_t *stamps; /* [slots] the clock when each token was written */
    kvs_page *pages;
    uint8_t *summaries; /* [heads][pages] entries, or NULL before the first use */
    size_t summary_bytes, entry_bytes, built_pages;
    kvs_summary kind;
    kvs_code_shape codes; /* all 0 for another kind */
    kvs_view view;        /* the rows that the summaries describe */
};

static inline size_t kvs_index_pages(const kvs_index *index) {
    return (size_t)index->blocks * index->block_pages;
}

static inline int kvs_index_page(const kvs_index *index, int block, int token) {
    return block * index->block_pages + token / KVS_TILE;
}

static inline uint32_t kvs_index_age(const kvs_index *index, uint32_t stamp) {
    return index->clock - stamp;
}

static inline uint8_t *kvs_index_entry(const kvs_index *index, int head, int page) {
    return index->summaries + (head * kvs_index_pages(index) + page) * index->entry_bytes;
}

/* Makes room for this view's summaries, and drops any of another view or kind. */
kvs_status kvs_index_bind(kvs_context *context, kvs_index *index, const kvs_view *view,
                          kvs_summary kind);

/* Whether the page is newly queued. The caller must pass every such page to kvs_index_refresh. */
bool kvs_index_queue(const kvs_context *context, kvs_index *index, int page);
/* Rebuilds the pages' summaries, and adds the rows read for that to *bytes_read. */
kvs_status kvs_index_refresh(kvs_context *context, kvs_index *index, const int *pages, int count,
                             uint64_t *bytes_read);

#endif
