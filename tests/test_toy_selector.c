/* A method is one file and one table line. CMakeLists.txt adds the two to this program alone. */
#include "scene_asserts.h"

enum { PAGES = 40 };

/* The oldest and the newest page are always read. */
static bool is_on_an_even_page(const scene *self, int head, int position) {
    (void)self, (void)head;
    return position / PAGE % 2 == 0 || position / PAGE == PAGES - 1;
}

static void the_toy_is_a_policy_on_any_number_of_threads(void **state) {
    (void)state;
    scene *self =
        scene_new((shape){.heads = 2, .group = 3, .block_tokens = PAGE, .lengths = {PAGES * PAGE}});
    self->reads = is_on_an_even_page;
    for (int threads = 1; threads <= 9; threads += 4) {
        kvs_context_set_threads(self->context, threads);
        const kvs_counters counters = scene_attend(self, "toy");
        assert_matches_oracle(self);
        assert_int_equal(counters.bytes_read, counters.bytes_dense / PAGES * (PAGES / 2 + 1));
    }
    assert_int_equal(scene_try(self, "toy,gamma=0.9"), KVS_ERR_ARGUMENT);
    scene_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_toy_is_a_policy_on_any_number_of_threads)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
