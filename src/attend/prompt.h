/* Exact attention for sequences with several queries. */
#ifndef KVS_PROMPT_H
#define KVS_PROMPT_H

#include "attend/sweep.h"

typedef struct kvs_prompt {
    const kvs_call *call;
    int least_queries; /* sequences with fewer are decode steps, unless marked as prefill */
    int blocks, parts; /* each block's pages are cut into `parts` tasks */
    int most_queries, most_lanes;
    kvs_block *block_list;
    kvs_sweep *sweeps;
    float *partials; /* [blocks][parts][most_lanes], if parts > 1 */
} kvs_prompt;

/* Planning can fail and writes no output; running cannot fail. */
kvs_status kvs_prompt_plan(const kvs_call *call, int least_queries, kvs_prompt *prompt);
void kvs_prompt_run(kvs_prompt *prompt);
/* The work of kvs_attention_mass. */
void kvs_prompt_add_mass(const kvs_prompt *prompt, const float *lse, size_t positions, float *mass,
                         float *squares);

#endif
