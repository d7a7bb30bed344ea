/* The formats in which an index summarises one KV head's page of rows. */
#ifndef KVS_FORMAT_H
#define KVS_FORMAT_H

#include "cache/view.h"

typedef struct kvs_format {
    size_t (*entry_bytes)(const kvs_view *view);
    /* False if the entry cannot stand for these rows, which are then always read. */
    bool (*encode)(const kvs_kernels *kernels, const kvs_view *view, const kvs_rows *keys,
                   const kvs_rows *values, uint8_t *entry);
    bool reads_values; /* or else `values` is NULL */
} kvs_format;

/* Two f16 arrays, as kvs_statistic names them. */
extern const kvs_format kvs_format_moments, kvs_format_bounds;
/* As in kernels/codes.h. */
extern const kvs_format kvs_format_codes, kvs_format_certified_codes;

kvs_code_shape kvs_code_shape_of(const kvs_view *view, bool certified);

#endif
