/* Stores' exports: an import goes on as the store would have, and damaged ones are refused. Those
 * whose checksum was made again are refused or harmless. */
#include <stdlib.h>
#include <string.h>

#include "common/record.h"
#include "conversation.h"
#include "mutate.h"
#include "random.h"

enum { MOST_TOKENS = 700 };

/* The linker sends the library's calls here, or each archive would wait for the disk. */
// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)
int __wrap_msync(void) { return 0; }
int __wrap_posix_fadvise(void) { return 0; }
// NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)

static kvs_status import(stored *self, const char *policy, const uint8_t *bytes, size_t size,
                         kvs_store **made) {
    kvs_policy *parsed;
    assert_ok(kvs_policy_parse(self->context, policy, &parsed));
    const kvs_status status =
        kvs_store_import(self->context, parsed, self->layers, bytes, size, made);
    kvs_policy_free(parsed);
    return status;
}

/* Turns that only add tokens, so that no store is copied. Returns a hash of their outputs. */
static uint64_t talk(stored *self, uint64_t *random) {
    const scene *source = self->scene;
    const int count = random_below(random, 4) ? 1 : 1 + random_below(random, 12);
    if (!random_below(random, 8)) stored_append(self, 60);
    stored_feed(self, count);
    const uint64_t hash =
        mix_bytes(0, source->out,
                  sizeof(float) * count * source->batch.query_heads * source->view.value_width);
    if (random_below(random, 3)) stored_evict(self, NULL);
    const int back = self->tokens - random_below(random, 40);
    if (!random_below(random, 12) && back > kvs_max(stored_info(self, 0).earliest_rollback, 0))
        stored_truncate(self, back);
    return hash;
}

static void an_import_goes_on_as_the_store_would_have(void **state) {
    (void)state;
    enum { TURNS = 70, ROOM = TURNS * 72 };
    for (const char *const *policy = every_policy; *policy; policy++) {
        const bool slides = !strstr(*policy, "vestige") && !strstr(*policy, "kvzip");
        for (int seed = 0; seed < fuzz_cases(2); seed++) {
            stored *kept = conversation_new(*policy, seed, ROOM);
            stored *moved = conversation_new(*policy, seed, ROOM);
            if (slides && seed % 2)
                kept->scene->batch.sliding_window = moved->scene->batch.sliding_window = 90;
            uint64_t one = seed, other = seed;
            for (int turn = 0; turn < TURNS; turn++) {
                if (turn % 3 == 0) stored_swap_for_import(moved, *policy);
                if (talk(kept, &one) != talk(moved, &other))
                    fail_msg("under %s, seed %d differs in turn %d", *policy, seed, turn);
            }
            stored_free(kept);
            stored_free(moved);
        }
    }
}

/* Any call may be refused. */
static void use(const stored *self, kvs_store *store, uint64_t *random) {
    scene *source = self->scene;
    for (int turn = 0; turn < 4; turn++) {
        const int count = random_below(random, 3) ? 1 : 12;
        source->total_queries = source->shape.queries[0] = count;
        if (!random_below(random, 4))
            kvs_store_truncate(self->context, store, random_below(random, self->tokens + 1));
        for (int layer = 0; layer < self->layers; layer++) {
            /* Rows of another width would need another `out`. */
            if (kvs_store_append(self->context, store, layer, &source->view, NULL,
                                 count > 1 ? 130 : count))
                continue;
            kvs_store_attend(self->context, store, layer, &source->batch, source->out, NULL);
            kvs_store_evict(self->context, store, layer, NULL);
        }
    }
    kvs_store_free(store);
}

/* It aims at the fields between the arrays, where small numbers start after others. */
static void damage(uint64_t *random, uint8_t *layer, size_t size) {
    const uint32_t *words = (const uint32_t *)layer;
    size_t start = 0;
    for (int i = 1, found = 0; i < (int)(size / sizeof *words); i++) {
        if (words[i] - 1 < 4096 && words[i - 1] - 1 >= 4096 && !random_below(random, ++found))
            start = i * sizeof *words;
    }
    if (!random_below(random, 4)) start = 0;
    damage_record(random, layer + start, start && size - start > 48 ? 48 : size - start);
}

// NOLINTNEXTLINE(readability-non-const-parameter): the writers change them
static void seal(uint8_t *bytes, const uint8_t *sound, size_t size) {
    const size_t header = sizeof(kvs_record_header);
    const uint8_t *pages = memmem(sound + header, size - header, "KVSK", 4);
    if (pages) {
        const size_t start = pages - sound;
        const size_t end = start + kvs_take_record(&(kvs_reader){pages, size - start}).left;
        kvs_end_record(&(kvs_writer){bytes, end, end}, start + header, KVS_RECORD_PAGES);
    }
    kvs_end_record(&(kvs_writer){bytes, size, size}, header, KVS_RECORD_LAYER);
}

