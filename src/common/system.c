#include "system.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <linux/magic.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* Linux 5.14; older kernels refuse it with EINVAL */
#endif

#ifdef __aarch64__
bool kvs_cpu_has_dotprod(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif

static size_t page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

/* A core is named by the first of the hardware threads that share it. */
static int core_of(int cpu) {
    char text[96];
    snprintf(text, sizeof text, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
    FILE *file = fopen(text, "re");
    if (!file) return cpu;
    const int core = fgets(text, sizeof text, file) ? (int)strtol(text, NULL, 10) : cpu;
    fclose(file);
    return core;
}

int kvs_core_count(void) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return 1;
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        const int core = core_of(cpu);
        CPU_SET(core, &cores);
    }
    return CPU_COUNT(&cores);
}

size_t kvs_physical_memory(void) { return (size_t)sysconf(_SC_PHYS_PAGES) * page_bytes(); }

char *kvs_program_path(void) { return realpath("/proc/self/exe", NULL); }

typedef struct visitor {
    void (*visit)(const char *path, void *user);
    void *user;
} visitor;

static int visit_library(struct dl_phdr_info *library, size_t size, void *argument) {
    (void)size;
    const visitor *self = argument;
    self->visit(library->dlpi_name, self->user);
    return 0;
}

void kvs_list_libraries(void (*visit)(const char *path, void *user), void *user) {
    dl_iterate_phdr(visit_library, &(visitor){visit, user});
}

void kvs_end_with_parent(void) { prctl(PR_SET_PDEATHSIG, SIGTERM); }

size_t kvs_whole_pages(size_t bytes) { return (bytes + page_bytes() - 1) & ~(page_bytes() - 1); }

void *kvs_map_memory(size_t bytes, kvs_access access) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    kvs_expect(memory, bytes, access);
    return memory;
}

static int populate(void *start, size_t bytes) {
    const size_t into_page = (uintptr_t)start & (page_bytes() - 1);
    return madvise((uint8_t *)start - into_page, into_page + bytes, MADV_POPULATE_WRITE);
}

void kvs_populate(void *start, size_t bytes) {
    if (bytes > 2 * page_bytes()) populate(start, bytes);
}

void kvs_expect(void *start, size_t bytes, kvs_access access) {
    static const int advice[] = {[KVS_ACCESS_USUAL] = MADV_NORMAL,
                                 [KVS_ACCESS_RARE] = MADV_RANDOM,
                                 [KVS_ACCESS_HUGE_PAGES] = MADV_HUGEPAGE,
                                 [KVS_ACCESS_SMALL_PAGES] = MADV_NOHUGEPAGE};
    madvise(start, bytes, advice[access]);
}

bool kvs_drop_pages(void *start, size_t bytes) {
    return !bytes || madvise(start, bytes, MADV_DONTNEED) == 0;
}

void kvs_drop_within(void *start, size_t bytes) {
    const size_t before = -(uintptr_t)start & (page_bytes() - 1);
    if (bytes > before)
        kvs_drop_pages((uint8_t *)start + before, (bytes - before) & ~(page_bytes() - 1));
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

enum { FIXED_SIZE = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL };

int kvs_share_memory(size_t bytes) {
    enum { OUT_OF_THE_WAY = 200 }; /* of the numbers that scripts take for their own files */
    const int made = memfd_create("kvskim", MFD_ALLOW_SEALING);
    if (made < 0) return -1;
    const bool sized = !ftruncate(made, (off_t)bytes) && !fcntl(made, F_ADD_SEALS, FIXED_SIZE);
    const int moved = sized ? fcntl(made, F_DUPFD, OUT_OF_THE_WAY) : -1;
    if (sized && moved < 0) return made;
    close(made);
    return moved;
}

/* The number may have come to stand for another file. */
static void *map_if_shared(int file, size_t bytes) {
    struct stat status;
    return fcntl(file, F_GET_SEALS) == FIXED_SIZE && !fstat(file, &status) &&
                   (size_t)status.st_size == bytes
               ? kvs_map_file(file, bytes, NULL)
               : NULL;
}

/* Some launchers close inherited files, and others drop the right to look into the owner's. */
void *kvs_map_shared(pid_t owner, int file, size_t bytes) {
    void *memory = map_if_shared(file, bytes);
    if (memory) return memory;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", owner, file);
    const int opened = open(path, O_RDWR | O_CLOEXEC);
    if (opened < 0) return NULL;
    memory = map_if_shared(opened, bytes);
    close(opened);
    return memory;
}

bool kvs_file_is_in_memory(int file) {
    struct statfs system;
    return fstatfs(file, &system) == 0 && system.f_type == TMPFS_MAGIC;
}

/* Passing this limit would raise SIGXFSZ. */
static bool is_too_large(size_t bytes) {
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur;
}

bool kvs_reserve_file(int file, size_t offset, size_t bytes) {
    errno =
        is_too_large(offset + bytes) ? EFBIG : posix_fallocate(file, (off_t)offset, (off_t)bytes);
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
    if (!kvs_drop_pages(start, bytes)) return false;
    errno = posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
    return errno == 0;
}

void kvs_read_ahead(int file, size_t offset, size_t bytes) {
    posix_fadvise(file, (off_t)offset, (off_t)bytes, POSIX_FADV_WILLNEED);
}
