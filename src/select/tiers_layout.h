/* vestige's index on a GPU: a header, the basis, and an entry for each page of closed rows. */
#ifndef KVS_TIERS_LAYOUT_H
#define KVS_TIERS_LAYOUT_H

#include "cuda/step.h"

typedef struct kvs_tiers_header {
    int32_t closed;
    float trust, rounding, slack; /* see sketch.h */
} kvs_tiers_header;

/* The codes follow, as f16 rows of code_stride numbers. With a rank of 0 it ends at the residuals.
 */
typedef struct kvs_tiers_entry {
    uint64_t kept, padding;
    float residuals[KVS_PAGE_ROWS];
} kvs_tiers_entry;

typedef struct kvs_tiers_layout {
    int header_bytes, entry_bytes, code_stride;
} kvs_tiers_layout;

static inline kvs_tiers_layout kvs_lay_out_tiers(int content, int branch, int rank) {
    enum { LOAD = KVS_CUDA_ALIGNMENT / sizeof(uint16_t) };
    kvs_tiers_layout layout;
    layout.code_stride = (rank + branch + LOAD - 1) / LOAD * LOAD;
    layout.header_bytes = (int)(sizeof(kvs_tiers_header) + sizeof(float) * rank * content);
    layout.entry_bytes =
        (int)(rank ? sizeof(kvs_tiers_entry) + sizeof(uint16_t) * KVS_PAGE_ROWS * layout.code_stride
                   : offsetof(kvs_tiers_entry, residuals));
    return layout;
}

#endif
