/* The monotonic clock, for the plug-in and the kvskim program. */
#ifndef KVSKIM_CLOCK_H
#define KVSKIM_CLOCK_H

#include <stdint.h>
#include <time.h>

static inline uint64_t nanoseconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

static inline double seconds_now(void) { return (double)nanoseconds_now() * 1e-9; }

#endif
