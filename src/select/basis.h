/* The directions in which a set of queries varies most, by subspace iteration. */
#ifndef KVS_BASIS_H
#define KVS_BASIS_H

#include "kernels/panels.h"

typedef struct kvs_basis_fit {
    const float *samples; /* the first `dim` numbers of each count */
    size_t stride;
    int count, dim, rank;
    float *basis; /* [rank][dim] */

    kvs_panels panels;
    float *centred; /* [count][dim], both padded to KVS_STRIP */
    float *dots;    /* [count][KVS_PANEL_LANES] */
    float *columns; /* [dim][KVS_PANEL_LANES] */
} kvs_basis_fit;

void kvs_basis_take(kvs_arena *arena, const kvs_kernels *kernels, kvs_basis_fit *fit);
/* Brings the basis nearer to the top eigenvectors of the centred samples' Gram matrix. With
 * `afresh` it starts from the samples. The result is orthonormal whatever they are. */
void kvs_basis_improve(const kvs_basis_fit *fit, int iterations, bool afresh);

#endif
