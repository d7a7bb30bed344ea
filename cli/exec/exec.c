/* kvskim exec: runs a llama.cpp program with the plug-in, and watches that it was really used. */
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/system.h"
#include "controls.h"
#include "files.h"
#include "stats_json.h"

static const char help[] =
    "usage: kvskim exec [options] -- PROGRAM [ARGUMENTS...]\n"
    "\n"
    "Runs a llama.cpp program with the plug-in active. The exit status is the program's, or 1 if\n"
    "its attention cannot pass through the plug-in.\n"
    "\n"
    "  -p, --policy POLICY   such as skim,gamma=0.99 (default: KVSKIM_POLICY, or dense)\n"
    "      --stats FILE      write the counters there as JSON, every second and at exit\n";

#define ATTACH_FILE "libkvskim-attach.so"

static void set_variable(const char *name, const char *value) {
    if (setenv(name, value, 1)) fail("cannot set %s: %s", name, strerror(errno));
}

static void add_to_variable(const char *name, const char *item, bool first) {
    const char *old = getenv(name);
    char *value = old && *old ? format_text("%s:%s", first ? item : old, first ? old : item)
                              : format_text("%s", item);
    set_variable(name, value);
    free(value);
}

static void attach_plugin(const char *policy) {
    char *plugin = library_path(PLUGIN_FILE), *folder = library_path("kvskim/" ATTACH_FILE);
    *strrchr(folder, '/') = '\0';
    set_variable("KVSKIM_POLICY", policy);
    /* For a program without libllama, and so that a static one is refused as it starts. */
    if (!getenv("GGML_BACKEND_PATH")) set_variable("GGML_BACKEND_PATH", plugin);
    /* llama-server's prompt cache would copy to memory all that the archive took out of it. */
    if (describe_policy(policy).archive && !getenv("LLAMA_ARG_CACHE_RAM"))
        set_variable("LLAMA_ARG_CACHE_RAM", "0");
    /* LD_PRELOAD cannot hold a path with a space, and LD_LIBRARY_PATH can. */
    add_to_variable("LD_LIBRARY_PATH", folder, false);
    add_to_variable("LD_PRELOAD", ATTACH_FILE, false);
    char *python = format_text("%s/python", folder), *server = format_text("%s/llama", folder);
    add_to_variable("PYTHONPATH", python, true);
    /* The llama-server that was installed with us never hides the user's own. */
    if (getenv("PATH") && access(server, F_OK) == 0) add_to_variable("PATH", server, false);
    free(server);
    free(python);
    free(plugin);
    free(folder);
}

