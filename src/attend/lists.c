/* How a call's work is cut into lists. */
#include "attend/lists.h"

enum {
    /* Enough lanes to hide the dequantising of a tile, few enough to stay in the L2 cache. */
    PREFILL_LANES = 384,
    RUN_BYTES = 576 << 10,
    /* With this many tasks for each thread, the last to end leaves the others little idle time. A
     * prefill task's partials are large, so it gets fewer. */
    PREFILL_TASKS = 4,
    DECODE_TASKS = 16,
    PACKED_TASKS = 2,
    /* A list starts and merges its own lanes, which takes as long as a few packed entries do. */
    MANY_ENTRIES = 64,
    /* Less work than this, in rows times query heads, is not worth a task. */
    LEAST_WORK = 256,
    FEW_PAGES = 4,
    /* A range of 32 pages streams as fast as a longer one. */
    MOST_RANGE_BITS = 5
};

static int most_lanes(const kvs_call *call) {
    const int lane_bytes = (call->view.key_width + call->view.value_width) * (int)sizeof(float);
    return kvs_min(RUN_BYTES / lane_bytes, PREFILL_LANES);
}

/* A long chunk gets one KV head in each run. A short one is bound by memory, so it gets many, whose
 * rows lie side by side. */
int kvs_cut_prefill(const kvs_call *call, int sequence, int end, int wanted, kvs_queries *queries) {
    const int count = kvs_query_count(call, sequence), all_heads = call->view.heads;
    if (!count) return 0;
    const int size = kvs_min(count, kvs_max(most_lanes(call) / call->group, 1));
    const int lanes = kvs_round_up(size * call->group, call->kernels->vector);
    const int heads = call->head_lengths ? 1 : kvs_max(most_lanes(call) / lanes, 1);
    const int groups = kvs_divide_up(all_heads, heads), runs = kvs_divide_up(count, size) * groups;
    /* Later queries see more rows, so they go first and the short tasks fill in at the end. */
    const int later = wanted / groups * size, head = wanted % groups * heads;
    if (wanted < runs)
        *queries = kvs_queries_of(call, sequence, end, later, kvs_min(size, count - later), head,
                                  kvs_min(heads, all_heads - head));
    return runs;
}

/* Runs share their tiles, so they can be short. That keeps their exact rows few, and gives every
 * thread work with no split. */
int kvs_cut_integer_prefill(const kvs_call *call, int sequence, int end, int wanted,
                            kvs_queries *queries) {
    enum { LEAST_QUERIES = 8, MOST_QUERIES = 32 };
    const int count = kvs_query_count(call, sequence);
    const int fair = kvs_max(count / (PREFILL_TASKS * call->context->threads), LEAST_QUERIES);
    const int most = kvs_min(kvs_divide_up(PREFILL_LANES, call->group), MOST_QUERIES);
    const int size = kvs_round_up(kvs_min(fair, most), KVS_QUAD);
    const int head_runs = kvs_divide_up(count, size), later = wanted % head_runs * size;
    if (wanted < head_runs * call->view.heads)
        *queries = kvs_queries_of(call, sequence, end, later, kvs_min(size, count - later),
                                  wanted / head_runs, 1);
    return head_runs * call->view.heads;
}

int kvs_prefill_splits(const kvs_call *call, int runs) {
    const int threads = call->context->threads;
    return kvs_min(kvs_divide_up(PREFILL_TASKS * threads, runs), threads);
}

void kvs_split_decode(const kvs_call *call, int64_t total, bool pinned, kvs_pages *pages) {
    const int64_t threads = call->context->threads;
    const int64_t fair = DECODE_TASKS * threads * pages->count / (total + 1) + 1;
    const int64_t worthwhile = (int64_t)pages->rows * call->batch.query_heads / LEAST_WORK + 1;
    const int64_t wanted = fair < worthwhile ? fair : worthwhile;
    /* Heads differ in how many packed values they read, so those get more tasks than threads. */
    const bool has_many = (int64_t)pages->count * call->view.heads >= MANY_ENTRIES * threads;
    const int64_t most =
        pages->packed && threads > 1 && has_many ? PACKED_TASKS * threads : threads;
    const int lists = (int)(wanted < most ? wanted : most);
    pages->groups = pages->packed || (pinned && pages->count <= FEW_PAGES)
                        ? kvs_min(lists, call->view.heads)
                        : 1;
    pages->splits = kvs_max(kvs_min(lists / pages->groups, pages->count), 1);
    /* Long ranges stream best. A selector's choice clusters, so its pages need more turns. */
    const int pages_per_turn = pages->count / pages->splits / (pinned ? 1 : 2);
    while (pages->range_bits < MOST_RANGE_BITS && pages_per_turn >> pages->range_bits > 1)
        pages->range_bits++;
}

kvs_list kvs_list_of(const kvs_pages *pages, const kvs_queries *queries, int number) {
    const int split = number / pages->groups, group = number % pages->groups;
    const int first = queries->heads * group / pages->groups;
    kvs_list list = {.queries = *queries,
                     .pages = pages,
                     .split = split,
                     .in_ranges = pages->count / pages->splits >> pages->range_bits
                                                                      << pages->range_bits,
                     .count = kvs_divide_up(kvs_max(pages->count - split, 0), pages->splits)};
    list.heads = queries->heads;
    if (pages->packed) { /* the newest have the most to read, and go first */
        const int64_t later = pages->splits - 1 - split;
        list.first = (int)(later * pages->count / pages->splits);
        list.count = (int)((later + 1) * pages->count / pages->splits) - list.first;
    }
    list.queries.first_head += first;
    list.queries.heads = queries->heads * (group + 1) / pages->groups - first;
    return list;
}
