/* What the page selectors share. A page's score is its summary times the query's terms. */
#ifndef KVS_PAGES_H
#define KVS_PAGES_H

#include "kernels/cut.h"
#include "select/selector.h"

typedef struct kvs_page_choice {
    float *terms;    /* [KV heads][group, padded to quads][padded 2 * dim] */
    float *by_split; /* [splits][KV heads][quads][capacity][KVS_QUAD] */
    float *scores;   /* [KV heads][pages, padded][KVS_QUAD] */
    float *weights;  /* [KV heads][pages, padded] */
    uint32_t *keys;  /* the same */
} kvs_page_choice;

/* Gives the factors of a summary's two arrays, from a query that `first` holds, scaled. */
typedef void kvs_terms(float *first, float *second, int dim);

void kvs_pages_take(kvs_arena *arena, kvs_step *step);
void kvs_pages_open(kvs_step *step, int head, kvs_terms *terms);
void kvs_pages_score(kvs_step *step, kvs_list *list);

/* scores[page][KVS_QUAD] for the group's query heads from `first`, padded to KVS_STRIP pages. */
float *kvs_page_scores(const kvs_step *step, int head, int first);
/* A zero for each page, to be raised. */
float *kvs_page_weights(const kvs_step *step, int head);
/* The weights as sort keys, to be cut. */
uint32_t *kvs_page_keys(const kvs_step *step, int head);
/* Has the head read the pages whose keys are kept. */
void kvs_pages_choose(const kvs_step *step, int head, const uint32_t *keys);

#endif
