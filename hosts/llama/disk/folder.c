/* Each user's files are in a private folder of their own within the one that was named. A file is a
 * checksum of its name and contents, and then those. Its time of change is that of its last use,
 * and is never later than that of the blocks before it. */
#include "disk/folder.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "preload/attach.h"
#include "util/clock.h"
#include "util/util.h"

#define NAME_FORMAT "%016" PRIx64 "%016" PRIx64 "-%" PRId32 ".kv"
#define TOTAL_FILE "total" /* of the files' sizes. Writers take turns by its lock */
#define PART_FILE "part"   /* being written */
/* Backup programs pass over a folder with this file. */
#define CACHE_TAG_FILE "CACHEDIR.TAG"
#define CACHE_TAG                                                                                  \
    "Signature: 8a477f597d28d172789f06886806bc55\n"                                                \
    "# kvskim's cache. Any file here can be deleted, and is made again.\n"
enum { NAME_BYTES = 64, DISK_BLOCK = 4096, MOST_QUEUED_BYTES = 512 << 20, RETRY_SECONDS = 60 };
enum { OPEN_FLAGS = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, PRIVATE = S_IRUSR | S_IWUSR };

static char named_folder[PATH_MAX];
static uint64_t most_bytes;

__attribute__((constructor)) static void read_settings(void) {
    const char *folder = getenv(DISK_FOLDER_VARIABLE), *bytes = getenv(DISK_BYTES_VARIABLE);
    if (!folder || !bytes) refuse("this library is for `kvskim exec --cache-dir`");
    snprintf(named_folder, sizeof named_folder, "%s", folder);
    most_bytes = strtoull(bytes, NULL, 10);
}

/* An eviction frees a tenth more than it must, so that the files are seldom listed. */
uint64_t folder_capacity(void) { return most_bytes / 10 * 9; }

/* Anew each time, since it can be deleted. -1 if it is missing or is not private. */
static int open_folder(bool makes) {
    char path[PATH_MAX + NAME_BYTES];
    snprintf(path, sizeof path, "%s/kvskim-%u", named_folder, geteuid());
    if (makes) mkdir(named_folder, S_IRWXU), mkdir(path, S_IRWXU);
    const int cause = errno, folder = open(path, O_RDONLY | O_DIRECTORY | OPEN_FLAGS);
    if (folder < 0) return errno = errno == ENOENT ? cause : errno, -1;
    struct stat status;
    if (!fstat(folder, &status) && status.st_uid == geteuid() &&
        !(status.st_mode & (S_IWGRP | S_IWOTH)))
        return folder;
    close(folder);
    return errno = EPERM, -1;
}

static const char *spell(file_name name, char text[NAME_BYTES]) {
    snprintf(text, NAME_BYTES, NAME_FORMAT, name.hash.high, name.hash.low, name.tokens);
    return text;
}

#define SPELLED(name) spell(name, (char[NAME_BYTES]){0})

static int open_file(file_name name) {
    const int folder = open_folder(false);
    const int file = openat(folder, SPELLED(name), O_RDONLY | OPEN_FLAGS);
    close(folder);
    return file;
}

bool folder_has(file_name name) { return close(open_file(name)) == 0; }

void folder_remove(file_name name) {
    const int folder = open_folder(false);
    unlinkat(folder, SPELLED(name), 0);
    close(folder);
}

bool folder_read(folder_file *file) {
    const int opened = open_file(file->name);
    struct stat status;
    digest checksum;
    bool whole = !fstat(opened, &status) && status.st_size >= (off_t)sizeof checksum &&
                 (uint64_t)status.st_size <= most_bytes;
    if (whole) {
        file->count = status.st_size - sizeof checksum;
        file->bytes = reallocate(file->bytes, file->count + 1, 1);
        const struct iovec parts[] = {{&checksum, sizeof checksum}, {file->bytes, file->count}};
        whole = readv(opened, parts, 2) == status.st_size &&
                is_same_digest(checksum, digest_of(file->name.hash, file->bytes, file->count));
    }
    close(opened);
    return whole;
}

/* ---- Eviction ---- */

