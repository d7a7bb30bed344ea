/* What the plug-in, its preloads and `kvskim exec` share. All come from one build: it is no API. */
#ifndef KVSKIM_CONTROLS_H
#define KVSKIM_CONTROLS_H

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
/* The cache folder's absolute path, and its size in bytes. */
#define DISK_FOLDER_VARIABLE "KVSKIM_DISK_FOLDER"
#define DISK_BYTES_VARIABLE "KVSKIM_DISK_BYTES"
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

static inline bool needs_every_query(const kvs_policy_info *policy) {
    return policy->sums_attention || policy->fits_queries;
}

/* One sequence of a llama.cpp context, and the host's call that saves or restores it. */
typedef struct host_state {
    size_t (*move)(const struct host_state *self, uint8_t *bytes, size_t count);
    void *context;
    int32_t sequence;
} host_state;

typedef struct plugin_controls {
    plugin_stats *stats;
    /* For tests and the self-test, while no context exists. A text that is no policy ends the
     * process. */
    void (*set_policy)(const char *text);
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
    const char *policy_text;
    const kvs_policy_info *policy;
} plugin_controls;

#endif