static void damaged_exports_are_refused_or_harmless(void **state) {
    (void)state;
    int accepted = 0, cases = 0;
    for (uint64_t random = 0, kind = 0; every_policy[kind]; kind++) {
        const char *policy = every_policy[kind];
        stored *self = conversation_new(policy, kind, MOST_TOKENS);
        for (int round = 0; round < fuzz_cases(3); round++) {
            converse(self, 6, NULL);
            size_t size;
            uint8_t *sound = stored_export(self, &size), *bytes = malloc(size);
            const size_t first = kvs_take_record(&(kvs_reader){sound, size}).left;
            for (int i = 0; i < 30; i++, cases++) {
                kvs_store *made = NULL;
                assert_int_equal(import(self, policy, sound, random_next(&random) % size, &made),
                                 KVS_ERR_ARGUMENT);
                memcpy(bytes, sound, size);
                for (int changes = 1 + i % 2; changes; changes--) damage(&random, bytes, first);
                if (memcmp(bytes, sound, size) != 0)
                    assert_int_equal(import(self, policy, bytes, size, &made), KVS_ERR_ARGUMENT);
                assert_null(made);
                seal(bytes, sound, first);
                accepted += import(self, policy, bytes, size, &made) == KVS_OK;
                if (made) use(self, made, &random);
            }
            free(sound);
            free(bytes);
        }
        stored_free(self);
    }
    assert_in_range(accepted, cases / 10, cases * 9 / 10);
}

static void another_policy_takes_the_rows_as_they_are_or_refuses_them(void **state) {
    (void)state;
    for (uint64_t random = 0, kind = 0; every_policy[kind]; kind++) {
        stored *self = conversation_new(every_policy[kind], kind, MOST_TOKENS);
        stored_append(self, 400);
        stored_feed(self, 12);
        stored_evict(self, NULL);
        const kvs_store_info own = stored_info(self, 0);
        size_t size;
        uint8_t *bytes = stored_export(self, &size);
        for (const char *const *other = every_policy; *other; other++) {
            kvs_store *made = NULL;
            const kvs_status status = import(self, *other, bytes, size, &made);
            if (strcmp(*other, "dense") == 0)
                assert_int_equal(!status, !own.evicted_at && !own.bytes_packed && !own.closed);
            if (strcmp(*other, "auto") == 0 && own.bytes_packed)
                assert_int_equal(!status, !own.evicted_at && !strstr(every_policy[kind], "bits"));
            if (status) continue;
            kvs_store_info info = {.size = sizeof info};
            assert_ok(kvs_store_describe(self->context, made, 0, &info));
            assert_true(info.bytes_rows == own.bytes_rows && info.closed == own.closed &&
                        info.bytes_archived == own.bytes_archived &&
                        !info.bytes_packed == !own.bytes_packed);
            use(self, made, &random);
        }
        free(bytes);
        stored_free(self);
    }
}

static void bad_arguments_are_refused(void **state) {
    (void)state;
    stored *self = conversation_new("dense", 0, MOST_TOKENS);
    stored_feed(self, 5);
    size_t size, room = 100;
    uint8_t *bytes = stored_export(self, &size);
    kvs_store *made = NULL;
    const kvs_status statuses[] = {
        kvs_store_export(self->context, self->store, 0, scene_guarded(self->scene, room), &room),
        kvs_store_export(self->context, self->store, 2, NULL, &room),
        kvs_store_export(self->context, self->store, 0, NULL, NULL),
        kvs_store_import(self->context, NULL, 1, bytes, size, &made),
        kvs_store_import(self->context, NULL, 3, bytes, size, &made),
        kvs_store_import(self->context, NULL, 1, bytes + size / 2, size / 2, &made),
        kvs_store_import(self->context, NULL, 2, NULL, size, &made),
        kvs_store_import(self->context, NULL, 2, bytes, size, NULL)};
    for (size_t i = 0; i < sizeof statuses / sizeof *statuses; i++)
        assert_int_equal(statuses[i], KVS_ERR_ARGUMENT);
    assert_true(room == 100 && !made);
    free(bytes);
    stored_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_import_goes_on_as_the_store_would_have),
        cmocka_unit_test(damaged_exports_are_refused_or_harmless),
        cmocka_unit_test(another_policy_takes_the_rows_as_they_are_or_refuses_them),
        cmocka_unit_test(bad_arguments_are_refused)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
