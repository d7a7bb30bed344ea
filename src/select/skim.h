/* What skim and certify share: weighing every row by its code, and a top-p cut of those weights. */
#ifndef KVS_SKIM_H
#define KVS_SKIM_H

#include "kernels/cut.h"
#include "select/selector.h"

typedef struct kvs_skim_head {
    enum { KVS_SKIM_CUTS, KVS_SKIM_READS_ALL, KVS_SKIM_READS_NONE } plan;
    int round;
} kvs_skim_head;

/* A part is one KV head's pages in one split. A cut is of one query head's weights, or of the
 * group's shares. `lanes` is the group, padded to quads. */
typedef struct kvs_skim {
    kvs_code_shape shape;
    int lanes, cuts;
    size_t lane_stride;
    kvs_skim_head *heads;
    float *queries;    /* [KV heads][lanes][shape.dim] scaled */
    float *references; /* [KV heads][lanes] the logit of weight 1: the mass that has been read */
    float *limits;     /* [KV heads][cuts] lighter rows are left out */
    kvs_histogram *histograms; /* [KV heads][cuts][splits] */
    float *masses;             /* [parts][lanes] */
    uint64_t *unread;          /* [parts][capacity] */
    float *weights;            /* [parts][group + 1][lane_stride]; the last lane is the shares */
    float *value_sums;         /* [splits][KVS_QUAD][padded value dim] */
} kvs_skim;

static inline size_t kvs_skim_part(const kvs_step *step, int split, int head) {
    return (size_t)split * step->call->view.heads + head;
}

/* The step's state starts with a kvs_skim. */
void kvs_skim_take(kvs_arena *arena, kvs_step *step, bool certified);
void kvs_skim_open(kvs_step *step, int head, int round);
void kvs_skim_score(kvs_step *step, kvs_list *list);

/* The weights of up to KVS_QUAD query heads from `lane`, in up to `pages` pages from `first`. */
kvs_weights kvs_skim_weights(const kvs_step *step, const kvs_list *list, int head, int lane,
                             int first, int pages);
uint64_t *kvs_skim_unread(const kvs_step *step, const kvs_list *list, int head);
/* A query head's estimated mass on the unread rows. */
float kvs_skim_mass(const kvs_step *step, int head, int lane);

/* Each cut in turn: every list tallies its weights, and then the head sets the limit. */
void kvs_skim_tally(const kvs_step *step, const kvs_list *list, int head, int cut, float allowance);
/* Rows that weigh `saturated` may weigh any more, and are read. */
void kvs_skim_cut(const kvs_step *step, int head, int cut, float allowance, float saturated);
/* Moves the rows that the cuts keep from the unread ones to the list's masks. */
void kvs_skim_choose(const kvs_step *step, const kvs_list *list, int head);

extern const kvs_selector kvs_select_skim, kvs_select_certify;

#endif
