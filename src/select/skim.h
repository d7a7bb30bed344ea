/* What skim and certify share: weighing every row by its code, and a top-p cut of those weights. */
#ifndef KVS_SKIM_H
#define KVS_SKIM_H

#include "kernels/cut.h"
#include "select/selector.h"

/* A cut is of one lane's weights, or of the rows' shares over all lanes. `lanes` is the group,
 * padded to quads. */
typedef struct kvs_skim {
    enum { KVS_SKIM_CUTS, KVS_SKIM_READS_ALL, KVS_SKIM_READS_NONE } plan;
    kvs_code_shape shape;
    int round, lanes, cuts;
    size_t lane_stride;
    float *queries;    /* [lanes][shape.dim] scaled */
    float *references; /* [lanes] the logit of weight 1: the mass that has been read */
    uint64_t *unread;  /* [splits][capacity] */

    float *weights;            /* [splits][group + 1][lane_stride]; the last lane is the shares */
    float *masses;             /* [splits][lanes] */
    kvs_histogram *histograms; /* [cuts][splits] */
    float *limits;             /* [cuts] lighter rows are left out */
    float *value_sums;         /* [splits][KVS_QUAD][padded value dim] */
} kvs_skim;

/* The choice's state starts with a kvs_skim. */
void kvs_skim_take(const kvs_choice *choice, kvs_arena *lasting, kvs_arena *scratch,
                   bool certified);
void kvs_skim_open(const kvs_choice *choice, int round);
/* Weighs those `rows` of some pages, for up to KVS_QUAD lanes from `lane`. */
void kvs_skim_scan(const kvs_choice *choice, const uint8_t *const *entries, const uint64_t *rows,
                   int lane, const kvs_weights *weights, float masses[KVS_QUAD]);
void kvs_skim_score(const kvs_choice *choice, kvs_list *list);
/* A lane's estimated mass on the unread rows. */
float kvs_skim_mass(const kvs_choice *choice, int lane);

/* For each cut, every list tallies its weights, and then the head sets the limit. */
void kvs_skim_tally(const kvs_choice *choice, const kvs_list *list, int cut, float allowance);
/* Rows that weigh `saturated` may weigh any more, and are read. */
void kvs_skim_cut(const kvs_choice *choice, int cut, float allowance, float saturated);
/* Moves the rows that the cuts keep from the unread ones to the list's masks. Returns whether the
 * others have weights. */
bool kvs_skim_choose(const kvs_choice *choice, const kvs_list *list);
/* For up to KVS_QUAD lanes and KVS_PAGE of the list's pages, each page's unread weight. Also adds
 * those to `sums`. */
void kvs_skim_weigh_unread(const kvs_choice *choice, const kvs_list *list, int lane, int first,
                           float by_page[KVS_PAGE][KVS_QUAD], double sums[KVS_QUAD]);

extern const kvs_selector kvs_select_skim, kvs_select_certify;

/* A head that needs over half of its rows is read whole: that takes little longer than gathering
 * them, and is exact. A few pages are quick either way. */
static inline bool kvs_skim_is_flat(const kvs_pages *pages, double needed) {
    enum { FEW_PAGES = 12 };
    return pages->count >= FEW_PAGES && needed > pages->rows / 2.0;
}

#endif
