/* Writes a page's entry of key codes. It depends on nothing but the page's own rows. */
#ifndef KVS_ENCODE_H
#define KVS_ENCODE_H

#include "kernels/kernels.h"

kvs_code_shape kvs_code_shape_of(const kvs_view *view, bool certified);
/* Returns false if a number is not finite or does not fit an f16. */
bool kvs_encode_page(const kvs_kernels *kernels, const kvs_code_shape *shape, const kvs_rows *keys,
                     const kvs_rows *values, uint8_t *entry);

#endif
