/* Our work on the host's own threads, inside its CPU graphs.
 *
 * A second pool would fight the host's for the cores, and a change of backend at each layer would
 * start and stop the host's. So a custom operation, a stand-in, goes before each node that we want.
 * There the first thread runs our code, and the others take its tasks. */
#ifndef KVSKIM_TEAM_H
#define KVSKIM_TEAM_H

#include "host.h"

typedef enum node_outcome { NODE_LEFT_TO_HOST, NODE_DONE, NODE_FAILED } node_outcome;

typedef struct team {
    bool (*wants)(void *user, const ggml_tensor *node);
    node_outcome (*run)(void *user, ggml_tensor *node);
    void *user;

    /* The rest starts as zeros. */
    ggml_tensor **nodes;
    struct stand_in *stand_ins;
    int node_count, room;
    bool failed;
} team;

/* Call it once, after host_bind. False if the host's graphs are not laid out as we expect. */
bool team_prepare(void);
enum ggml_status team_compute(team *self, ggml_backend *cpu, ggml_cgraph *graph);
void team_free(team *self);
/* For kvs_context_options. Outside a team's `run`, the calling thread does all the work. */
void team_parallel_for(void *user, int32_t count, void (*work)(void *job, int32_t i), void *job);

#endif
