#include "report.h"

#include <errno.h>
#include <math.h>
#include <stdarg.h>
#include <string.h>

#include "cli.h"

static bool json;
static int sections, rows;

/* No name or text here needs an escape. */
static void print_members(const field *fields) {
    for (const field *at = fields; at->name; at++) {
        printf("%s\"%s\": ", at == fields ? "" : ", ", at->name);
        if (at->text) {
            printf("\"%s\"", at->text);
        } else if (isfinite(at->number)) {
            printf("%.15g", at->number);
        } else {
            fputs("null", stdout);
        }
    }
}

static void print_line(const field *fields, bool names) {
    enum { LEAST_COLUMN = 7, POLICY_COLUMN = 31 };
    for (const field *at = fields; at->name; at++) {
        const int length = strcmp(at->name, "policy") ? (int)strlen(at->name) : POLICY_COLUMN;
        const int width = length > LEAST_COLUMN ? length : LEAST_COLUMN;
        if (names || at->text) {
            printf("%*s ", at->text ? -width : width, names ? at->name : at->text);
        } else {
            printf(at->number < 100 ? "%*.3g " : "%*.0f ", width, at->number);
        }
    }
    putchar('\n');
}

void report_open(bool as_json, const field *facts) {
    json = as_json;
    if (!json) return;
    putchar('{');
    print_members(facts);
}

void report_note(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (!json) vprintf(format, arguments);
    va_end(arguments);
}

void report_section(const char *name, const char *title) {
    if (json) printf("%s,\n\"%s\": [", sections++ ? "]" : "", name);
    report_note("\n%s:\n", title);
    rows = 0;
}

void report_row(const field *fields) {
    if (json) {
        printf("%s\n\t{", rows ? "," : "");
        print_members(fields);
        putchar('}');
    } else {
        if (!rows) print_line(fields, true);
        print_line(fields, false);
    }
    rows++;
    if (fflush(stdout)) fail("cannot write the output: %s", strerror(errno));
}

void report_close(void) {
    if (json) puts("]}");
    if (fflush(stdout)) fail("cannot write the output: %s", strerror(errno));
}
