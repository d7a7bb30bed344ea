/* This machine's limits, measured. */
#ifndef KVSKIM_MACHINE_H
#define KVSKIM_MACHINE_H

#include <stddef.h>

enum { STREAM_PATTERNS = 6 };

/* Bytes per second for one read of the memory. No one pattern is fastest on every CPU. */
double stream_rate(const void *memory, size_t bytes, int threads, int pattern);
/* f32 operations per second for a burst of fused multiply-adds in the widest vectors. */
double fma_rate(int threads);
/* The same for products of bytes, on x86. NAN elsewhere. */
double byte_rate(int threads);

#endif
