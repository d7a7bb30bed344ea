#include "cli.h"

#include <errno.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/system.h"
#include "kvskim.h"

static _Noreturn void exit_with(int status, const char *format, va_list arguments) {
    fputs("kvskim: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    exit(status);
}

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    exit_with(EXIT_FAILURE, format, arguments);
}

void fail_usage(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    exit_with(EXIT_USAGE, format, arguments);
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) fail("out of memory");
    return memory;
}

char *format_text(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text;
    const int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (length < 0) fail("out of memory");
    return text;
}

int next_option(int argc, char **argv, const char *letters, const struct option *options,
                const char *help) {
    const int option = getopt_long(argc, argv, letters, options, NULL);
    if (option == 'h') {
        fputs(help, stdout);
        exit(EXIT_SUCCESS);
    }
    if (option == ':') fail_usage("%s needs a value", argv[optind - 1]);
    if (option == '?' && optopt > ' ' && optopt <= '~')
        fail_usage("unknown option -%c; see kvskim %s --help", optopt, argv[0]);
    if (option == '?')
        fail_usage("unknown option %s; see kvskim %s --help", argv[optind - 1], argv[0]);
    return option;
}

int parse_count(const char *option, const char *text, int least, int most) {
    char *end;
    const long value = strtol(text, &end, 10);
    if (end == text || *end || value < least || value > most)
        fail_usage("%s is '%s'; it must be a whole number from %d to %d", option, text, least,
                   most);
    return (int)value;
}

static kvs_policy *parse_policy(const char *text, kvs_policy_info *info) {
    kvs_context *context;
    kvs_policy *policy;
    *info = (kvs_policy_info){.size = sizeof *info};
    if (kvs_context_create(NULL, &context)) fail("out of memory");
    if (kvs_policy_parse(context, text, &policy) || kvs_policy_describe(context, policy, info))
        fail_usage("%s", kvs_context_error(context));
    kvs_context_free(context);
    return policy;
}

char *checked_policy(const char *given) {
    const char *variable = getenv("KVSKIM_POLICY");
    if (!given) given = variable && *variable ? variable : "dense";
    kvs_policy *policy = parse_policy(given, &(kvs_policy_info){0});
    char *text = format_text("%s", kvs_policy_text(policy));
    kvs_policy_free(policy);
    return text;
}

kvs_policy_info describe_policy(const char *text) {
    kvs_policy_info info;
    kvs_policy_free(parse_policy(text, &info));
    if (info.archive) info.archive = "";
    return info;
}

int default_threads(void) {
    const int cores = kvs_core_count();
    return cores < KVS_MAX_THREADS ? cores : KVS_MAX_THREADS;
}

char *library_path(const char *name) {
    char *program = kvs_program_path();
    if (!program) fail("cannot find this program's own path: %s", strerror(errno));
    char *path = format_text("%s/lib/%s", dirname(dirname(program)), name);
    free(program);
    if (access(path, R_OK)) fail("cannot read %s: %s; run make build", path, strerror(errno));
    return path;
}

static int compare_doubles(const void *a, const void *b) {
    const double left = *(const double *)a, right = *(const double *)b;
    return (left > right) - (left < right);
}

double median(double *values, int count) {
    if (!count) return 0;
    qsort(values, count, sizeof *values, compare_doubles);
    return (values[count / 2] + values[(count - 1) / 2]) / 2;
}