typedef struct listed {
    file_name name;
    int64_t used; /* in nanoseconds */
    uint64_t bytes;
} listed;

static int64_t nanoseconds(struct timespec time) { return time.tv_sec * 1000000000 + time.tv_nsec; }
static uint64_t on_disk(uint64_t bytes) { return (bytes / DISK_BLOCK + 1) * DISK_BLOCK; }

static int by_eviction(const void *left, const void *right) {
    const listed *a = left, *b = right;
    return a->used != b->used ? (a->used > b->used) - (a->used < b->used)
                              : b->name.tokens - a->name.tokens;
}

/* Adds up our files. If that is over `most`, it evicts down to `goal`, but for the files that were
 * used `now`. Returns what is left. */
static uint64_t evict(int folder, uint64_t most, uint64_t goal, struct timespec now) {
    DIR *entries = fdopendir(openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    if (!entries) return UINT64_MAX / 2;
    listed *files = NULL;
    size_t count = 0;
    uint64_t total = 0;
    for (const struct dirent *entry; (entry = readdir(entries));) {
        file_name name;
        struct stat status;
        if (sscanf(entry->d_name, NAME_FORMAT, &name.hash.high, &name.hash.low, &name.tokens) !=
                3 ||
            name.tokens < 0 || strcmp(entry->d_name, SPELLED(name)) != 0 ||
            fstatat(folder, entry->d_name, &status, AT_SYMLINK_NOFOLLOW))
            continue;
        if (!(count & (count + 1))) files = reallocate(files, 2 * count + 1, sizeof *files);
        files[count] = (listed){name, nanoseconds(status.st_mtim), on_disk(status.st_size)};
        total += files[count++].bytes;
    }
    closedir(entries);
    if (files && total > most) {
        qsort(files, count, sizeof *files, by_eviction);
        for (const listed *at = files; at < files + count && total > goal; at++) {
            if (at->used != nanoseconds(now) && !unlinkat(folder, SPELLED(at->name), 0))
                total -= at->bytes;
        }
    }
    free(files);
    return total;
}

/* ---- Writing ---- */

static bool write_whole(int folder, const char *name, const struct iovec parts[2],
                        const struct timespec times[2]) {
    const int part = openat(folder, PART_FILE, O_WRONLY | O_CREAT | O_TRUNC | OPEN_FLAGS, PRIVATE);
    FILE *file = part < 0 ? NULL : fdopen(part, "wb");
    if (!file && part >= 0) close(part);
    if (!file) return false;
    bool written = true;
    for (int i = 0; written && i < 2; i++)
        written = fwrite(parts[i].iov_base, 1, parts[i].iov_len, file) == parts[i].iov_len;
    written = written && !fflush(file) && !futimens(part, times);
    if (!fclose(file) && written && !renameat(folder, PART_FILE, folder, name)) return true;
    const int cause = errno;
    unlinkat(folder, PART_FILE, 0);
    return errno = cause, false;
}

/* Under the lock. Returns false if the disk failed. */
static bool use_files(int folder, int total_file, const folder_file *files, int count) {
    static bool has_listed; /* in case the size was lowered, or files were deleted by hand */
    struct timespec now[2];
    clock_gettime(CLOCK_REALTIME, now);
    now[1] = now[0];
    const struct iovec tag[] = {{CACHE_TAG, strlen(CACHE_TAG)}, {"", 0}};
    if (faccessat(folder, CACHE_TAG_FILE, F_OK, 0) &&
        !write_whole(folder, CACHE_TAG_FILE, tag, now))
        return false;
    uint64_t total;
    if (pread(total_file, &total, sizeof total, 0) != sizeof total || !has_listed)
        total = most_bytes + 1;
    for (const folder_file *at = files; at < files + count; at++) {
        char name[NAME_BYTES];
        if (!utimensat(folder, spell(at->name, name), now, AT_SYMLINK_NOFOLLOW)) continue;
        const uint64_t bytes = on_disk(sizeof(digest) + at->count);
        if (!at->bytes || bytes > folder_capacity()) return true;
        if (total > most_bytes - bytes)
            total = evict(folder, most_bytes - bytes, folder_capacity() - bytes, *now);
        has_listed = true;
        if (total > most_bytes - bytes) return true;
        /* First, so that a crash can only leave it too high. */
        total += bytes;
        digest checksum = digest_of(at->name.hash, at->bytes, at->count);
        const struct iovec parts[] = {{&checksum, sizeof checksum}, {at->bytes, at->count}};
        if (pwrite(total_file, &total, sizeof total, 0) != sizeof total ||
            !write_whole(folder, name, parts, now))
            return false;
        kvskim_plugin->stats->bytes_stored += sizeof checksum + at->count;
    }
    return true;
}

typedef struct job {
    struct job *next;
    folder_file *files;
    int count;
} job;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    job *first; /* until it is done */
    size_t bytes;
    double retry_at;
    pid_t writer_in; /* the process that has the thread, which a fork does not copy */
} queue = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

