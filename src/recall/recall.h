/* Ways to choose, for one decode step and KV head, the pages that are worth reading. */
#ifndef KVS_RECALL_H
#define KVS_RECALL_H

#include "policy/policy.h"

typedef struct kvs_choice {
    const kvs_kernels *kernels;
    const kvs_settings *settings;

    int group, width; /* query heads, and numbers in each */
    const uint8_t *queries;
    size_t query_stride;
    float scale, softcap;

    /* The rows that are read in any case, and each query head's exact log mass on them. */
    int fixed_rows;
    const float *fixed_mass;

    int pages;                       /* to choose among */
    const uint8_t *const *summaries; /* [pages], then KVS_TILE more that can be read */
    const uint8_t *page_rows;        /* [pages] */
    uint8_t *chosen;                 /* [pages]: the result, 0 or 1 */

    /* Scratch. */
    float *probes;  /* [KVS_QUAD][padded 2 * width] */
    float *scores;  /* [pages, rounded up to KVS_STRIP][KVS_QUAD] */
    float *weights; /* [pages] */
    int *undecided; /* [pages] */
} kvs_choice;

typedef struct kvs_recall {
    kvs_summary summary;
    void (*choose)(const kvs_choice *choice); /* NULL for skim, which chooses single rows */
} kvs_recall;

extern const kvs_recall kvs_recall_moira, kvs_recall_quest, kvs_recall_skim, kvs_recall_certify;

/* Fills `scores` for the query heads from `first`, and returns how many that is. probe gives the
 * factors of a summary's two halves from one number of the scaled query. */
typedef void kvs_probe(float query, float *first, float *second);
int kvs_score_pages(const kvs_choice *choice, int first, kvs_probe *probe);

/* Chooses all but the pages of least weight, leaving out as many as the allowance pays for. A page
 * costs its weight, or 1 if by_count. Weights are not negative. Linear time, with no sort. */
void kvs_drop_lightest(const kvs_choice *choice, double allowance, bool by_count);

#endif
