/* What every part of the library takes from the execution context. */
#ifndef KVS_CONTEXT_H
#define KVS_CONTEXT_H

#include "base/numbers.h"
#include "kvskim.h"

/* Objects keep a copy, so that they can outlive the context that made them. */
typedef struct kvs_allocator {
    void *(*allocate)(void *user, size_t bytes);
    void (*release)(void *user, void *memory);
    void *user;
} kvs_allocator;

/* Scratch that is cut into arrays afresh by each call. */
typedef struct kvs_arena {
    uint8_t *memory;
    size_t capacity, used;
} kvs_arena;

struct kvs_context {
    kvs_context_options options;
    kvs_allocator allocator;
    const struct kvs_kernels *kernels;
    int threads;
    kvs_arena plan_scratch, step_scratch, mass_scratch, keep_scratch, pack_scratch, product_scratch;
    kvs_counters counters;
    char error[320];
};

/* Records the message and returns status. */
kvs_status kvs_fail(kvs_context *context, kvs_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* For a function that has a `context` and returns a status. The status is repeated so that the
 * static analyser knows that it is not KVS_OK. */
#define KVS_REQUIRE(condition, ...)                                                                \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return kvs_fail(context, KVS_ERR_ARGUMENT, __VA_ARGS__), KVS_ERR_ARGUMENT;             \
    } while (0)

#define KVS_REFUSE_IF(condition, ...)                                                              \
    do {                                                                                           \
        if (condition) return kvs_fail(context, KVS_ERR_UNSUPPORTED, __VA_ARGS__);                 \
    } while (0)

#define KVS_REQUIRE_RANGE(value, low, high)                                                        \
    KVS_REQUIRE((value) >= (low) && (value) <= (high), #value " is %d; it must be from %d to %d",  \
                (int)(value), (int)(low), (int)(high))

/* Adds an item to a list of choices for a message. */
void kvs_list_append(char *list, size_t capacity, const char *item);

/* Aligned to a cache line. On failure records the message and returns NULL. */
void *kvs_allocate(kvs_context *context, const kvs_allocator *allocator, size_t bytes);
void kvs_release(const kvs_allocator *allocator, void *memory);

/* Copies a caller's struct that starts with its size. Fields that an older caller lacks read as
 * zero; fields that a newer caller set and we do not know are refused. */
kvs_status kvs_copy_sized(kvs_context *context, const char *name, const void *given, void *copy,
                          size_t size);

/* The other way: fills as much of a caller's struct as it has. */
kvs_status kvs_return_sized(kvs_context *context, const char *name, const void *result, size_t size,
                            void *given);

/* Runs layout, which takes its arrays with KVS_TAKE, again on a larger arena if they did not fit.
 * The arrays' contents are undefined. */
kvs_status kvs_arena_lay_out(kvs_context *context, kvs_arena *arena,
                             void (*layout)(kvs_arena *arena, void *job), void *job);
void *kvs_arena_take(kvs_arena *arena, size_t count, size_t size);
#define KVS_TAKE(arena, array, count) ((array) = kvs_arena_take(arena, count, sizeof *(array)))

#endif
