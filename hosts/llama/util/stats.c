#include "stats.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "clock.h"

enum { DEFAULT_LOG_SECONDS = 30, BEING_FREED = -1 };

cache_bytes *stats_own_bytes(plugin_stats *stats) {
    const pid_t own = getpid();
    for (int i = 0; i < stats->processes_used; i++) {
        if (stats->processes[i].id == own) return &stats->processes[i].held;
    }
    stats_forget_ended(stats);
    for (int i = 0; i < STATS_PROCESSES; i++) {
        pid_t unused = 0;
        if (!atomic_compare_exchange_strong(&stats->processes[i].id, &unused, own)) continue;
        for (int used = stats->processes_used; used <= i;) {
            if (atomic_compare_exchange_weak(&stats->processes_used, &used, i + 1)) break;
        }
        return &stats->processes[i].held;
    }
    return NULL;
}

void stats_forget_ended(plugin_stats *stats) {
    for (int i = 0; i < stats->processes_used; i++) {
        struct stats_process *process = &stats->processes[i];
        pid_t id = process->id;
        if (id <= 0 || kill(id, 0) == 0 || errno != ESRCH ||
            !atomic_compare_exchange_strong(&process->id, &id, BEING_FREED))
            continue;
        process->held = (cache_bytes){0};
        process->id = 0;
    }
}

void stats_sum_held(const plugin_stats *stats, cache_bytes *sum) {
    uint64_t resident = 0, archived = 0, index = 0, written = 0;
    for (int i = 0; i < stats->processes_used; i++) {
        resident += stats->processes[i].held.resident;
        archived += stats->processes[i].held.archived;
        index += stats->processes[i].held.index;
        written += stats->processes[i].held.written;
    }
    sum->resident = resident;
    sum->archived = archived;
    sum->index = index;
    sum->written = written;
}

const char *stats_log_open(stats_log *log) {
    const char *text = getenv("KVSKIM_LOG_SECONDS");
    *log = (stats_log){.interval = DEFAULT_LOG_SECONDS, .logged_at = seconds_now()};
    if (!text || !*text) return NULL;
    char *end;
    log->interval = strtod(text, &end);
    return *end || !isfinite(log->interval) || log->interval < 0
               ? "KVSKIM_LOG_SECONDS must be a number of seconds, or 0 for no line until exit"
               : NULL;
}

static uint64_t nodes_run(const plugin_stats *stats) {
    return stats->attention_nodes + stats->forwarded_nodes;
}

/* It grows whenever there is news. */
static uint64_t work_done(const plugin_stats *stats) {
    return nodes_run(stats) + stats->reused_tokens + stats->bytes_stored;
}

static void log_line(const char *policy, const plugin_stats *stats) {
    /* In one write, so that the host's own log cannot cut into it. */
    char figures[640] = "";
    if (stats->reused_tokens || stats->bytes_stored)
        fprintf(stderr, "kvskim: cache folder: %" PRIu64 " prompt tokens reused, %.1f MB stored\n",
                stats->reused_tokens, (double)stats->bytes_stored * 1e-6);
    FILE *line = nodes_run(stats) ? fmemopen(figures, sizeof figures, "w") : NULL;
    if (!line) return;
    fprintf(line, "%" PRIu64 " prompt and %" PRIu64 " decode tokens, %.1f s in attention",
            stats->prompt_tokens, stats->decode_tokens,
            (double)stats->attention_nanoseconds * 1e-9);
    if (stats->weights_nodes)
        fprintf(line, ", %.1f s in the weights' products",
                (double)stats->weights_nanoseconds * 1e-9);
    if (stats->logits_rounded)
        fprintf(line, ", integer prefill skipped %.0f%% of PV",
                100 * (double)stats->logits_skipped / (double)stats->logits_rounded);
    if (stats->bytes_dense)
        fprintf(line, ", decode read %.0f%% of the cache",
                100 * (double)stats->bytes_read / (double)stats->bytes_dense);
    fprintf(line, ", %.1f MB resident",
            (double)(stats->latest.resident + stats->latest.index) * 1e-6);
    if (stats->latest.resident < stats->latest.written)
        fprintf(line, " where stock holds %.1f MB", (double)stats->latest.written * 1e-6);
    if (stats->latest.archived)
        fprintf(line, ", %.1f MB archived", (double)stats->latest.archived * 1e-6);
    const char *before = "; dense steps:";
    for (int i = 0; i < KVS_FALLBACK_SLOTS; i++) {
        if (!stats->fallbacks[i]) continue;
        fprintf(line, "%s %" PRIu64 " %s", before, stats->fallbacks[i], kvs_fallback_name(i));
        before = ",";
    }
    if (stats->forwarded_nodes)
        fprintf(line, "; %" PRIu64 " attention nodes left to ggml", stats->forwarded_nodes);
    fclose(line);
    fprintf(stderr, "kvskim: %s: %s\n", policy, figures);
}

void stats_log_tick(stats_log *log, const char *policy, const plugin_stats *stats) {
    if (!log->interval || seconds_now() - log->logged_at < log->interval ||
        work_done(stats) == log->logged_work)
        return;
    log->logged_at = seconds_now();
    log->logged_work = work_done(stats);
    log_line(policy, stats);
}

void stats_log_end(const char *policy, bool lossy, const plugin_stats *stats) {
    log_line(policy, stats);
    if (!lossy || !nodes_run(stats) || stats->sparse_steps) return;
    fprintf(
        stderr,
        "kvskim: %s %s. To measure it, run `kvskim eval`, or give llama-perplexity `-ub 1` and a "
        "long enough -c\n",
        policy,
        stats->logits_rounded || stats->has_packed
            ? "acted on prompts alone, so these results show nothing of its decode steps"
            : "never acted, so these results are dense's");
}