static plugin_stats *share_stats(void) {
    const int file = kvs_memory_file();
    void *stats =
        file < 0 || ftruncate(file, sizeof(plugin_stats))
            ? MAP_FAILED
            : mmap(NULL, sizeof(plugin_stats), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (stats == MAP_FAILED) fail("cannot make the shared counters: %s", strerror(errno));
    char path[64];
    kvs_file_path(file, path, sizeof path);
    set_variable(PLUGIN_STATS_VARIABLE, path);
    return stats;
}

/* What exec tells the user while the program runs, and after it. */
typedef struct watch {
    const char *policy, *stats_path;
    plugin_stats *stats;
    stats_log log;
} watch;

static bool write_stats(const watch *self, const cache_bytes *bytes) {
    char *json = stats_json(self->stats, bytes);
    const bool written = replace_file(self->stats_path, json, strlen(json));
    free(json);
    return written;
}

/* A pipe or a link is written only at exit. */
static bool write_current_stats(const watch *self) {
    if (!self->stats_path || !is_replaceable(self->stats_path)) return true;
    cache_bytes held;
    stats_forget_ended(self->stats);
    stats_sum_held(self->stats, &held);
    return write_stats(self, &held);
}

static void check_stats_path(const char *path) {
    struct stat file, output;
    if (stat(path, &file)) return;
    if (S_ISDIR(file.st_mode)) fail_usage("--stats needs a file, and %s is a folder", path);
    for (int stream = STDOUT_FILENO; stream <= STDERR_FILENO; stream++) {
        if (!is_replaceable(path) && !fstat(stream, &output) && is_same_file(&file, &output))
            return;
    }
    if (S_ISREG(file.st_mode) && file.st_size && !is_stats_file(path))
        fail_usage("--stats would overwrite %s, which holds something else", path);
}

static pid_t start(char **command, const sigset_t *original_signals) {
    const pid_t child = fork();
    if (child < 0) fail("cannot start %s: %s", command[0], strerror(errno));
    if (child > 0) return child;
    kvs_end_with_parent();
    sigprocmask(SIG_SETMASK, original_signals, NULL);
    execvp(command[0], command);
    fail("cannot run %s: %s", command[0], strerror(errno));
}

/* Returns the program's wait status. */
static int run(char **command, watch *watcher) {
    static const int watched[] = {SIGCHLD, PLUGIN_SIGNALS};
    sigset_t signals, original;
    sigemptyset(&signals);
    for (size_t i = 0; i < sizeof watched / sizeof *watched; i++) sigaddset(&signals, watched[i]);
    signal(SIGCHLD, SIG_DFL); /* if it was inherited as ignored, there would be no status to read */
    sigprocmask(SIG_BLOCK, &signals, &original);

    const pid_t child = start(command, &original);
    enum { PATIENCE_SECONDS = 15 };
    int status = 0;
    long seconds = 0;
    while (waitpid(child, &status, WNOHANG) == 0) {
        siginfo_t sent;
        const int received = sigtimedwait(&signals, &sent, &(struct timespec){.tv_sec = 1});
        /* Only what a process sent: the terminal signals the whole group, and a second Ctrl-C
         * makes llama-server quit hard. */
        if (received > 0 && received != SIGCHLD && sent.si_code <= 0)
            sigqueue(child, received, (union sigval){.sival_int = PLUGIN_SIGNAL_MARK});
        write_current_stats(watcher);
        if (received < 0 && ++seconds == PATIENCE_SECONDS && !watcher->stats->loads)
            fprintf(stderr,
                    "kvskim: %s has not loaded the plug-in so far, and can only if it uses "
                    "llama.cpp's shared libraries\n",
                    command[0]);
        if (received < 0) stats_log_tick(&watcher->log, watcher->policy, watcher->stats);
    }
    return status;
}

int exec_main(int argc, char **argv) {
    enum { STATS = 256, SIGNAL_STATUS = 128 };
    static const struct option options[] = {{"policy", required_argument, NULL, 'p'},
                                            {"stats", required_argument, NULL, STATS},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
    const char *given_policy = NULL, *stats_path = NULL;
    for (int option; (option = next_option(argc, argv, "+:hp:", options, help)) != -1;) {
        if (option == 'p') given_policy = optarg;
        if (option == STATS) stats_path = optarg;
    }
    if (optind == argc) fail_usage("exec needs a program to run; see kvskim exec --help");
    char **command = argv + optind, *policy = checked_policy(given_policy);
    watch watcher = {.policy = policy, .stats_path = stats_path, .stats = share_stats()};
    const plugin_stats *stats = watcher.stats;
    const char *fault = stats_log_open(&watcher.log);
    if (fault) fail_usage("%s", fault);
    if (stats_path) check_stats_path(stats_path);
    if (!write_current_stats(&watcher)) fail("cannot write %s: %s", stats_path, strerror(errno));
    attach_plugin(policy);

    const int status = run(command, &watcher);
    stats_log_line(policy, stats);
    free(policy);
    const bool written = !stats_path || write_stats(&watcher, &stats->latest);
    if (!written) fprintf(stderr, "kvskim: cannot write %s: %s\n", stats_path, strerror(errno));
    if (WIFSIGNALED(status)) return SIGNAL_STATUS + WTERMSIG(status);
    if (WEXITSTATUS(status)) return WEXITSTATUS(status);
    if (!stats->loads)
        fail("%s never used the plug-in: it is not linked to llama.cpp's shared libraries",
             command[0]);
    return written ? EXIT_SUCCESS : EXIT_FAILURE;
}
