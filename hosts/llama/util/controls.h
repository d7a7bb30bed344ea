/* What the plug-in and the kvskim program share. Both come from one build, so it is not an API. */
#ifndef KVSKIM_CONTROLS_H
#define KVSKIM_CONTROLS_H

#include <fnmatch.h>
#include <stdlib.h>
#include <unistd.h>

#include "stats.h"

#define EXPORTED __attribute__((visibility("default")))

#define PLUGIN_DEVICE "KVSKIM"
#define PLUGIN_FILE "libggml-kvskim.so"
/* "PROCESS FILE": `kvskim exec`, and its shared memory that the plug-in counts in. It reads that
 * from outside, so the counts survive however the host ends. */
#define PLUGIN_STATS_VARIABLE "KVSKIM_SHARED_STATS"
/* The name of the plugin_controls for ggml_backend_reg_get_proc_address. */
#define PLUGIN_CONTROLS "kvskim_controls"
#define PLUGIN_CANNOT_REPLAY                                                                       \
    "kvzip has the model repeat its prompt, which a llama.cpp plug-in cannot ask for; use it in "  \
    "transformers, or use expected or pack"
/* The cache folder's absolute path, and its size in bytes. */
#define DISK_FOLDER_VARIABLE "KVSKIM_DISK_FOLDER"
#define DISK_BYTES_VARIABLE "KVSKIM_DISK_BYTES"
#define DISK_HASH_LIBRARY "libxxhash.so.0"
#define DISK_NEEDS_HASH_LIBRARY                                                                    \
    "--cache-dir needs xxHash 0.8 or later: install libxxhash0, xxhash-libs or xxhash"
/* Backup programs pass over a folder with this file. */
#define CACHE_TAG_FILE "CACHEDIR.TAG"
#define CACHE_TAG                                                                                  \
    "Signature: 8a477f597d28d172789f06886806bc55\n"                                                \
    "# kvskim's cache. Any file here can be deleted, and is made again.\n"
#define ASAN_ALLOWS_PRELOAD "verify_asan_link_order=0"
/* The signals that `kvskim exec` passes on to its program, and the value that marks them. */
#define PLUGIN_SIGNALS SIGINT, SIGTERM, SIGHUP, SIGQUIT
enum { PLUGIN_SIGNAL_MARK = 0x6B7673 };

typedef struct exec_address {
    pid_t process; /* 0 without `kvskim exec` */
    int file;
} exec_address;

static inline exec_address find_exec(void) {
    char *text = getenv(PLUGIN_STATS_VARIABLE);
    if (!text) return (exec_address){0};
    const pid_t process = (pid_t)strtol(text, &text, 10);
    return (exec_address){process, (int)strtol(text, NULL, 10)};
}

/* Whether this is the program that it started, and not one of that program's children. */
static inline bool is_run_by_exec(void) {
    return find_exec().process && find_exec().process == getppid();
}

/* For an entry of the environment. Those left out are paths, or programs' options. */
static inline bool may_change_arithmetic(const char *entry) {
    return fnmatch("@(GGML_*|LLAMA_*|KVSKIM_KERNELS=*|KVSKIM_WEIGHTS=*)", entry, FNM_EXTMATCH) ==
               0 &&
           fnmatch(
               "@(GGML_BACKEND_PATH=|LLAMA_@(DIR=|CACHE=|API_KEY=|ARG_|APP_|CPP_|LOG_|SERVER_))*",
               entry, FNM_EXTMATCH) != 0;
}

/* What one layer's prompt tells a scorer. It is one flat block from malloc, which starts with its
 * size in bytes. */
typedef struct observation observation;

static inline bool needs_every_query(const kvs_policy_info *policy) {
    return policy->sums_attention || policy->fits_queries;
}

static inline bool needs_observation(const kvs_policy_info *policy) {
    return policy->window_queries || needs_every_query(policy);
}

static inline size_t observation_bytes(const observation *self) {
    return self ? *(const size_t *)self : 0;
}

/* One sequence's queries in one layer. Under a policy that does not evict, and with no hook, the
 * batch holds the following sequences too. */
typedef struct sequence_call {
    kvs_context *context;
    const kvs_view *view;
    /* Causal over the sequence's own pages, or with a mask over the cache's cells. Without
     * query_counts, each query is a sequence of the batch, and so a decode step. */
    kvs_batch batch;
    int32_t queries;
    float *out, *lse;
    int layer;

    /* Unless there is a mask: */
    int first_token;
    bool went_back; /* the sequence had more tokens, or is new; said once in a graph */
    const kvs_policy_info *observes; /* what to take for a scorer, or NULL */
    observation **observed; /* the sequence's, by layer; NULL in a layer that shares rows */

    struct cache_tensor *cache;
    struct run *run;
} sequence_call;

typedef kvs_status sequence_server(sequence_call call);

/* One sequence of a llama.cpp context, and the host's call that saves or restores it. */
typedef struct host_state {
    size_t (*move)(const struct host_state *self, uint8_t *bytes, size_t count);
    void *context;
    int32_t sequence;
} host_state;

typedef struct plugin_controls {
    plugin_stats *stats; /* a cache counts its bytes in the one that was set when it was made */
    bool bypassed;       /* a context that is made meanwhile is stock llama.cpp's */
    bool required;       /* the process ends if its attention cannot reach us */
    /* If set, it gets each call in a cache, and passes it to `serve` with any changes. */
    kvs_status (*hook)(void *user, sequence_call call, sequence_server *serve);
    void *user;
    bool quiet; /* no start-up line */
    bool logs;  /* the counters' line, unless a kvskim command reports them itself */
    /* Call it between graphs. Returns false if the text is no policy. */
    bool (*set_policy)(const char *text);
    /* Like the host's calls, but packed rows stay packed, so the bytes are not llama.cpp's format.
     * With nowhere to save to, it gives the size. 0 is a failure. */
    size_t (*save)(const host_state *host, size_t hosts_size, uint8_t *to, size_t room);
    size_t (*restore)(const host_state *host, const uint8_t *from, size_t bytes);
    /* Calls `remove`, and frees what that took out of the context. `whole` saves all of its state,
     * and with no bytes gives the size. */
    void (*run_removal)(const host_state *whole, void (*remove)(void *user), void *user);
    _Atomic int sequence_restores; /* that are running, each of one sequence */
    _Atomic uint64_t copies_asked; /* of sequences, in any context */
    const struct transfer_calls *transfers;
    /* Returns the policy's text. */
    const char *(*describe)(kvs_policy_info *info);
} plugin_controls;

#endif
