/* Work lists: the only input of attention. Sparsity is nothing but the bits in their masks. */
#ifndef KVS_LISTS_H
#define KVS_LISTS_H

#include "attend/merge.h"

/* Some pages of one sequence, and how they are split (split-KV).
 *
 * Ranges of pages are dealt to the splits in turn. That evens out the work, since the rows that a
 * selector picks cluster, and it leaves each page with its thread as the sequence grows. */
typedef struct kvs_pages {
    const kvs_view *view;
    kvs_item *items; /* NULL: every page of the sequence, worked out as it is reached */
    int count;
    int rows;        /* in the items */
    int splits;      /* of the pages, or 0 if there is no list */
    int range_bits;  /* a range is 2 to this power pages */
    int groups;      /* of KV heads, for packed or few pages. Each split has a list for each */
    uint64_t *masks; /* [splits][KV heads][capacity]; NULL: every head reads the items' rows */
    /* With no items: the whole pages that start between these positions are in byte tiles. */
    int rounded_from, rounded_end;
    /* An item's slot is the number of one of the call's packed pages. Each split is then one range,
     * since packed entries stream best in long ones. */
    bool packed;
} kvs_pages;

/* One task: some queries over the pages of one split. */
typedef struct kvs_list {
    kvs_queries queries;
    const kvs_pages *pages;
    int split, count;
    int first;          /* page, if they are packed */
    int heads;          /* of the partials, which may be more than its own */
    int in_ranges;      /* of its pages */
    float *partials;    /* [queries][heads][group] that it adds to; NULL: it writes the outputs */
    int32_t *rows_read; /* [KV heads] that it adds to */
    /* Of packed pages: the partials of the exact rows. A run's values are not read if it
     * weighs at most this share of those. */
    float *exact;
    float light_share;
    int step;               /* that it is part of */
    uint64_t summary_bytes; /* and those of packed pages */
    uint64_t logits_rounded, logits_skipped;
} kvs_list;

/* The most pages of a split, rounded so that no two threads' masks share a cache line. */
static inline int kvs_split_capacity(const kvs_pages *pages) {
    return kvs_round_up(kvs_divide_up(pages->count, pages->splits), KVS_STRIP);
}

/* The rows that a KV head reads, for each of a split's pages. */
static inline uint64_t *kvs_masks(const kvs_pages *pages, int split, int head) {
    return pages->masks + ((size_t)split * pages->view->heads + head) * kvs_split_capacity(pages);
}

/* The pages after the last whole round of ranges are dealt one by one. */
static inline int kvs_page_of(const kvs_list *list, int i) {
    if (list->pages->packed) return list->first + i;
    const int splits = list->pages->splits, within = i & ((1 << list->pages->range_bits) - 1);
    return i < list->in_ranges
               ? (i - within) * splits + (list->split << list->pages->range_bits) + within
               : i * splits + list->split;
}

/* The one of those partials that is for this lane of the list's own [queries][heads][group]. */
static inline float *kvs_partial_of(const kvs_call *call, const kvs_list *list, float *partials,
                                    int lane) {
    const int own = list->queries.heads * call->group;
    return partials +
           (lane / own * list->heads * call->group + lane % own) * kvs_partial_floats(call);
}

static inline kvs_item kvs_item_of(const kvs_call *call, const kvs_list *list, int i) {
    const kvs_pages *pages = list->pages;
    if (pages->items) return pages->items[kvs_page_of(list, i)];
    kvs_item item = kvs_item_of_page(call, &list->queries, kvs_page_of(list, i));
    if (item.position >= pages->rounded_from && item.position < pages->rounded_end &&
        item.rows == UINT64_MAX)
        item.rows = 0;
    return item;
}

/* Cuts a prefill chunk into runs of queries that fill a GEMM. Writes run number `wanted` if there
 * is one, and returns how many there are. `end` is one past the sequence's last query. */
int kvs_cut_prefill(const kvs_call *call, int sequence, int end, int wanted, kvs_queries *queries);
/* The same for integer prefill. These runs have one KV head, and those of a head come together. */
int kvs_cut_integer_prefill(const kvs_call *call, int sequence, int end, int wanted,
                            kvs_queries *queries);
/* Of each of `runs` exact runs. */
int kvs_prefill_splits(const kvs_call *call, int runs);
/* Sets how a decode step's pages are split. They run beside others: `total` in all. */
void kvs_split_decode(const kvs_call *call, int64_t total, bool pinned, kvs_pages *pages);
/* List number `number` of the splits * groups. */
kvs_list kvs_list_of(const kvs_pages *pages, const kvs_queries *queries, int number);

#endif
