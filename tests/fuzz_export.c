/* Exports of packed rows: they come back in a new pack, and damaged ones are refused. Those whose
 * checksum was made again are refused or harmless. */
#include <stdlib.h>
#include <string.h>

#include "common/record.h"
#include "mutate.h"
#include "packed.h"
#include "random.h"

enum { ROWS = 400, LAYER = 1, KINDS = 4 };

static const char *const policies[KINDS] = {"pack", "pack,key_bits=5,value_bits=3,gamma=0.8",
                                            "pack,window=0", "pack,key_bits=4"};
static int32_t tokens[ROWS];

typedef struct exported {
    scene *scene;
    const char *policy;
    uint8_t *bytes;
    size_t size;
} exported;

/* Odd kinds are MLA rows, and the last two have been shifted. */
static exported export_of(int kind) {
    static const float frequencies[] = {1, 0.1F, 0.01F};
    static const kvs_rotation rotation = {sizeof rotation, frequencies, 32, .pairs = 3};
    exported self = {scene_new((shape){.key_width = 40,
                                       .value_width = 32,
                                       .values_in_keys = kind % 2,
                                       .heads = 2 - kind % 2,
                                       .lengths = {ROWS}}),
                     .policy = policies[kind]};
    kvs_context *context = self.scene->context;
    const kvs_view *view = &self.scene->view;
    int32_t shifts[ROWS];
    for (int i = 0; i < ROWS; i++) tokens[i] = i, shifts[i] = -9;
    scene_pack(self.scene, self.policy);
    if (kind >= 2) assert_ok(kvs_pack_shift(context, view, &rotation, shifts, ROWS));
    assert_ok(kvs_pack_export(context, view->pack, LAYER, tokens, ROWS, NULL, &self.size));
    self.bytes = malloc(self.size);
    assert_ok(kvs_pack_export(context, view->pack, LAYER, tokens, ROWS, self.bytes, &self.size));
    return self;
}

static void renew_pack(const exported *self, const char *text) {
    kvs_policy *policy;
    kvs_pack_free(self->scene->view.pack);
    assert_ok(kvs_policy_parse(self->scene->context, text, &policy));
    assert_ok(kvs_pack_create(self->scene->context, policy, LAYER + 1, &self->scene->view.pack));
    kvs_policy_free(policy);
}

static kvs_status import(const exported *self, const uint8_t *bytes, size_t size) {
    return kvs_pack_import(self->scene->context, self->scene->view.pack, LAYER, tokens, ROWS, bytes,
                           size);
}

static void close_export(const exported *self) {
    kvs_pack_free(self->scene->view.pack);
    scene_free(self->scene);
    free(self->bytes);
}

static void a_new_pack_takes_an_export_of_its_own_policy(void **state) {
    (void)state;
    for (int kind = 0; kind < KINDS; kind++) {
        const exported self = export_of(kind);
        float before[32];
        scene_attend(self.scene, self.policy);
        memcpy(before, self.scene->out, sizeof before);
        renew_pack(&self, "pack,key_bits=6,value_bits=2,gamma=0.5");
        assert_int_equal(import(&self, self.bytes, self.size), KVS_ERR_ARGUMENT);
        renew_pack(&self, self.policy);
        assert_ok(import(&self, self.bytes, self.size));
        scene_attend(self.scene, self.policy);
        assert_memory_equal(before, self.scene->out, sizeof before);
        close_export(&self);
    }
}

static void damaged_exports_are_refused_or_harmless(void **state) {
    (void)state;
    const int cases = fuzz_cases(1500);
    int accepted = 0;
    for (uint64_t random = 0, kind = 0; kind < KINDS; kind++) {
        const exported self = export_of((int)kind);
        scene *own = self.scene;
        for (int i = 0; i < cases; i++) {
            const size_t size = i % 8 ? self.size : 1 + random_next(&random) % self.size;
            uint8_t *bytes = memcpy(malloc(size), self.bytes, size);
            for (int changes = 1 + i % 3; changes; changes--) damage_record(&random, bytes, size);
            if (random_below(&random, 2)) renew_pack(&self, self.policy);
            if (size != self.size || memcmp(bytes, self.bytes, size) != 0)
                assert_int_equal(import(&self, bytes, size), KVS_ERR_ARGUMENT);
            if (size >= sizeof(kvs_record_header))
                kvs_end_record(&(kvs_writer){bytes, size, size}, sizeof(kvs_record_header),
                               KVS_RECORD_PAGES);
            /* The pack may have taken rows of another shape, and then refuses the scene's. */
            if (import(&self, bytes, size) == KVS_OK) {
                accepted++;
                kvs_attend(own->context, NULL, NULL, &own->view, &own->batch, own->out, NULL);
            }
            free(bytes);
        }
        close_export(&self);
    }
    assert_in_range(accepted, cases / 4, cases * KINDS * 3 / 4);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_new_pack_takes_an_export_of_its_own_policy),
        cmocka_unit_test(damaged_exports_are_refused_or_harmless)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
