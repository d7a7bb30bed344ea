#include "system.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* Linux 5.14; older kernels refuse it with EINVAL */
#endif

static size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

size_t kvs_whole_pages(size_t bytes) { return (bytes + page_bytes() - 1) & ~(page_bytes() - 1); }

void *kvs_map_memory(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    /* A huge page would hold on to the unused room behind each head. */
    madvise(memory, bytes, MADV_NOHUGEPAGE);
    return memory;
}

static int populate(void *start, size_t bytes) {
    const size_t into_page = (uintptr_t)start & (page_bytes() - 1);
    return madvise((uint8_t *)start - into_page, into_page + bytes, MADV_POPULATE_WRITE);
}

void kvs_populate(void *start, size_t bytes) {
    if (bytes > 2 * page_bytes()) populate(start, bytes);
}

void kvs_drop_pages(void *start, size_t bytes) {
    if (bytes) madvise(start, bytes, MADV_DONTNEED);
}

void kvs_unmap(void *start, size_t bytes) {
    if (start) munmap(start, bytes);
}

int kvs_private_file(const char *folder) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/kvskim-XXXXXX", folder);
    const int file = mkostemp(path, O_CLOEXEC);
    if (file >= 0) unlink(path);
    return file;
}

int kvs_memory_file(void) { return memfd_create("kvskim", MFD_CLOEXEC); }

bool kvs_reserve_file(int file, size_t offset, size_t bytes) {
    /* Passing this limit would raise SIGXFSZ. */
    struct rlimit limit;
    const bool too_large = getrlimit(RLIMIT_FSIZE, &limit) == 0 && offset + bytes > limit.rlim_cur;
    errno = too_large ? EFBIG : posix_fallocate(file, (off_t)offset, (off_t)bytes);
    return errno == 0;
}

void *kvs_map_file(int file, size_t bytes, void *address) {
    void *memory = mmap(address, bytes, PROT_READ | PROT_WRITE,
                        MAP_SHARED | (address ? MAP_FIXED : 0), file, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

bool kvs_prepare_write(void *start, size_t bytes) {
    if (populate(start, bytes) == 0 || errno == EINVAL) return true;
    if (errno == EFAULT) errno = ENOSPC; /* it stands for the bus error that a write would get */
    return false;
}

bool kvs_page_out(int file, void *start, size_t bytes) {
    /* The page cache keeps pages that are dirty or mapped, so all three steps are needed. */
    return msync(start, bytes, MS_SYNC) == 0 && kvs_forget_file(file, start, bytes);
}

bool kvs_forget_file(int file, void *start, size_t bytes) {
    if (madvise(start, bytes, MADV_DONTNEED)) return false;
    errno = posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
    return errno == 0;
}

void kvs_read_ahead(int file, size_t offset, size_t bytes) {
    posix_fadvise(file, (off_t)offset, (off_t)bytes, POSIX_FADV_WILLNEED);
}
