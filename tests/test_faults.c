/* Fails the Nth allocation or system call of a conversation, for every N. The linker sends the
 * library's calls here. */
#include <errno.h>
#include <fcntl.h>
#include <locale.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/context.h"
#include "conversation.h"

#ifdef __SANITIZE_ADDRESS__
enum { TURNS = 5 }; /* the time is quadratic in it */
#else
enum { TURNS = 14 };
#endif
enum { MOST_CALLS = 256, PAST_FIRST_MAPPING = 4100 };

static struct {
    bool armed, lasting;
    int failing; /* counted from 1; 0 for none */
    atomic_int operations;
    int blocks, files, faults, errors, calls;
    long long mapped;
} run;

static uint64_t states[MOST_CALLS]; /* before each call of the run with no fault */

static bool fails(int cause) {
    if (!run.armed) return false;
    const int number = ++run.operations;
    if (!run.failing || number < run.failing || (number > run.failing && !run.lasting))
        return false;
    run.faults++;
    errno = cause;
    return true;
}

// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)
#define WRAP(type, name, ...)                                                                      \
    type __real_##name(__VA_ARGS__);                                                               \
    type __wrap_##name(__VA_ARGS__)

static int opened(int file) {
    run.files += file >= 0;
    return file;
}

WRAP(int, mkostemp, char *path, int flags) {
    return fails(EMFILE) ? -1 : opened(__real_mkostemp(path, flags));
}

WRAP(int, close, int file) {
    run.files--;
    return __real_close(file);
}

WRAP(void *, mmap, void *start, size_t bytes, int access, int flags, int file, off_t offset) {
    if (fails(ENOMEM)) return MAP_FAILED;
    run.mapped += (long long)bytes;
    return __real_mmap(start, bytes, access, flags, file, offset);
}

WRAP(int, munmap, void *start, size_t bytes) {
    run.mapped -= (long long)bytes;
    return __real_munmap(start, bytes);
}

/* These two succeed with no work, which would only be waiting for the disk and zeroing pages. */
WRAP(int, msync, void *start, size_t bytes, int flags) {
    (void)start, (void)bytes, (void)flags;
    return fails(EIO) ? -1 : 0;
}

WRAP(int, madvise, void *start, size_t bytes, int advice) {
    if (fails(EFAULT)) return -1;
    return advice == MADV_DONTNEED ? __real_madvise(start, bytes, advice) : 0;
}

WRAP(int, posix_fallocate, int file, off_t offset, off_t bytes) {
    return fails(0) ? ENOSPC : __real_posix_fallocate(file, offset, bytes);
}

WRAP(int, posix_fadvise, int file, off_t offset, off_t bytes, int advice) {
    (void)file, (void)offset, (void)bytes;
    /* There is one of these hints for each recalled row, so they all fail at once. */
    return advice == POSIX_FADV_WILLNEED || fails(0) ? EIO : 0;
}

WRAP(locale_t, newlocale, int mask, const char *name, locale_t base) {
    return fails(ENOMEM) ? (locale_t)0 : __real_newlocale(mask, name, base);
}
// NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)

static void *allocate(void *user, size_t bytes) {
    (void)user;
    if (fails(ENOMEM)) return NULL;
    run.blocks++;
    return aligned_alloc(64, (bytes + 63) / 64 * 64);
}

static void release(void *user, void *memory) {
    (void)user;
    run.blocks--;
    free(memory);
}

static uint64_t state_of(const stored *self) {
    uint64_t hash = 0;
    for (int layer = 0; self->store && layer < self->layers; layer++) {
        const kvs_store_info info = stored_info(self, layer);
        const uint64_t figures[] = {info.tokens, info.evicted_at,     info.eviction_due,
                                    info.closed, info.bytes_archived, info.bytes_rows};
        hash = mix_bytes(hash, figures, sizeof figures);
        for (size_t head = 0; info.rows && head < (size_t)info.rows->heads; head++)
            hash = mix_bytes(hash, info.positions + head * info.rows->block_tokens,
                             info.lengths[head] * sizeof *info.positions);
    }
    return hash;
}

static void arm(stored *self) {
    assert_in_range(run.calls, 0, MOST_CALLS - 1);
    if (!run.failing) states[run.calls] = state_of(self);
    *self->context->error = '\0';
    run.armed = true;
}

/* A fault lasts until its call has returned. */
static bool disarm(stored *self, kvs_status status) {
    run.armed = false;
    if (run.operations >= run.failing) run.lasting = false;
    run.calls += !status;
    if (!status) return false;
    assert_true(run.failing && run.errors++ == 0);
    assert_in_set(status, ((LargestIntegralType[]){KVS_ERR_MEMORY, KVS_ERR_FILE}), 2);
    assert_string_not_equal(kvs_context_error(self->context), "");
    assert_int_equal(state_of(self), states[run.calls]);
    return true;
}

static void expect(uint64_t *sound, uint64_t hash, const char *policy) {
    if (!run.failing) *sound = hash;
    if (hash != *sound) fail_msg("under %s, fault %d changed the outputs", policy, run.failing);
}

/* Returns how many calls failed. */
static int converse_failing(stored *self, const char *policy, int failing, bool lasting) {
    static uint64_t outputs, grown;
    memset(&run, 0, sizeof run);
    run.failing = failing;
    run.lasting = lasting;
    const kvs_context_options options = {
        .size = sizeof options, .allocate = allocate, .release = release};
    assert_ok(kvs_context_create(&options, &self->context));
    assert_ok(kvs_context_set_threads(self->context, 1));
    self->scene->random = 0;
    stored_restart(self, policy);
    const uint64_t hash = converse(self, TURNS, NULL);
    stored_swap_for_copy(self);
    stored_swap_for_import(self, policy);
    expect(&outputs, hash + converse(self, 2, NULL), policy);
    stored_append(self, PAST_FIRST_MAPPING - self->tokens);
    expect(&grown, state_of(self), policy);
    kvs_store_free(self->store);
    kvs_context_free(self->context);
    self->store = NULL;
    assert_true(run.blocks == 0 && run.files == 0 && run.mapped == 0);
    return run.errors;
}

static void each_fault_is_an_error_or_harmless_and_changes_no_output(void **state) {
    (void)state;
    for (const char *const *policy = every_policy; *policy; policy++) {
        stored *self = conversation_new(*policy, 0, PAST_FIRST_MAPPING);
        kvs_store_free(self->store);
        self->store = NULL;
        self->before = arm;
        self->after = disarm;
        converse_failing(self, *policy, 0, false);
        const int operations = run.operations;
        int errors = 0;
        for (int failing = 1; failing <= operations; failing++) {
            errors += converse_failing(self, *policy, failing, true);
            if (run.faults > 1) errors += converse_failing(self, *policy, failing, false);
        }
        print_message("%s: %d operations, %d errors\n", *policy, operations, errors);
        assert_true(errors >= 10);
        stored_free(self);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_fault_is_an_error_or_harmless_and_changes_no_output)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
