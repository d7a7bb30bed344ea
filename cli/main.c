#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "cli.h"
#include "kvskim.h"

static const char help[] =
    "kvskim makes llama.cpp read less of its KV cache. Its default, -p dense,\n"
    "is exact. -p auto is faster and smaller, and lossy.\n"
    "\n"
    "  kvskim ask    answer a question about a document\n"
    "  kvskim exec   run a llama.cpp program with the plug-in active\n"
    "  kvskim eval   check what a policy costs and saves on your model\n"
    "  kvskim bench  time dense, auto and the kernels on this machine\n"
    "\n"
    "Each takes --help. kvskim --version prints the version.\n";

/* Those that drive a server are in Python. pip's own `kvskim` runs them, and never comes here. */
static int python_main(int argc, char **argv) {
    char *folder = library_path("kvskim/commands");
    char *python = format_text("%s/venv/bin/python", folder);
    char **words = allocate((size_t)argc + 4, sizeof *words);
    words[0] = python;
    words[1] = "-I"; /* no module of the user's may stand in for one of ours */
    words[2] = folder;
    memcpy(words + 3, argv, argc * sizeof *argv);
    execv(python, words);
    fail("%s needs Python 3.10 or later and some packages. To install them, run: cd '%s' && "
         "python3 -m venv venv && venv/bin/pip install -r requirements.txt",
         argv[0], folder);
}

int main(int argc, char **argv) {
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
    if (strcmp(argv[1], "exec") == 0) return exec_main(argc - 1, argv + 1);
    if (strcmp(argv[1], "bench") == 0) return bench_main(argc - 1, argv + 1);
    if (strcmp(argv[1], "ask") == 0 || strcmp(argv[1], "eval") == 0)
        return python_main(argc - 1, argv + 1);
    fail_usage("unknown command '%s'; see kvskim --help", argv[1]);
}
