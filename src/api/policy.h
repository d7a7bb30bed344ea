/* A parsed policy string: a keeper, a selector, and their settings. */
#ifndef KVS_POLICY_H
#define KVS_POLICY_H

#include "keep/keeper.h"
#include "select/selector.h"

enum { KVS_LONGEST_POLICY = 1024, KVS_LONGEST_FOLDER = 800 };

struct kvs_policy {
    const kvs_keeper *keeper;
    const kvs_selector *selector; /* NULL reads the rows that the keeper keeps, and no others */
    kvs_settings settings;
    /* As in kvs_policy_info. */
    bool lossy, evicts, packs, may_pack, packs_evicted, rounds_prefill;
    kvs_allocator allocator;
    char archive[KVS_LONGEST_FOLDER + 1];
    char text[KVS_LONGEST_POLICY + 1];
};

/* What a NULL policy stands for. */
extern const kvs_policy kvs_dense;

/* What auto is on the rows that kvs_pack_suits: pack, with auto's skip. Others stay as they are. */
kvs_policy kvs_as_pack(const kvs_policy *policy);

/* The most rows of which a selector reads all. The oldest page and the newest are pinned. */
static inline int kvs_whole_rows(const kvs_policy *policy, int page_rows) {
    return kvs_max(kvs_max(2 * page_rows, (int)policy->settings.budget),
                   policy->selector->least_rows - 1);
}

#endif
