/* What the page selectors share. A page's score is its summary times the query's terms. */
#ifndef KVS_PAGES_H
#define KVS_PAGES_H

#include "kernels/cut.h"
#include "select/selector.h"

/* The state of a page selector's choice. */
typedef struct kvs_page_choice {
    float *terms;    /* [group][padded 2 * dim] */
    float *by_split; /* [splits][quads][capacity][KVS_QUAD] */
    float *scores;   /* [pages, padded][KVS_QUAD] */
    float *weights;  /* [pages, padded] */
    uint32_t *keys;  /* the same */
} kvs_page_choice;

/* Gives the factors of a summary's two arrays, from a query that `first` holds, scaled. */
typedef void kvs_terms(float *first, float *second, int dim);

void kvs_pages_take(const kvs_choice *choice, kvs_arena *lasting, kvs_arena *scratch);
void kvs_pages_open(const kvs_choice *choice, kvs_terms *terms);
void kvs_pages_score(const kvs_choice *choice, kvs_list *list);

/* scores[page][KVS_QUAD] for the lanes from `first`, padded to KVS_STRIP pages. */
float *kvs_page_scores(const kvs_choice *choice, int first);
/* A zero for each page, to be raised. */
float *kvs_page_weights(const kvs_choice *choice);
/* The weights as sort keys, to be cut. */
uint32_t *kvs_page_keys(const kvs_choice *choice);
/* Has the head read the pages whose keys are kept. */
void kvs_pages_emit(const kvs_choice *choice, kvs_list *list);

#define KVS_SELECTS_PAGES                                                                          \
    .state_bytes = sizeof(kvs_page_choice), .take = kvs_pages_take, .score = kvs_pages_score,      \
    .emit = kvs_pages_emit

#endif
