/* The entry of a work list, on a CPU and on a GPU. */
#ifndef KVS_ITEM_H
#define KVS_ITEM_H

#include <stdint.h>

/* Some rows of one page. Bit i stands for the row at position + i, which lies at slot + i. */
typedef struct kvs_item {
    uint64_t rows;
    int32_t position;
    uint32_t slot : 31;
    uint32_t plain : 1; /* every query of the list sees all of these rows, with no bias */
} kvs_item;

#endif
