#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "cli.h"
#include "kvskim.h"

static const char help[] = "kvskim makes llama.cpp read less of its KV cache.\n"
                           "\n"
                           "  kvskim ask    answer a question about a document\n"
                           "  kvskim exec   run a llama.cpp program with the plug-in active\n"
                           "  kvskim eval   check what a policy costs and saves on your model\n"
                           "  kvskim bench  time the kernels against this machine's limits\n"
                           "\n"
                           "Each takes --help. kvskim --version prints the version.\n";

#ifdef KVSKIM_ONLY_EXEC
static int not_installed(int argc, char **argv) {
    (void)argc;
    fail("%s is not installed, since this kvskim was built without llama.cpp, as pip builds it. To "
         "get it, run `make install PREFIX=DIR` in kvskim's source, or unpack its `make dist`.",
         argv[0]);
}
#define IF_BUILT(command) not_installed
#else
#define IF_BUILT(command) command
#endif

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        int (*run)(int argc, char **argv);
    } commands[] = {{"ask", IF_BUILT(ask_main)},
                    {"exec", exec_main},
                    {"eval", IF_BUILT(eval_main)},
                    {"bench", bench_main}};

    if (argc < 2) {
        fputs(help, stderr);
        return EXIT_USAGE;
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0)
        return fputs(help, stdout) < 0;
    if (strcmp(argv[1], "--version") == 0) return printf("kvskim %s\n", kvs_version()) < 0;
    /* A write past `ulimit -f` then fails like any other. Blocked, since exec restores the mask. */
    sigset_t too_large;
    sigemptyset(&too_large);
    sigaddset(&too_large, SIGXFSZ);
    sigprocmask(SIG_BLOCK, &too_large, NULL);
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++) {
        if (strcmp(argv[1], commands[i].name) == 0) return commands[i].run(argc - 1, argv + 1);
    }
    fail_usage("unknown command '%s'; see kvskim --help", argv[1]);
}