static bool run_job(const job *own) {
    static atomic_flag said = ATOMIC_FLAG_INIT;
    const int folder = open_folder(true);
    const int total =
        folder < 0 ? -1 : openat(folder, TOTAL_FILE, O_RDWR | O_CREAT | OPEN_FLAGS, PRIVATE);
    const bool done =
        total >= 0 && !flock(total, LOCK_EX) && use_files(folder, total, own->files, own->count);
    if (!done && !atomic_flag_test_and_set(&said))
        say("cannot write in %s/kvskim-%u: %s. New prompts are not stored while that lasts",
            named_folder, geteuid(), errno == EPERM ? "it is not private" : strerror(errno));
    flock(total, LOCK_UN); /* a child may have been forked with a copy */
    close(total);
    close(folder);
    return done;
}

static void *write_jobs(void *unused) {
    pthread_mutex_lock(&queue.lock);
    for (;;) {
        while (!queue.first) pthread_cond_wait(&queue.changed, &queue.lock);
        job *own = queue.first;
        pthread_mutex_unlock(&queue.lock);
        const bool done = run_job(own);
        size_t bytes = 0;
        for (int i = 0; i < own->count; i++)
            bytes += own->files[i].count, free(own->files[i].bytes);
        pthread_mutex_lock(&queue.lock);
        if (!done) queue.retry_at = seconds_now() + RETRY_SECONDS;
        queue.bytes -= bytes;
        queue.first = own->next;
        free(own->files);
        free(own);
        pthread_cond_broadcast(&queue.changed);
    }
    return unused;
}

/* With no signals: the host's are not for it, and SIGXFSZ would end the process. */
static void start_writer(void) {
    sigset_t all, given;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &given);
    if (pthread_create(&thread, NULL, write_jobs, NULL)) refuse("cannot start a thread");
    pthread_sigmask(SIG_SETMASK, &given, NULL);
    pthread_detach(thread);
    queue.writer_in = getpid();
}

size_t folder_queue_room(void) {
    pthread_mutex_lock(&queue.lock);
    const bool has_room = queue.bytes < MOST_QUEUED_BYTES && seconds_now() >= queue.retry_at;
    const size_t room = has_room ? MOST_QUEUED_BYTES - queue.bytes : 0;
    pthread_mutex_unlock(&queue.lock);
    return room;
}

void folder_use(folder_file *files, int count) {
    job *added = reallocate(NULL, 1, sizeof *added), **link = &queue.first;
    *added = (job){NULL, files, count};
    pthread_mutex_lock(&queue.lock);
    if (queue.writer_in != getpid()) start_writer();
    while (*link) link = &(*link)->next;
    *link = added;
    for (int i = 0; i < count; i++) queue.bytes += files[i].count;
    pthread_cond_broadcast(&queue.changed);
    pthread_mutex_unlock(&queue.lock);
}

__attribute__((destructor)) void folder_finish_writing(void) {
    if (queue.writer_in != getpid()) return;
    pthread_mutex_lock(&queue.lock);
    while (queue.first) pthread_cond_wait(&queue.changed, &queue.lock);
    pthread_mutex_unlock(&queue.lock);
}
