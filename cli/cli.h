/* What the subcommands share. */
#ifndef KVSKIM_CLI_H
#define KVSKIM_CLI_H

#include <getopt.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

#include "kvskim.h"
#include "util/clock.h"

enum { EXIT_USAGE = 2 };

int bench_main(int argc, char **argv);
int exec_main(int argc, char **argv);

/* Both print "kvskim: message" and exit, with status 1 and 2. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void fail_usage(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* These exit when memory runs out. */
void *allocate(size_t count, size_t size);
char *format_text(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* getopt_long that also answers -h and --help, and exits on a wrong option. `letters` starts with
 * ":h", or "+:h" to stop at the first operand. */
int next_option(int argc, char **argv, const char *letters, const struct option *options,
                const char *help);
int parse_count(const char *option, const char *text, int least, int most);
/* The policy with its defaults spelled out: `given`, or else KVSKIM_POLICY, or else dense. */
char *checked_policy(const char *given);
/* Its archive, if it has one, is "". */
kvs_policy_info describe_policy(const char *text);
/* One for each physical core that this process may use. */
int default_threads(void);

/* The path of a file in the lib folder that this program was installed with. */
char *library_path(const char *name);
/* Sorts them. */
double median(double *values, int count);

#endif
