/* A seeded cache and batch for the library's tests, with a double-precision oracle.
 *
 * Keys, values, queries, mask and outputs each end at an unmapped page. Slots that hold no token
 * are NaN, and so are the outputs before a call. It needs no test framework, so that the GPU's
 * tests can be built where nothing can be installed. */
#ifndef KVSKIM_TESTS_SCENE_H
#define KVSKIM_TESTS_SCENE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kernels/kernels.h" /* first, or its parameters would shadow the type `shape` */
#include "kvskim.h"

#define REQUIRE(condition) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, #condition))
_Noreturn void fail_at(const char *file, int line, const char *what);

enum { MOST_SEQUENCES = 8, PAGE = 64 };

typedef enum layout { TOKEN_MAJOR, HEAD_MAJOR, BLOCKS_INSIDE_HEADS } layout;

/* Fields left at zero get the default in the comment. */
typedef struct shape {
    kvs_type key_type, value_type, mask_type;
    int key_width, value_width; /* 64, and the same */
    int heads, group;           /* 1 and 1 */
    int block_tokens;           /* one block for each sequence; otherwise blocks are shuffled */
    layout layout;
    int sequences; /* 1 */
    int32_t lengths[MOST_SEQUENCES];
    int32_t queries[MOST_SEQUENCES]; /* 1; negative for none */
    bool masked;                     /* by a mask that starts all zero */
    bool sinks, alibi, bidirectional, values_in_keys;
    float softcap;
    int sliding_window;
    uint64_t seed;
} shape;

typedef struct scene {
    shape shape;
    kvs_view view;
    kvs_batch batch;
    int total_queries, positions;
    float *queries, *out, *lse;
    kvs_context *context;
    kvs_index *index;
    uint64_t random;
    /* If set, the oracle leaves out the rows for which it returns false. */
    bool (*reads)(const struct scene *self, int head, int position);
    void *user;
    double rounding;                 /* of weights and outputs that are narrower than f32 */
    double logit_slack, value_slack; /* for packed rows: see packed.h */
    struct mapping *mappings;
} scene;

/* Random rows and queries, already reported to the index. Tests may replace the context. */
scene *scene_new(shape wanted);
void scene_free(scene *self);
/* Memory that ends at an unmapped page, and lasts as long as the scene. */
void *scene_guarded(scene *self, size_t bytes);

int64_t scene_slot(const scene *self, int sequence, int position);
void scene_set_key(scene *self, int sequence, int position, int head, const float *numbers);
void scene_set_value(scene *self, int sequence, int position, int head, const float *numbers);
void scene_fill_key(scene *self, int sequence, int position, int head, float number);
void scene_fill_value(scene *self, int sequence, int position, int head, float number);
/* Gives the token new random rows, and does not tell the index. */
void scene_redraw(scene *self, int sequence, int position);
/* Makes the token's key and value NaN in every head. */
void scene_poison(scene *self, int sequence, int position);
void scene_set_mask(scene *self, int query, int position, float bias);
void scene_fill_queries(scene *self, float number);
double scene_key(const scene *self, int sequence, int position, int head, int column);

kvs_status scene_try(scene *self, const char *policy);

/* The oracle's softmax weights of one query head, for every position. Returns the lse. */
double oracle_weights(const scene *self, int query, int head, double *weights);
/* Whether the outputs equal the oracle's. With `explain`, prints the first that does not. */
bool scene_matches(const scene *self, bool explain);

#endif
