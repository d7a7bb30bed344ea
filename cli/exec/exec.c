/* kvskim exec: runs a llama.cpp program with the plug-in, and watches that it was really used. */
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/system.h"
#include "environment.h"
#include "stats_json.h"
#include "util/controls.h"

static const char help[] =
    "usage: kvskim exec [options] -- PROGRAM [ARGUMENTS...]\n"
    "\n"
    "Runs a llama.cpp program with the plug-in active. The exit status is the program's, or 1 if\n"
    "the plug-in stops it because its attention cannot pass through.\n"
    "\n"
    "  -p, --policy POLICY     most people need one of two (default: KVSKIM_POLICY, or dense):\n"
    "                            dense  exact attention, with faster kernels\n"
    "                            auto   faster still, in about a third of the cache's memory.\n"
    "                                   Lossy: check it on your model with kvskim eval\n"
    "                          docs/policies.md has the others, such as skim,gamma=0.99\n"
    "      --stats FILE        write the counters there as JSON: every second, on SIGUSR1 and\n"
    "                          at exit\n"
    "      --cache-dir FOLDER  keep what is read there, so that no prompt is read twice, even\n"
    "                          after a restart\n"
    "      --cache-size GB     the most that it holds (default: 10)\n";

/* The program gets these as we did. They are read before any library starts, since under
 * OMP_PROC_BIND OpenMP's would leave us one core. */
static cpu_set_t given_cpus;
static sigset_t given_signals;

static void note_given(void) {
    sched_getaffinity(0, sizeof given_cpus, &given_cpus);
    sigprocmask(SIG_BLOCK, NULL, &given_signals);
}

__attribute__((used,
               section(".preinit_array"))) static void (*const first_of_all)(void) = note_given;

/* What exec tells the user while the program runs, and after it. */
typedef struct watch {
    const char *policy, *stats_path;
    plugin_stats *stats;
    stats_log log;
} watch;

/* A pipe or a link is written only when that is asked for, and at exit. */
static bool write_current_stats(const watch *self, bool asked) {
    if (!self->stats_path || !(asked || is_replaceable(self->stats_path))) return true;
    cache_bytes held;
    stats_forget_ended(self->stats);
    stats_sum_held(self->stats, &held);
    return write_stats(self->stats_path, self->stats, &held);
}

static pid_t start(char **command) {
    const pid_t child = fork();
    if (child < 0) fail("cannot start %s: %s", command[0], strerror(errno));
    if (child > 0) return child;
    kvs_end_with_parent();
    sched_setaffinity(0, sizeof given_cpus, &given_cpus);
    sigprocmask(SIG_SETMASK, &given_signals, NULL);
    execvp(command[0], command);
    fail("cannot run %s: %s", command[0], strerror(errno));
}

/* Returns the program's wait status. */
static int run(char **command, watch *watcher) {
    static const int watched[] = {SIGCHLD, SIGUSR1, PLUGIN_SIGNALS};
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < sizeof watched / sizeof *watched; i++) sigaddset(&signals, watched[i]);
    signal(SIGCHLD, SIG_DFL); /* if it was inherited as ignored, there would be no status to read */
    sigprocmask(SIG_BLOCK, &signals, NULL);

    const pid_t child = start(command);
    enum { PATIENCE_SECONDS = 15 };
    int status = 0;
    long seconds = 0;
    while (waitpid(child, &status, WNOHANG) == 0) {
        siginfo_t sent;
        const int received = sigtimedwait(&signals, &sent, &(struct timespec){.tv_sec = 1});
        /* Only what a process sent: the terminal signals the whole group, and a second Ctrl-C
         * makes llama-server quit hard. */
        if (received > 0 && received != SIGCHLD && received != SIGUSR1 && sent.si_code <= 0)
            sigqueue(child, received, (union sigval){.sival_int = PLUGIN_SIGNAL_MARK});
        write_current_stats(watcher, received == SIGUSR1);
        if (received < 0 && ++seconds == PATIENCE_SECONDS && !watcher->stats->loads)
            fprintf(stderr,
                    "kvskim: %s has not loaded the plug-in so far, and can only if it uses "
                    "llama.cpp's shared libraries\n",
                    command[0]);
        if (received < 0) stats_log_tick(&watcher->log, watcher->policy, watcher->stats);
    }
    return status;
}

static double parse_gigabytes(const char *text) {
    char *end;
    const double size = strtod(text, &end);
    if ((*end && strcasecmp(end, "G") != 0 && strcasecmp(end, "GB") != 0) ||
        !(size >= 1e-3 && size <= 1e6))
        fail_usage("--cache-size is '%.40s'; it must be from 0.001 to 1000000 GB, written like 2.5",
                   text);
    return size;
}

int exec_main(int argc, char **argv) {
    enum { STATS = 256, CACHE_DIR, CACHE_SIZE, SIGNAL_STATUS = 128, USUAL_GIGABYTES = 10 };
    static const struct option options[] = {{"policy", required_argument, NULL, 'p'},
                                            {"stats", required_argument, NULL, STATS},
                                            {"cache-dir", required_argument, NULL, CACHE_DIR},
                                            {"cache-size", required_argument, NULL, CACHE_SIZE},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    const char *given_policy = NULL, *stats_path = NULL, *folder = NULL;
    double gigabytes = 0;
    for (int option; (option = next_option(argc, argv, "+:hp:", options, help)) != -1;) {
        if (option == 'p') given_policy = optarg;
        if (option == STATS) stats_path = optarg;
        if (option == CACHE_DIR) folder = optarg;
        if (option == CACHE_SIZE) gigabytes = parse_gigabytes(optarg);
    }
    if (folder ? !*folder : gigabytes > 0) fail_usage("name the cache's folder with --cache-dir");
    if (optind == argc) fail_usage("exec needs a program to run; see kvskim exec --help");
    char **command = argv + optind, *policy = checked_policy(given_policy);
    watch watcher = {
        .policy = policy, .stats_path = stats_path, .stats = environment_share_stats()};
    const plugin_stats *stats = watcher.stats;
    const char *fault = stats_log_open(&watcher.log);
    if (fault) fail_usage("%s", fault);
    if (stats_path) check_stats_path(stats_path);
    if (!write_current_stats(&watcher, false))
        fail("cannot write %s: %s", stats_path, strerror(errno));
    if (folder) environment_name_cache(folder, gigabytes > 0 ? gigabytes : USUAL_GIGABYTES);
    environment_attach(policy);

    const int status = run(command, &watcher);
    environment_clean_up();
    stats_log_end(policy, describe_policy(policy).lossy, stats);
    free(policy);
    const bool written = !stats_path || write_stats(stats_path, stats, &stats->latest);
    if (!written) fprintf(stderr, "kvskim: cannot write %s: %s\n", stats_path, strerror(errno));
    if (WIFSIGNALED(status)) return SIGNAL_STATUS + WTERMSIG(status);
    if (WEXITSTATUS(status)) return WEXITSTATUS(status);
    if (!stats->loads) fprintf(stderr, "kvskim: no model in %s reported to kvskim\n", command[0]);
    return written ? EXIT_SUCCESS : EXIT_FAILURE;
}
