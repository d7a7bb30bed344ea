#include "util/util.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static void say_list(const char *format, va_list arguments) {
    char message[512];
    vsnprintf(message, sizeof message, format, arguments);
    fprintf(stderr, "kvskim: %s\n", message);
}

void say(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say_list(format, arguments);
    va_end(arguments);
}

void refuse(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    say_list(format, arguments);
    va_end(arguments);
    _Exit(EXIT_FAILURE);
}

void *reallocate(void *memory, size_t count, size_t size) {
    void *moved = reallocarray(memory, count, size);
    if (!moved) refuse("out of memory");
    return moved;
}

void *allocate_zeros(size_t count, size_t size) {
    void *memory = calloc(count, size);
    if (!memory) refuse("out of memory");
    return memory;
}
