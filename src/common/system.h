/* Every call that is Linux's and not POSIX's. It uses nothing else of the library, and the
 * llama.cpp plug-in and the program build it too. A failure leaves its cause in errno. */
#ifndef KVS_SYSTEM_H
#define KVS_SYSTEM_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

/* Only on Arm, where a program cannot ask the CPU. */
bool kvs_cpu_has_dotprod(void);
/* The physical cores that this process may use. */
int kvs_core_count(void);
size_t kvs_physical_memory(void);
/* The caller frees it. NULL on failure. */
char *kvs_program_path(void);
/* Calls visit with the path of each shared library that the process has loaded. */
void kvs_list_libraries(void (*visit)(const char *path, void *user), void *user);
void kvs_end_with_parent(void);

typedef enum kvs_access {
    KVS_ACCESS_USUAL,
    KVS_ACCESS_RARE,
    KVS_ACCESS_HUGE_PAGES,
    KVS_ACCESS_SMALL_PAGES /* for memory with gaps, which a huge page would hold on to */
} kvs_access;

size_t kvs_whole_pages(size_t bytes);
/* Zeroed, and taking no memory until it is written. NULL on failure. */
void *kvs_map_memory(size_t bytes, kvs_access access);
/* Takes the memory for pages that are about to be written, faster than writing would. */
void kvs_populate(void *start, size_t bytes);
void kvs_expect(void *start, size_t bytes, kvs_access access);
/* Gives whole pages back to the system. If it can, they then read as zeros. */
bool kvs_drop_pages(void *start, size_t bytes);
/* The same for the pages that lie wholly in these bytes. */
void kvs_drop_within(void *start, size_t bytes);
void kvs_unmap(void *start, size_t bytes);

/* A file with no name, which only this user can open and which ends with the process. -1 on
 * failure. */
int kvs_private_file(const char *folder);
/* A file in memory, which this process's descendants inherit. -1 on failure. */
int kvs_share_memory(size_t bytes);
/* Maps such a file, in its owner or a descendant. NULL on failure. */
void *kvs_map_shared(pid_t owner, int file, size_t bytes);
bool kvs_file_is_in_memory(int file);
/* Takes the disk space now, so that a full disk is not found out by a write to a mapping. */
bool kvs_reserve_file(int file, size_t offset, size_t bytes);
/* Shared, and at `address` unless that is NULL. NULL on failure. */
void *kvs_map_file(int file, size_t bytes, void *address);
/* Whether a write to these bytes of a file's mapping will succeed. Even reserved space can run out
 * on a file system that never overwrites. */
bool kvs_prepare_write(void *start, size_t bytes);
/* Writes the mapping to its file, and frees its memory and its page cache. */
bool kvs_page_out(int file, void *start, size_t bytes);
/* The same for a mapping that has only been read since. */
bool kvs_forget_file(int file, void *start, size_t bytes);
/* Starts to read these bytes into the page cache, and does not wait. */
void kvs_read_ahead(int file, size_t offset, size_t bytes);

#endif
