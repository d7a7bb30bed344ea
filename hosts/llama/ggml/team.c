#include "team.h"

#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

typedef struct stand_in {
    ggml_tensor tensor; /* first, since ggml hands it back */
    team *team;
    int place; /* of the node that it stands before */

    /* The latest job. NULL work sends the helpers on. */
    void (*work)(void *job, int32_t i);
    void *job;
    int count, threads;
    atomic_int posted, finished; /* jobs, and helpers' shares of them */
} stand_in;

static ggml_tensor custom_operation, no_operation;
static _Thread_local stand_in *leading;

/* Waits are mostly microseconds. A longer one may be for a thread that needs this core. */
static void wait_until(const atomic_int *counter, int value) {
    enum { SPINS = 256 };
    for (int spins = 0; *counter != value;) {
        if (spins == SPINS) {
            sched_yield();
            continue;
        }
        spins++;
#ifdef __x86_64__
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
}

static void take_share(const stand_in *self, int thread) {
    for (int i = thread; i < self->count; i += self->threads) self->work(self->job, i);
}

void team_parallel_for(void *user UNUSED, int32_t count, void (*work)(void *job, int32_t i),
                       void *job) {
    stand_in *self = leading;
    if (!self) {
        for (int i = 0; i < count; i++) work(job, i);
        return;
    }
    self->work = work;
    self->job = job;
    self->count = count;
    const int jobs = ++self->posted;
    take_share(self, 0);
    wait_until(&self->finished, jobs * (self->threads - 1));
}

static void help(stand_in *self, int thread) {
    for (int jobs = 1; wait_until(&self->posted, jobs), self->work; jobs++) {
        take_share(self, thread);
        self->finished++;
    }
}

/* ggml's threads meet before they look at the next node, so it can still be struck out. */
static void lead(stand_in *self, int threads) {
    team *all = self->team;
    self->threads = threads;
    leading = self;
    const node_outcome outcome = all->run(all->user, all->nodes[self->place]);
    leading = NULL;
    if (outcome == NODE_DONE) all->nodes[self->place] = &no_operation;
    all->failed = outcome == NODE_FAILED;
    for (int i = self->place; all->failed && i < all->node_count; i++)
        all->nodes[i] = &no_operation;
    self->work = NULL;
    self->posted++;
}

static void enter(ggml_tensor *tensor, int thread, int threads, void *user UNUSED) {
    if (thread) {
        help((stand_in *)tensor, thread);
    } else {
        lead((stand_in *)tensor, threads);
    }
}

bool team_prepare(void) {
    enum { ARENA_BYTES = 1 << 12, ALL_THREADS = -1 };
    ggml_context *arena = ggml_init((ggml_arena){ARENA_BYTES, .no_data = true});
    ggml_cgraph *graph = ggml_new_graph_custom(arena, 2, false);
    ggml_tensor *made =
        ggml_custom_4d(arena, GGML_TYPE_F32, 1, 1, 1, 1, NULL, 0, enter, ALL_THREADS, NULL);
    ggml_build_forward_expand(graph, made);
    const bool known = graph->node_count == 1 && graph->nodes == ggml_graph_nodes(graph);
    custom_operation = *made;
    no_operation.op = host.ops.none;
    ggml_free(arena);
    return known;
}

static bool make_room(team *self, int nodes) {
    if (nodes <= self->room) return true;
    team_free(self);
    self->nodes = calloc(nodes, 2 * sizeof(ggml_tensor *));
    self->stand_ins = calloc(nodes, sizeof *self->stand_ins);
    self->room = self->nodes && self->stand_ins ? nodes : 0;
    return self->room;
}

enum ggml_status team_compute(team *self, ggml_backend *cpu, ggml_cgraph *graph) {
    ggml_tensor **given = graph->nodes;
    const int count = graph->node_count;
    if (!make_room(self, count)) return GGML_STATUS_ALLOC_FAILED;
    self->node_count = 0;
    self->failed = false;
    stand_in *next = self->stand_ins;
    for (int i = 0; i < count; i++) {
        ggml_tensor *node = given[i];
        if (!is_view_op(node->op) && node->flags & GGML_TENSOR_FLAG_COMPUTE &&
            self->wants(self->user, node) && !ggml_is_empty(node)) {
            *next = (stand_in){.tensor = custom_operation, self, .place = self->node_count + 1};
            self->nodes[self->node_count++] = &next++->tensor;
        }
        self->nodes[self->node_count++] = node;
    }
    /* The host's own graph, since it fuses operations by that graph's counts of their uses. */
    graph->nodes = self->nodes;
    graph->node_count = self->node_count;
    const enum ggml_status status = cpu->compute(cpu, graph);
    graph->nodes = given;
    graph->node_count = count;
    return self->failed ? GGML_STATUS_FAILED : status;
}

void team_free(team *self) {
    free(self->nodes);
    free(self->stand_ins);
}
