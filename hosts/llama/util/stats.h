/* The plug-in's counters, and the log line made from them. The kvskim program builds this too. */
#ifndef KVSKIM_STATS_H
#define KVSKIM_STATS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/types.h>

#include "kvskim.h"

/* Resident: the cache up to its last written cell, less what is packed or only in the archive,
 * and the packs and the stores of kept rows. Stock would hold all that is written. */
typedef struct cache_bytes {
    _Atomic uint64_t resident, archived, index, written;
} cache_bytes;

enum { STATS_PROCESSES = 256 };

/* Under `kvskim exec` several processes count in one of these, as a router's servers do. */
typedef struct plugin_stats {
    _Atomic uint64_t loads;                 /* of the plug-in */
    _Atomic uint64_t attention_nodes;       /* run by our kernels */
    _Atomic uint64_t attention_nanoseconds; /* that those took */
    _Atomic uint64_t forwarded_nodes;       /* attention that ggml's CPU backend ran for us */
    _Atomic uint64_t weights_nodes, weights_nanoseconds; /* products that our kernels ran */
    _Atomic uint64_t prompt_tokens, decode_tokens;
    _Atomic uint64_t reused_tokens, bytes_stored; /* from the cache folder, and to it */
    atomic_bool has_packed;

    _Atomic uint64_t bytes_read, bytes_dense, bytes_summarized;
    _Atomic uint64_t decode_steps, sparse_steps, prompt_queries, evictions, rows_recalled;
    _Atomic uint64_t logits_rounded, logits_skipped;
    _Atomic uint64_t fallbacks[KVS_FALLBACK_SLOTS];
    _Atomic double certified_bound;

    /* The sum over processes when a cache last changed. It outlives them, for a report at exit. */
    cache_bytes latest;
    _Atomic int processes_used;
    struct stats_process {
        _Atomic pid_t id; /* 0 if it is free */
        cache_bytes held;
    } processes[STATS_PROCESSES];
} plugin_stats;

/* Where the calling process counts what it holds. NULL if too many do. */
cache_bytes *stats_own_bytes(plugin_stats *stats);
/* A process that was killed cannot take its bytes off itself. */
void stats_forget_ended(plugin_stats *stats);
void stats_sum_held(const plugin_stats *stats, cache_bytes *sum);

typedef struct stats_log {
    double interval, logged_at; /* in seconds */
    uint64_t logged_work;
} stats_log;

/* Reads KVSKIM_LOG_SECONDS. Returns NULL, or what is wrong with it. */
const char *stats_log_open(stats_log *log);
/* Prints the line if the interval has passed and attention has run since the last one. */
void stats_log_tick(stats_log *log, const char *policy, const plugin_stats *stats);
/* Prints it unless no attention ever ran, and says if a lossy policy went untried. */
void stats_log_end(const char *policy, bool lossy, const plugin_stats *stats);

#endif
