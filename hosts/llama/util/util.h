/* Messages, and memory whose lack ends the process. */
#ifndef KVSKIM_UTIL_H
#define KVSKIM_UTIL_H

#include <stddef.h>

void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Says it and ends the process, since llama.cpp would otherwise carry on without kvskim. */
_Noreturn void refuse(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *reallocate(void *memory, size_t count, size_t size) __attribute__((returns_nonnull));
void *allocate_zeros(size_t count, size_t size) __attribute__((returns_nonnull));

#endif
