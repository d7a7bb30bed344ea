/* Results, as tables or as one JSON object. A table's columns are named as the JSON fields are. */
#ifndef KVSKIM_BENCH_REPORT_H
#define KVSKIM_BENCH_REPORT_H

#include <stdbool.h>

typedef struct field {
    const char *name; /* NULL ends a row */
    double number;
    const char *text; /* in place of the number */
} field;

#define FIELDS(...) ((const field[]){__VA_ARGS__, {0}})
#define NUMBER(name, value) ((field){name, value, NULL})
#define TEXT(name, value) ((field){name, 0, value})

/* Only JSON shows these facts. */
void report_open(bool as_json, const field *facts);
/* Words, which JSON leaves out. */
void report_note(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Starts the array of that name, or a table under that title. */
void report_section(const char *name, const char *title);
/* A section's rows have the same fields. */
void report_row(const field *fields);
void report_close(void);

#endif
